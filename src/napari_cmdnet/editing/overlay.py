"""A prediction's labels with changes laid over them, and its maps with those of later runs.

Nothing is copied up front. Each chunk is put together when it is read, so a slide costs only as
much as the part in view.
"""

import copy
import threading
from collections import OrderedDict
from itertools import product

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import (
    CHUNK,
    ChunkedArray,
    Pixels,
    Pyramid,
    chunk_extent,
    level_shapes,
)
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import update_bboxes
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.scene import Labels
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.project.predictions import Prediction

_CACHED_CHUNKS = 128

ChunkKey = tuple[int, int]
"""The row and column of a chunk."""


class Overlay:
    """The labels of a prediction under a stack of changes.

    Any thread may read `levels` while one thread pushes and pops changes.
    """

    def __init__(self, prediction: Prediction, offset: int = 0) -> None:
        """Start without changes. The prediction's labels appear raised by `offset`."""
        self.prediction = prediction
        self.offset = offset
        record = prediction.record
        shapes = level_shapes(record.shape) if record.is_slide else [record.shape]
        self.levels: Pyramid = [
            ChunkedArray(shape, np.uint32, CHUNK, _LevelChunks(self, level))
            for level, shape in enumerate(shapes)
        ]
        self.box = Box.from_shape(record.shape)
        self._changes: dict[ChunkKey, list[tuple[int, Change]]] = {}
        """The changes in each chunk of level 0, with their places in the order of all."""
        self._push_count = 0
        self._touched: set[int] = set()
        """The labels that any change has touched, even one that was popped."""
        self._known_boxes: dict[int, Box] = {}
        """For each label, a box round what changes gave it and what `record_box` was told."""
        self._recorded: set[int] = set()
        """The labels that `record_box` was told of, which need no search of the prediction."""
        self._cache: OrderedDict[tuple[int, ChunkKey], NDArray[np.uint32]] = OrderedDict()
        self._lock = threading.RLock()

    def read(self, box: Box) -> NDArray[np.uint32]:
        """Return a copy of a box of the labels at full size, with zeros past the edge."""
        return self.levels[0].read(box)

    def push(self, change: Change) -> None:
        """Lay a change over the labels."""
        with self._lock:
            update_bboxes(self._known_boxes, change.runs, change.after)
            self._touched |= change.touched
            self._push_count += 1
            for key in _chunk_keys(change):
                self._changes.setdefault(key, []).append((self._push_count, change))
            self._paint_cached(change, change.after)

    def pop(self, change: Change) -> None:
        """Take back the last change that was pushed."""
        with self._lock:
            for key in _chunk_keys(change):
                self._changes[key].pop()
            self._paint_cached(change, change.before)

    def record_box(self, label: int, box: Box) -> None:
        """Note a box that holds all of a label, so that it need not be searched for."""
        with self._lock:
            if label in self._known_boxes:
                box |= self._known_boxes[label]
            self._known_boxes[label] = box
            self._recorded.add(label)

    def extent(self, label: int) -> Box | None:
        """Return a box that holds all the pixels that a label has ever had, or None."""
        known = self._known_boxes.get(label)
        if label in self._recorded:
            predicted = self.prediction.index.boxes.get(label - self.offset)
        else:
            predicted = self.prediction.find_box(label - self.offset)
        if predicted and known:
            return predicted | known
        return predicted or known

    def pixels_of(self, label: int) -> Runs:
        """Return every pixel of a label. Only the chunks that may hold it are read."""
        box = self.extent(label) or Box(0, 0, 0, 0)
        plane = self.levels[0]
        parts = [rle.EMPTY]
        for cell in plane.cells(box):
            key = plane.key(cell)
            if box.area <= rle.COMPACT_AREA or self._may_hold(key, label):
                part = cell & box
                mask = self.chunk(0, key)[part.within(cell)] == label
                parts.append(rle.from_mask(mask, part.top, part.left))
        return rle.union(*parts)

    def bounds(self, label: int) -> Box | None:
        """Return the smallest box that holds a label, or None if it has no pixel."""
        if label not in self._touched:
            return self.extent(label)
        runs = self.pixels_of(label)
        return rle.bbox(runs) if len(runs) else None

    def compact_boxes(self, label: int) -> list[Box]:
        """Return boxes that together hold a label, each small enough to read whole."""
        box = self.extent(label)
        if box is None:
            return []
        if box.area <= rle.COMPACT_AREA:
            return [box]
        return [rle.bbox(part) for part in rle.clusters(self.pixels_of(label))]

    def warm_up(self) -> None:
        """Load the kernels, and the prediction."""
        corner = Box(0, 0, 1, 1)
        one_pixel = rle.from_mask(np.ones((1, 1), bool))
        paint_runs(self.read(corner), corner, one_pixel, np.ones(1, np.uint32))

    def copy(self) -> "Overlay":
        """Return an overlay of the same prediction that later changes do not reach."""
        twin = Overlay(self.prediction, self.offset)
        with self._lock:
            twin._changes = {key: changes.copy() for key, changes in self._changes.items()}
            twin._push_count = self._push_count
            twin._touched = self._touched.copy()
            twin._known_boxes = self._known_boxes.copy()
            twin._recorded = self._recorded.copy()
        return twin

    def release(self, prediction_too: bool = True) -> None:
        """Free the memory of what can be read again."""
        with self._lock:
            self._cache.clear()
        if prediction_too:
            self.prediction.release()

    def chunk(self, level: int, key: ChunkKey) -> NDArray[np.uint32]:
        """Return one chunk of a pyramid level with the changes painted in. Do not write to it."""
        with self._lock:
            cached = self._cache.get((level, key))
            if cached is not None:
                self._cache.move_to_end((level, key))
                return cached
        chunk = self.prediction.chunk(level, key)  # outside the lock, since it may read the disk
        if self.offset:
            np.add(chunk, np.uint32(self.offset), out=chunk, where=chunk > 0)
        with self._lock:
            for change in self._changes_in(level, key):
                paint_runs(chunk, chunk_extent(key), change.runs, change.after, level)
            self._cache[level, key] = chunk
            if len(self._cache) > _CACHED_CHUNKS:
                self._cache.popitem(last=False)
        return chunk

    def _changes_in(self, level: int, key: ChunkKey) -> list[Change]:
        """List the changes that may reach a chunk, in the order in which they were pushed."""
        if level:
            fine_keys = [fine for fine in self._changes if _key_at_level(fine, level) == key]
        else:
            fine_keys = [key]
        by_place: dict[int, Change] = {}
        for fine in fine_keys:
            by_place.update(self._changes.get(fine, ()))
        return [by_place[place] for place in sorted(by_place)]

    def _may_hold(self, key: ChunkKey, label: int) -> bool:
        with self._lock:
            changes = self._changes_in(0, key)
        is_predicted = self.prediction.index.may_hold(key, label - self.offset)
        return is_predicted or any(label in change.touched for change in changes)

    def _paint_cached(self, change: Change, labels: Labels) -> None:
        """Bring the cached chunks of every level up to date."""
        if not self._cache:
            return
        fine_keys = _chunk_keys(change)
        for level in range(len(self.levels)):
            for key in {_key_at_level(fine, level) for fine in fine_keys}:
                chunk = self._cache.get((level, key))
                if chunk is not None:
                    paint_runs(chunk, chunk_extent(key), change.runs, labels, level)


