"""A plane kept in chunks, wherever those are, that many threads read and write."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.lazy import LazyArray, box_of

CHUNK: Shape = (512, 512)
_LOCKS = 61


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
