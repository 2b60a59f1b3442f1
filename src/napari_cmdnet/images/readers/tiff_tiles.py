"""Read any part of a large TIFF, in tiles or in strips, without loading the rest."""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import tifffile
from numpy.typing import DTypeLike

from napari_cmdnet.core.arrays import LazyArray, Pixels, Sliceable, box_from_slices
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box

_MAPPED_BYTES = 1 << 24
# A stack may be far larger than the disk's free space, so the file then starts afresh.
_MAX_BYTES_ON_DISK = 4 << 30

MAX_SEGMENT_BYTES = 4 << 30
"""The limit on a *segment*: one compressed tile or strip, which can only be decoded whole."""
# A plane of strips this small is read a few times at most, so its strips are not kept.
_DECODED_AGAIN_BYTES = 1 << 24

SegmentReader = Callable[[int, int], Pixels | None]
"""Given the indices of a page and of a segment, returns its pixels, or None if not scanned."""


class OpenFile:
    """An open TIFF that threads may share, and that is closed once no array reads from it."""

    def __init__(self, path: Path) -> None:
        self.tiff = tifffile.TiffFile(path)
        self.tiff.filehandle.set_lock(True)
        weakref.finalize(self, self.tiff.close)


def lazy_level(file: OpenFile, level: tifffile.TiffPageSeries) -> LazyArray:
    """Return one level of a series as a lazy array, read in the fastest way for its layout."""
    if level.dataoffset is not None:
        return _RawPixels(
            path=Path(file.tiff.filehandle.path),
            offset=level.dataoffset,
            shape=level.shape,
            dtype=file.tiff.byteorder + level.dtype.char,
            row_axis=max(level.axes.find("Y"), 0),
        )
    page = level.keyframe
    if math.prod(page.chunks) * level.dtype.itemsize > MAX_SEGMENT_BYTES:
        raise InputError(
            f"{file.tiff.filename} is compressed in pieces that are past the limit of "
            f"{MAX_SEGMENT_BYTES >> 30} GB each. Save it as a tiled TIFF."
        )
    is_regular = level.shape[-page.ndim :] == page.shape and page.imagedepth == 1
    if is_regular and not level.is_multifile and len(level) * page.size == level.size:
        return _Segments(file, level)
    import zarr

    return _ThroughZarr(file, zarr.open_array(level.aszarr(level=0), mode="r"))


class _RawPixels(LazyArray):
    """Uncompressed pixels in a file.

    Whatever is read through a memory map stays in the process until the map is closed, so each
    band of rows is read through a map of its own.
    """

    def __init__(
        self, path: Path, offset: int, shape: tuple[int, ...], dtype: DTypeLike, row_axis: int
    ) -> None:
        super().__init__(shape, np.dtype(dtype).newbyteorder("="))
        # Kept open, so that the image may be moved or renamed while it is on show.
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._offset = offset
        self._stored_type = np.dtype(dtype)
        self._row_axis = row_axis
        self._mapped()  # refuses a file that ends early

    def _mapped(self) -> Pixels:
        with self._lock:
            return np.memmap(self._file, self._stored_type, "r", self._offset, self.shape)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        axis = self._row_axis
        rows = slices[axis]
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        row_bytes = int(np.prod(self.shape[axis + 1 :])) * self.dtype.itemsize
        height = _MAPPED_BYTES // row_bytes + 1
        for top in range(0, rows.stop - rows.start, height):
            band = (*[slice(None)] * axis, slice(top, top + height))
            result[band] = self._mapped()[slices][band]
        return result


class _StripCache:
    """A `SegmentReader` that decodes each strip once, and keeps it in a temporary file.

    A strip crosses many of the engine's tiles, and one row of those is too large for memory.
    """

    def __init__(self, decode: SegmentReader) -> None:
        self._decode = decode
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        # The offset, shape and type of each strip in the file.
        self._places: dict[tuple[int, int], tuple[int, tuple[int, ...], np.dtype[np.generic]]] = {}

    def __call__(self, page: int, index: int) -> Pixels | None:
        """Return one strip of one page, or None if it was not scanned."""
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
        """Return the temporary file, or a new and empty one if that is full."""
        if self._file is not None and self._file.seek(0, 2) <= _MAX_BYTES_ON_DISK:
            return self._file
        if self._file is not None:
            self._file.close()
        self._file = tempfile.TemporaryFile(prefix="cmdnet-")  # noqa: SIM115
        self._places = {}
        weakref.finalize(self, self._file.close)
        return self._file


