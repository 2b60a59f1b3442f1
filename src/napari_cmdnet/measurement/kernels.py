"""The loops behind a tally. All sums are whole numbers, so tiles add up exactly, in any order."""

import math
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.rle import Runs

Sums = NDArray[np.int64]
Points = NDArray[np.int32]

STEPS = ((0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2))
"""Rows and columns along eight directions, in the order of their angles."""
HALO = 2
RATE_UNIT = 1 << 16

# The columns of a tally. Those from AREA on add up over the parts of an object.
LABEL, TOP, LEFT, BOTTOM, RIGHT, TOP_START, TOP_STOP, HULL = range(8)
AREA, Y, X, YY, XY, XX, PROBABILITY, RATE, RATED, EXITS = range(8, 18)
COLUMNS = EXITS + len(STEPS)


@njit(nogil=True, cache=True)
def sum_shapes(
    window: NDArray[np.uint32], top: int, left: int, runs: Runs, firsts: NDArray[np.int64]
) -> Sums:
    """Runs are in `window`, whose corner is `top`, `left`; each object's begin at its `firsts`."""
    sums = np.zeros((len(firsts) - 1, COLUMNS), np.int64)
    for index in range(len(sums)):
        own, total = runs[firsts[index] : firsts[index + 1]], sums[index]
        total[LABEL] = label = window[own[0, 0], own[0, 1]]
        total[TOP], total[BOTTOM] = own[0, 0] + top, own[-1, 0] + top + 1
        total[LEFT], total[RIGHT] = own[:, 1].min() + left, own[:, 2].max() + left
        total[TOP_START] = own[0, 1] + left
        for row, start, stop in own:
            y, x, n = np.int64(row + top), np.int64(start + left), np.int64(stop - start)
            if y == total[TOP]:
                total[TOP_STOP] = x + n
            columns = n * x + n * (n - 1) // 2
            total[AREA] += n
            total[Y] += n * y
            total[X] += columns
            total[YY] += n * y * y
            total[XY] += y * columns
            total[XX] += n * x * x + x * n * (n - 1) + (n - 1) * n * (2 * n - 1) // 6
            for step, (down, across) in enumerate(STEPS):
                neighbours = window[row + down, start + across : stop + across]
                exits = 0
                for i in range(len(neighbours)):
                    exits += neighbours[i] != label
                total[EXITS + step] += exits
    return sums


@njit(nogil=True, cache=True)
def sum_values(
    values: NDArray[Any],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    runs: Runs,
    firsts: NDArray[np.int64],
) -> Sums:
    """For each object, the sum of `values[rows[y], columns[x]]`, and how many are not zero."""
    sums = np.zeros((len(firsts) - 1, 2), np.int64)
    for index in range(len(sums)):
        total = count = 0
        for row, start, stop in runs[firsts[index] : firsts[index + 1]]:
            line, places = values[rows[row]], columns[start:stop]
            for i in range(len(places)):
                value = line[np.uint64(places[i])]
                total += value
                count += value != 0
        sums[index, 0], sums[index, 1] = total, count
    return sums


@njit(nogil=True, cache=True)
def hulls(points: Points, firsts: NDArray[np.int64]) -> tuple[Points, Sums, Sums]:
    """The convex hull of each group of points, which are in raster order.

    Returns all their corners, how many each has, and how many pixel centres each holds.
    """
    corners = np.empty((len(points) + len(firsts) + 1, 2), np.int32)
    counts, pixels = np.zeros((2, len(firsts) - 1), np.int64)
    end = 0
    for index in range(len(counts)):
        begin, low, high = end, firsts[index], firsts[index + 1]
        for first, last, step in ((low, high, 1), (high - 1, low - 1, -1)):
            side = end
            for point in range(first, last, step):
                y, x = np.int64(points[point, 0]), np.int64(points[point, 1])
                while end - side >= 2 and (corners[end - 1, 0] - y) * (corners[end - 2, 1] - x) >= (
                    corners[end - 1, 1] - x
                ) * (corners[end - 2, 0] - y):
                    end -= 1
                corners[end, 0], corners[end, 1] = y, x
                end += 1
            end -= 1
        twice_area = on_outline = 0
        for corner in range(begin, end):
            following = corner + 1 if corner + 1 < end else begin
            y, x = np.int64(corners[corner, 0]), np.int64(corners[corner, 1])
            twice_area += y * corners[following, 1] - x * corners[following, 0]
            on_outline += math.gcd(abs(corners[following, 0] - y), abs(corners[following, 1] - x))
        counts[index] = end - begin
        pixels[index] = (abs(twice_area) + on_outline) // 2 + 1  # Pick's theorem
    return corners[:end].copy(), counts, pixels
