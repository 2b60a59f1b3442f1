"""Collect the foreground of tiles as runs, and hold each component back until it is whole."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, Runs
from napari_cmdnet.inference.tiling import CELL, Area, Cells
from napari_cmdnet.labels.result import CERTAIN, Maps
from napari_cmdnet.models.card import Labelling


@dataclass(frozen=True)
class Foreground:
    runs: Runs
    """In raster order; no two of one row touch."""
    object: NDArray[np.uint8]
    contour: NDArray[np.uint8]
    """Packed probabilities."""

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty((0, 3), np.int32), np.empty(0, np.uint8), np.empty(0, np.uint8))

    @classmethod
    def of(cls, box: Box, maps: Maps, labelling: Labelling) -> Self:
        runs = rle.of_mask(maps.object > _byte(labelling.object_threshold), box.top, box.left)
        where = rle.positions(runs, box), rle.lengths(runs)
        return cls(runs, *(rle.take(plane.ravel(), *where) for plane in maps[:2]))

    def core(self, labelling: Labelling) -> NDArray[np.bool_]:
        """Packed: whether a pixel is sure enough to seed an object."""
        is_object = self.object > _byte(labelling.core_threshold)
        return is_object & (self.contour <= _byte(labelling.contour_threshold))

    def select(self, which: NDArray[np.bool_] | NDArray[np.intp]) -> "Foreground":
        """Some of the runs, by mask or by index."""
        runs = self.runs[which]
        where = rle.offsets(self.runs)[:-1][which], rle.lengths(runs)
        return Foreground(runs, rle.take(self.object, *where), rle.take(self.contour, *where))

    def union(self, other: "Foreground") -> "Foreground":
        """Of two that share no pixel."""
        if not len(self.runs) or not len(other.runs):
            return self if len(self.runs) else other
        both = Foreground(
            np.concatenate((self.runs, other.runs)),
            np.concatenate((self.object, other.object)),
            np.concatenate((self.contour, other.contour)),
        )
        order = both.runs[:, ROW].astype(np.int64) << 32 | both.runs[:, START]
        both = both.select(np.argsort(order, kind="stable"))
        runs, _ = rle.joined(both.runs, rle.touch_next(both.runs))
        return Foreground(runs, both.object, both.contour)


def _byte(probability: float) -> int:
    """The greatest stored value that is not above `probability`."""
    return int(probability * CERTAIN + 1e-6)


class Stitcher:
    """Tiles may come in any order and any shape, as long as they do not overlap."""

    def __init__(self, area: Area) -> None:
        self._area = area
        self._pending = area.allowed.copy()
        self._open = Foreground.empty()

    def add(self, box: Box, foreground: Foreground) -> Foreground:
        """Take one tile's foreground, and give the components that are now whole."""
        self._pending[box.coarser(CELL).slices] = False
        known = self._open.union(foreground)
        waits = _whole_components(known.runs, _bordering(known.runs, self._pending, None))
        if not waits.any():
            self._open = Foreground.empty()
            return known
        self._open = known.select(waits)
        return known.select(~waits)

    def awaited(self) -> Cells:
        """The cells into which the components that matter may continue."""
        runs = self._open.runs
        if self._area.touches:
            runs = runs[_whole_components(runs, self._area.touches(runs))]
        cells = np.zeros_like(self._pending)
        _bordering(runs, self._pending, cells)
        return cells

    def rest(self) -> Foreground:
        return self._open


def _whole_components(runs: Runs, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    names, count = rle.components(runs)
    spread: NDArray[np.bool_] = (np.bincount(names, marked, count) > 0)[names]
    return spread


@njit(nogil=True, cache=True)
def _bordering(runs: Runs, pending: Cells, reached: Cells | None) -> NDArray[np.bool_]:
    """Which runs lie next to a pending cell. Those cells are marked in `reached`."""
    borders = np.zeros(len(runs), np.bool_)
    rows, columns = pending.shape
    for run in range(len(runs)):
        row, start, stop = runs[run]
        for y in range(max(row - 1, 0) // CELL, min((row + 1) // CELL + 1, rows)):
            for x in range(max(start - 1, 0) // CELL, min(stop // CELL + 1, columns)):
                if pending[y, x]:
                    borders[run] = True
                    if reached is not None:
                        reached[y, x] = True
    return borders