class _LevelChunks:
    """One level of an overlay, as the read-only chunks of a `ChunkedArray`."""

    def __init__(self, overlay: Overlay, level: int) -> None:
        self._overlay = overlay
        self._level = level

    def get(self, key: ChunkKey, /) -> NDArray[np.uint32]:
        return self._overlay.chunk(self._level, key)

    def __setitem__(self, key: ChunkKey, chunk: Pixels, /) -> None:
        raise TypeError("Corrected labels are changed through Corrections.apply.")


def _chunk_keys(change: Change) -> set[ChunkKey]:
    """Return the chunks of level 0 that a change may reach."""
    keys: set[ChunkKey] = set()
    for box in change.boxes:
        top, left, bottom, right = box.coarser(CHUNK[0])
        keys.update(product(range(top, bottom), range(left, right)))
    return keys


def _key_at_level(key: ChunkKey, level: int) -> ChunkKey:
    """Return the chunk of `level` that covers a chunk of level 0."""
    return key[0] >> level, key[1] >> level


def paint_runs(
    values: NDArray[np.uint32], box: Box, runs: Runs, labels: Labels, level: int = 0
) -> None:
    """Paint runs into an array, clipped to it.

    Args:
        values: The array to change in place.
        box: Where `values` lies, in the pixels of `level`.
        runs: In the pixels of level 0.
        labels: One for each run.
        level: The level of the pyramid that `values` belongs to.
    """
    # The kernel would be compiled anew for any other type or layout.
    runs = np.require(runs, np.int32, ["C", "W"])
    run_labels = np.require(labels, np.uint32, ["C", "W"])
    _paint_kernel(values, box.top, box.left, runs, run_labels, level)


