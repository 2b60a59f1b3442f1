"""Exact Hausdorff distances between filled objects, from their runs.

The kernels work with squared distances, which are whole numbers.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.spatial import KDTree

from napari_cmdnet.core.progress import in_bands
from napari_cmdnet.core.rle import ROW, START, STOP
from napari_cmdnet.evaluation.matching import Numbers, Side

_FAR = 1 << 62
_SAMPLED_LINES = 8


class Objects(NamedTuple):
    """An object is a stretch of lines, and a line is its runs in one row."""

    starts: Numbers
    lasts: Numbers
    """The first and the last column of each run."""
    rows: Numbers
    first_runs: Numbers
    """Of each line, and then their end."""
    first_lines: Numbers
    """Of each object, and then their end."""
    boxes: Numbers

    @classmethod
    def of(cls, side: Side) -> "Objects":
        order = np.argsort(side.owners, kind="stable")
        owners, runs = side.owners[order], side.runs[order]
        rows, starts, stops = (runs[:, at].astype(np.int64) for at in (ROW, START, STOP))
        is_new = np.diff(owners, prepend=-1, append=-1) != 0
        first_runs = np.flatnonzero(is_new | (np.diff(rows, prepend=-1, append=-1) != 0))
        begins = np.flatnonzero(is_new)
        left, right = (
            f.reduceat(x, begins[:-1]) for f, x in ((np.minimum, starts), (np.maximum, stops))
        )
        boxes = np.column_stack((rows[begins[:-1]], left, rows[begins[1:] - 1] + 1, right))
        first_lines = np.flatnonzero(is_new[first_runs])
        return cls(starts, stops - 1, rows[first_runs[:-1]], first_runs, first_lines, boxes)


def distances(own: Objects, other: Objects, partners: Numbers) -> NDArray[np.float64]:
    """From each object to its partner or, where that is -1, to the nearest of the others."""
    is_alone, guesses = partners < 0, partners.copy()
    if is_alone.any():
        guesses[is_alone] = KDTree(other.boxes, balanced_tree=False).query(own.boxes[is_alone])[1]
    by_top = np.argsort(other.boxes[:, 0], kind="stable")
    squares, boxes = np.empty(len(partners), np.int64), other.boxes[by_top]
    arguments = own, other, guesses, is_alone, by_top, boxes, boxes[:, 0].copy(), squares
    in_bands(lambda start, stop: _fill(*arguments, start, stop), len(partners))
    return np.sqrt(squares)


@njit(nogil=True, cache=True)
def _fill(
    own: Objects,
    other: Objects,
    guesses: Numbers,
    is_alone: NDArray[np.bool_],
    by_top: Numbers,
    boxes: Numbers,
    tops: Numbers,
    squares: Numbers,
    start: int,
    stop: int,
) -> None:
    """Two objects are at least as far apart as the matching edges of their boxes."""
    for index in range(start, stop):
        best = _between(own, index, other, guesses[index], _FAR)
        if is_alone[index]:
            top, left, bottom, right = own.boxes[index]
            most = int(math.sqrt(best)) + 1
            first = _first_from(tops, 0, len(tops), top - most)
            for at in range(first, _first_from(tops, first, len(tops), top + most)):
                down = max(abs(boxes[at, 0] - top), abs(boxes[at, 2] - bottom))
                across = max(abs(boxes[at, 1] - left), abs(boxes[at, 3] - right))
                gap_down = max(boxes[at, 0] - bottom, top - boxes[at, 2], 0)
                gap_across = max(boxes[at, 1] - right, left - boxes[at, 3], 0)
                if max(down**2 + gap_across**2, across**2 + gap_down**2) < best:
                    best = min(best, _between(own, index, other, by_top[at], best))
        squares[index] = best


@njit(nogil=True, cache=True)
def _between(own: Objects, index: int, other: Objects, partner: int, enough: int) -> int:
    """It may stop at any value from `enough` on."""
    reach = 0
    for is_sample in (True, False):  # the larger the reach is early, the more is skipped
        reach = _reach(own, index, other, partner, reach, enough, is_sample)
        reach = _reach(other, partner, own, index, reach, enough, is_sample)
    return reach


@njit(nogil=True, cache=True)
def _reach(
    own: Objects, index: int, other: Objects, partner: int, reach: int, enough: int, is_sample: bool
) -> int:
    """`reach`, or more if a pixel of the object is farther than that from its partner."""
    first, last = own.first_lines[index], own.first_lines[index + 1] - 1
    step = (last - first) // _SAMPLED_LINES + 1 if is_sample else 1
    for line in range(last, first - 1, -step):
        if reach >= enough:
            break
        row, run, end = own.rows[line], own.first_runs[line], own.first_runs[line + 1]
        reach = max(reach, _near(other, partner, row, own.lasts[end - 1], reach)[0])
        column = own.starts[run]
        while run < end:
            column = max(column, own.starts[run])
            square, rise, edge = _near(other, partner, row, column, reach)
            reach = max(reach, square)
            # All up to here is within reach of the same run.
            column = edge + int(math.sqrt(reach - rise)) + 1
            run = _first_from(own.lasts, run, end, column)
    return reach


@njit(nogil=True, cache=True)
def _near(objects: Objects, index: int, row: int, column: int, reach: int) -> tuple[int, int, int]:
    """The object's run that is nearest to a pixel, or any within `reach` of it.

    Returns its distance, the part of that which is between rows, and its last column.
    """
    first, end = objects.first_lines[index], objects.first_lines[index + 1]
    below = _first_from(objects.rows, first, end, row)
    above, best, best_rise, edge = below - 1, _FAR, 0, 0
    while best > reach:
        up = (row - objects.rows[above]) ** 2 if above >= first else _FAR
        down = (objects.rows[below] - row) ** 2 if below < end else _FAR
        rise = min(up, down)
        if rise >= best:
            break
        line = above if up < down else below
        above, below = above - (up < down), below + (up >= down)
        low, high = objects.first_runs[line], objects.first_runs[line + 1]
        right = _first_from(objects.lasts, low, high, column)
        for run in range(max(right - 1, low), min(right + 1, high)):
            gap = max(objects.starts[run] - column, column - objects.lasts[run], 0)
            if rise + gap * gap < best:
                best, best_rise, edge = rise + gap * gap, rise, objects.lasts[run]
    return best, best_rise, edge


@njit(nogil=True, cache=True)
def _first_from(ascending: Numbers, low: int, high: int, value: int) -> int:
    """As np.searchsorted, between `low` and `high`."""
    while low < high:
        middle = (low + high) >> 1
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
