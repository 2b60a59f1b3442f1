"""Labels as valid polygons with holes, a band of rows at a time.

Coordinates are (x, y), and pixel i spans i to i + 1, as in QuPath and ImageJ.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.core.rle import ROW, START, STOP, Runs, components

Polygon = list[NDArray[Any]]
"""The shell, then the holes. Each ring ends with its first vertex."""

_BAND, _TILE_WIDTH = 512, 4096
# In label pixels. A smooth outline passes at least 0.17 from any pixel's centre, so thinning it by
# less than that leaves a valid polygon that gives back the same pixels.
_TOLERANCE = 0.08


class Outlines:
    """Iterating gives each label with one polygon for each of its 4-connected pieces.

    Labels of the image's size are traced exactly, along the edges of their pixels. Coarser ones
    get smooth outlines, in the image's pixels.
    """

    def __init__(self, labels: Any, grid: Grid, progress: Progress = unwatched) -> None:
        self._labels, self._grid, self._progress = labels, grid, progress
        whole = Box.of(grid.shape)
        self._bands = [band & whole for band in whole.tiles(_BAND, max(whole.right, 1))]
        # A label's pieces may lie far apart, so only a first pass can tell when it is complete.
        self._last_band: dict[int, int] = {}
        for number, band in enumerate(self._bands):
            progress(0.3 * number / len(self._bands))
            self._last_band |= dict.fromkeys(np.unique(self._runs(band)[1]).tolist(), number)

    def __len__(self) -> int:
        return len(self._last_band)

    def __iter__(self) -> Iterator[tuple[int, list[Polygon]]]:
        runs, labels = np.empty((0, 3), np.int32), np.empty(0, np.uint32)
        for number, band in enumerate(self._bands):
            self._progress(0.3 + 0.7 * number / len(self._bands))
            new_runs, new_labels = self._runs(band)
            runs, labels = np.concatenate((runs, new_runs)), np.concatenate((labels, new_labels))
            ending = [n for n in np.unique(new_labels).tolist() if self._last_band[n] == number]
            is_complete = np.isin(labels, ending)
            if ending:
                yield from self._traced(runs[is_complete], labels[is_complete])
            runs, labels = runs[~is_complete], labels[~is_complete]

    def _runs(self, band: Box) -> tuple[Runs, NDArray[np.uint32]]:
        tiles = (cell & band for cell in band.tiles(_BAND, _TILE_WIDTH))
        found = [label_runs(self._labels[tile.slices], tile) for tile in tiles]
        return np.concatenate([runs for runs, _ in found]), np.concatenate([n for _, n in found])

    def _traced(self, runs: Runs, labels: NDArray[Any]) -> Iterator[tuple[int, list[Polygon]]]:
        order = np.lexsort((runs[:, ROW], labels))  # stable, so each row stays in order
        runs, labels = runs[order], labels[order]
        goes_on = (labels[1:] == labels[:-1]) & (runs[1:, ROW] == runs[:-1, ROW])
        runs, kept = rle.joined(runs, goes_on & (runs[1:, START] == runs[:-1, STOP]))
        names, firsts = np.unique(labels[kept], return_index=True)
        is_exact, step = self._grid.shape == self._grid.image_shape, np.array(self._grid.step[::-1])
        for label, own in zip(names.tolist(), np.split(runs, firsts[1:]), strict=True):
            corners, rings = _rings(own)
            polygons: list[Polygon] = []
            for piece, first, end in rings.tolist():
                ring = corners[first:end]
                if piece == len(polygons):
                    polygons.append([])
                polygons[piece].append(ring if is_exact else _smoothed(ring, step))
            yield label, polygons


def rings_round(runs: Runs) -> list[NDArray[np.int32]]:
    """The shells and holes of one object, along the edges of its pixels."""
    corners, rings = _rings(runs)
    return [corners[first:end] for _, first, end in rings.tolist()]


@njit(nogil=True, cache=True)
def _links(runs: Runs, pieces: NDArray[np.int32]) -> NDArray[np.int64]:
    """The side that follows each along its ring. Run i has sides 2i, going up, and 2i + 1, down.

    Where two pixels of one piece meet only at a corner, the ring passes from one to the other. So
    no ring touches itself: the background on either side gets a ring of its own.
    """
    following = np.empty(2 * len(runs), np.int64)
    above = middle = 0
    while above < len(runs):
        end = middle
        if middle < len(runs) and (above == middle or runs[middle, ROW] == runs[above, ROW] + 1):
            while end < len(runs) and runs[end, ROW] == runs[middle, ROW]:
                end += 1
        # Between two rows, the sides pair off from left to right.
        upper, lower, waiting = 2 * above, 2 * middle, -1
        while upper < 2 * middle or lower < 2 * end:
            if upper == 2 * middle or lower == 2 * end:
                take_upper = lower == 2 * end
            else:
                a, b = runs[upper // 2, START + upper % 2], runs[lower // 2, START + lower % 2]
                joined = pieces[upper // 2] == pieces[lower // 2]
                take_upper = a < b or (a == b and joined == (upper % 2 == 0))
            side = upper if take_upper else lower
            upper, lower = upper + take_upper, lower + (not take_upper)
            if waiting < 0:
                waiting = side
                continue
            if take_upper == (side % 2 == 1):
                following[side] = waiting
            else:
                following[waiting] = side
            waiting = -1
        above, middle = middle, end
    return following


@njit(nogil=True, cache=True)
def _rings(runs: Runs) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """The corners of one object, and each ring's piece, first corner and end. Shells come first."""
    pieces = components(runs)[0]
    following = _links(runs, pieces)
    corners, rings = np.empty((6 * len(runs), 2), np.int32), np.empty((2 * len(runs), 3), np.int64)
    count = ring_count = 0
    for first in range(len(following)):
        side, begin = first, count
        while following[side] >= 0:
            then = following[side]
            x, next_x = runs[side // 2, START + side % 2], runs[then // 2, START + then % 2]
            if x != next_x:
                corners[count, 0], corners[count + 1, 0] = x, next_x
                corners[count, 1] = corners[count + 1, 1] = runs[side // 2, ROW] + side % 2
                count += 2
            following[side], side = -1, then
        if count > begin:
            corners[count] = corners[begin]
            count += 1
            rings[ring_count] = np.int64(pieces[first // 2]), begin, count
            ring_count += 1
    return corners[:count], rings[:ring_count]


@njit(nogil=True, cache=True)
def _smoothed(corners: NDArray[np.int32], step: NDArray[np.float64]) -> NDArray[np.float64]:
    """A vertex for each pixel edge, moved across the edge towards its neighbours, then thinned."""
    count = np.abs(corners[1:] - corners[:-1]).sum()
    middles, across = np.empty((count, 2)), np.empty(count, np.int64)
    edge = 0
    for i in range(len(corners) - 1):
        along = int(corners[i, 0] == corners[i + 1, 0])
        length = corners[i + 1, along] - corners[i, along]
        for unit in range(abs(length)):
            middles[edge, along] = corners[i, along] + np.sign(length) * (unit + 0.5)
            middles[edge, 1 - along], across[edge] = corners[i, 1 - along], 1 - along
            edge += 1
    points = np.concatenate((middles, middles[:1]))
    for i in range(count):
        axis = across[i]
        near = middles[i - 1, axis] + middles[(i + 1) % count, axis]
        points[i, axis] = middles[i, axis] / 2 + near / 4
    points[count] = points[0]
    return np.rint(points[_needed(points)] * step * 100) / 100


@njit(nogil=True, cache=True)
def _needed(points: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Douglas and Peucker's simplification of a closed ring."""
    needed = np.zeros(len(points), np.bool_)
    needed[0] = needed[len(points) // 2] = needed[-1] = True
    first = 0
    while first < len(points) - 1:
        last = first + 1
        while not needed[last]:
            last += 1
        dx, dy = points[last, 0] - points[first, 0], points[last, 1] - points[first, 1]
        worst, farthest = _TOLERANCE**2, -1
        for i in range(first + 1, last):
            x, y = points[i, 0] - points[first, 0], points[i, 1] - points[first, 1]
            share = min(max((x * dx + y * dy) / (dx * dx + dy * dy), 0.0), 1.0)
            squared = (x - share * dx) ** 2 + (y - share * dy) ** 2
            if squared > worst:
                worst, farthest = squared, i
        if farthest < 0:
            first = last
        else:
            needed[farthest] = True
    return needed
