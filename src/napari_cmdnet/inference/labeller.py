"""Turn tiles of probabilities into painted objects, on many threads and in a repeatable order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import ChunkedArray, Pyramid, runs_at
from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.inference.instances import Objects, find_objects
from napari_cmdnet.inference.stitching import Foreground, Stitcher
from napari_cmdnet.inference.tiling import Area
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.models.card import Labelling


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


class Labeller:
    """Tiles are numbered from 0 by the caller, who must start them in that order."""

    def __init__(self, arrays: ResultArrays, area: Area, labelling: Labelling, unit: float) -> None:
        self.stitcher = Stitcher(area)
        self.painter = Painter(arrays.labels)
        self._area, self._labelling, self._unit, self._shape = area, labelling, unit, arrays.shape
        self._stitching, self._numbering = _Turns(), _Turns()

    def add(self, turn: int, box: Box, maps: Maps) -> None:
        foreground = Foreground.of(box, maps, self._labelling)
        with self._stitching.take(turn):
            whole = self.stitcher.add(box, foreground)
        self._paint(turn, whole)

    def finish(self, turn: int) -> int:
        """Paint what still waits for a tile that will not come, and count the objects."""
        self._paint(turn, self.stitcher.rest())
        return self.painter.count

    def abandon(self) -> None:
        """Release the threads that wait for a tile that failed."""
        self._stitching.abandon()
        self._numbering.abandon()

    def _paint(self, turn: int, whole: Foreground) -> None:
        objects = find_objects(whole, self._labelling, self._unit, self._shape)
        if self._area.touches:
            objects = objects.keep(np.bincount(objects.owner, self._area.touches(objects.runs)) > 0)
        with self._numbering.take(turn):
            labels = self.painter.number(objects)
        self.painter.paint(objects.runs, labels)


class _Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next = 0
        self._abandoned = False

    @contextmanager
    def take(self, turn: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._abandoned or self._next == turn)
            if self._abandoned:
                raise Cancelled
            yield
            self._next += 1
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()
