"""The choice of one rate field to explore, and of another to compare it with."""

from dataclasses import replace

from napari.layers import Layer
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.common.rate_display import explain_missing_rates
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.model.runner import Runner
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.rates.fields import RateField, list_fields


class FieldChoices(QObject):
    """The two drop-down lists of the Rate field widget.

    The newest result is explored until the user picks another. It can be compared with another
    result of the same image, or with a model, which is then run on that image.
    """

    changed = Signal()

    def __init__(self, parent: QObject, workspace: Workspace, bar: JobBar) -> None:
        super().__init__(parent)
        self._workspace = workspace
        self._bar = bar
        self.runner = Runner(workspace, bar)
        self.runner.finished.connect(self._on_run_finished)
        self.explored = Choice()
        self.compared = Choice()
        self.compared.setToolTip("Another model on the same image, such as one that you have tuned")
        self.fields: list[RateField] = []
        """The field that is explored, then any that it is compared with."""
        self.fields_of_image: list[RateField] = []
        """All fields of the explored field's image."""
        self._all_fields: list[RateField] = []
        self._compare_options: list[RateField | Model | None] = []
        # The choices are kept as layers, since a field is made anew for each plane and run.
        self._explored_layer: Layer | None = None
        self._compared_layer: Layer | None = None
        self._newest: SegmentationLayers | Layer | None = None
        self.explored.currentIndexChanged.connect(self._on_explored_chosen)
        self.compared.currentIndexChanged.connect(self._on_compared_chosen)

    def update(self) -> list[RateField]:
        """List the viewer's fields again, and return `fields`."""
        fields = list_fields(self._workspace)
        self._all_fields = fields
        newest = (fields[-1].output or fields[-1].layer) if fields else None
        if newest is not self._newest and self.runner.is_idle:
            self._explored_layer = None
            self._compared_layer = None
        self._newest = newest
        if not fields:
            self.fields = []
            self.fields_of_image = []
            return self.fields

        chosen = (field for field in fields if field.layer is self._explored_layer)
        explored = next(chosen, fields[-1])
        self.fields_of_image = [field for field in fields if field.shares_image(explored)]
        others = [field for field in self.fields_of_image if field != explored]
        compared = [field for field in others if field.layer is self._compared_layer]
        self.fields = [explored, *compared]
        self._fill_lists(explored, others)
        return self.fields

    def _fill_lists(self, explored: RateField, others: list[RateField]) -> None:
        titles = [f"{field.model_name} · {field.image_name}" for field in self._all_fields]
        self.explored.set_entries(titles, self._all_fields.index(explored))

        already_run = [field.output.job.model for field in self.fields_of_image if field.output]
        runnable = self._workspace.models if explored.output else []
        models = [model for model in runnable if model not in already_run]
        self._compare_options = [None, *others, *models]
        titles = ["With nothing"]
        titles += [field.model_name for field in others]
        titles += [f"Run {model.card.name}" for model in models]
        index = self._compare_options.index(self.fields[1]) if len(self.fields) > 1 else 0
        self.compared.set_entries(titles, index)

    def _on_explored_chosen(self, index: int) -> None:
        """Explore another field. Choosing the compared field swaps the two."""
        field = self._all_fields[index]
        if field in self.fields[1:]:
            self._compared_layer = self.fields[0].layer
        self._explored_layer = field.layer
        self.changed.emit()

    def _on_compared_chosen(self, index: int) -> None:
        option = self._compare_options[index]
        explored = self.fields[0]
        self._explored_layer = explored.layer
        self._compared_layer = option.layer if isinstance(option, RateField) else None
        if isinstance(option, Model) and explored.output:
            self._run_model(option, explored.output)
        self.changed.emit()

    def _run_model(self, model: Model, output: SegmentationLayers) -> None:
        """Segment the image of `output` in the same way with another model."""
        try:
            job = replace(output.job, model=model, labelling=model.card.labelling)
        except CmdnetError as error:
            self._bar.message.show_message(str(error), is_error=True)
        else:
            self.runner.segment(output.input, output.frame, job)

    def _on_run_finished(self, output: SegmentationLayers) -> None:
        self._compared_layer = output.layers.get(RATE)
        self._newest = output  # so that it does not take the place of the explored field
        name = output.job.model.card.name
        self._bar.message.show_message(
            "" if RATE in output.layers else f"'{name}' has no rate field."
        )
        self.changed.emit()


def explain_missing_field(workspace: Workspace) -> str:
    """Return why the current result has no field to explore, or "" if there is nothing to say."""
    if workspace.output and workspace.output.result is None:
        return "The rate field can be explored once the slide is finished."
    return explain_missing_rates(workspace)
