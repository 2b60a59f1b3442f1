"""Exact Hausdorff distances between filled objects, from their runs.

Every distance in the kernels is squared, and so a whole number.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.spatial import KDTree

from napari_cmdnet.core.progress import parallel_bands
from napari_cmdnet.core.rle import ROW, START, STOP
from napari_cmdnet.evaluation.matching import Integers, LabelRuns

_INFINITY = 1 << 62
_SAMPLED_LINES = 8


class ObjectLines(NamedTuple):
    """Objects indexed for the kernels: each is a stretch of lines, and a line its runs in a row."""

    starts: Integers
    """The first column of each run."""
    lasts: Integers
    """The last column of each run."""
    rows: Integers
    """The row of each line."""
    first_runs: Integers
    """The first run of each line, and last the number of runs."""
    first_lines: Integers
    """The first line of each object, and last the number of lines."""
    boxes: Integers
    """The top, left, bottom and right of each object, the far ends excluded."""

    @classmethod
    def from_runs(cls, objects: LabelRuns) -> "ObjectLines":
        """Sort the runs of a label image by object, and index them."""
        order = np.argsort(objects.owners, kind="stable")
        runs = objects.runs[order]
        rows, starts, stops = (runs[:, column].astype(np.int64) for column in (ROW, START, STOP))
        # These have one more entry than there are runs, which marks the end.
        starts_object = np.diff(objects.owners[order], prepend=-1, append=-1) != 0
        starts_line = starts_object | (np.diff(rows, prepend=-1, append=-1) != 0)
        first_runs = np.flatnonzero(starts_line)
        boundaries = np.flatnonzero(starts_object)
        tops = rows[boundaries[:-1]]
        lefts = np.minimum.reduceat(starts, boundaries[:-1])
        bottoms = rows[boundaries[1:] - 1] + 1
        rights = np.maximum.reduceat(stops, boundaries[:-1])
        return cls(
            starts=starts,
            lasts=stops - 1,
            rows=rows[first_runs[:-1]],
            first_runs=first_runs,
            first_lines=np.flatnonzero(starts_object[first_runs]),
            boxes=np.column_stack((tops, lefts, bottoms, rights)),
        )


def hausdorff_distances(
    own: ObjectLines, other: ObjectLines, partners: Integers
) -> NDArray[np.float64]:
    """Return the distance in pixels from each object of `own` to its partner in `other`.

    Where the partner is -1, it is the distance to the nearest object of `other`.
    """
    is_alone = partners < 0
    guesses = partners.copy()
    if is_alone.any():
        tree = KDTree(other.boxes, balanced_tree=False)
        guesses[is_alone] = tree.query(own.boxes[is_alone])[1]
    by_top = np.argsort(other.boxes[:, 0], kind="stable")
    boxes = other.boxes[by_top]
    tops = boxes[:, 0].copy()
    squares = np.empty(len(partners), np.int64)

    def fill_band(start: int, stop: int) -> None:
        _fill_distances(own, other, guesses, is_alone, by_top, boxes, tops, squares, start, stop)

    parallel_bands(fill_band, len(partners))
    return np.sqrt(squares)


@njit(nogil=True, cache=True)
def _fill_distances(
    own: ObjectLines,
    other: ObjectLines,
    guesses: Integers,
    is_alone: NDArray[np.bool_],
    by_top: Integers,
    boxes: Integers,
    tops: Integers,
    squares: Integers,
    start: int,
    stop: int,
) -> None:
    """Fill `squares[start:stop]`: the distance to each guess, or to a nearer object if alone.

    Two objects are at least as far apart as the matching edges of their boxes, so the search skips
    most. `boxes` and `tops` are those of `other`, in the order `by_top`.
    """
    for index in range(start, stop):
        best = _hausdorff(own, index, other, guesses[index], _INFINITY)
        if is_alone[index]:
            top, left, bottom, right = own.boxes[index]
            radius = int(math.sqrt(best)) + 1
            first = _search_sorted(tops, 0, len(tops), top - radius)
            end = _search_sorted(tops, first, len(tops), top + radius)
            for at in range(first, end):
                down = max(abs(boxes[at, 0] - top), abs(boxes[at, 2] - bottom))
                across = max(abs(boxes[at, 1] - left), abs(boxes[at, 3] - right))
                gap_down = max(boxes[at, 0] - bottom, top - boxes[at, 2], 0)
                gap_across = max(boxes[at, 1] - right, left - boxes[at, 3], 0)
                lower_bound = max(down**2 + gap_across**2, across**2 + gap_down**2)
                if lower_bound < best:
                    best = min(best, _hausdorff(own, index, other, by_top[at], best))
        squares[index] = best


@njit(nogil=True, cache=True)
def _hausdorff(own: ObjectLines, index: int, other: ObjectLines, partner: int, limit: int) -> int:
    """Return the distance between two objects, or any value from `limit` on if it is that large."""
    reach = 0
    for is_sample in (True, False):  # the larger the reach is early, the more is skipped
        reach = _directed_hausdorff(own, index, other, partner, reach, limit, is_sample)
        reach = _directed_hausdorff(other, partner, own, index, reach, limit, is_sample)
    return reach


@njit(nogil=True, cache=True)
def _directed_hausdorff(
    own: ObjectLines,
    index: int,
    other: ObjectLines,
    partner: int,
    reach: int,
    limit: int,
    is_sample: bool,
) -> int:
    """Return `reach`, or more if a pixel of the object is farther than that from its partner.

    It stops once the result reaches `limit`. If `is_sample`, only a few lines are looked at.
    """
    first = own.first_lines[index]
    last = own.first_lines[index + 1] - 1
    step = (last - first) // _SAMPLED_LINES + 1 if is_sample else 1
    for line in range(last, first - 1, -step):
        if reach >= limit:
            break
        row = own.rows[line]
        run = own.first_runs[line]
        end = own.first_runs[line + 1]
        reach = max(reach, _nearest_run(other, partner, row, own.lasts[end - 1], reach)[0])
        column = own.starts[run]
        while run < end:
            column = max(column, own.starts[run])
            distance, vertical, last_column = _nearest_run(other, partner, row, column, reach)
            reach = max(reach, distance)
            # All up to here is within reach of the same run.
            column = last_column + int(math.sqrt(reach - vertical)) + 1
            run = _search_sorted(own.lasts, run, end, column)
    return reach


@njit(nogil=True, cache=True)
def _nearest_run(
    objects: ObjectLines, index: int, row: int, column: int, reach: int
) -> tuple[int, int, int]:
    """Find the object's run that is nearest to a pixel, or any within `reach` of it.

    Returns:
        Its distance, the vertical part of that, and its last column.
    """
    first = objects.first_lines[index]
    end = objects.first_lines[index + 1]
    below = _search_sorted(objects.rows, first, end, row)
    above = below - 1
    best = _INFINITY
    best_vertical = 0
    best_last = 0
    while best > reach:
        up = (row - objects.rows[above]) ** 2 if above >= first else _INFINITY
        down = (objects.rows[below] - row) ** 2 if below < end else _INFINITY
        vertical = min(up, down)
        if vertical >= best:
            break
        goes_up = up < down
        line = above if goes_up else below
        above -= goes_up
        below += not goes_up
        low = objects.first_runs[line]
        high = objects.first_runs[line + 1]
        right = _search_sorted(objects.lasts, low, high, column)
        for run in range(max(right - 1, low), min(right + 1, high)):
            gap = max(objects.starts[run] - column, column - objects.lasts[run], 0)
            if vertical + gap * gap < best:
                best = vertical + gap * gap
                best_vertical = vertical
                best_last = objects.lasts[run]
    return best, best_vertical, best_last


@njit(nogil=True, cache=True)
def _search_sorted(ascending: Integers, low: int, high: int, value: int) -> int:
    """Return the first index from `low` whose entry is at least `value`, or else `high`."""
    while low < high:
        middle = (low + high) >> 1
        if ascending[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low
