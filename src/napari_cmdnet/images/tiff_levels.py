"""Read any part of a large TIFF without loading the rest."""

import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.strips import DecodedStrips, RawPixels
from napari_cmdnet.lazy import LazyArray, box_of

MAX_SEGMENT_BYTES = 4 << 30
"""Of one compressed tile or strip, which can only be decoded whole."""
# A plane of strips this small is read a few times at most, so its strips are not kept.
_DECODED_AGAIN_BYTES = 1 << 24


class OpenFile:
    """Closes the file once no array reads from it."""

    def __init__(self, path: Path) -> None:
        self.tiff = tifffile.TiffFile(path)
        self.tiff.filehandle.set_lock(True)
        weakref.finalize(self, self.tiff.close)


def lazy_level(file: OpenFile, level: tifffile.TiffPageSeries) -> Any:
    if level.dataoffset is not None:
        dtype = file.tiff.byteorder + level.dtype.char
        path, row_axis = Path(file.tiff.filehandle.path), max(level.axes.find("Y"), 0)
        return RawPixels(path, level.dataoffset, level.shape, dtype, row_axis)
    page = level.keyframe
    if _segment_bytes(page) > MAX_SEGMENT_BYTES:
        raise InputError(
            f"{file.tiff.filename} is compressed in pieces that are past the limit of "
            f"{MAX_SEGMENT_BYTES >> 30} GB each. Save it as a tiled TIFF."
        )
    is_regular = level.shape[-page.ndim :] == page.shape and page.imagedepth == 1
    if is_regular and not level.is_multifile and len(level) * page.size == level.size:
        return _Segments(file, level)
    import zarr

    return _Held(file, zarr.open_array(level.aszarr(level=0), mode="r"))


def _segment_bytes(page: Any) -> int:
    return int(math.prod(page.chunks) * page.dtype.itemsize)


class _Held(LazyArray):
    def __init__(self, file: OpenFile, array: Any) -> None:
        super().__init__(array.shape, array.dtype)
        self._file, self._array = file, array

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return np.asarray(self._array[slices])


class _Segments(LazyArray):
    """Decodes tiles or strips in the calling thread: several times faster than through Zarr."""

    def __init__(self, file: OpenFile, level: tifffile.TiffPageSeries) -> None:
        super().__init__(level.shape, level.dtype)
        self._file, self._pages, self._layout = file, list(level), level.keyframe
        self._segment = _decoder(file, self._pages, level.keyframe)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        layout = self._layout
        leading = self.ndim - layout.ndim
        spans = dict(zip(layout.axes, slices[leading:], strict=True))
        box = box_of(spans["Y"], spans["X"])
        pages = np.arange(len(self._pages)).reshape(self.shape[:leading])[slices[:leading]]
        planes = [self._read_page(int(index), box) for index in pages.flat]
        block = np.stack(planes) if len(planes) > 1 else planes[0]
        in_page = [dict(zip("YX", box.shape, strict=True)).get(axis, -1) for axis in layout.axes]
        samples: Any = [spans[axis] if axis == "S" else slice(None) for axis in layout.axes]
        return block.reshape(*pages.shape, *in_page)[..., *samples]

    def _read_page(self, page: int, box: Box) -> NDArray[Any]:
        """Separate samples, rows, columns, interleaved samples."""
        layout = self._layout
        separate, _, height, width, interleaved = layout.shaped
        strip = layout.rowsperstrip, width
        tile = (layout.tilelength, layout.tilewidth) if layout.is_tiled else strip
        down, across = math.ceil(height / tile[0]), math.ceil(width / tile[1])
        unscanned = 255 if self.dtype == np.uint8 and interleaved > 1 else 0
        result = np.empty((separate, *box.shape, interleaved), self.dtype)
        for sample in range(separate):
            for cell in box.tiles(*tile):
                index = (sample * down + cell.top // tile[0]) * across + cell.left // tile[1]
                part = box & cell
                try:
                    pixels = self._segment(page, index)
                    values = unscanned if pixels is None else pixels[part.within(cell)]
                    result[sample][part.within(box)] = values
                except (ValueError, RuntimeError, IndexError) as error:
                    raise OSError(
                        f"the tile at {cell} of its level is damaged ({error})"
                    ) from error
        return result


def _decoder(
    file: OpenFile, pages: list[Any], layout: Any
) -> Callable[[int, int], NDArray[Any] | None]:
    """A function that gives one tile or strip of one page, or None if it was not scanned."""
    decode, handle = layout.decode, file.tiff.filehandle

    def segment(number: int, index: int) -> NDArray[Any] | None:
        page = pages[number]
        if page is None or not (count := page.databytecounts[index]):
            return None
        if page.dataoffsets[index] + count > handle.size:
            raise ValueError("the file ends early")
        with handle.lock:
            handle.seek(page.dataoffsets[index])
            data = handle.read(count)
        tables = {"jpegtables": page.jpegtables, "jpegheader": layout.jpegheader}
        return np.asarray(decode(data, index, **tables)[0][0])

    is_small = layout.size * layout.dtype.itemsize <= _DECODED_AGAIN_BYTES
    return segment if layout.is_tiled or is_small else DecodedStrips(segment)
