"""Which rate field is explored, and which it is compared with."""

from dataclasses import replace

from napari.layers import Layer
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.errors import CmdnetError
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.controls import Choice
from napari_cmdnet.plugin.job_bar import JobBar
from napari_cmdnet.plugin.outputs import Output
from napari_cmdnet.plugin.rates.fields import Field, fields_of
from napari_cmdnet.plugin.result_layers import RATE
from napari_cmdnet.plugin.running import Runner
from napari_cmdnet.plugin.workspace import Workspace


class FieldChoices(QObject):
    """The newest result is explored until the user picks another."""

    changed = Signal()

    def __init__(self, parent: QObject, workspace: Workspace, bar: JobBar) -> None:
        super().__init__(parent)
        self._workspace, self._bar = workspace, bar
        self.runner = Runner(workspace, bar)
        self.runner.finished.connect(self._has_run)
        self.shown, self.compared = Choice(), Choice()
        self.compared.setToolTip("Another model on the same image, such as one that you have tuned")
        self.fields: list[Field] = []
        """The one that is explored, then any that it is compared with."""
        self.alike: list[Field] = []
        """All of that image."""
        self._all: list[Field] = []
        self._options: list[Field | Model | None] = []
        self._layers: list[Layer | None] = [None, None]
        self._newest: Output | Layer | None = None
        self.shown.currentIndexChanged.connect(self._show)
        self.compared.currentIndexChanged.connect(self._compare)

    def update(self) -> list[Field]:
        self._all = fields_of(self._workspace)
        newest = self._all[-1].output or self._all[-1].layer if self._all else None
        if newest is not self._newest and self.runner.is_idle:
            self._layers = [None, None]
        self._newest = newest
        first = next((f for f in self._all if f.layer is self._layers[0]), None)
        first = first or (self._all[-1] if self._all else None)
        self.alike = [field for field in self._all if first and field.shares_image(first)]
        second = [f for f in self.alike if f.layer is self._layers[1] and f != first]
        self.fields = [first, *second] if first else []
        if first:
            self._offer(first)
        return self.fields

    def _offer(self, first: Field) -> None:
        others = [field for field in self.alike if field != first]
        have = [field.output.job.model for field in self.alike if field.output]
        models = [m for m in self._workspace.models if first.output and m not in have]
        names = [f.model for f in others] + [f"Run {model.card.name}" for model in models]
        self._options = [None, *others, *models]
        place = self._options.index(self.fields[1]) if self.fields[1:] else 0
        self.shown.offer([f"{f.model} · {f.image}" for f in self._all], self._all.index(first))
        self.compared.offer(["With nothing", *names], place)

    def _show(self, index: int) -> None:
        """Choosing the compared field swaps the two."""
        layer, is_swap = self._all[index].layer, self._all[index] in self.fields[1:]
        self._layers = [layer, self.fields[0].layer if is_swap else self._layers[1]]
        self.changed.emit()

    def _compare(self, index: int) -> None:
        option, first = self._options[index], self.fields[0]
        self._layers = [first.layer, option.layer if isinstance(option, Field) else None]
        if isinstance(option, Model) and (output := first.output):
            try:
                job = replace(output.job, model=option, labelling=option.card.labelling)
            except CmdnetError as error:
                self._bar.message.say(str(error), is_error=True)
            else:
                self.runner.segment(output.input, output.frame, job)
        self.changed.emit()

    def _has_run(self, output: Output) -> None:
        self._layers[1], self._newest = output.layers.get(RATE), output
        name = output.job.model.card.name
        self._bar.message.say("" if RATE in output.layers else f"'{name}' has no rate field.")
        self.changed.emit()