@njit(nogil=True, cache=True)
def _paint_kernel(
    values: NDArray[np.uint32],
    top: int,
    left: int,
    runs: Runs,
    labels: NDArray[np.uint32],
    level: int,
) -> None:
    """Paint the runs as a pyramid samples them, without an array for each step."""
    height, width = values.shape
    factor = 1 << level
    rounding = factor - 1 - factor // 2  # a coarse pixel is the middle one of those it covers
    for run in range(len(runs)):
        row = (runs[run, ROW] >> level) - top
        if 0 <= row < height and runs[run, ROW] % factor == factor // 2:
            start = ((runs[run, START] + rounding) >> level) - left
            stop = ((runs[run, STOP] + rounding) >> level) - left
            values[row, min(max(start, 0), width) : min(max(stop, 0), width)] = labels[run]


def overlay_maps(results: list[ResultArrays]) -> ResultArrays | None:
    """Return the maps of the first result, with each later one's laid over them where it ran.

    Results on another grid than the first are left out. With several, there is only level 0.
    """
    if not results:
        return None
    alike = [result for result in results if result.shape == results[0].shape]
    if len(alike) == 1:
        return alike[0]
    combined = copy.copy(alike[0])
    combined.done = [box for result in alike for box in result.done]
    combined.object = [_layered_map([(result.object[0], result.done) for result in alike], 1)]
    combined.contour = [_layered_map([(result.contour[0], result.done) for result in alike], 1)]
    stride = combined.rate_stride
    if stride:
        rates = [
            (result.rate[0], result.done)
            for result in alike
            if result.rate and result.rate_stride == stride
        ]
        combined.rate = [_layered_map(rates, stride)]
    return combined


def _layered_map(layers: list[tuple[ChunkedArray, list[Box]]], stride: int) -> ChunkedArray:
    """Combine maps that have one value per `stride` pixels, each with the boxes that it covers."""
    base, _ = layers[0]
    patches = [(plane, box.coarser(stride)) for plane, boxes in layers[1:] for box in boxes]
    return ChunkedArray(base.box.shape, base.dtype, CHUNK, _PatchedChunks(base, patches))


class _PatchedChunks:
    """The read-only chunks of a map, in which some boxes come from other maps."""

    def __init__(self, base: ChunkedArray, patches: list[tuple[ChunkedArray, Box]]) -> None:
        self._base = base
        self._patches = patches

    def get(self, key: ChunkKey, /) -> Pixels:
        cell = chunk_extent(key)
        chunk = self._base.read(cell)
        for plane, box in self._patches:
            part = box & cell
            if part.area:
                chunk[part.within(cell)] = plane.read(part)
        return chunk

    def __setitem__(self, key: ChunkKey, chunk: Pixels, /) -> None:
        raise TypeError("A prediction's maps never change.")
