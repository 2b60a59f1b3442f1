"""Lay layers that were read from files on their image, and keep them there when it moves.

Files may be read on a worker, which cannot see the viewer. So a layer only notes which image it
was made for, and is placed once both are in the viewer, whichever is opened first.
"""

import weakref
from typing import NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from napari.utils.events import Event
from numpy.typing import NDArray

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.plugin.model.image_layers import (
    RECORDED_PIXEL_SIZE,
    ImageInput,
    list_inputs,
)
from napari_cmdnet.plugin.model.result_layers import LayerData, apply_style
from napari_cmdnet.plugin.model.transform import Frame, transform_events

MADE_FOR = "cmdnet_made_for"
"""The key of a `MadeFor` in the metadata of a layer that has not found its image yet."""

# napari holds its callbacks weakly. This keeps each follower for as long as its labels exist.
_followers: "weakref.WeakKeyDictionary[Layer, _Follower]" = weakref.WeakKeyDictionary()


class MadeFor(NamedTuple):
    """What a file of labels records of its image."""

    shape: Shape
    pixel_size: PixelSize | None
    identity: str | None
    step: tuple[float, float] = (1, 1)
    """Image pixels per pixel of the layer."""


def add_layers(viewer: ViewerModel, layers: list[LayerData]) -> None:
    """Add the layers that a reader described, each placed on its image and styled."""
    for description in layers:
        layer = Layer.create(*description)
        _place_before_adding(viewer, layer)
        viewer.add_layer(layer)
        apply_style(layer)


def place_waiting_layers(viewer: ViewerModel, inputs: list[ImageInput]) -> bool:
    """Place each waiting layer whose image is among `inputs`, which are in order of preference.

    Returns:
        Whether that gave an image its pixel size.
    """
    is_calibrated = False
    waiting = [layer for layer in viewer.layers if MADE_FOR in layer.metadata]
    for layer in waiting:
        made_for = layer.metadata[MADE_FOR]
        if image := _find_image(viewer, layer, inputs):
            del layer.metadata[MADE_FOR]
            frame = image.frame(viewer, all_planes=layer.ndim > 2)
            frame.place(layer, made_for.step)
            if isinstance(layer, Labels):
                follow_image(frame, layer)
            is_calibrated |= lend_pixel_size(image, made_for)
    return is_calibrated


def _place_before_adding(viewer: ViewerModel, layer: Layer) -> None:
    """Give a waiting layer its image's place and units, or napari would warn that they differ."""
    if MADE_FOR not in layer.metadata:
        return
    if image := _find_image(viewer, layer, list_inputs(viewer)):
        frame = image.frame(viewer, all_planes=layer.ndim > 2)
        frame.place(layer, layer.metadata[MADE_FOR].step)


def fits(viewer: ViewerModel, image: ImageInput, shape: Shape, ndim: int) -> bool:
    """Return whether a layer of `ndim` dimensions, made for this shape, can lie on `image`."""
    frame = image.frame(viewer, all_planes=ndim > 2)
    return image.plane_shape == tuple(shape) and len(frame.transform()["scale"]) == ndim


def lend_pixel_size(image: ImageInput, made_for: MadeFor) -> bool:
    """Give an image that has no pixel size the one at which it was segmented.

    Returns:
        Whether the image was given a size.
    """
    if not made_for.pixel_size or image.pixel_size()[0] or not _may_be_source(image, made_for):
        return False
    image.layer.metadata[RECORDED_PIXEL_SIZE] = made_for.pixel_size
    return True


def covers(labels: Layer, image: ImageInput) -> bool:
    """Return whether the corners of labels and image meet, to within one pixel of the labels."""
    image_corners = _world_corners(image.layer, [image.axes.index(letter) for letter in "YX"])
    gaps = np.abs(image_corners - _world_corners(labels, [-2, -1]))
    return bool((gaps < np.abs(labels.scale[-2:])).all())


def follow_image(image: Frame, labels: Layer) -> None:
    """Move the labels whenever the image's layer moves, as a Segment output does."""
    _followers[labels] = _Follower(image, labels)


def _find_image(viewer: ViewerModel, layer: Layer, inputs: list[ImageInput]) -> ImageInput | None:
    made_for = layer.metadata[MADE_FOR]
    fitting = [image for image in inputs if fits(viewer, image, made_for.shape, layer.ndim)]
    if len(set(fitting)) > 1:  # only then, because it reads their pixels
        fitting.sort(key=lambda image: not _may_be_source(image, made_for))
    return fitting[0] if fitting else None


def _may_be_source(image: ImageInput, made_for: MadeFor) -> bool:
    """Return whether the image has the recorded identity, or none is recorded.

    The shape is not enough: another image of that shape may have another magnification.
    """
    if made_for.identity is None:
        return True
    try:
        pixels = image.image()
        identities = (plane.identity for plane in pixels.planes())
        return made_for.identity in identities or made_for.identity == pixels.identity
    except CmdnetError:  # such as an image of five channels, of which one was segmented
        return False


def _world_corners(layer: Layer, plane_dims: list[int]) -> NDArray[np.float64]:
    """Return the outer corners of the first and the last pixel, as two rows."""
    points = np.zeros((2, layer.ndim))
    points[:, plane_dims] = np.outer((0, 1), layer.level_shapes[0][plane_dims]) - 0.5
    return np.array([layer.data_to_world(point) for point in points])[:, plane_dims]


class _Follower:
    """A listener that moves labels with their image, and keeps neither layer alive."""

    def __init__(self, image: Frame, labels: Layer) -> None:
        self._image = weakref.ref(image.layer)
        self._labels = weakref.ref(labels)
        self._axes = image.axes
        self._index = image.index
        for event in transform_events(image.layer):
            event.connect(self._follow)

    def _follow(self, event: Event) -> None:
        image = self._image()
        labels = self._labels()
        if image is None or labels is None or image.ndim != len(self._axes):
            return
        # Counted from the end, since the labels may lack the image's leading dimensions.
        plane_dims = [self._axes.index(letter) - image.ndim for letter in "YX"]
        rows, columns = image.level_shapes[0][plane_dims] / labels.level_shapes[0][plane_dims]
        Frame(image, self._axes, self._index).place(labels, step=(rows, columns))
