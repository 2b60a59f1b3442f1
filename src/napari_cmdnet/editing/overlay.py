"""A prediction's labels with changes laid over them, and its maps with those of later runs."""

import copy
import threading
from collections import OrderedDict
from itertools import product
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import CHUNK, ChunkedArray, Pyramid, cell_of, level_shapes
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import note_boxes
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.editing.change import Change
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.project.predictions import Prediction

_CACHED_CHUNKS = 128
Key = tuple[int, int]


@njit(nogil=True, cache=True)
def _fill(
    values: NDArray[Any], top: int, left: int, runs: Runs, labels: NDArray[Any], level: int
) -> None:
    """Paint what `pyramid.runs_at` would give, without an array for each step."""
    factor, (height, width) = 1 << level, values.shape
    ahead = factor - 1 - factor // 2
    for run in range(len(runs)):
        row = (runs[run, ROW] >> level) - top
        if 0 <= row < height and runs[run, ROW] % factor == factor // 2:
            start = min(max((runs[run, START] + ahead >> level) - left, 0), width)
            stop = min(max((runs[run, STOP] + ahead >> level) - left, 0), width)
            values[row, start:stop] = labels[run]


def paint(
    values: NDArray[np.uint32], box: Box, runs: Runs, labels: NDArray[Any], level: int = 0
) -> None:
    """Write the part of each run that lies in `box`, of a pyramid's `level`, into `values`."""
    runs, labels = np.require(runs, np.int32, ["C", "W"]), np.require(labels, np.uint32, ["C", "W"])
    _fill(values, box.top, box.left, runs, labels, level)


class Overlay:
    """Any thread may read `levels` while one thread pushes and pops changes."""

    def __init__(self, prediction: Prediction, offset: int = 0) -> None:
        """The prediction's labels appear raised by `offset`."""
        self.prediction, self.offset = prediction, offset
        record = prediction.record
        shapes = level_shapes(record.shape) if record.is_slide else [record.shape]
        self.levels: Pyramid = [
            ChunkedArray(shape, np.uint32, CHUNK, _Level(self, level))
            for level, shape in enumerate(shapes)
        ]
        self.box = Box.of(record.shape)
        self._changes: dict[Key, list[tuple[int, Change]]] = {}
        """By chunk of level 0, each with its place in the order of all."""
        self._count = 0
        self._touched: set[int] = set()
        self._gained: dict[int, Box] = {}
        self._located: set[int] = set()
        self._cache: OrderedDict[tuple[int, Key], NDArray[np.uint32]] = OrderedDict()
        self._lock = threading.RLock()

    def read(self, box: Box) -> NDArray[np.uint32]:
        return self.levels[0].read(box)

    def push(self, change: Change) -> None:
        with self._lock:
            note_boxes(self._gained, change.runs, change.after)
            self._touched |= change.touched
            self._count += 1
            for key in _keys(change):
                self._changes.setdefault(key, []).append((self._count, change))
            self._paint_cached(change, change.after)

    def pop(self, change: Change) -> None:
        """Take back the last change that was pushed."""
        with self._lock:
            for key in _keys(change):
                self._changes[key].pop()
            self._paint_cached(change, change.before)

    def locate(self, label: int, box: Box) -> None:
        """Note a box that holds all of a label."""
        with self._lock:
            self._gained[label] = self._gained[label] | box if label in self._gained else box
            self._located.add(label)

    def extent(self, label: int) -> Box | None:
        """A box that holds all the pixels that a label has ever had."""
        gained, prediction = self._gained.get(label), self.prediction
        find = prediction.index.boxes.get if label in self._located else prediction.box_of
        predicted = find(label - self.offset)
        return predicted | gained if predicted and gained else predicted or gained

    def pixels_of(self, label: int) -> Runs:
        """Every pixel of a label. Only the chunks that may hold it are read."""
        parts, box = [rle.NONE], self.extent(label) or Box(0, 0, 0, 0)
        for cell in self.levels[0].cells(box):
            key, part = self.levels[0].key(cell), cell & box
            if box.area <= rle.COMPACT or self._may_hold(key, label):
                parts.append(rle.of_mask(self.chunk(0, key)[part.within(cell)] == label, *part[:2]))
        return rle.union(*parts)

    def bounds(self, label: int) -> Box | None:
        """The smallest box that holds a label, or None if it has no pixel."""
        if label not in self._touched:
            return self.extent(label)
        runs = self.pixels_of(label)
        return rle.bounds(runs) if len(runs) else None

    def surroundings(self, label: int) -> list[Box]:
        """Compact boxes that hold a label, if it has pixels, and little else."""
        box = self.extent(label)
        if box is None or box.area <= rle.COMPACT:
            return [box] if box else []
        return [rle.bounds(part) for part in rle.clusters(self.pixels_of(label))]

    def warm_up(self) -> None:
        """Load the kernels, and the prediction."""
        paint(
            self.read(spot := Box(0, 0, 1, 1)), spot, rle.of_mask(np.ones((1, 1), bool)), np.ones(1)
        )

    def copy(self) -> "Overlay":
        twin = Overlay(self.prediction, self.offset)
        with self._lock:
            twin._changes = {key: changes.copy() for key, changes in self._changes.items()}
            twin._count, twin._touched = self._count, self._touched.copy()
            twin._gained, twin._located = self._gained.copy(), self._located.copy()
        return twin

    def release(self, prediction_too: bool = True) -> None:
        """Free the memory of what can be read again."""
        with self._lock:
            self._cache.clear()
        if prediction_too:
            self.prediction.release()

    def chunk(self, level: int, key: Key) -> NDArray[np.uint32]:
        with self._lock:
            if (chunk := self._cache.get((level, key))) is not None:
                self._cache.move_to_end((level, key))
                return chunk
        chunk = self.prediction.chunk(level, key)
        if self.offset:
            np.add(chunk, np.uint32(self.offset), out=chunk, where=chunk > 0)
        with self._lock:
            for change in self._changes_in(level, key):
                paint(chunk, cell_of(key), change.runs, change.after, level)
            self._cache[level, key] = chunk
            if len(self._cache) > _CACHED_CHUNKS:
                self._cache.popitem(last=False)
        return chunk

    def _changes_in(self, level: int, key: Key) -> list[Change]:
        """In the order in which they were pushed."""
        keys = [k for k in self._changes if _above(k, level) == key] if level else [key]
        found = dict(entry for own in keys for entry in self._changes.get(own, ()))
        return [found[place] for place in sorted(found)]

    def _may_hold(self, key: Key, label: int) -> bool:
        with self._lock:
            changes = self._changes_in(0, key)
        is_predicted = self.prediction.index.may_hold(key, label - self.offset)
        return is_predicted or any(label in change.touched for change in changes)

    def _paint_cached(self, change: Change, labels: NDArray[Any]) -> None:
        for level in range(len(self.levels) * bool(self._cache)):
            for key in {_above(key, level) for key in _keys(change)}:
                if (chunk := self._cache.get((level, key))) is not None:
                    paint(chunk, cell_of(key), change.runs, labels, level)


