"""The rate fields that are in the viewer, and the choice of one to explore and one to compare."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer
from numpy.typing import NDArray
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation, open_result
from napari_cmdnet.models.model import Model
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.outputs import Output
from napari_cmdnet.plugin.model.result_layers import LABELS, RATE, RESULT_PATH
from napari_cmdnet.plugin.model.runner import Runner
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice
from napari_cmdnet.plugin.qt.job_bar import JobBar


@dataclass(frozen=True)
class Field:
    """One plane of a finished result, with its rate layer."""

    frame: Frame
    """Of the rate layer, whose pixels are those that the adaptive convolution works on."""
    result: Segmentation
    labels: Labels | None
    output: Output | None
    """None for a result that was opened from disk."""

    @property
    def layer(self) -> Image:
        return self.frame.layer

    @property
    def model(self) -> str:
        return self.result.job.model.card.name if self.result.job else self.result.provenance.model

    @property
    def image(self) -> str:
        return self.output.input.name if self.output else self.result.provenance.image

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        if self.output:
            return self.output.input.pixel_size()[0]
        return self.result.provenance.pixel_size

    @property
    def stride(self) -> int:
        return self.result.arrays.rate_stride or 1

    @property
    def step(self) -> NDArray[np.float64]:
        """Image pixels per pixel of the rate layer."""
        return np.multiply(self.result.grid.step, self.stride)

    def is_known(self, rates: Any) -> Any:
        """A rate may be 0, but where parts of the image were skipped, 0 marks those."""
        job = self.result.job
        is_whole = job and not (self.result.path or job.regions or job.ignored)
        return rates >= 0 if is_whole else rates > 0

    def shares_image(self, other: "Field") -> bool:
        if self.output and other.output:
            index, other_index = (f.output.job.source.index for f in (self, other) if f.output)
            is_stack = None in (self.output.frame.index, other.output.frame.index)
            return self.output.input == other.output.input and (is_stack or index == other_index)
        return self.result.provenance.image_identity == other.result.provenance.image_identity

    def labels_reader(self, workspace: Workspace) -> Callable[[], Any]:
        """For a worker: the labels as they are now, corrections included."""
        if session := Sessions.of(workspace).find(self.labels):
            state = session.corrections.snapshot()
            return lambda: state.labels[0]
        result, whole = self.result, self.output.result if self.output else None
        if isinstance(whole, StackSegmentation) and result.job:
            index = result.job.source.index
            return lambda: whole.labels[index]
        return lambda: result.arrays.labels[0] if result.path else result.labels


def fields_of(workspace: Workspace) -> list[Field]:
    """Oldest first, each at the plane that is on show."""
    fields, layers = [], workspace.viewer.layers
    for layer in layers:
        if layer.metadata.get(OUTPUT) == RATE and (path := layer.metadata.get(RESULT_PATH)):
            own = (other for other in layers if other.metadata.get(RESULT_PATH) == path)
            labels = next((other for other in own if other.metadata.get(OUTPUT) == LABELS), None)
            if opened := _opened(path, layer.unique_id):
                fields.append(Field(Frame(layer, "YX"), opened, labels, None))
    for output in workspace.outputs:
        if (layer := output.layers.get(RATE)) is not None and (result := output.result):
            frame = planes.plane_on_show(workspace, layer)
            if isinstance(result, StackSegmentation):
                sides = layer.level_shapes[0][[axis == "Z" for axis in frame.axes]]
                result = result.planes[int(np.ravel_multi_index(frame.index or (), sides))]
            fields.append(Field(frame, result, output.labels, output))
    return fields


@lru_cache(16)
def _opened(path: str, layer_id: object) -> Segmentation | None:
    try:
        return open_result(Path(path))
    except CmdnetError:  # it has been moved since, so its layers are empty too
        return None


def what_is_missing(workspace: Workspace, has_fields: bool) -> str:
    """Why the current result has no field to explore, if it has none."""
    output = workspace.output
    if output is None:
        return "" if has_fields else "Segment an image to see its rate field."
    if (result := output.result) is None:
        return "The rate field can be explored once the slide is finished."
    first = result.planes[0] if isinstance(result, StackSegmentation) else result
    if first.arrays.rate is None:
        name = output.job.model.card.name
        return f"The model '{name}' has no rate field: its kernels have fixed sizes."
    return (
        "" if has_fields else "The rate field's layer was deleted. Segment again to bring it back."
    )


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
