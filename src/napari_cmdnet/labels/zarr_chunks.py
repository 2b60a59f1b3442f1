"""The chunk files of a Zarr array, read and written directly.

Zarr's own calls share one event loop, which sixteen threads would queue for.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core.arrays import CHUNK, cell_of
from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import replacing

ZSTD_LEVEL = 1
Key = tuple[int, int]


class ZarrChunks:
    """`folder` is asked anew each time, because a result is renamed when it is finished."""

    def __init__(
        self,
        folder: Callable[[], Path],
        dtype: DTypeLike,
        was_written: Callable[[Key], bool] = lambda key: False,
    ) -> None:
        """To Zarr a chunk without a file is empty, so only `was_written` tells that one is lost."""
        self._folder, self._was_written = folder, was_written
        self._dtype = np.dtype(dtype).newbyteorder("<")

    def _path(self, key: Key) -> Path:
        return self._folder() / f"{key[0]}/{key[1]}"

    def get(self, key: Key, /) -> NDArray[Any] | None:
        path, chunk = self._path(key), np.empty(CHUNK, self._dtype)
        try:
            decoded = imagecodecs.zstd_decode(path.read_bytes(), out=chunk.data.cast("B"))
            if len(decoded) != chunk.nbytes:
                raise OSError("it ends early")
        except (OSError, imagecodecs.ZstdError) as error:
            if isinstance(error, FileNotFoundError) and not self._was_written(key):
                return None
            reason = getattr(error, "strerror", None) or error
            raise StorageError(
                f"Cannot read {path}, which holds {cell_of(key)}: {reason}. "
                "Restore it from a backup, or delete this result and segment again."
            ) from error
        return chunk

    def __setitem__(self, key: Key, chunk: NDArray[Any], /) -> None:
        values: Any = chunk.astype(self._dtype, copy=False)
        data = imagecodecs.zstd_encode(values, level=ZSTD_LEVEL)
        try:
            with replacing(self._path(key), durable=False) as temporary:
                temporary.write_bytes(data)
        except StorageError as error:
            raise StorageError(
                f"{error} That is {cell_of(key)} of the result. "
                "Finished tiles are kept: run again to go on from there."
            ) from error


def stored_keys(folder: Path) -> list[Key]:
    def numbered(parent: Path) -> list[int]:
        names = os.listdir(parent) if parent.is_dir() else ()  # noqa: PTH208
        return [int(name) for name in names if name.isdecimal()]

    return [(row, column) for row in numbered(folder) for column in numbered(folder / str(row))]
