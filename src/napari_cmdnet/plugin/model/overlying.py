"""Test whether a Labels layer lies on an image, and keep it there when the image moves."""

import weakref

import numpy as np
from napari.layers import Layer
from napari.utils.events import Event
from numpy.typing import NDArray

from napari_cmdnet.plugin.model.image_layers import ImageInput
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame

# napari holds its callbacks weakly. This keeps each follower for as long as its labels exist.
_followers: "weakref.WeakKeyDictionary[Layer, _Follower]" = weakref.WeakKeyDictionary()


def covers(labels: Layer, image: ImageInput) -> bool:
    """Return whether the corners of labels and image meet, to within one pixel of the labels."""
    image_corners = _world_corners(image.layer, [image.axes.index(letter) for letter in "YX"])
    gaps = np.abs(image_corners - _world_corners(labels, [-2, -1]))
    return bool((gaps < np.abs(labels.scale[-2:])).all())


def follow_image(image: Frame, labels: Layer) -> None:
    """Move the labels whenever the image's layer moves, as a Segment output does."""
    _followers[labels] = _Follower(image, labels)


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
        for name in TRANSFORM_EVENTS:
            getattr(image.layer.events, name).connect(self._follow)

    def _follow(self, event: Event) -> None:
        image = self._image()
        labels = self._labels()
        if image is None or labels is None or image.ndim != len(self._axes):
            return
        # Counted from the end, since the labels may lack the image's leading dimensions.
        plane_dims = [self._axes.index(letter) - image.ndim for letter in "YX"]
        rows, columns = image.level_shapes[0][plane_dims] / labels.level_shapes[0][plane_dims]
        Frame(image, self._axes, self._index).place(labels, step=(rows, columns))
