"""Sets of pixels as runs, so that work and memory follow the objects and not their surroundings.

Runs are an (n, 3) int32 array of row, first column and the column past the last. Values that
belong to the pixels are *packed*: one flat array, run after run.
"""

from math import isqrt
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box

Runs = NDArray[np.int32]
ROW, START, STOP = range(3)

Keys = NDArray[np.int64]


def lengths(runs: Runs) -> NDArray[np.int32]:
    return runs[:, STOP] - runs[:, START]


def offsets(runs: Runs) -> NDArray[np.int64]:
    """Where each run's values begin in a packed array, and last the array's length."""
    return np.concatenate(([0], np.cumsum(lengths(runs), dtype=np.int64)))


def moved(runs: Runs, rows: int, columns: int) -> Runs:
    return runs + np.array([rows, columns, columns], np.int32)


def bounds(runs: Runs) -> Box:
    (top, left, _), (bottom, _, right) = runs.min(0).tolist(), runs.max(0).tolist()
    return Box(top, left, bottom + 1, right)


def touch_next(runs: Runs) -> NDArray[np.bool_]:
    """For each run but the last, whether the next goes on where it stops."""
    return (runs[:-1, ROW] == runs[1:, ROW]) & (runs[:-1, STOP] == runs[1:, START])


def joined(runs: Runs, with_next: NDArray[np.bool_]) -> tuple[Runs, NDArray[np.bool_]]:
    """Extend each marked run to the end of the next. Also returns which runs begin a new one."""
    begins, ends = np.ones((2, len(runs)), bool)
    begins[1:] = ends[:-1] = ~with_next
    result = runs[begins]
    result[:, STOP] = runs[ends, STOP]
    return result, begins


def of_mask(mask: NDArray[np.bool_], top: int = 0, left: int = 0) -> Runs:
    height, width = mask.shape
    rows = np.zeros((height, 3), np.int32)
    rows[:, ROW], rows[:, STOP] = np.arange(height), width
    return moved(split(rows, mask.ravel())[0], top, left)


def to_mask(runs: Runs, box: Box) -> NDArray[np.bool_]:
    """The runs, which lie inside `box`, as a mask of it."""
    mask = np.zeros(box.shape, bool)
    fill(mask.ravel(), positions(runs, box), lengths(runs), np.ones(len(runs), bool))
    return mask


def positions(runs: Runs, box: Box) -> NDArray[np.int64]:
    """Where each run begins in a flattened array that holds `box`."""
    return (runs[:, ROW].astype(np.int64) - box.top) * box.shape[1] + runs[:, START] - box.left


@njit(nogil=True, cache=True)
def split(runs: Runs, packed: NDArray[Any]) -> tuple[Runs, NDArray[np.int64]]:
    """The stretches of one value other than zero, and where each begins in `packed`."""
    most = len(runs)
    for i in range(1, len(packed)):
        most += packed[i] != packed[i - 1]
    pieces, begins = np.empty((most, 3), np.int32), np.empty(most, np.int64)
    count = offset = 0
    for row, start, stop in runs:
        values = packed[offset : offset + stop - start]
        first = 0
        for i in range(1, len(values) + 1):
            if i == len(values) or values[i] != values[first]:
                if values[first]:
                    pieces[count, ROW], begins[count] = row, offset + first
                    pieces[count, START], pieces[count, STOP] = start + first, start + i
                    count += 1
                first = i
        offset += len(values)
    return pieces[:count], begins[:count]


@njit(nogil=True, cache=True)
def take(flat: NDArray[Any], begins: NDArray[np.int64], counts: NDArray[np.int32]) -> NDArray[Any]:
    """Pack the stretches of `flat` that have these beginnings and lengths."""
    packed = np.empty(counts.sum(), flat.dtype)
    offset = 0
    for run in range(len(begins)):
        source, target = flat[begins[run] :], packed[offset:]
        for i in range(counts[run]):
            target[i] = source[i]
        offset += counts[run]
    return packed


@njit(nogil=True, cache=True)
def fill(
    flat: NDArray[Any], begins: NDArray[np.int64], counts: NDArray[np.int32], values: NDArray[Any]
) -> None:
    for run in range(len(begins)):
        flat[begins[run] : begins[run] + counts[run]] = values[run]


@njit(nogil=True, cache=True)
def components(runs: Runs) -> tuple[NDArray[np.int32], int]:
    """Number the 4-connected components of runs in raster order, from 0 by first pixel."""
    parent = np.empty(len(runs), np.int32)
    above = 0
    for run in range(len(runs)):
        parent[run] = root = run
        row, start, stop = runs[run]
        while runs[above, ROW] < row - 1 or (runs[above, ROW] < row and runs[above, STOP] <= start):
            above += 1
        other = above
        while runs[other, ROW] < row and runs[other, START] < stop:
            found = other
            while parent[found] != found:
                parent[found] = parent[parent[found]]
                found = parent[found]
            parent[max(found, root)] = min(found, root)
            root = min(found, root)
            other += 1
    count = 0
    for run in range(len(runs)):  # a parent comes before its child, so it has its number by now
        if parent[run] == run:
            parent[run] = count
            count += 1
        else:
            parent[run] = parent[parent[run]]
    return parent, count


NONE: Runs = np.empty((0, 3), np.int32)
_FAR = 2**62
COMPACT = 1 << 22
"""Pixels of a box that is cheap to read whole."""
_CLUSTER = 1024


def area(runs: Runs) -> int:
    return int(lengths(runs).sum(dtype=np.int64))


