"""The rate fields that are in the viewer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Image, Labels
from numpy.typing import NDArray

from napari_cmdnet.errors import CmdnetError
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation, open_result
from napari_cmdnet.plugin.correct import planes
from napari_cmdnet.plugin.correct.sessions import Sessions
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.outputs import Output
from napari_cmdnet.plugin.placement import Frame
from napari_cmdnet.plugin.readers import RESULT_PATH
from napari_cmdnet.plugin.result_layers import LABELS, RATE
from napari_cmdnet.plugin.workspace import Workspace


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
