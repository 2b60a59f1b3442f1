"""Arrays that are read or computed only where they are indexed, and pyramids of them."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.core.rle import ROW, START, STOP, Runs

CHUNK: Shape = (512, 512)
_LOCKS = 61


Pixels = NDArray[Any]
"""Values in whatever type their file or their owner chose."""


class Sliceable(Protocol):
    """Any array that gives its values when it is indexed: NumPy's, Dask's, Zarr's or ours."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""

    def __getitem__(self, key: Any, /) -> Any: ...


class LazyArray(ABC):
    """Takes integers, slices and an ellipsis, which is what napari and Dask ask of an array."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)

    @abstractmethod
    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        """The block given by one slice per axis; none is empty or has a step."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyArray":
        """It cannot be written to, so it serves as its own copy, as napari's Duplicate needs."""
        return self

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def __getitem__(self, key: Any) -> NDArray[Any]:
        keys = list(key) if isinstance(key, tuple) else [key]
        gap = next((i for i, part in enumerate(keys) if part is Ellipsis), len(keys))
        keys[gap : gap + 1] = [slice(None)] * (self.ndim - len(keys) + (gap < len(keys)))
        picks = [range(side)[part] for side, part in zip(self.shape, keys, strict=True)]
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        if not all(spans):
            return np.zeros([len(pick) for pick in picks if isinstance(pick, range)], self.dtype)
        block = self._read(tuple(slice(min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in spans))
        steps = (slice(None, None, pick.step) if isinstance(pick, range) else 0 for pick in picks)
        return block[tuple(steps)]


def box_of(rows: slice, columns: slice) -> Box:
    return Box(rows.start, columns.start, rows.stop, columns.stop)


class Computed(LazyArray):
    """A plane given by a function of a box."""

    def __init__(self, shape: Shape, dtype: DTypeLike, read: Callable[[Box], NDArray[Any]]) -> None:
        super().__init__(shape, dtype)
        self.read = read

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return self.read(box_of(*slices))


class Planes(LazyArray):
    """Planes of one shape, in raster order along new first axes."""

    def __init__(self, planes: list[Any], stack_shape: tuple[int, ...]) -> None:
        super().__init__((*stack_shape, *planes[0].shape), planes[0].dtype)
        self._planes, self._numbers = planes, np.arange(len(planes)).reshape(stack_shape)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        numbers = self._numbers[slices[:-2]]
        blocks = np.stack([self._planes[number][slices[-2:]] for number in numbers.flat])
        return blocks.reshape(*numbers.shape, *blocks.shape[1:])


class Stacked(LazyArray):
    """Arrays of one shape along a new last axis."""

    def __init__(self, arrays: list[Any]) -> None:
        dtype = np.result_type(*(array.dtype for array in arrays))
        super().__init__((*arrays[0].shape, len(arrays)), dtype)
        self._arrays = arrays

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return np.stack([np.asarray(array[slices[:-1]]) for array in self._arrays[slices[-1]]], -1)


def cell_of(key: tuple[int, int]) -> Box:
    """The pixels of a chunk of the usual size."""
    return Box(*key, key[0] + 1, key[1] + 1).finer(CHUNK[0])


class Chunks(Protocol):
    """Chunks by row and column. One that was never set is all zero."""

    def get(self, key: tuple[int, int], /) -> NDArray[Any] | None: ...

    def __setitem__(self, key: tuple[int, int], chunk: NDArray[Any], /) -> None: ...


class _CompressedChunks:
    """Chunks in memory. A slide's labels take about a hundredth of their size."""

    def __init__(self, shape: Shape, dtype: DTypeLike) -> None:
        self._shape, self._dtype = shape, dtype
        self._compressed: dict[tuple[int, int], Any] = {}

    def get(self, key: tuple[int, int], /) -> NDArray[Any] | None:
        if key not in self._compressed:
            return None
        decoded = bytearray(imagecodecs.zstd_decode(self._compressed[key]))
        return np.frombuffer(decoded, self._dtype).reshape(self._shape)

    def __setitem__(self, key: tuple[int, int], chunk: NDArray[Any], /) -> None:
        values = np.asarray(chunk, self._dtype).tobytes()
        self._compressed[key] = imagecodecs.zstd_encode(values, level=1)


class ChunkedArray(LazyArray):
    def __init__(
        self, shape: Shape, dtype: DTypeLike, chunk: Shape = CHUNK, chunks: Chunks | None = None
    ) -> None:
        super().__init__(shape, dtype)
        self.chunk = chunk
        self.chunks: Chunks = {} if chunks is None else chunks
        self.box = Box.of(shape)
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def __deepcopy__(self, memo: dict[int, Any]) -> "ChunkedArray":
        """Copy the present pixels into memory, compressed, so that later edits leave them be."""
        copy = ChunkedArray((self.box.bottom, self.box.right), self.dtype, self.chunk)
        copy.chunks = _CompressedChunks(self.chunk, self.dtype)
        for key in map(self.key, self.cells(self.box)):
            if (chunk := self.chunks.get(key)) is not None and chunk.any():
                copy.chunks[key] = chunk
        return copy

    def cells(self, box: Box) -> Iterator[Box]:
        """The whole extent of each chunk that `box` touches."""
        return (box & self.box).tiles(*self.chunk)

    def key(self, cell: Box) -> tuple[int, int]:
        return cell.top // self.chunk[0], cell.left // self.chunk[1]

    def read(self, box: Box) -> NDArray[Any]:
        """A copy of `box`, with zeros past the edge."""
        result = np.zeros(box.shape, self.dtype)
        for cell in self.cells(box):
            if (chunk := self.chunks.get(self.key(cell))) is not None:
                result[(box & cell).within(box)] = chunk[(box & cell).within(cell)]
        return result

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return self.read(box_of(*slices))

    def write(self, box: Box, values: NDArray[Any]) -> None:
        for cell in self.cells(box):
            part = box & cell
            with self.editing(cell, blank=part == cell & self.box) as chunk:
                chunk[part.within(cell)] = values[part.within(box)]

    @contextmanager
    def editing(self, cell: Box, blank: bool = False) -> Iterator[NDArray[Any]]:
        """One chunk to change in place. If `blank`, what it held is not read."""
        key = self.key(cell)
        with self._locks[hash(key) % _LOCKS]:
            chunk = None if blank else self.chunks.get(key)
            if chunk is None:
                chunk = np.zeros(self.chunk, self.dtype)
            yield chunk
            self.chunks[key] = chunk


Pyramid = list[ChunkedArray]

_BLOCK = 4 * CHUNK[0]


def level_shapes(shape: Shape) -> list[Shape]:
    """Halve until the whole plane is at most two chunks a side."""
    shapes = [shape]
    while max(shapes[-1]) > 2 * max(CHUNK):
        shapes.append(Box.of(shapes[-1]).coarser(2).shape)
    return shapes


def _first_at(position: Any, level: int) -> Any:
    """The first pixel of a level whose sample lies at or past `position`."""
    factor = 1 << level
    return (position - factor // 2 + factor - 1) // factor


def sampled(box: Box, values: NDArray[Any], level: int) -> tuple[Box, NDArray[Any]]:
    """The pixels of `level` that come from `values`, which fill `box` at level 0."""
    factor = 1 << level
    coarse = Box(*(_first_at(edge, level) for edge in box))
    top, left = (n * factor + factor // 2 - edge for n, edge in zip(coarse[:2], box, strict=False))
    return coarse, values[top::factor, left::factor]


def write(pyramid: Pyramid, box: Box, values: NDArray[Any]) -> None:
    for level, array in enumerate(pyramid):
        array.write(*sampled(box, values, level))


def runs_at(runs: Runs, level: int) -> tuple[Runs, NDArray[np.intp]]:
    """The runs as they appear at `level`, and the index of the run that each came from."""
    factor = 1 << level
    coarse = _first_at(runs, level)
    (kept,) = np.nonzero(
        (runs[:, ROW] % factor == factor // 2) & (coarse[:, START] < coarse[:, STOP])
    )
    return coarse[kept], kept


def copy_labels(labels: Any, target: Pyramid, progress: Progress) -> int:
    """Fill an empty pyramid from a plane of its shape. Returns the highest label."""
    whole, highest = Box.of(labels.shape), 0
    blocks = [block & whole for block in whole.tiles(_BLOCK, _BLOCK)]
    for done, block in enumerate(blocks):
        progress(done / len(blocks))
        values = np.asarray(labels[block.slices], np.uint32)
        if values.any():
            write(target, block, values)
            highest = max(highest, int(values.max()))
    return highest
