"""A Labels layer as something to measure, and its measurements.

Layers may only be read on the window's thread, and measuring is slow. So the `…_reader` and
`make_…` functions take what they need at once, and return the slow part for a worker to call.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypedDict

import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ComputedArray, Pixels, Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.plugin.common.export_panel import Measurer
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.origins import image_under
from napari_cmdnet.plugin.model.regions import NamedRegions, pixel_size_source
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace

if TYPE_CHECKING:
    from napari_cmdnet.labels.provenance import NamedRegion
    from napari_cmdnet.measurement.measurement import Measurement
    from napari_cmdnet.measurement.object_rows import ObjectRows, ValuesByLabel
    from napari_cmdnet.measurement.plane_rows import Row
    from napari_cmdnet.measurement.specimen import Specimen


@dataclass(frozen=True, eq=False)
class MeasuredLayer:
    """One plane of a Labels layer with its measurements, as the widget shows them."""

    frame: Frame
    measured: "Measurement"
    rows: "ObjectRows"
    summaries: "list[Row]"
    """The image's, then each region's."""

    @property
    def step(self) -> NDArray[np.float64]:
        """The height and width of a pixel of the layer, in image pixels."""
        return np.divide(self.measured.specimen.image_shape, planes.shape_of(self.frame))

    def object_box(self, label: int) -> Box:
        """Return an object's bounding box in the layer's pixels."""
        stats = self.measured.stats
        corners = stats.boxes[np.searchsorted(stats.labels, label)].reshape(2, 2)
        corners = corners * self.measured.specimen.grid.step / self.step
        top, left = np.floor(corners[0]).astype(int).tolist()
        bottom, right = np.ceil(corners[1]).astype(int).tolist()
        return Box(top, left, bottom, right)


class SpecimenSettings(TypedDict, total=False):
    """The fields of a `Specimen` that the user can change without an edit."""

    regions: "tuple[NamedRegion, ...]"
    pixel_size: pixel_sizes.PixelSize | None
    pixel_size_source: str


def read_settings(workspace: Workspace, frame: Frame, session: Session | None) -> SpecimenSettings:
    """Return the regions and pixel size that the viewer now has for a plane of labels.

    The image's pixel size goes first, then that of the run, and last the layer's own scale.
    """
    image = image_under(workspace, frame, session)
    settings: SpecimenSettings = {}
    if image:
        settings["regions"] = NamedRegions.of(workspace).on(image)
    size = image.pixel_size()[0] if image else None
    if image and size:
        settings["pixel_size"] = size
        settings["pixel_size_source"] = pixel_size_source(image)
    elif not (session and session.corrections.provenance):
        dimensions = [frame.axes.index(letter) for letter in "YX"]
        sizes = abs(frame.layer.scale[dimensions]).tolist()
        units = [str(frame.layer.units[dimension]) for dimension in dimensions]
        settings["pixel_size"] = pixel_sizes.from_metadata(sizes, units)
        settings["pixel_size_source"] = "layer"
    return settings


def snapshot_plane(frame: Frame) -> Sliceable:
    """Return a copy of a plane that is in memory, or a lazy view of one that is not."""
    layer = frame.layer
    if planes.is_in_memory(layer):
        return layer.data[planes.plane_key(frame)].copy()
    data = layer.data[0] if layer.multiscale else layer.data

    def read(box: Box) -> Pixels:
        return data[planes.plane_key(frame, *box.slices)]

    return ComputedArray(planes.shape_of(frame), data.dtype, read)


def specimen_reader(
    workspace: Workspace, frame: Frame, session: Session | None
) -> "Callable[[], Specimen]":
    """Return a function for a worker, which makes a specimen of the plane as it is now."""
    output = workspace.output_of(frame.layer)
    result = output.result if output else None
    if output and result is None:
        raise InputError("This segmentation is unfinished. It is measured once it is done.")
    if session:
        return _corrections_reader(session)
    name = str(frame.layer.name)
    labels = snapshot_plane(frame)
    image = image_under(workspace, frame, session)
    source = image.image().plane(image.frame(workspace.viewer).index or ()) if image else None

    def read() -> "Specimen":
        from napari_cmdnet.measurement.specimen import Specimen

        shape = Box.from_shape(labels.shape).shape
        if not result:
            plane = LabelPlane.from_array(labels, index=frame.index or ())
            return Specimen.from_plane(replace(plane, name=name, source=source))
        specimens = Specimen.from_result(result)
        specimen = next((one for one in specimens if one.index == frame.index), specimens[0])
        return replace(specimen, levels=[labels]) if shape == specimen.image_shape else specimen

    return read


def _corrections_reader(session: Session) -> "Callable[[], Specimen]":
    state = session.corrections.snapshot()
    source = session.corrections.source

    def read() -> "Specimen":
        from napari_cmdnet.measurement.specimen import Specimen

        return Specimen.from_state(state, source)

    return read


def make_measurer(workspace: Workspace, layer: Labels, shown: MeasuredLayer | None) -> Measurer:
    """Return a function for a worker, which measures every plane of a layer for an export.

    `shown` is used in place of measuring if it is all there is to measure.
    """
    displayed = planes.displayed_plane(workspace, layer)
    stack_shape = layer.level_shapes[0][[axis == "Z" for axis in displayed.axes]].tolist()
    frames = [replace(displayed, index=index) for index in np.ndindex(*stack_shape)]
    if shown and frames == [shown.frame]:
        return lambda monitor: shown.rows.values_by_label()
    sessions = {session.frame: session for session in Sessions.of(workspace).all}
    readers = []
    for frame in frames:
        read = specimen_reader(workspace, frame, sessions.get(frame))
        readers.append((read, read_settings(workspace, frame, sessions.get(frame))))

    def measure(monitor: Monitor) -> "ValuesByLabel":
        from napari_cmdnet.measurement.measurement import Measurement
        from napari_cmdnet.measurement.object_rows import ObjectRows, merge_values_by_label

        values = []
        for index, (read, settings) in enumerate(readers):
            part = monitor.part(index / len(readers), 1 / len(readers))
            measured = Measurement.from_specimen(replace(read(), **settings), part)
            values.append(ObjectRows(measured).values_by_label())
        return merge_values_by_label(values)

    return measure
