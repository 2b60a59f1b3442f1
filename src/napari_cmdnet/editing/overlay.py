"""A prediction with changes laid over it, as a pyramid whose chunks are made when they are read."""

import threading
from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.editing.change import Change
from napari_cmdnet.geometry import Box
from napari_cmdnet.runs import ROW, START, Runs
from napari_cmdnet.storage.chunked import CHUNK, ChunkedArray
from napari_cmdnet.storage.prediction import Prediction, note_boxes
from napari_cmdnet.storage.pyramid import Pyramid, level_shapes, runs_at

_CACHED_CHUNKS = 128
Key = tuple[int, int]


def paint(values: NDArray[Any], box: Box, runs: Runs, labels: NDArray[Any]) -> None:
    """Write the part of each run that lies in `box` into `values`, a contiguous array of it."""
    runs = runs.copy()
    runs[:, START:] = runs[:, START:].clip(box.left, box.right)
    inside = (runs[:, ROW] >= box.top) & (runs[:, ROW] < box.bottom)
    runs, labels = runs[inside], labels[inside].astype(values.dtype)
    rle.fill(values.ravel(), rle.positions(runs, box), rle.lengths(runs), labels)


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
        self._changes: dict[tuple[int, Key], list[Change]] = {}
        self._gained: dict[int, Box] = {}
        self._located: set[int] = set()
        self._cache: OrderedDict[tuple[int, Key], NDArray[np.uint32]] = OrderedDict()
        self._lock = threading.RLock()

    def read(self, box: Box) -> NDArray[np.uint32]:
        return self.levels[0].read(box)

    def push(self, change: Change) -> None:
        with self._lock:
            note_boxes(self._gained, change.runs, change.after)
            for place in self._places(change):
                self._changes.setdefault(place, []).append(change)
                if place in self._cache:
                    _paint_chunk(self._cache[place], *place, change)

    def pop(self, change: Change) -> None:
        """Take back the last change that was pushed."""
        with self._lock:
            for place in self._places(change):
                self._changes[place].pop()
                if place in self._cache:
                    _paint_chunk(self._cache[place], *place, change.reversed())

    def locate(self, label: int, box: Box) -> None:
        """Note a box that holds all of a label."""
        with self._lock:
            self._gained[label] = self._gained.get(label, box) | box
            self._located.add(label)

    def extent(self, label: int) -> Box | None:
        """A box that holds all the pixels that a label has ever had."""
        gained = self._gained.get(label)
        predicted = None if label in self._located else self.prediction.box_of(label - self.offset)
        return predicted | gained if predicted and gained else predicted or gained

    def bounds(self, label: int) -> Box | None:
        """The smallest box that holds a label, or None if it has no pixel."""
        if (box := self.extent(label)) is None:
            return None
        own = self.read(box) == label
        rows, columns = (np.flatnonzero(own.any(axis)).tolist() for axis in (1, 0))
        if not rows:
            return None
        return Box(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1).moved(box.top, box.left)

    def copy(self) -> "Overlay":
        twin = Overlay(self.prediction, self.offset)
        with self._lock:
            twin._changes = {place: changes.copy() for place, changes in self._changes.items()}
            twin._gained, twin._located = self._gained.copy(), self._located.copy()
        return twin

    def release(self) -> None:
        with self._lock:
            self._cache.clear()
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
            for change in self._changes.get((level, key), ()):
                _paint_chunk(chunk, level, key, change)
            self._cache[level, key] = chunk
            if len(self._cache) > _CACHED_CHUNKS:
                self._cache.popitem(last=False)
        return chunk

    def _places(self, change: Change) -> list[tuple[int, Key]]:
        box = change.box
        return [
            (level, array.key(cell))
            for level, array in enumerate(self.levels)
            for cell in array.cells(box.coarser(1 << level))
        ]


def _paint_chunk(chunk: NDArray[np.uint32], level: int, key: Key, change: Change) -> None:
    runs, kept = runs_at(change.runs, level)
    paint(chunk, Box(*key, key[0] + 1, key[1] + 1).finer(CHUNK[0]), runs, change.after[kept])


class _Level:
    def __init__(self, overlay: Overlay, level: int) -> None:
        self._overlay, self._level = overlay, level

    def get(self, key: Key, /) -> NDArray[Any]:
        return self._overlay.chunk(self._level, key)

    def __setitem__(self, key: Key, chunk: NDArray[Any], /) -> None:
        raise TypeError("Corrected labels are changed through Corrections.apply.")