class _ThroughZarr(LazyArray):
    """A level of any other layout, read through tifffile's Zarr store."""

    def __init__(self, file: OpenFile, array: Sliceable) -> None:
        super().__init__(array.shape, array.dtype)
        self._file = file  # keeps it open
        self._array = array

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        return np.asarray(self._array[slices])


class _Segments(LazyArray):
    """A level whose segments are decoded in the calling thread: several times faster than Zarr."""

    def __init__(self, file: OpenFile, level: tifffile.TiffPageSeries) -> None:
        super().__init__(level.shape, level.dtype)
        self._file = file  # keeps it open
        self._pages = list(level)
        self._layout = level.keyframe
        self._read_segment = _segment_reader(file, self._pages, level.keyframe)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        layout = self._layout
        leading = self.ndim - layout.ndim
        spans = dict(zip(layout.axes, slices[leading:], strict=True))
        box = box_from_slices(spans["Y"], spans["X"])
        pages = np.arange(len(self._pages)).reshape(self.shape[:leading])[slices[:leading]]
        planes = [self._read_page(int(index), box) for index in pages.flat]
        block = np.stack(planes) if len(planes) > 1 else planes[0]
        sides = dict(zip("YX", box.shape, strict=True))
        page_shape = [sides.get(axis, -1) for axis in layout.axes]
        key = [slice(None)] * leading
        key += [spans[axis] if axis == "S" else slice(None) for axis in layout.axes]
        return block.reshape(*pages.shape, *page_shape)[tuple(key)]

    def _read_page(self, page: int, box: Box) -> Pixels:
        """Return a box of one page as (separate samples, rows, columns, interleaved samples)."""
        layout = self._layout
        separate, _, height, width, interleaved = layout.shaped
        strip = layout.rowsperstrip, width
        tile = (layout.tilelength, layout.tilewidth) if layout.is_tiled else strip
        down = math.ceil(height / tile[0])
        across = math.ceil(width / tile[1])
        unscanned = 255 if self.dtype == np.uint8 and interleaved > 1 else 0
        result = np.empty((separate, *box.shape, interleaved), self.dtype)
        for sample in range(separate):
            for cell in box.tiles(*tile):
                index = (sample * down + cell.top // tile[0]) * across + cell.left // tile[1]
                part = box & cell
                try:
                    pixels = self._read_segment(page, index)
                    values = unscanned if pixels is None else pixels[part.within(cell)]
                    result[sample][part.within(box)] = values
                except (ValueError, RuntimeError, IndexError) as error:
                    raise OSError(
                        f"the tile at {cell} of its level is damaged ({error})"
                    ) from error
        return result


def _segment_reader(
    file: OpenFile,
    pages: Sequence[tifffile.TiffPage | tifffile.TiffFrame | None],
    layout: tifffile.TiffPage,
) -> SegmentReader:
    """Return a reader for the segments of pages that are all stored like `layout`."""
    decode = layout.decode
    handle = file.tiff.filehandle

    def segment(number: int, index: int) -> Pixels | None:
        page = pages[number]
        if page is None or not page.databytecounts[index]:
            return None
        count = page.databytecounts[index]
        if page.dataoffsets[index] + count > handle.size:
            raise ValueError("the file ends early")
        with handle.lock:
            handle.seek(page.dataoffsets[index])
            data = handle.read(count)
        pixels, *_ = decode(data, index, jpegtables=page.jpegtables, jpegheader=layout.jpegheader)
        return np.asarray(pixels)[0]  # a page has one plane of depth

    is_small = layout.nbytes <= _DECODED_AGAIN_BYTES
    return segment if layout.is_tiled or is_small else _StripCache(segment)
