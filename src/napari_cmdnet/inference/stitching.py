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
from napari_cmdnet.models.card import PostProcessing


@dataclass(frozen=True)
class Foreground:
    """Pixels above the object threshold, with their probabilities."""

    runs: Runs
    """In raster order; no two of one row touch."""
    object: NDArray[np.uint8]
    """The object probability of each pixel, packed run after run."""
    contour: NDArray[np.uint8]
    """The contour probability, likewise."""

    @classmethod
    def empty(cls) -> Self:
        """Return a foreground without any pixel."""
        return cls(np.empty((0, 3), np.int32), np.empty(0, np.uint8), np.empty(0, np.uint8))

    @classmethod
    def from_maps(cls, box: Box, maps: Maps, labelling: PostProcessing) -> Self:
        """Threshold the maps of the tile `box`."""
        mask = maps.object > _to_byte(labelling.object_threshold)
        runs = rle.from_mask(mask, box.top, box.left)
        begins = rle.positions(runs, box)
        counts = rle.lengths(runs)
        return cls(
            runs=runs,
            object=rle.take(maps.object.ravel(), begins, counts),
            contour=rle.take(maps.contour.ravel(), begins, counts),
        )

    def is_core(self, labelling: PostProcessing) -> NDArray[np.bool_]:
        """Return whether each pixel is sure enough to seed an object, packed."""
        is_object = self.object > _to_byte(labelling.core_threshold)
        return is_object & (self.contour <= _to_byte(labelling.contour_threshold))

    def select(self, which: NDArray[np.bool_] | NDArray[np.intp]) -> "Foreground":
        """Return some of the runs with their values, chosen by a mask or by indices."""
        runs = self.runs[which]
        begins = rle.offsets(self.runs)[:-1][which]
        counts = rle.lengths(runs)
        return Foreground(
            runs=runs,
            object=rle.take(self.object, begins, counts),
            contour=rle.take(self.contour, begins, counts),
        )

    def union(self, other: "Foreground") -> "Foreground":
        """Return the pixels of two foregrounds that have none in common."""
        if not len(self.runs):
            return other
        if not len(other.runs):
            return self
        merged = Foreground(
            runs=np.concatenate((self.runs, other.runs)),
            object=np.concatenate((self.object, other.object)),
            contour=np.concatenate((self.contour, other.contour)),
        )
        raster_keys = merged.runs[:, ROW].astype(np.int64) << 32 | merged.runs[:, START]
        merged = merged.select(np.argsort(raster_keys, kind="stable"))
        runs, _ = rle.join_runs(merged.runs, rle.touches_next(merged.runs))
        return Foreground(runs, merged.object, merged.contour)


def _to_byte(probability: float) -> int:
    """Return the greatest stored value that is not above `probability`."""
    return int(probability * CERTAIN + 1e-6)


class Stitcher:
    """A buffer that joins the foreground of tiles into whole connected components.

    Tiles may come in any order and any shape, as long as they do not overlap.

    Attributes:
        unfinished: The components that border a cell whose tile may still come.
    """

    def __init__(self, area: Area) -> None:
        self._area = area
        self._pending = area.allowed.copy()
        self.unfinished = Foreground.empty()

    def add(self, box: Box, foreground: Foreground) -> Foreground:
        """Take one tile's foreground, and return the components that are now whole."""
        self._pending[box.coarser(CELL).slices] = False
        known = self.unfinished.union(foreground)
        at_border = _borders_pending(known.runs, self._pending, None)
        must_wait = _spread_over_components(known.runs, at_border)
        if not must_wait.any():
            self.unfinished = Foreground.empty()
            return known
        self.unfinished = known.select(must_wait)
        return known.select(~must_wait)

    def awaited_cells(self, runs: Runs) -> Cells:
        """Return the cells into which those components of `runs` that touch the area may go on."""
        if self._area.touches:
            runs = runs[_spread_over_components(runs, self._area.touches(runs))]
        cells = np.zeros_like(self._pending)
        _borders_pending(runs, self._pending, cells)
        return cells


def _spread_over_components(runs: Runs, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark every run of each connected component that has a marked run."""
    labels, count = rle.components(runs)
    spread: NDArray[np.bool_] = (np.bincount(labels, marked, count) > 0)[labels]
    return spread


@njit(nogil=True, cache=True)
def _borders_pending(runs: Runs, pending: Cells, reached: Cells | None) -> NDArray[np.bool_]:
    """Return which runs lie next to a pending cell, and mark those cells in `reached`."""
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
