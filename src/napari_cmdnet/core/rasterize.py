"""The pixels whose centres a polygon covers, as runs."""

from collections.abc import Iterator

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.contours import Polygon
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.core.rle import Runs

MAX_CROSSINGS = 400_000_000
"""How often all outlines together may cross a row of pixels."""
_BATCH = 20_000

Points = NDArray[np.float64]
Ends = NDArray[np.int64]


def scan(
    polygons: list[Polygon], grid: Grid, even_odd: bool, progress: Progress = unwatched
) -> tuple[Runs, Ends]:
    """The runs of one polygon after another, and how many each has.

    With `even_odd`, what a shell encloses twice is outside, as in ImageJ.
    """
    batches = _batches(polygons, grid)
    totals = [int(_crossings(points, ends, grid.shape[0])) for points, ends, _ in batches]
    if sum(totals) > MAX_CROSSINGS:
        raise InputError(
            f"The outlines cross rows of pixels {sum(totals):,} times, and the limit is "
            f"{MAX_CROSSINGS:,}. Check that they are for this image, or simplify them."
        )
    found = [(np.empty((0, 3), np.int32), np.empty(0, np.int64))]
    for done, batch in enumerate(_batches(polygons, grid)):
        progress(done / len(totals))
        found.append(_scan_all(*batch, totals[done], *grid.shape, even_odd))
    return np.concatenate([runs for runs, _ in found]), np.concatenate([n for _, n in found])


def _batches(polygons: list[Polygon], grid: Grid) -> Iterator[tuple[Points, Ends, Ends]]:
    """Points on the grid, where each ring ends among them, and each polygon among the rings."""
    for first in range(0, len(polygons), _BATCH):
        batch = polygons[first : first + _BATCH]
        rings = [ring for polygon in batch for ring in polygon]
        ends = (np.cumsum([0, *map(len, parts)], dtype=np.int64) for parts in (rings, batch))
        yield np.concatenate(rings) / grid.step[::-1], next(ends), next(ends)


@njit(nogil=True, cache=True)
def _row(y: float, height: int) -> int:
    """The first whose centre lies at or below `y`."""
    return int(min(max(np.ceil(y - 0.5), 0), height))


@njit(nogil=True, cache=True)
def _crossings(points: Points, ends: Ends, height: int) -> int:
    total = 0
    for ring in range(len(ends) - 1):
        last = ends[ring + 1] - 1
        for point in range(ends[ring], ends[ring + 1]):
            total += abs(_row(points[point, 1], height) - _row(points[last, 1], height))
            last = point
    return total


@njit(nogil=True, cache=True)
def _scan_all(
    points: Points, ends: Ends, firsts: Ends, total: int, height: int, width: int, even_odd: bool
) -> tuple[Runs, Ends]:
    runs, counts, count = np.empty((total, 3), np.int32), np.empty(len(firsts) - 1, np.int64), 0
    for polygon in range(len(counts)):
        own = ends[firsts[polygon] : firsts[polygon + 1] + 1]
        counts[polygon] = _scan(points, own, height, width, even_odd, runs[count:])
        count += counts[polygon]
    return runs[:count].copy(), counts


@njit(nogil=True, cache=True)
def _scan(points: Points, ends: Ends, height: int, width: int, even_odd: bool, runs: Runs) -> int:
    """Write the runs inside the first ring and outside the others, and return their number."""
    # Each crossing is one number, so that one sort orders them: row, column, then its kind.
    crossings, count = np.empty(_crossings(points, ends, height), np.int64), 0
    for ring in range(len(ends) - 1):
        for a in range(ends[ring], ends[ring + 1]):
            b = a + 1 if a + 1 < ends[ring + 1] else ends[ring]
            start, stop = _row(points[a, 1], height), _row(points[b, 1], height)
            kind = 2 if ring or even_odd else int(stop > start)
            for row in range(min(start, stop), max(start, stop)):
                share = (row + 0.5 - points[a, 1]) / (points[b, 1] - points[a, 1])
                column = _row(points[a, 0] + share * (points[b, 0] - points[a, 0]), width)
                crossings[count] = (row << 31 | column) << 2 | kind
                count += 1
    if len(crossings) > 1 << 12:  # an outline is close to the worst case of quicksort
        crossings = crossings[np.argsort(crossings, kind="mergesort")]
    else:
        crossings.sort()
    count, winding, odd = 0, 0, False
    for i in range(len(crossings) - 1):
        kind, here, then = crossings[i] & 3, crossings[i] >> 2, crossings[i + 1] >> 2
        winding += (kind == 1) - (kind == 0)
        odd ^= kind == 2
        if then > here and (odd if even_odd else winding != 0 and not odd):
            runs[count] = here >> 31, here & 0x7FFFFFFF, then & 0x7FFFFFFF
            count += 1
    return count
