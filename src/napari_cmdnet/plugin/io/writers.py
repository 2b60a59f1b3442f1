"""Export a Labels layer: its labels with every correction, in the pixels of its image."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import napari
import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ComputedArray, Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats.exports import as_export, export_labels, for_writing
from napari_cmdnet.labels.export_record import LabelExport
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace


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
    bindings = Sessions.of(workspace).bindings(layer)
    first = bindings[0]
    if first.is_unfinished:
        raise InputError("This segmentation is unfinished. Let it finish, then export it.")
    if OUTPUT in layer.metadata and not (first.has_record or first.session or first.nearest_image):
        raise InputError(f"{layer.name} is only a view of part of the image. Segment it first.")
    for binding in bindings:
        binding.collect()
    snapshots = [binding.snapshot(any_resolution=True) for binding in bindings]
    if len(snapshots) == 1:
        return lambda: as_export(snapshots[0])
    stack_shape = planes.stack_shape_of(first.frame)
    in_memory = [replace(plane, is_slide=False) for plane in snapshots]  # as a stack is written
    return lambda: LabelExport([for_writing(plane) for plane in in_memory], stack_shape)


def _data_export(data: Sliceable) -> LabelExport:
    """Describe the data of a layer that is in no viewer. A stack of one becomes that plane."""
    *stack_shape, height, width = data.shape
    if any(side > 1 for side in stack_shape):
        return as_export(np.asarray(data))
    first = (0,) * len(stack_shape)
    if isinstance(data, np.ndarray):
        return as_export(data[first])

    def read(box: Box) -> NDArray[np.uint32]:
        return checked_labels(np.asarray(data[(*first, *box.slices)]), "The layer")

    return as_export(LabelPlane.from_array(ComputedArray((height, width), np.uint32, read)))
