"""What a Labels layer was made from, and which image lies under it."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.segmentation import StackSegmentation, open_result
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import Input
from napari_cmdnet.plugin.model.outputs import Output
from napari_cmdnet.plugin.model.overlying import covers
from napari_cmdnet.plugin.model.result_layers import RESULT_PATH
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.project.predictions import Prediction

_SEE_THROUGH = ("additive", "minimum", "multiplicative")

CLASSES = "cmdnet_classes"
"""In a layer's metadata: the class with which each label was imported."""


def image_under(workspace: Workspace, frame: Frame, session: Session | None) -> Input | None:
    """Return the open image that these labels belong to, if there is one."""
    if output := workspace.output_of(frame.layer):
        return output.input
    shape = session.corrections.subject.shape if session else planes.shape_of(frame)
    fitting = [
        entry
        for entry in filter(None, (workspace.input, *workspace.inputs))
        if tuple(entry.layer.level_shapes[0][[entry.axes.index(a) for a in "YX"]]) == shape
    ]
    source = session.corrections.source if session else None
    if source is None:  # a result that is open beside some other image of its size is not on it
        return None if session and session.corrections.provenance else next(iter(fitting), None)
    return next((entry for entry in fitting if _shows(entry, source)), None)


def _shows(entry: Input, source: ImageSource) -> bool:
    try:
        return len(entry.layers) > 1 or entry.image().levels[0] is source.levels[0].array
    except InputError:  # a layer that no model could read
        return False


def is_opaque(layer: Layer) -> bool:
    """Whether a layer hides what is below it. The channels of one picture do not."""
    return bool(layer.visible and layer.opacity == 1 and layer.blending not in _SEE_THROUGH)


def image_over(workspace: Workspace, layer: Layer, frame: Frame) -> Input | None:
    """Return an image that is seen in place of `layer`, in the part of `frame` that is in view."""
    viewer = workspace.viewer
    if viewer.canvas.grid.enabled or viewer.dims.ndisplay != 2:
        return None
    view, height = frame.view_box(viewer), viewer.layers.index(layer)
    for other in reversed(workspace.inputs):
        if layer in other.layers or not is_opaque(other.layer):
            continue
        is_in_front = viewer.layers.index(other.layer) > height or not layer.visible
        if is_in_front and (_box_of(viewer, other, frame) & view).area:
            return other
    return None


def _box_of(viewer: ViewerModel, image: Input, frame: Frame) -> Box:
    """Return the pixels of `frame` over which an image lies."""
    own = image.frame(viewer)
    edges = [(-0.5, side - 0.5) for side in planes.shape_of(own)]
    corners = np.array([own.to_world(viewer, (row, column)) for row, column in product(*edges)])
    in_frame = np.rint(frame.to_image(viewer, corners) + 0.5).astype(int)
    return Box(*in_frame.min(0).tolist(), *in_frame.max(0).tolist())


class NotInMemory(InputError):
    """Labels from elsewhere that are lazy or multiscale."""


class Origin(NamedTuple):
    prediction: Prediction
    source: ImageSource | None
    path: Path | None


def origin_reader(workspace: Workspace, frame: Frame) -> Callable[[], Origin]:
    """Takes what it needs from the layers now, and returns the slow part, for a worker."""
    layer = frame.layer
    if output := workspace.output_of(layer):
        return _of_output(output, frame)
    if path := layer.metadata.get(RESULT_PATH):
        return _of_result(Path(path), _images_under(workspace, frame))
    if not planes.is_in_memory(layer):
        raise NotInMemory(f"{layer.name} is not held in memory, so it cannot be changed in place.")
    labels, name = layer.data[planes.key_of(frame)].copy(), str(layer.name)
    source, path = next(
        (found for found in _images_under(workspace, frame) if found[0].shape == labels.shape),
        (None, None),
    )

    def read() -> Origin:
        from napari_cmdnet.editing.painting import storable

        return Origin(Prediction.of_labels(storable(labels, name)), source, path)

    return read


def _of_output(output: Output, frame: Frame) -> Callable[[], Origin]:
    result, path, source = output.result, output.input.path, output.job.source
    if result is None:
        raise InputError("This segmentation is unfinished. Let it finish, then correct it.")
    if isinstance(result, StackSegmentation):
        sides = frame.layer.level_shapes[0][[a == "Z" for a in frame.axes]]
        plane = result.planes[int(np.ravel_multi_index(frame.index or (), sides))]
        assert plane.job is not None
        source = plane.job.source
        labels = result.labels[source.index]
    elif isinstance(arrays := result.arrays, ZarrResult):
        return lambda: Origin(Prediction.of_slide(arrays), source, path)
    else:
        plane, labels = result, result.labels
    return lambda: Origin(
        Prediction.of_labels(labels, plane.provenance, plane.arrays), source, path
    )


def _of_result(path: Path, images: list[tuple[ImageSource, Path | None]]) -> Callable[[], Origin]:
    def read() -> Origin:
        arrays = open_result(path).arrays
        assert isinstance(arrays, ZarrResult)
        wanted = arrays.provenance
        own = (
            (source, file)
            for source, file in images
            if source.shape == wanted.image_shape and source.identity == wanted.image_identity
        )
        return Origin(Prediction.of_slide(arrays), *next(own, (None, None)))

    return read


def _images_under(workspace: Workspace, frame: Frame) -> list[tuple[ImageSource, Path | None]]:
    """The likeliest first: those that the labels cover, on show, and nearest below them."""
    viewer = workspace.viewer
    height = viewer.layers.index(frame.layer)

    def distance(entry: Input) -> tuple[int, ...]:
        place = viewer.layers.index(entry.layer)
        is_aside, is_hidden = not covers(frame.layer, entry), not entry.layer.visible
        return is_aside, is_hidden, -len(entry.layers), place > height, abs(place - height)

    found = []
    for entry in sorted(workspace.inputs, key=distance):
        try:
            image, index = entry.image(), entry.frame(viewer).index or ()
            sides = frame.layer.level_shapes[0].tolist()
            if tuple(sides[:-2]) == image.stack_shape:
                index = frame.index or ()
            found.append((image.plane(index), entry.path))
        except InputError:  # an image that no model could read either
            continue
    return found
