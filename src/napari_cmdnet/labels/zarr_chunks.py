"""The chunk files of a Zarr array, read and written directly.

Zarr's own calls share one event loop, which sixteen threads would queue for.
"""

import os
from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike

from napari_cmdnet.core.arrays import CHUNK, Pixels, chunk_extent
from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import atomic_write

ZSTD_LEVEL = 1

ChunkKey = tuple[int, int]
"""A chunk's row and column among the chunks."""


class ZarrChunks:
    """The chunks of a `ChunkedArray`, as one zstd-compressed file each.

    Args:
        folder: Gives the folder of the files. It is called for each chunk, because a result is
            renamed when it is finished.
        dtype: Of the values.
        was_written: Tells whether a chunk should have a file. To Zarr a chunk without one is
            empty, so only this shows that one is lost.
    """

    def __init__(
        self,
        folder: Callable[[], Path],
        dtype: DTypeLike,
        was_written: Callable[[ChunkKey], bool] = lambda key: False,
    ) -> None:
        self._folder = folder
        self._was_written = was_written
        self._dtype = np.dtype(dtype).newbyteorder("<")

    def _path(self, key: ChunkKey) -> Path:
        return self._folder() / f"{key[0]}/{key[1]}"

    def get(self, key: ChunkKey, /) -> Pixels | None:
        """Read a chunk, or return None if it was never written. A lost or damaged one raises."""
        path = self._path(key)
        chunk = np.empty(CHUNK, self._dtype)
        try:
            decoded = imagecodecs.zstd_decode(path.read_bytes(), out=chunk.data.cast("B"))
            if len(decoded) != chunk.nbytes:
                raise OSError("it ends early")
        except (OSError, imagecodecs.ZstdError) as error:
            if isinstance(error, FileNotFoundError) and not self._was_written(key):
                return None
            reason = getattr(error, "strerror", None) or error
            raise StorageError(
                f"Cannot read {path}, which holds {chunk_extent(key)}: {reason}. "
                "Restore it from a backup, or delete this result and segment again."
            ) from error
        return chunk

    def __setitem__(self, key: ChunkKey, chunk: Pixels, /) -> None:
        values = chunk.astype(self._dtype, copy=False)
        # imagecodecs takes any buffer, whatever its stubs say, and `tobytes` would copy.
        data = imagecodecs.zstd_encode(values, level=ZSTD_LEVEL)  # type: ignore[arg-type]
        try:
            with atomic_write(self._path(key), durable=False) as temporary:
                temporary.write_bytes(data)
        except StorageError as error:
            raise StorageError(
                f"{error} That is {chunk_extent(key)} of the result. "
                "Finished tiles are kept: run again to go on from there."
            ) from error


def stored_keys(folder: Path) -> list[ChunkKey]:
    """List the chunks that have a file in `folder`."""
    return [
        (row, column)
        for row in _numbered_entries(folder)
        for column in _numbered_entries(folder / str(row))
    ]


def _numbered_entries(folder: Path) -> list[int]:
    names = os.listdir(folder) if folder.is_dir() else ()  # noqa: PTH208
    return [int(name) for name in names if name.isdecimal()]
