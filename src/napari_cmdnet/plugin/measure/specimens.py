"""A Labels layer as something to measure, and the image that it lies on."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Labels

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.plugin.common.export_panel import Measurer
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.origins import image_under
from napari_cmdnet.plugin.model.regions import NamedRegions, pixel_size_source
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace

if TYPE_CHECKING:
    from napari_cmdnet.measurement.object_rows import ByLabel
    from napari_cmdnet.measurement.specimen import Specimen
    from napari_cmdnet.plugin.measure.live import Shown


def description_of(workspace: Workspace, frame: Frame, session: Session | None) -> dict[str, Any]:
    """The fields of a `Specimen` that the user can change without an edit."""
    image, fields = image_under(workspace, frame, session), dict[str, Any]()
    if image:
        fields["regions"] = NamedRegions.of(workspace).on(image)
    if image and (size := image.pixel_size()[0]):
        fields |= {"pixel_size": size, "pixel_size_source": pixel_size_source(image)}
    elif not (session and session.corrections.provenance):
        layer, plane = frame.layer, [frame.axes.index(letter) for letter in "YX"]
        sizes, units = abs(layer.scale[plane]).tolist(), [str(layer.units[a]) for a in plane]
        fields |= {"pixel_size": pixel_sizes.stated(sizes, units), "pixel_size_source": "layer"}
    return fields


def plane_of(frame: Frame) -> Any:
    """A copy of a plane in memory, or a lazy view of one that is not."""
    layer = frame.layer
    if planes.is_in_memory(layer):
        return layer.data[planes.key_of(frame)].copy()
    data = layer.data[0] if layer.multiscale else layer.data

    def read(box: Box) -> Any:
        return data[planes.key_of(frame, *box.slices)]

    return Computed(planes.shape_of(frame), data.dtype, read)


def specimen_reader(
    workspace: Workspace, frame: Frame, session: Session | None
) -> "Callable[[], Specimen]":
    """Takes what it needs from the layers now, and returns the slow part, for a worker."""
    output, image = workspace.output_of(frame.layer), image_under(workspace, frame, session)
    result, name = output.result if output else None, str(frame.layer.name)
    if output and result is None:
        raise InputError("This segmentation is unfinished. It is measured once it is done.")
    state = session.corrections.snapshot() if session else None
    source = session.corrections.source if session else None
    labels: Any = None if state else plane_of(frame)
    if image and not session:
        source = image.image().plane(image.frame(workspace.viewer).index or ())

    def read() -> "Specimen":
        from napari_cmdnet.measurement.specimen import Specimen

        if state:
            return Specimen.of_state(state, source)
        if result:
            found = Specimen.of_result(result)
            own = next((one for one in found if one.plane == frame.index), found[0])
            return own if labels.shape != own.image_shape else replace(own, levels=[labels])
        return Specimen(name, [labels], labels.shape, plane=frame.index or (), source=source)

    return read


def measurer_of(workspace: Workspace, layer: Labels, shown: "Shown | None") -> Measurer:
    """Of every plane of the layer. `shown` is used if it is all there is to measure."""
    frame = planes.plane_on_show(workspace, layer)
    sides = layer.level_shapes[0][[axis == "Z" for axis in frame.axes]].tolist()
    frames = [replace(frame, index=index) for index in np.ndindex(*sides)]
    if shown and frames == [shown.frame]:
        return lambda monitor: shown.rows.by_label()
    sessions = {session.frame: session for session in Sessions.of(workspace).all}
    readers = [
        (
            specimen_reader(workspace, f, sessions.get(f)),
            description_of(workspace, f, sessions.get(f)),
        )
        for f in frames
    ]

    def measure(monitor: Monitor) -> "ByLabel":
        from napari_cmdnet.measurement.measurement import Measurement
        from napari_cmdnet.measurement.object_rows import ObjectRows, by_label_of_planes

        values = []
        for index, (read, description) in enumerate(readers):
            part = monitor.part(index / len(readers), 1 / len(readers))
            measured = Measurement.of(replace(read(), **description), part)
            values.append(ObjectRows(measured).by_label())
        return by_label_of_planes(values)

    return measure
