"""The chunk files of a Zarr array, read and written directly.

Zarr's own calls share one event loop, which sixteen threads would queue for.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import replacing
from napari_cmdnet.geometry import Box
from napari_cmdnet.storage.chunked import CHUNK

ZSTD_LEVEL = 1


class ZarrChunks:
    """`folder` is asked anew each time, because a result is renamed when it is finished."""

    def __init__(self, folder: Callable[[], Path], dtype: DTypeLike) -> None:
        self._folder = folder
        self._dtype = np.dtype(dtype).newbyteorder("<")

    def _path(self, key: tuple[int, int]) -> Path:
        return self._folder() / f"{key[0]}/{key[1]}"

    def get(self, key: tuple[int, int], /) -> NDArray[Any] | None:
        path, chunk = self._path(key), np.empty(CHUNK, self._dtype)
        try:
            decoded = imagecodecs.zstd_decode(path.read_bytes(), out=chunk.data.cast("B"))
            if len(decoded) != chunk.nbytes:
                raise OSError("it ends early")
        except FileNotFoundError:
            return None
        except (OSError, imagecodecs.ZstdError) as error:
            raise StorageError(
                f"Cannot read {path}, which holds {_place(key)}: {error}. "
                "Delete this result and segment again."
            ) from error
        return chunk

    def __setitem__(self, key: tuple[int, int], chunk: NDArray[Any], /) -> None:
        values: Any = chunk.astype(self._dtype, copy=False)
        data = imagecodecs.zstd_encode(values, level=ZSTD_LEVEL)
        try:
            with replacing(self._path(key), durable=False) as temporary:
                temporary.write_bytes(data)
        except StorageError as error:
            raise StorageError(
                f"{error} That is {_place(key)} of the result. "
                "Finished tiles are kept: run again to go on from there."
            ) from error


def _place(key: tuple[int, int]) -> Box:
    return Box(*key, key[0] + 1, key[1] + 1).finer(CHUNK[0])
