"""Turn tiles of probabilities into painted objects, on many threads and in a repeatable order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import ChunkedArray, Pyramid, downsample_runs
from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.inference.instances import Instances, find_instances
from napari_cmdnet.inference.stitching import Foreground, Stitcher
from napari_cmdnet.inference.tiling import Area, Cells
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.models.card import PostProcessing


class Labeller:
    """The steps after the network: threshold, stitch, find objects, number them and paint them.

    Each tile may be added from a thread of its own. The caller gives the tiles turns from 0, and
    must start them in that order. Stitching and numbering go by turn, so that labels repeat.
    """

    def __init__(
        self, arrays: ResultArrays, area: Area, labelling: PostProcessing, unit: float
    ) -> None:
        """Prepare to paint into `arrays`. `unit` is a grid pixel's side in `labelling`'s units."""
        self._stitcher = Stitcher(area)
        self._painter = _Painter(arrays.labels)
        self._area = area
        self._labelling = labelling
        self._unit = unit
        self._shape = arrays.shape
        self._stitching = _Turns()
        self._numbering = _Turns()

    def add(self, turn: int, box: Box, maps: Maps) -> None:
        """Take the maps of the tile `box`, and paint the objects that it completes."""
        foreground = Foreground.from_maps(box, maps, self._labelling)
        with self._stitching.take(turn):
            whole_components = self._stitcher.add(box, foreground)
        self._label(turn, whole_components)

    def awaited_cells(self) -> Cells:
        """Return the cells into which objects that touch the area may go on. Call it at rest.

        In crowded tissue one component spans all the glands, so its other objects are left out.
        """
        unfinished = self._stitcher.unfinished
        runs = unfinished.runs
        if self._area.touches:
            instances = find_instances(unfinished, self._labelling, self._unit, self._shape)
            others = instances.select(~self._touching(instances))
            runs = rle.subtract(runs, rle.union(others.runs))
        return self._stitcher.awaited_cells(runs)

    def finish(self, turn: int) -> int:
        """Paint what still waits for a tile that will not come, and count the objects."""
        self._label(turn, self._stitcher.unfinished)
        return self._painter.count

    def abandon(self) -> None:
        """Release the threads that wait for a tile that failed."""
        self._stitching.abandon()
        self._numbering.abandon()

    def _label(self, turn: int, foreground: Foreground) -> None:
        """Find the objects in whole components, and paint those that touch the area."""
        instances = find_instances(foreground, self._labelling, self._unit, self._shape)
        if self._area.touches:
            instances = instances.select(self._touching(instances))
        with self._numbering.take(turn):
            labels = self._painter.assign_labels(instances)
        self._painter.paint(instances.runs, labels)

    def _touching(self, instances: Instances) -> NDArray[np.bool_]:
        """Return for each object whether it reaches into the area's regions."""
        assert self._area.touches
        return np.bincount(instances.owners, self._area.touches(instances.runs)) > 0


@njit(nogil=True, cache=True)
def renumber(labels: NDArray[np.uint32], count: int) -> None:
    """Number objects by their first pixel, in place, so that labels do not depend on the tiles.

    No label may be higher than `count`.
    """
    new_labels = np.zeros(count + 1, np.uint32)
    last = 0
    for row in labels:
        for i in range(len(row)):
            if row[i]:
                if new_labels[row[i]] == 0:
                    last += 1
                    new_labels[row[i]] = last
                row[i] = new_labels[row[i]]


class _Painter:
    """A writer of objects into every level of a pyramid of labels.

    Where filled objects overlap the smaller wins, so the order of painting does not matter.
    """

    def __init__(self, pyramid: Pyramid) -> None:
        self.count = 0
        self._pyramid = pyramid
        self._areas = np.zeros(1024, np.uint32)

    def assign_labels(self, instances: Instances) -> NDArray[np.uint32]:
        """Give objects the next free labels, and return each run's. One thread at a time."""
        first = self.count + 1
        self.count += len(instances)
        areas = self._areas
        if self.count >= len(areas):
            areas = np.resize(areas, 2 * self.count)
        areas[first : self.count + 1] = instances.areas()
        self._areas = areas
        return (instances.owners + first).astype(np.uint32)

    def paint(self, runs: Runs, labels: NDArray[np.uint32]) -> None:
        """Paint each run with its label. Any number of threads may do so at once."""
        for level, array in enumerate(self._pyramid):
            level_runs, sources = downsample_runs(runs, level)
            if len(level_runs):
                self._paint_level(array, level_runs, labels[sources])

    def _paint_level(self, array: ChunkedArray, runs: Runs, labels: NDArray[np.uint32]) -> None:
        """Paint one row of chunks after another, so that each chunk is opened once."""
        chunk_rows = runs[:, ROW] // array.chunk[0]
        order = np.argsort(chunk_rows, kind="stable")
        band_starts = np.flatnonzero(np.diff(chunk_rows[order])) + 1
        for band in np.split(order, band_starts):
            starts = runs[band, START]
            stops = runs[band, STOP]
            for chunk_box in array.cells(rle.bbox(runs[band])):
                inside = band[(starts < chunk_box.right) & (stops > chunk_box.left)]
                if len(inside):
                    local_runs = rle.translate(runs[inside], -chunk_box.top, -chunk_box.left)
                    with array.editing(chunk_box) as chunk:
                        # Read under the chunk's lock, the table has every label in the chunk.
                        _paint_chunk(chunk, local_runs, labels[inside], self._areas)


@njit(nogil=True, cache=True)
def _paint_chunk(
    chunk: NDArray[np.uint32], runs: Runs, labels: NDArray[np.uint32], areas: NDArray[np.uint32]
) -> None:
    """Paint runs over the background and over larger objects. `areas` is indexed by label."""
    for run in range(len(runs)):
        label = labels[run]
        pixels = chunk[runs[run, ROW], max(runs[run, START], 0) : runs[run, STOP]]
        for i in range(len(pixels)):
            if pixels[i] == 0 or areas[pixels[i]] > areas[label]:
                pixels[i] = label


class _Turns:
    """A lock that threads get in the order of their turns, counted from 0."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._next = 0
        self._abandoned = False

    @contextmanager
    def take(self, turn: int) -> Iterator[None]:
        """Wait until all earlier turns are over, and hold the lock."""
        with self._condition:
            self._condition.wait_for(lambda: self._abandoned or self._next == turn)
            if self._abandoned:
                raise Cancelled
            yield
            self._next += 1
            self._condition.notify_all()

    def abandon(self) -> None:
        """Raise `Cancelled` in every thread that waits for its turn, now or later."""
        with self._condition:
            self._abandoned = True
            self._condition.notify_all()
