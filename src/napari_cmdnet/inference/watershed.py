"""Seeded watershed on runs.

Pixels are flooded by contour probability and, among equals, in the order in which they were
reached. So what happens in one connected component does not depend on what else is in the call.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.rle import ROW, START, STOP, Runs

# The columns of an entry in the queue.
_PIXEL, _RUN, _NEXT = range(3)
# The sides of a pixel, in the order in which they are flooded.
_ABOVE, _LEFT, _RIGHT, _BELOW = range(4)
_LEVELS = 256


@njit(nogil=True, cache=True)
def flood(
    runs: Runs, offsets: NDArray[np.int64], height: NDArray[np.uint8], labels: NDArray[np.int32]
) -> None:
    """Grow seeds over the unlabelled pixels that are 4-connected to them, in place.

    Args:
        runs: The pixels, in raster order.
        offsets: Where each run's values begin in the packed arrays, and last their length.
        height: For each pixel, packed. Low ones are flooded first.
        labels: For each pixel, packed: a seed's label, or 0. None may be negative.
    """
    first_above = _first_neighbours(runs, -1)
    first_below = _first_neighbours(runs, 1)
    # One first-in, first-out list for each height. An entry is used again once it has been taken,
    # so however large the component, only the memory for its flood's front is ever touched.
    head = np.full(_LEVELS, -1, np.int64)
    tail = np.full(_LEVELS, -1, np.int64)
    entries = np.empty((len(labels), 3), np.int32)
    # These two are arrays so that the inner functions can change them.
    last_freed = np.full(1, -1, np.int64)
    used = np.zeros(1, np.int64)

    def push(pixel: int, run: int, level: int) -> None:
        entry = last_freed[0]
        if entry >= 0:
            last_freed[0] = entries[entry, _NEXT]
        else:
            entry = used[0]
            used[0] += 1
        entries[entry, _PIXEL] = pixel
        entries[entry, _RUN] = run
        entries[entry, _NEXT] = -1
        if head[level] < 0:
            head[level] = entry
        else:
            entries[tail[level], _NEXT] = entry
        tail[level] = entry

    def pop(level: int) -> tuple[int, int]:
        entry = head[level]
        head[level] = entries[entry, _NEXT]
        entries[entry, _NEXT] = last_freed[0]
        last_freed[0] = entry
        return int(entries[entry, _PIXEL]), int(entries[entry, _RUN])

    def neighbour(pixel: int, run: int, side: int) -> tuple[int, int]:
        """Return the pixel on one side, or -1 if it is background, and its run."""
        found = -1
        other = run
        if side == _LEFT or side == _RIGHT:  # noqa: SIM109 (in numba, `in` would be a loop)
            adjacent = pixel - 1 if side == _LEFT else pixel + 1
            if offsets[run] <= adjacent < offsets[run + 1]:
                found = adjacent
        else:
            column = runs[run, START] + pixel - offsets[run]
            row = runs[run, ROW] + (-1 if side == _ABOVE else 1)
            other = first_above[run] if side == _ABOVE else first_below[run]
            while other < len(runs) and runs[other, ROW] == row and runs[other, START] <= column:
                if column < runs[other, STOP]:
                    found = offsets[other] + column - runs[other, START]
                    break
                other += 1
        return found, other

    # Queue the seeds' pixels that have an unlabelled neighbour.
    for run in range(len(runs)):
        for pixel in range(offsets[run], offsets[run + 1]):
            if labels[pixel] == 0:
                for side in range(4):
                    seed, seed_run = neighbour(pixel, run, side)
                    if seed >= 0 and labels[seed] > 0:
                        labels[seed] = -labels[seed]  # marks it as queued, until it is taken
                        push(seed, seed_run, height[seed])

    for level in range(_LEVELS):
        while head[level] >= 0:
            pixel, run = pop(level)
            labels[pixel] = abs(labels[pixel])
            for side in range(4):
                reached, reached_run = neighbour(pixel, run, side)
                if reached >= 0 and labels[reached] == 0:
                    labels[reached] = labels[pixel]
                    push(reached, reached_run, max(level, height[reached]))


@njit(nogil=True, cache=True)
def _first_neighbours(runs: Runs, step: int) -> NDArray[np.int32]:
    """Return for each run the first that can touch it in the row `step` away."""
    first = np.empty(len(runs), np.int32)
    other = 0
    for run in range(len(runs)):
        row = runs[run, ROW] + step
        start = runs[run, START]
        while other < len(runs) and (
            runs[other, ROW] < row or (runs[other, ROW] == row and runs[other, STOP] <= start)
        ):
            other += 1
        first[run] = other
    return first
