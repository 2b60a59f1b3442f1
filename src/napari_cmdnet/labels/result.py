"""The arrays of one segmentation, all on the model's grid."""

import copy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import CHUNK, ChunkedArray, Pyramid
from napari_cmdnet.core.geometry import Box, Shape

CERTAIN = 255
"""The byte that stands for a probability of 1."""


class Maps(NamedTuple):
    """The network's output for one box. Probabilities run from 0 to `CERTAIN`."""

    object: NDArray[np.uint8]
    contour: NDArray[np.uint8]
    rate: NDArray[np.float32] | None
    """Tap spacing in image pixels, one value per `rate_stride` grid pixels."""


class ResultArrays:
    """The labels, probabilities and rate field of one plane, in memory.

    Each is a pyramid. Here it has one level, and in `ZarrResult` as many as a viewer needs.

    Args:
        shape: Of the model's grid.
        rate_stride: Grid pixels per value of the rate field, or None if there is no such field.
        sparse: Hold only the chunks that are written, and not each plane whole.
    """

    def __init__(self, shape: Shape, rate_stride: int | None, sparse: bool = False) -> None:
        self.shape = shape
        self.rate_stride = rate_stride
        self.sparse = sparse
        self.done: list[Box] = []
        """The boxes whose maps have been written."""
        self.labels = self._pyramid("labels", shape, np.uint32)
        self.object = self._pyramid("object", shape, np.uint8)
        self.contour = self._pyramid("contour", shape, np.uint8)
        self.rate: Pyramid | None = None
        if rate_stride:
            rate_shape = Box.from_shape(shape).coarser(rate_stride).shape
            self.rate = self._pyramid("rate", rate_shape, np.float32)

    def _pyramid(self, name: str, shape: Shape, dtype: DTypeLike) -> Pyramid:
        """Make the storage for the array of this name."""
        return [ChunkedArray(shape, dtype, CHUNK if self.sparse else shape)]

    def write_maps(self, box: Box, maps: Maps) -> None:
        """Store the maps of a box of grid pixels, and add the box to `done`."""
        arrays.write(self.object, box, maps.object)
        arrays.write(self.contour, box, maps.contour)
        if self.rate and self.rate_stride and maps.rate is not None:
            arrays.write(self.rate, box.coarser(self.rate_stride), maps.rate)
        self.done.append(box)

    def read_probabilities(self, box: Box) -> Maps:
        """Return the maps of a box of grid pixels, without the rate field."""
        return Maps(object=self.object[0].read(box), contour=self.contour[0].read(box), rate=None)

    def unlabelled(self) -> Self:
        """Return a result that shares these maps, and has new and empty labels."""
        result = copy.copy(self)
        result.labels = self._pyramid("labels", self.shape, np.uint32)
        return result
