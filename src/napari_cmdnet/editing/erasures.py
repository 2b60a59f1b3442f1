"""The pixels that the user has made background, which outlive a run on another grid."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import regions
from napari_cmdnet.editing.overlay import paint


class Erasure(NamedTuple):
    shape: Shape
    """Of the labels in which it was made."""
    box: Box
    runs: Runs


class Erasures:
    """In the order in which they were made."""

    def __init__(self) -> None:
        self._all: list[Erasure] = []
        self._boxes: dict[Shape, NDArray[np.int64]] = {}
        """Of the first so many, in labels of each shape: a row for each of the four edges."""

    def __len__(self) -> int:
        return len(self._all)

    def add(self, shape: Shape, runs: Runs) -> None:
        self._all += [Erasure(shape, rle.bounds(part), part) for part in rle.clusters(runs)]

    def keep_first(self, count: int) -> None:
        del self._all[count:]
        self._boxes = {shape: boxes[:, :count] for shape, boxes in self._boxes.items()}

    def copy(self) -> "Erasures":
        twin = Erasures()
        twin._all, twin._boxes = self._all.copy(), self._boxes.copy()
        return twin

    def boxes(self, shape: Shape) -> list[Box]:
        return list(map(Box._make, self._edges(shape).T.tolist()))

    def mask(self, shape: Shape, box: Box) -> NDArray[np.bool_]:
        """Of `box`, in labels of `shape`."""
        edges, erased = self._edges(shape), np.zeros(box.shape, np.uint32)
        top, left, bottom, right = edges
        near = np.flatnonzero(
            (top < box.bottom) & (left < box.right) & (bottom > box.top) & (right > box.left)
        )
        for number in near.tolist():
            own, _, runs = self._all[number]
            if own == shape:
                paint(erased, box, runs, np.ones(len(runs), np.uint32))
            elif (part := Box(*edges[:, number].tolist()) & box).area:
                erased[part.within(box)] |= regions.resampled(
                    partial(_ones, runs), own, shape, part
                )
        return erased > 0

    def _edges(self, shape: Shape) -> NDArray[np.int64]:
        edges = self._boxes.get(shape, np.empty((4, 0), np.int64))
        if new := [regions.rescaled(e.box, e.shape, shape) for e in self._all[edges.shape[1] :]]:
            edges = self._boxes[shape] = np.ascontiguousarray(np.hstack((edges, np.transpose(new))))
        return edges


def _ones(runs: Runs, box: Box) -> NDArray[np.uint32]:
    values = np.zeros(box.shape, np.uint32)
    paint(values, box, runs, np.ones(len(runs), np.uint32))
    return values