def of_box(box: Box) -> Runs:
    runs = np.empty((box.shape[0] if box.area else 0, 3), np.int32)
    runs[:, ROW], runs[:, START], runs[:, STOP] = (
        np.arange(len(runs)) + box.top,
        box.left,
        box.right,
    )
    return runs


def of_points(points: NDArray[np.floating]) -> Runs:
    rows, columns = np.rint(points).astype(np.int32).T
    return union(np.stack((rows, columns, columns + 1), 1))


def clusters(runs: Runs) -> list[Runs]:
    """A set in parts whose boxes are compact, for an object's pieces may lie a slide apart."""
    if not len(runs) or bounds(runs).area <= COMPACT:
        return [runs] if len(runs) else []
    first = runs[:, START] // _CLUSTER
    counts = (runs[:, STOP] - 1) // _CLUSTER - first + 1
    pieces = runs.repeat(counts, 0)
    columns = np.arange(len(pieces)) + (first - np.cumsum(counts) + counts).repeat(counts)
    left = (columns * _CLUSTER)[:, None]
    pieces[:, START:] = pieces[:, START:].clip(left, left + _CLUSTER)
    cells = (pieces[:, ROW].astype(np.int64) // _CLUSTER << 32) + columns
    order = np.argsort(cells, kind="stable")
    return np.split(pieces[order], np.flatnonzero(np.diff(cells[order])) + 1)


def _keys(runs: Runs) -> tuple[Keys, Keys]:
    """Starts and stops along one line that holds all rows end to end."""
    rows = runs[:, ROW].astype(np.int64) << 32
    return rows + runs[:, START], rows + runs[:, STOP]


def raster_order(runs: Runs) -> NDArray[np.intp]:
    return np.argsort(_keys(runs)[0], kind="stable")


def union(*sets: Runs) -> Runs:
    """The runs may overlap and come in any order."""
    runs = np.concatenate(sets)
    if not len(runs):
        return runs
    runs = runs[raster_order(runs)]
    starts, stops = _keys(runs)
    reached = np.maximum.accumulate(stops)
    runs[:, STOP] += (reached - stops).astype(np.int32)
    return joined(runs, starts[1:] <= reached[:-1])[0]


def _clipped(runs: Runs, starts: Keys, stops: Keys) -> tuple[Runs, Keys, Keys]:
    own_starts, own_stops = _keys(runs)
    first = np.searchsorted(stops, own_starts, "right")
    counts = np.searchsorted(starts, own_stops) - first
    own = np.repeat(np.arange(len(runs)), counts)
    other = np.arange(len(own)) + (first - np.cumsum(counts) + counts)[own]
    pieces = runs[own]
    pieces[:, START] += np.maximum(starts[other] - own_starts[own], 0).astype(np.int32)
    pieces[:, STOP] -= np.maximum(own_stops[own] - stops[other], 0).astype(np.int32)
    return pieces, own, other


def shared(first: Runs, second: Runs) -> tuple[Runs, Keys, Keys]:
    """The intersection, and the run of each set from which each of its runs comes."""
    return _clipped(first, *_keys(second))


def outside(first: Runs, second: Runs) -> tuple[Runs, Keys]:
    """The difference, and the run of `first` from which each of its runs comes."""
    starts, stops = _keys(union(second))
    return _clipped(first, np.append(-_FAR, stops), np.append(starts, _FAR))[:2]


def both(first: Runs, second: Runs) -> Runs:
    return shared(first, second)[0]


def without(first: Runs, second: Runs) -> Runs:
    return outside(first, second)[0]


def grown(runs: Runs, margin: int = 1) -> Runs:
    """Dilated by a square."""
    wide = runs + np.array([0, -margin, margin], np.int32)
    return union(*(moved(wide, rows, 0) for rows in range(-margin, margin + 1)))


def grown_round(runs: Runs, radius: int) -> Runs:
    """Dilated by a disk."""
    reaches = ((rows, isqrt(radius**2 - rows**2)) for rows in range(-radius, radius + 1))
    return union(*(runs + np.array([rows, -far, far], np.int32) for rows, far in reaches))


def beside(runs: Runs) -> Runs:
    """The set and its 4-connected neighbours."""
    steps = (-1, 0), (0, -1), (0, 1), (1, 0)
    return union(runs, *(moved(runs, *step) for step in steps))


def contains(runs: Runs, points: NDArray[np.floating]) -> NDArray[np.bool_]:
    """`points` is any array with row and column along its last axis."""
    whole = np.rint(points).astype(np.int64)
    keys = (whole[..., 0] << 32) + whole[..., 1]
    starts, stops = _keys(runs)
    return np.searchsorted(starts, keys, "right") > np.searchsorted(stops, keys, "right")


def mask_of(runs: Runs, box: Box) -> NDArray[np.bool_]:
    return to_mask(both(runs, of_box(box)), box)


class Pieces:
    """The 4-connected pieces of a set."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.names, self.count = components(runs)
        self.areas = np.bincount(self.names, lengths(runs), self.count)

    def meeting(self, other: Runs) -> NDArray[np.bool_]:
        """Which pieces share a pixel with `other`."""
        return np.bincount(self.names[shared(self.runs, other)[1]], minlength=self.count) > 0

    def chosen(self, which: NDArray[np.bool_]) -> Runs:
        return self.runs[which[self.names]]

    def largest(self) -> Runs:
        return self.runs[self.names == self.areas.argmax()] if self.count else NONE


def surroundings(runs: Runs) -> Pieces:
    """The pieces of all that is not in the set. Piece 0 is the outside; the others are holes."""
    return Pieces(without(of_box(bounds(runs).grown(1)), runs))


def holes(runs: Runs) -> Runs:
    around = surroundings(runs)
    return around.runs[around.names > 0]
