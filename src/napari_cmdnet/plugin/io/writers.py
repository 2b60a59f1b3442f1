"""What a Labels layer exports: its labels with every correction, in the pixels of its image."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import napari
import numpy as np
from napari.layers import Labels

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT, Input
from napari_cmdnet.plugin.model.origins import CLASSES
from napari_cmdnet.plugin.model.overlying import covers
from napari_cmdnet.plugin.model.result_layers import RESULT_PATH
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace

if TYPE_CHECKING:
    from napari_cmdnet.labels.label_set import LabelSet


def write_labels(path: str, data: Any, meta: dict[str, Any]) -> list[str]:
    """napari's writer. It is not told the layer, but can find it by its metadata."""
    from napari_cmdnet.formats.exports import export_labels

    viewer = napari.current_viewer()
    workspace = Workspace.of(viewer) if viewer else None
    layers = workspace.viewer.layers if workspace else ()
    layer = next((layer for layer in layers if layer.metadata is meta.get("metadata")), None)
    if workspace and layer is not None:
        labels = labels_reader(workspace, layer)()
    else:
        labels = _of_array(data[0] if meta.get("multiscale") else data)
    export_labels(labels, path)
    return [path]


def labels_reader(workspace: Workspace, layer: Labels) -> "Callable[[], LabelSet]":
    """Takes what it needs from the layers now, and returns the slow part, for a worker."""
    sessions = [s for s in Sessions.of(workspace).all if layer in s.layers and not s.is_outdated]
    for session in sessions:
        session.collect()
    states = [session.corrections.snapshot() for session in sessions]
    layer = sessions[0].layer if sessions else layer
    output, stored = workspace.output_of(layer), layer.metadata.get(RESULT_PATH)
    if output and output.result is None:
        raise InputError("This segmentation is unfinished. Let it finish, then export it.")
    if OUTPUT in layer.metadata and not (output or stored or states or _fits(workspace, layer)):
        raise InputError(f"{layer.name} is only a view of part of the image. Segment it first.")
    is_in_memory = planes.is_in_memory(layer)
    data = layer.data.copy() if is_in_memory else layer.data[0] if layer.multiscale else layer.data
    if output and is_in_memory:
        axes = planes.axes_of(workspace, layer)
        data = np.moveaxis(data, (axes.index("Y"), axes.index("X")), (-2, -1))
    under = output.input if output else _fits(workspace, layer)
    image = under.image() if under else None
    imported = {} if states else layer.metadata.get(CLASSES, {})
    result, made_by = (output.result, output.job) if output else (None, None)

    def read() -> "LabelSet":
        labels = read_pixels()
        if image and image.shape == labels.image_shape:
            # The user may have corrected the pixel size since the run.
            pixel_size = image.pixel_size or labels.pixel_size
            return replace(labels, pixel_size=pixel_size, bounds=image.bounds or labels.bounds)
        return labels

    def read_pixels() -> "LabelSet":
        from napari_cmdnet.formats.exports import label_set

        if states and states[0].is_slide:
            return label_set(states[0])
        origin = open_result(Path(stored)) if stored else result
        if origin and not is_in_memory:
            return replace(label_set(origin), classes=imported)
        labels = _of_array(data)
        if image:
            labels = replace(labels, image_shape=image.shape)
        if origin:
            known = label_set(origin)
            is_same = np.array_equal(np.squeeze(known.labels), np.squeeze(labels.labels))
            labels = replace(known, labels=labels.labels, corrected=not is_same)
            labels = replace(labels, provenance=made_by.provenance) if made_by else labels
        glands = {label: gland for state in states for label, gland in state.glands.items()}
        classes = {label: gland.category for label, gland in glands.items() if gland.category}
        return replace(
            labels, classes=classes or imported, corrected=labels.corrected or bool(glands)
        )

    return read


def _of_array(data: Any) -> "LabelSet":
    """A lazy plane stays lazy, and a stack of one plane becomes that plane."""
    from napari_cmdnet.core.tiles import checked_labels
    from napari_cmdnet.formats.exports import label_set
    from napari_cmdnet.labels.label_set import LabelSet

    first, shape = (0,) * (len(data.shape) - 2), tuple(data.shape[-2:])
    if any(side > 1 for side in data.shape[:-2]):
        return label_set(data)
    if isinstance(data, np.ndarray):
        return label_set(data[first])

    def read(box: Box) -> Any:
        return checked_labels(np.asarray(data[(*first, *box.slices)]), "The layer")

    return LabelSet(Computed(shape, np.uint32, read), shape, corrected=True)


def _fits(workspace: Workspace, layer: Labels) -> Input | None:
    """The image that the labels cover or, failing that, one of their size."""
    entries = list(filter(None, (workspace.input, *workspace.inputs)))
    shape = tuple(layer.level_shapes[0][-2:])
    alike = (e for e in entries if planes.shape_of(Frame(e.layer, e.axes)) == shape)
    return next((entry for entry in entries if covers(layer, entry)), None) or next(alike, None)
