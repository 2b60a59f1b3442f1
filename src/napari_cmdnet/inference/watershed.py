"""Seeded watershed on runs.

Pixels are flooded by contour probability and, among equals, in the order in which they were
reached. So what happens in one connected component does not depend on what else is in the call.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.rle import ROW, START, STOP, Runs

# The columns of an entry in the queue.
_PIXEL, _RUN, _NEXT = 0, 1, 2


@njit(nogil=True, cache=True)
def _first_neighbours(runs: Runs, step: int) -> NDArray[np.int32]:
    """For each run, the first that can touch it in the row `step` away."""
    first = np.empty(len(runs), np.int32)
    other = 0
    for run in range(len(runs)):
        row, start = runs[run, ROW] + step, runs[run, START]
        while other < len(runs) and (
            runs[other, ROW] < row or (runs[other, ROW] == row and runs[other, STOP] <= start)
        ):
            other += 1
        first[run] = other
    return first


@njit(nogil=True, cache=True)
def flood(
    runs: Runs, offsets: NDArray[np.int64], height: NDArray[np.uint8], labels: NDArray[np.int32]
) -> None:
    """Grow the packed `labels`, none of them negative, over their zeros, in place."""
    above, below = _first_neighbours(runs, -1), _first_neighbours(runs, 1)
    # One first-in, first-out list for each height. An entry is used again once it has been taken,
    # so however large the component, only the memory for its flood's front is ever touched.
    head, tail = np.full(256, -1, np.int64), np.full(256, -1, np.int64)
    entries = np.empty((len(labels), 3), np.int32)
    last_freed, used = np.full(1, -1, np.int64), np.zeros(1, np.int64)

    def push(pixel: int, run: int, level: int) -> None:
        entry = last_freed[0]
        if entry >= 0:
            last_freed[0] = entries[entry, _NEXT]
        else:
            entry = used[0]
            used[0] += 1
        entries[entry, _PIXEL], entries[entry, _RUN], entries[entry, _NEXT] = pixel, run, -1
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
        """The pixel above, left, right or below, with its run; -1 if it is background."""
        found, other = -1, run
        if side == 1 or side == 2:
            beside = pixel + 2 * side - 3
            if offsets[run] <= beside < offsets[run + 1]:
                found = beside
        else:
            column = runs[run, START] + pixel - offsets[run]
            row = runs[run, ROW] + (1 if side else -1)
            other = below[run] if side else above[run]
            while other < len(runs) and runs[other, ROW] == row and runs[other, START] <= column:
                if column < runs[other, STOP]:
                    found = offsets[other] + column - runs[other, START]
                    break
                other += 1
        return found, other

    for run in range(len(runs)):
        for pixel in range(offsets[run], offsets[run + 1]):
            if labels[pixel] == 0:
                for side in range(4):
                    seed, seed_run = neighbour(pixel, run, side)
                    if seed >= 0 and labels[seed] > 0:
                        labels[seed] = -labels[seed]  # marks it as queued, until it is taken
                        push(seed, seed_run, height[seed])

    for level in range(256):
        while head[level] >= 0:
            pixel, run = pop(level)
            labels[pixel] = abs(labels[pixel])
            for side in range(4):
                reached, reached_run = neighbour(pixel, run, side)
                if reached >= 0 and labels[reached] == 0:
                    labels[reached] = labels[pixel]
                    push(reached, reached_run, max(level, height[reached]))
