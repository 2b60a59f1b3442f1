"""Which image a Labels layer lies on, and keeping it there."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from napari.layers import Layer

from napari_cmdnet.plugin.model.image_layers import Input
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame

_followers: "weakref.WeakKeyDictionary[Layer, _Follower]" = weakref.WeakKeyDictionary()


def covers(labels: Layer, image: Input) -> bool:
    """Whether their corners meet, to within one pixel of the labels."""

    def corners(layer: Layer, plane: list[int]) -> Any:
        points = np.zeros((2, layer.ndim))
        points[:, plane] = np.outer((0, 1), layer.level_shapes[0][plane]) - 0.5
        return np.array([layer.data_to_world(point) for point in points])[:, plane]

    theirs = corners(image.layer, [image.axes.index(letter) for letter in "YX"])
    return bool((np.abs(theirs - corners(labels, [-2, -1])) < np.abs(labels.scale[-2:])).all())


def keep_on(image: Frame, labels: Layer) -> None:
    """Move the labels whenever the image's layer moves, as a Segment output does."""
    _followers[labels] = _Follower(image, labels)


class _Follower:
    """napari holds its callbacks weakly, so it lasts as long as the labels do."""

    def __init__(self, image: Frame, labels: Layer) -> None:
        self._image: Callable[[], Any] = weakref.ref(image.layer)
        self._labels, self._axes, self._index = weakref.ref(labels), image.axes, image.index
        for name in TRANSFORM_EVENTS:
            getattr(image.layer.events, name).connect(self._follow)

    def _follow(self, event: object) -> None:
        image, labels = self._image(), self._labels()
        if labels is None or image.ndim != len(self._axes):
            return
        plane = [self._axes.index(letter) - image.ndim for letter in "YX"]
        rows, columns = image.level_shapes[0][plane] / labels.level_shapes[0][plane]
        Frame(image, self._axes, self._index).place(labels, (rows, columns))
