"""The arrays of one segmentation, all on the model's grid."""

import copy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import CHUNK, ChunkedArray, Pyramid
from napari_cmdnet.core.geometry import Box, Shape

CERTAIN = 255
"""Probabilities are kept as bytes, and this is 1."""


class Maps(NamedTuple):
    """What the network says of one box."""

    object: NDArray[np.uint8]
    contour: NDArray[np.uint8]
    rate: NDArray[np.float32] | None
    """Tap spacing in image pixels, one value per `rate_stride` grid pixels."""


class ResultArrays:
    """In memory: each plane whole or, if `sparse`, only the chunks that are written."""

    def __init__(self, shape: Shape, rate_stride: int | None, sparse: bool = False) -> None:
        self.shape = shape
        self.rate_stride = rate_stride
        self.sparse = sparse
        self.done: list[Box] = []
        """The boxes that have their maps."""
        self.labels = self._pyramid("labels", shape, np.uint32)
        self.object = self._pyramid("object", shape, np.uint8)
        self.contour = self._pyramid("contour", shape, np.uint8)
        self.rate = (
            self._pyramid("rate", Box.of(shape).coarser(rate_stride).shape, np.float32)
            if rate_stride
            else None
        )

    def _pyramid(self, name: str, shape: Shape, dtype: DTypeLike) -> Pyramid:
        return [ChunkedArray(shape, dtype, CHUNK if self.sparse else shape)]

    def write_maps(self, box: Box, maps: Maps) -> None:
        arrays.write(self.object, box, maps.object)
        arrays.write(self.contour, box, maps.contour)
        if self.rate and self.rate_stride and maps.rate is not None:
            arrays.write(self.rate, box.coarser(self.rate_stride), maps.rate)
        self.done.append(box)

    def read_probabilities(self, box: Box) -> Maps:
        return Maps(self.object[0].read(box), self.contour[0].read(box), None)

    def unlabelled(self) -> Self:
        """The same maps, shared, with new and empty labels."""
        twin = copy.copy(self)
        twin.labels = self._pyramid("labels", self.shape, np.uint32)
        return twin
