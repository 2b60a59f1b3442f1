"""Give objects their labels and paint them into a pyramid."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.inference.objects import Objects
from napari_cmdnet.runs import ROW, START, STOP, Runs
from napari_cmdnet.storage.chunked import ChunkedArray
from napari_cmdnet.storage.pyramid import Pyramid, runs_at


class Painter:
    """Where filled objects overlap the smaller wins, so the order of painting does not matter."""

    def __init__(self, pyramid: Pyramid) -> None:
        self.count = 0
        self._pyramid = pyramid
        self._areas = np.zeros(1024, np.uint32)

    def number(self, objects: Objects) -> NDArray[np.uint32]:
        """Each run's label. One thread at a time."""
        first, self.count = self.count + 1, self.count + len(objects)
        areas = self._areas
        if self.count >= len(areas):
            areas = np.resize(areas, 2 * self.count)
        areas[first : self.count + 1] = objects.areas()
        self._areas = areas
        return (objects.owner + first).astype(np.uint32)

    def paint(self, runs: Runs, labels: NDArray[np.uint32]) -> None:
        for level, array in enumerate(self._pyramid):
            coarse, origin = runs_at(runs, level)
            if len(coarse):
                self._paint_level(array, coarse, labels[origin])

    def _paint_level(self, array: ChunkedArray, runs: Runs, labels: NDArray[np.uint32]) -> None:
        order = np.argsort(runs[:, ROW] // array.chunk[0], kind="stable")
        bands = np.flatnonzero(np.diff(runs[order, ROW] // array.chunk[0])) + 1
        for band in np.split(order, bands):
            starts, stops = runs[band, START], runs[band, STOP]
            for cell in array.cells(rle.bounds(runs[band])):
                inside = band[(starts < cell.right) & (stops > cell.left)]
                if len(inside):
                    local = rle.moved(runs[inside], -cell.top, -cell.left)
                    with array.editing(cell) as chunk:
                        # Read under the chunk's lock, the table has every label in the chunk.
                        _paint(chunk, local, labels[inside], self._areas)


@njit(nogil=True, cache=True)
def _paint(
    chunk: NDArray[np.uint32], runs: Runs, labels: NDArray[np.uint32], areas: NDArray[np.uint32]
) -> None:
    for run in range(len(runs)):
        label = labels[run]
        pixels = chunk[runs[run, ROW], max(runs[run, START], 0) : runs[run, STOP]]
        for i in range(len(pixels)):
            if pixels[i] == 0 or areas[pixels[i]] > areas[label]:
                pixels[i] = label


@njit(nogil=True, cache=True)
def renumber(labels: NDArray[np.uint32], count: int) -> None:
    """Number objects by their first pixel, in place, so that labels do not depend on the tiles."""
    names = np.zeros(count + 1, np.uint32)
    last = 0
    for row in labels:
        for i in range(len(row)):
            if row[i]:
                if names[row[i]] == 0:
                    last += 1
                    names[row[i]] = last
                row[i] = names[row[i]]
