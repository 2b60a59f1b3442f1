"""Arrays that are read or computed only where they are indexed, and pyramids of them."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import EllipsisType
from typing import Any, Protocol, SupportsIndex, TypeVar

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.core.rle import ROW, START, STOP, Runs

CHUNK: Shape = (512, 512)
"""The shape of a chunk of labels or maps, in memory and on disk."""
# Chunks share this many locks. A prime spreads neighbouring chunks over them.
_LOCK_COUNT = 61
_COPY_BLOCK_SIDE = 4 * CHUNK[0]

Pixels = NDArray[Any]
"""Values in whatever type their file or their owner chose."""
ChunkKey = tuple[int, int]
"""The row and column of a chunk, counted in chunks."""

_AxisIndex = SupportsIndex | slice | EllipsisType
_Position = TypeVar("_Position", int, Runs)


class Sliceable(Protocol):
    """An array that gives its values when it is indexed: NumPy's, Dask's, Zarr's or ours."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""

    def __getitem__(self, key: Any, /) -> Any: ...


class LazyArray(ABC):
    """A read-only array whose subclass supplies blocks of values on demand.

    It takes integers, slices and an ellipsis, which is what napari and Dask ask of an array.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)

    @abstractmethod
    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        """Return the block given by one slice per axis. No slice is empty or has a step."""

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __deepcopy__(self, memo: dict[int, object]) -> "LazyArray":
        """Return the array itself, since it is read-only. napari's Duplicate needs this."""
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Pixels:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: _AxisIndex | tuple[_AxisIndex, ...]) -> Pixels:
        picks = self._positions_picked(key)
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        if not all(spans):
            return np.zeros([len(pick) for pick in picks if isinstance(pick, range)], self.dtype)
        # Read the block that holds all the positions, then apply the steps and drop picked axes.
        block = self._read(tuple(slice(min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in spans))
        steps = (slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        return block[tuple(steps)]

    def _positions_picked(self, key: _AxisIndex | tuple[_AxisIndex, ...]) -> list[int | range]:
        """Resolve an index to one position, or one range of positions, for each axis."""
        parts = key if isinstance(key, tuple) else (key,)
        explicit = [part for part in parts if not isinstance(part, EllipsisType)]
        gap = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
        explicit[gap:gap] = [slice(None)] * (self.ndim - len(explicit))
        return [range(side)[part] for side, part in zip(self.shape, explicit, strict=True)]


def box_from_slices(rows: slice, columns: slice) -> Box:
    """Return the box that two slices select. Both must state their start and stop."""
    return Box(rows.start, columns.start, rows.stop, columns.stop)


class ComputedArray(LazyArray):
    """A plane whose values come from a function of a box."""

    def __init__(self, shape: Shape, dtype: DTypeLike, read: Callable[[Box], Pixels]) -> None:
        super().__init__(shape, dtype)
        self.read = read

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        return self.read(box_from_slices(*slices))


class PlaneStack(LazyArray):
    """Planes of one shape, stacked in raster order along new first axes of `stack_shape`."""

    def __init__(self, planes: Sequence[Sliceable], stack_shape: tuple[int, ...]) -> None:
        super().__init__((*stack_shape, *planes[0].shape), planes[0].dtype)
        self._planes = planes
        self._indices = np.arange(len(planes)).reshape(stack_shape)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        indices = self._indices[slices[:-2]]
        planes = [self._planes[int(index)] for index in indices.flat]
        blocks = np.stack([plane[slices[-2:]] for plane in planes])
        return blocks.reshape(*indices.shape, *blocks.shape[1:])


class ChannelStack(LazyArray):
    """Arrays of one shape, stacked as channels along a new last axis."""

    def __init__(self, arrays: Sequence[Sliceable]) -> None:
        dtype = np.result_type(*(array.dtype for array in arrays))
        super().__init__((*arrays[0].shape, len(arrays)), dtype)
        self._arrays = arrays

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        channels = self._arrays[slices[-1]]
        return np.stack([np.asarray(channel[slices[:-1]]) for channel in channels], -1)


def chunk_extent(key: ChunkKey) -> Box:
    """Return the pixels of the chunk at `key`, for chunks of shape `CHUNK`."""
    row, column = key
    return Box(row, column, row + 1, column + 1).finer(CHUNK[0])


class Chunks(Protocol):
    """A store of chunks by row and column, such as a dict. One that was never set is all zero."""

    def get(self, key: ChunkKey, /) -> Pixels | None:
        """Return a chunk, or None if it was never set."""

    def __setitem__(self, key: ChunkKey, chunk: Pixels, /) -> None: ...


class _CompressedChunks:
    """Chunks compressed in memory. A slide's labels take about a hundredth of their size."""

    def __init__(self, shape: Shape, dtype: DTypeLike) -> None:
        self._shape = shape
        self._dtype = dtype
        self._compressed: dict[ChunkKey, bytes | bytearray] = {}

    def get(self, key: ChunkKey, /) -> Pixels | None:
        if key not in self._compressed:
            return None
        decoded = bytearray(imagecodecs.zstd_decode(self._compressed[key]))
        return np.frombuffer(decoded, self._dtype).reshape(self._shape)

    def __setitem__(self, key: ChunkKey, chunk: Pixels, /) -> None:
        values = np.asarray(chunk, self._dtype).tobytes()
        self._compressed[key] = imagecodecs.zstd_encode(values, level=1)


class ChunkedArray(LazyArray):
    """A plane that is kept in chunks, and that several threads may write to.

    Args:
        shape: The plane's height and width.
        dtype: The type of its values.
        chunk: The shape of every chunk, including those that reach past the plane's edge.
        chunks: Where the chunks are kept. By default, in a new dict.
    """

    def __init__(
        self, shape: Shape, dtype: DTypeLike, chunk: Shape = CHUNK, chunks: Chunks | None = None
    ) -> None:
        super().__init__(shape, dtype)
        self.chunk = chunk
        self.chunks: Chunks = {} if chunks is None else chunks
        self.box = Box.from_shape(shape)
        self._locks = [threading.RLock() for _ in range(_LOCK_COUNT)]

    def __deepcopy__(self, memo: dict[int, object]) -> "ChunkedArray":
        """Copy the present pixels into memory, compressed, so that later edits leave them be."""
        copy = ChunkedArray(self.box.shape, self.dtype, self.chunk)
        copy.chunks = _CompressedChunks(self.chunk, self.dtype)
        for key in map(self.key, self.cells(self.box)):
            chunk = self.chunks.get(key)
            if chunk is not None and chunk.any():
                copy.chunks[key] = chunk
        return copy

    def cells(self, box: Box) -> Iterator[Box]:
        """Yield the *cell*, or whole extent in pixels, of each chunk that `box` touches."""
        return (box & self.box).tiles(*self.chunk)

    def key(self, cell: Box) -> ChunkKey:
        """Return the key of the chunk whose extent is `cell`."""
        return cell.top // self.chunk[0], cell.left // self.chunk[1]

    def read(self, box: Box) -> Pixels:
        """Return a copy of the values in `box`, with zeros past the plane's edge."""
        result = np.zeros(box.shape, self.dtype)
        for cell in self.cells(box):
            key = self.key(cell)
            with self._lock_of(key):  # Windows cannot replace a file while it is being read
                chunk = self.chunks.get(key)
            if chunk is not None:
                part = box & cell
                result[part.within(box)] = chunk[part.within(cell)]
        return result

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        return self.read(box_from_slices(*slices))

    def write(self, box: Box, values: Pixels) -> None:
        """Store `values`, which have the shape of `box`."""
        for cell in self.cells(box):
            part = box & cell
            fills_chunk = part == cell & self.box
            with self.editing(cell, blank=fills_chunk) as chunk:
                chunk[part.within(cell)] = values[part.within(box)]

    @contextmanager
    def editing(self, cell: Box, blank: bool = False) -> Iterator[Pixels]:
        """Lock one chunk, yield it to be changed in place, and then store it.

        If `blank`, it starts as zeros, and what it held is not read.
        """
        key = self.key(cell)
        with self._lock_of(key):
            chunk = None if blank else self.chunks.get(key)
            if chunk is None:
                chunk = np.zeros(self.chunk, self.dtype)
            yield chunk
            self.chunks[key] = chunk

    def _lock_of(self, key: ChunkKey) -> AbstractContextManager[bool]:
        return self._locks[hash(key) % _LOCK_COUNT]


Pyramid = list[ChunkedArray]
"""A plane at full size, then at half the size, and so on.

A pixel of level n is the middle pixel of its block of 2ⁿ × 2ⁿ at level 0. Nothing is averaged, so
labels stay labels and any part can be written without reading its neighbours.
"""


def level_shapes(shape: Shape) -> list[Shape]:
    """Return the shapes of a pyramid's levels, halving until one is at most two chunks a side."""
    shapes = [shape]
    while max(shapes[-1]) > 2 * max(CHUNK):
        shapes.append(Box.from_shape(shapes[-1]).coarser(2).shape)
    return shapes


def _first_at(position: _Position, level: int) -> _Position:
    """Return the first pixel of a level whose sample lies at or past `position` of level 0."""
    factor = 1 << level
    return (position - factor // 2 + factor - 1) // factor


def downsample_block(box: Box, values: Pixels, level: int) -> tuple[Box, Pixels]:
    """Downsample `values`, which fill `box` at level 0, to a box of `level` and its values."""
    factor = 1 << level
    coarse = Box(*(_first_at(edge, level) for edge in box))
    top = coarse.top * factor + factor // 2 - box.top
    left = coarse.left * factor + factor // 2 - box.left
    return coarse, values[top::factor, left::factor]


def write(pyramid: Pyramid, box: Box, values: Pixels) -> None:
    """Store `values`, which fill `box` at level 0, in every level of a pyramid."""
    for level, array in enumerate(pyramid):
        array.write(*downsample_block(box, values, level))


def downsample_runs(runs: Runs, level: int) -> tuple[Runs, NDArray[np.intp]]:
    """Downsample runs to `level`. Also return the index of the run that each came from."""
    factor = 1 << level
    coarse = _first_at(runs, level)
    is_on_sampled_row = runs[:, ROW] % factor == factor // 2
    kept = np.flatnonzero(is_on_sampled_row & (coarse[:, START] < coarse[:, STOP]))
    return coarse[kept], kept


def copy_labels(labels: Sliceable, target: Pyramid, progress: Progress) -> int:
    """Fill an empty pyramid from a plane of its shape, and return the highest label."""
    whole = Box.from_shape(labels.shape)
    blocks = [block & whole for block in whole.tiles(_COPY_BLOCK_SIDE, _COPY_BLOCK_SIDE)]
    highest = 0
    for done, block in enumerate(blocks):
        progress(done / len(blocks))
        values = np.asarray(labels[block.slices], np.uint32)
        if values.any():
            write(target, block, values)
            highest = max(highest, int(values.max()))
    return highest
