"""Hold back the foreground that reaches the edge of what is known, until its component is whole."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box
from napari_cmdnet.inference.foreground import Foreground
from napari_cmdnet.inference.tiling import CELL, Area, Cells
from napari_cmdnet.runs import Runs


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
