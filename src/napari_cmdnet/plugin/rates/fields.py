"""The rate fields that are in the viewer, and their statistics."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from napari.layers import Image, Labels
from numpy.typing import NDArray
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.arrays import ComputedArray
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.measurement.rates import RateStatistics, rate_statistics
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.label_layers import saved_result
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.result_layers import LABELS, RATE, RESULT_PATH, rates_of
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.tasks import LatestTask, Task, describe


@dataclass(frozen=True)
class RateField:
    """One plane of a finished result, with its rate layer."""

    frame: Frame
    """That of the rate layer, whose pixels are those that the adaptive convolution works on."""
    result: Segmentation
    labels: Labels | None
    output: SegmentationLayers | None
    """None for a result that was opened from disk."""

    @property
    def layer(self) -> Image:
        """The layer that shows the rates."""
        return self.frame.layer

    @property
    def model_name(self) -> str:
        """The name of the model that made the result."""
        return self.result.job.model.card.name if self.result.job else self.result.provenance.model

    @property
    def image_name(self) -> str:
        """The name of the image that was segmented."""
        return self.output.input.name if self.output else self.result.provenance.image

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """Micrometres per image pixel: the open image's as it is now, or else the result's."""
        if self.output:
            return self.output.input.pixel_size()[0]
        return self.result.provenance.pixel_size

    @property
    def stride(self) -> int:
        """Pixels of the model's grid per pixel of the rate layer."""
        return self.result.arrays.rate_stride or 1

    @property
    def step(self) -> NDArray[np.float64]:
        """Image pixels per pixel of the rate layer."""
        return np.multiply(self.result.grid.step, self.stride)

    @property
    def shown_rates(self) -> list[ComputedArray]:
        """The pyramid of rates in image pixels, with NaN wherever the layer shows nothing."""
        return rates_of(self.result)

    def shares_image(self, other: "RateField") -> bool:
        """Return whether both fields are of the same plane of the same image."""
        if self.output and other.output:
            is_same_plane = self.output.job.source.index == other.output.job.source.index
            is_stack = None in (self.output.frame.index, other.output.frame.index)
            return self.output.input == other.output.input and (is_stack or is_same_plane)
        return self.result.provenance.image_identity == other.result.provenance.image_identity

    def snapshot(self, workspace: Workspace) -> LabelPlane:
        """Return the labels as their layer has them now or, if that is gone, as predicted."""
        if self.labels is not None:
            with suppress(CmdnetError):  # the result has been moved since it was opened
                return Sessions.of(workspace).binding(self.labels).snapshot()
        return self.result.label_plane()


def list_fields(workspace: Workspace) -> list[RateField]:
    """Return the viewer's rate fields, the oldest first, each at the plane that is displayed."""
    fields = []
    layers = workspace.viewer.layers
    for layer in layers:
        path = layer.metadata.get(RESULT_PATH)
        if layer.metadata.get(OUTPUT) == RATE and path:
            siblings = (other for other in layers if other.metadata.get(RESULT_PATH) == path)
            labels = next((one for one in siblings if one.metadata.get(OUTPUT) == LABELS), None)
            if stored := saved_result(layer):
                fields.append(RateField(Frame(layer, "YX"), stored, labels, output=None))
    for output in workspace.outputs:
        layer = output.layers.get(RATE)
        result = output.result
        if layer is not None and result:
            frame = planes.displayed_plane(workspace, layer)
            if isinstance(result, StackSegmentation):
                result = result.planes[planes.plane_number(frame)]
            fields.append(RateField(frame, result, output.labels, output))
    return fields


class LiveStatistics(QObject):
    """The statistics of the chosen fields, kept up with the corrections in the background."""

    changed = Signal()
    failed = Signal(str)
    """A sentence for the user."""

    def __init__(self, parent: QObject, workspace: Workspace) -> None:
        super().__init__(parent)
        self._workspace = workspace
        self.statistics: list[RateStatistics] = []
        """One for each field, or none while they are being counted."""
        self.counting = LatestTask(self, self._on_failure)
        self._request: tuple[list[RateField], list[int]] | None = None
        """The latest fields, and the revision of each one's corrections."""

    def set_fields(self, fields: list[RateField]) -> None:
        """Count these fields, unless they are the same as before and have not been edited."""
        sessions = [Sessions.of(self._workspace).find(field.labels) for field in fields]
        revisions = [session.corrections.revision if session else 0 for session in sessions]
        if (fields, revisions) == self._request:
            return
        self.counting.cancel()
        self._request = fields, revisions
        self.statistics = []
        jobs = [
            (field.model_name, field.result, field.snapshot(self._workspace).labels)
            for field in fields
        ]

        def work(task: Task) -> list[RateStatistics]:
            # Imported here so that matplotlib does not load on the window's thread.
            from napari_cmdnet.plugin.rates import plots  # noqa: F401

            return [
                rate_statistics(
                    name, result.arrays, result.grid, labels, lambda _: task.monitor.check()
                )
                for name, result, labels in jobs
            ]

        if fields:
            self.counting.request(work, self._on_done)
        self.changed.emit()

    def _on_done(self, statistics: list[RateStatistics]) -> None:
        self.statistics = statistics
        self.changed.emit()

    def _on_failure(self, error: Exception) -> None:
        self.failed.emit(describe(error))
