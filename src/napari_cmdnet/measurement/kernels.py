"""The numba loops behind `RegionStats`.

All sums are whole numbers, so tiles add up exactly, in any order. Runs and points are grouped by
object: those of object `i` are `offsets[i]` to `offsets[i + 1]`.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.rle import Runs

Sums = NDArray[np.int64]
Points = NDArray[np.int32]

DIRECTIONS = ((0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2))
"""Steps in rows and columns along which a perimeter is probed, in the order of their angles."""
HALO = 2
"""The margin that a tile needs for those steps."""
RATE_UNIT = 1 << 16
"""Rates are summed in fixed point, and this is 1."""

# The columns of the sums. These say where an object is: its bounding box, the first and the
# past-the-last column of its top row, and how many pixels its convex hull holds.
LABEL, TOP, LEFT, BOTTOM, RIGHT, TOP_START, TOP_STOP, HULL = range(8)
# These add up over the parts of an object: its raw moments, its probabilities and rates, how many
# of its pixels have a rate, and for each direction how many steps lead out of it.
AREA, Y, X, YY, XY, XX, PROBABILITY, RATE, RATED, EXITS = range(8, 18)
COLUMNS = EXITS + len(DIRECTIONS)


@njit(nogil=True, cache=True)
def sum_shapes(
    window: NDArray[np.uint32], top: int, left: int, runs: Runs, offsets: NDArray[np.int64]
) -> Sums:
    """Return a row of sums for each object, with its place, moments and exits filled in.

    Args:
        window: The labels of a tile, with a margin of `HALO`.
        top: The row of the window's corner in the whole plane.
        left: Its column.
        runs: In the window's pixels, and in raster order for each object.
        offsets: Where each object's runs begin, and last their end.
    """
    sums = np.zeros((len(offsets) - 1, COLUMNS), np.int64)
    for index in range(len(sums)):
        own = runs[offsets[index] : offsets[index + 1]]
        label = window[own[0, 0], own[0, 1]]
        total = sums[index]
        total[LABEL] = label
        total[TOP] = own[0, 0] + top
        total[BOTTOM] = own[-1, 0] + top + 1
        total[LEFT] = own[:, 1].min() + left
        total[RIGHT] = own[:, 2].max() + left
        total[TOP_START] = own[0, 1] + left
        for row, start, stop in own:
            y = np.int64(row + top)
            x = np.int64(start + left)
            n = np.int64(stop - start)
            if y == total[TOP]:
                total[TOP_STOP] = x + n
            sum_of_columns = n * x + n * (n - 1) // 2
            total[AREA] += n
            total[Y] += n * y
            total[X] += sum_of_columns
            total[YY] += n * y * y
            total[XY] += y * sum_of_columns
            total[XX] += n * x * x + x * n * (n - 1) + (n - 1) * n * (2 * n - 1) // 6
            for direction, (down, across) in enumerate(DIRECTIONS):
                neighbours = window[row + down, start + across : stop + across]
                exits = 0
                for i in range(len(neighbours)):
                    exits += neighbours[i] != label
                total[EXITS + direction] += exits
    return sums


@njit(nogil=True, cache=True)
def sum_values(
    values: NDArray[np.integer],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    runs: Runs,
    offsets: NDArray[np.int64],
) -> Sums:
    """Return for each object the sum of `values[rows[y], columns[x]]`, and how many are not 0."""
    sums = np.zeros((len(offsets) - 1, 2), np.int64)
    for index in range(len(sums)):
        total = 0
        count = 0
        for row, start, stop in runs[offsets[index] : offsets[index + 1]]:
            line = values[rows[row]]
            indices = columns[start:stop]
            for i in range(len(indices)):
                value = line[np.uint64(indices[i])]
                total += value
                count += value != 0
        sums[index, 0] = total
        sums[index, 1] = count
    return sums


@njit(nogil=True, cache=True)
def convex_hulls(points: Points, offsets: NDArray[np.int64]) -> tuple[Points, Sums, Sums]:
    """Find the convex hull of each group of points, by Andrew's monotone chain.

    Args:
        points: Rows and columns, in raster order within each group.
        offsets: Where each group begins, and last their end.

    Returns:
        The corners of all hulls, how many each hull has, and how many pixel centres each holds.
    """
    corners = np.empty((len(points) + len(offsets) + 1, 2), np.int32)
    corner_counts = np.zeros(len(offsets) - 1, np.int64)
    pixel_counts = np.zeros(len(offsets) - 1, np.int64)
    end = 0
    for index in range(len(corner_counts)):
        begin = end
        low, high = offsets[index], offsets[index + 1]
        for first, last, step in ((low, high, 1), (high - 1, low - 1, -1)):  # down, then up
            side_begin = end
            for point in range(first, last, step):
                y, x = np.int64(points[point, 0]), np.int64(points[point, 1])
                while end - side_begin >= 2:
                    last_y, last_x = corners[end - 1, 0] - y, corners[end - 1, 1] - x
                    before_y, before_x = corners[end - 2, 0] - y, corners[end - 2, 1] - x
                    if last_y * before_x < last_x * before_y:  # the turn is convex
                        break
                    end -= 1
                corners[end, 0] = y
                corners[end, 1] = x
                end += 1
            end -= 1  # each side ends where the other begins
        twice_area = 0
        on_outline = 0
        for corner in range(begin, end):
            following = corner + 1 if corner + 1 < end else begin
            y, x = np.int64(corners[corner, 0]), np.int64(corners[corner, 1])
            twice_area += y * corners[following, 1] - x * corners[following, 0]
            on_outline += math.gcd(abs(corners[following, 0] - y), abs(corners[following, 1] - x))
        corner_counts[index] = end - begin
        pixel_counts[index] = (abs(twice_area) + on_outline) // 2 + 1  # Pick's theorem
    return corners[:end].copy(), corner_counts, pixel_counts