def _keys(change: Change) -> set[Key]:
    cells = (box.coarser(CHUNK[0]) for box in change.boxes)
    return {key for c in cells for key in product(range(c.top, c.bottom), range(c.left, c.right))}


def _above(key: Key, level: int) -> Key:
    return key[0] >> level, key[1] >> level


class _Level:
    def __init__(self, overlay: Overlay, level: int) -> None:
        self._overlay, self._level = overlay, level

    def get(self, key: Key, /) -> NDArray[Any]:
        return self._overlay.chunk(self._level, key)

    def __setitem__(self, key: Key, chunk: NDArray[Any], /) -> None:
        raise TypeError("Corrected labels are changed through Corrections.apply.")


def layered(runs: list[ResultArrays]) -> ResultArrays | None:
    """Runs on another grid than the first are left out. With several, there is only level 0."""
    alike = [run for run in runs if run.shape == runs[0].shape]
    if len(alike) < 2:
        return alike[0] if alike else None
    arrays = copy.copy(alike[0])
    arrays.done = [box for run in alike for box in run.done]
    arrays.object = [_plane([(run.object[0], run.done) for run in alike], 1)]
    arrays.contour = [_plane([(run.contour[0], run.done) for run in alike], 1)]
    if stride := arrays.rate_stride:
        rates = [(r.rate[0], r.done) for r in alike if r.rate and r.rate_stride == stride]
        arrays.rate = [_plane(rates, stride)]
    return arrays


def _plane(layers: list[tuple[ChunkedArray, list[Box]]], stride: int) -> ChunkedArray:
    first = layers[0][0]
    return ChunkedArray(first.box.shape, first.dtype, CHUNK, _Layers(layers, stride))


class _Layers:
    def __init__(self, layers: list[tuple[ChunkedArray, list[Box]]], stride: int) -> None:
        self._base = layers[0][0]
        self._later = [(plane, box.coarser(stride)) for plane, done in layers[1:] for box in done]

    def get(self, key: tuple[int, int], /) -> NDArray[Any]:
        cell = cell_of(key)
        chunk = self._base.read(cell)
        for plane, box in self._later:
            if (part := box & cell).area:
                chunk[part.within(cell)] = plane.read(part)
        return chunk

    def __setitem__(self, key: tuple[int, int], chunk: NDArray[Any], /) -> None:
        raise TypeError("A prediction's maps never change.")
