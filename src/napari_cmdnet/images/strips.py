"""Read a large TIFF that has no tiles without holding its rows in memory."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.lazy import LazyArray

_MAPPED_BYTES = 1 << 24
# A stack may be far larger than the disk's free space, so the file then starts afresh.
_MOST_BYTES_ON_DISK = 4 << 30


class RawPixels(LazyArray):
    """Uncompressed pixels in a file.

    Whatever is read through a memory map stays in the process until the map is closed, so each
    band of rows is read through a map of its own.
    """

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike, row_axis: int
    ) -> None:
        super().__init__(shape, np.dtype(dtype).newbyteorder("="))
        # Kept open, so that the image may be moved or renamed while it is on show.
        self._file, self._lock = path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._offset, self._stored_type, self._row_axis = offset, np.dtype(dtype), row_axis
        self._mapped()  # refuses a file that ends early

    def _mapped(self) -> NDArray[Any]:
        with self._lock:
            return np.memmap(self._file, self._stored_type, "r", self._offset, self.shape)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        axis, rows = self._row_axis, slices[self._row_axis]
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        row_bytes = int(np.prod(self.shape[axis + 1 :])) * self.dtype.itemsize
        height = _MAPPED_BYTES // row_bytes + 1
        for top in range(0, rows.stop - rows.start, height):
            band = (*[slice(None)] * axis, slice(top, top + height))
            result[band] = self._mapped()[slices][band]
        return result


class DecodedStrips:
    """Decodes each strip once, and keeps it in a temporary file.

    A strip crosses many of the engine's tiles, and one row of those is too large for memory.
    """

    def __init__(self, decode: Callable[[int, int], NDArray[Any] | None]) -> None:
        self._decode, self._lock = decode, threading.Lock()
        self._file: IO[bytes] | None = None
        self._places: dict[tuple[int, int], tuple[int, tuple[int, ...], np.dtype[Any]]] = {}

    def __call__(self, page: int, index: int) -> NDArray[Any] | None:
        """One strip of one page, or None if it was not scanned."""
        with self._lock:  # or every thread would decode its own copy of a huge strip
            if self._file is not None and (page, index) in self._places:
                offset, shape, dtype = self._places[page, index]
                return np.memmap(self._file, dtype, "r", offset, shape)
            pixels = self._decode(page, index)
            if pixels is not None:
                file = self._file_with_room()
                offset = file.seek(0, 2)
                file.write(np.ascontiguousarray(pixels).data)
                file.flush()
                self._places[page, index] = offset, pixels.shape, pixels.dtype
            return pixels

    def _file_with_room(self) -> IO[bytes]:
        if self._file is not None and self._file.seek(0, 2) <= _MOST_BYTES_ON_DISK:
            return self._file
        if self._file is not None:
            self._file.close()
        self._file, self._places = tempfile.TemporaryFile(prefix="cmdnet-"), {}  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file
