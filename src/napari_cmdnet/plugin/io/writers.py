"""Export a Labels layer: its labels with every correction, in the pixels of its image."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import napari
import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ComputedArray, Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats.exports import as_export, export_labels
from napari_cmdnet.images.image import Image
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.labels.export_record import LabelExport
from napari_cmdnet.labels.plane import HasLabelPlanes, LabelPlane
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT, ImageInput
from napari_cmdnet.plugin.model.origins import CLASSES
from napari_cmdnet.plugin.model.overlying import covers
from napari_cmdnet.plugin.model.result_layers import RESULT_PATH
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace

if TYPE_CHECKING:
    from napari_cmdnet.editing.state import CorrectionState


def write_labels(path: str, data: Any, meta: Mapping[str, object]) -> list[str]:
    """Save a Labels layer for napari's File menu, and return the paths written.

    napari does not say which layer it is, so the layer is found by its metadata.
    """
    viewer = napari.current_viewer()
    workspace = Workspace.of(viewer) if viewer else None
    layers = workspace.viewer.layers if workspace else ()
    layer = next((layer for layer in layers if layer.metadata is meta.get("metadata")), None)
    if workspace and layer is not None:
        read = prepare_export(workspace, layer)
        labels = read()
    else:
        labels = _data_export(data[0] if meta.get("multiscale") else data)
    export_labels(labels, path)
    return [path]


def prepare_export(workspace: Workspace, layer: Labels) -> Callable[[], LabelExport]:
    """Take what an export needs from the layers now, and return the slow part, for a worker."""
    sessions = [
        session
        for session in Sessions.of(workspace).all
        if layer in session.layers and not session.is_outdated
    ]
    for session in sessions:
        session.collect()
    states = [session.corrections.snapshot() for session in sessions]
    if sessions:
        layer = sessions[0].layer  # and not the editable window onto a slide
    output = workspace.output_of(layer)
    result_path = layer.metadata.get(RESULT_PATH)
    if output and output.result is None:
        raise InputError("This segmentation is unfinished. Let it finish, then export it.")
    under = output.input if output else _image_under(workspace, layer)
    if OUTPUT in layer.metadata and not (output or result_path or states or under):
        raise InputError(f"{layer.name} is only a view of part of the image. Segment it first.")

    is_in_memory = planes.is_in_memory(layer)
    data = layer.data[0] if layer.multiscale else layer.data
    if is_in_memory:
        data = data.copy()
        if output:
            axes = planes.label_axes(workspace, layer)
            data = np.moveaxis(data, (axes.index("Y"), axes.index("X")), (-2, -1))
    snapshot = _LayerSnapshot(
        data=data,
        is_in_memory=is_in_memory,
        image=under.image() if under else None,
        states=states,
        imported_classes={} if states else layer.metadata.get(CLASSES, {}),
        result_path=result_path,
        result=output.result if output else None,
        job=output.job if output else None,
    )
    return snapshot.export


@dataclass(frozen=True, eq=False)
class _LayerSnapshot:
    """What is known about a Labels layer at one moment, safe to read on a worker."""

    data: Sliceable
    """A copy of the layer's labels or, if they are lazy, their finest level."""
    is_in_memory: bool
    image: Image | None
    """The image that the layer lies on."""
    states: "Sequence[CorrectionState]"
    """The corrections of each plane that has any open."""
    imported_classes: Mapping[int, str]
    result_path: str | None
    """The result on disk that the layer shows."""
    result: HasLabelPlanes | None
    """The result of the run that made the layer in this viewer."""
    job: Job | None
    """That run's job."""

    def export(self) -> LabelExport:
        """Return the labels, with the pixel size and bounds that their image has now."""
        export = self._read_labels()
        image = self.image
        if not (image and image.shape == export.first.image_shape):
            return export
        # The user may have corrected the pixel size since the run.
        pixel_size = image.pixel_size or export.first.pixel_size
        source = next(image.planes())
        planes = [replace(plane, pixel_size=pixel_size, source=source) for plane in export.planes]
        return replace(export, planes=planes)

    def _read_labels(self) -> LabelExport:
        """Take the labels from a slide's corrections, a lazy result, or else the layer's data."""
        if self.states and self.states[0].is_slide:
            return as_export(self.states[0])
        result = open_result(Path(self.result_path)) if self.result_path else self.result
        if result and not self.is_in_memory:
            return as_export(replace(result.label_planes()[0], classes=self.imported_classes))
        export = _data_export(self.data)
        glands = {label: gland for state in self.states for label, gland in state.glands.items()}
        classes = {label: gland.category for label, gland in glands.items() if gland.category}
        predicted = result.label_planes() if result else []
        planes = []
        for number, plane in enumerate(export.planes):
            if predicted:
                run = predicted[number]
                is_same = not glands and np.array_equal(
                    np.asarray(run.labels), np.asarray(plane.labels)
                )
                plane = replace(run, levels=plane.levels, is_slide=False, is_as_recorded=is_same)
            elif self.image:
                plane = replace(plane, image_shape=self.image.shape)
            planes.append(replace(plane, classes=classes or self.imported_classes))
        export = replace(export, planes=planes)
        return export.with_provenance(self.job.provenance) if self.job else export


def _data_export(data: Sliceable) -> LabelExport:
    """Describe a layer's data. A lazy plane stays lazy, and a stack of one becomes that plane."""
    *stack_shape, height, width = data.shape
    if any(side > 1 for side in stack_shape):
        return as_export(np.asarray(data))
    first = (0,) * len(stack_shape)
    if isinstance(data, np.ndarray):
        return as_export(data[first])

    def read(box: Box) -> NDArray[np.uint32]:
        return checked_labels(np.asarray(data[(*first, *box.slices)]), "The layer")

    shape = (height, width)
    return as_export(LabelPlane.from_array(ComputedArray(shape, np.uint32, read)))


def _image_under(workspace: Workspace, layer: Labels) -> ImageInput | None:
    """Return the image that the labels cover or, failing that, one of their size."""
    images = [image for image in (workspace.input, *workspace.inputs) if image]
    for image in images:
        if covers(layer, image):
            return image
    shape = tuple(layer.level_shapes[0][-2:])
    for image in images:
        if planes.shape_of(Frame(image.layer, image.axes)) == shape:
            return image
    return None
