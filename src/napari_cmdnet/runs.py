"""Sets of pixels as runs, so that work and memory follow the objects and not their surroundings.

Runs are an (n, 3) int32 array of row, first column and the column past the last. Values that
belong to the pixels are *packed*: one flat array, run after run.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.geometry import Box

Runs = NDArray[np.int32]
ROW, START, STOP = range(3)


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
