"""Write labels as a plain TIFF or, for a large slide, a tiled OME-TIFF pyramid; read its header."""

import json
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import CHUNK, Sliceable
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Progress, core_count, ignore_progress, parallel_bands
from napari_cmdnet.labels.export_record import FileRecord, LabelExport, as_file_record

_ZLIB_LEVEL = 1
_MICRONS_PER_CM = 1e4
_SHARE_OF_WRITING = 0.25
"""Of the time for a pyramid. The rest goes into reading the labels."""
_UNREADABLE = (OSError, ValueError, IndexError, struct.error)
"""What tifffile raises for a file that is missing, damaged or not a TIFF."""

_Tile = NDArray[np.unsignedinteger]


class _PageOptions(TypedDict):
    """The arguments for tifffile that every page of labels has."""

    photometric: str
    compression: str
    resolution: tuple[float, float] | None
    resolutionunit: str | None


def write_label_tiff(path: Path, labels: LabelExport, progress: Progress = ignore_progress) -> None:
    """Write labels that are in memory as a plain TIFF, and lazy ones as a tiled pyramid."""
    with atomic_write(path) as temporary:
        if isinstance(labels.labels, np.ndarray):
            tifffile.imwrite(
                temporary,
                labels.labels.astype(_smallest_dtype(labels.labels)),
                compressionargs={"level": _ZLIB_LEVEL},
                metadata=labels.record(path),
                maxworkers=core_count(),
                **_page_options(labels, 0),
            )
        else:
            _write_pyramid(temporary, labels, progress)
        progress(1)


def tiff_record(path: Path) -> FileRecord:
    """Read the record in a TIFF's description, which in an OME-TIFF lies inside the XML."""
    try:
        with tifffile.TiffFile(path) as tiff:
            text = tiff.pages.first.description
            if tiff.is_ome:
                text = ElementTree.fromstring(text).findtext("{*}Image/{*}Description", "")
        return as_file_record(json.loads(text))
    except (*_UNREADABLE, ElementTree.ParseError):
        return {}


def tiled_pixel_count(path: Path) -> int:
    """Return the pixels in a TIFF's first page if that is tiled, and otherwise 0."""
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            return page.imagelength * page.imagewidth if page.is_tiled else 0
    except _UNREADABLE:
        return 0  # reading it will say what is wrong


def _smallest_dtype(labels: _Tile) -> np.dtype[np.unsignedinteger]:
    """Return the narrowest type that holds the labels. QuPath opens 8 and 16 bits, but not 32."""
    return np.min_scalar_type(int(labels.max(initial=0)))


def _pixel_size(labels: LabelExport, level: int) -> list[float] | None:
    """Return the height and width of a level's pixels in µm, if they are known."""
    if labels.first.pixel_size is None:
        return None
    sides = zip(labels.first.pixel_size, labels.grid.step, strict=True)
    return [size * step * 2**level for size, step in sides]


def _page_options(labels: LabelExport, level: int) -> _PageOptions:
    size = _pixel_size(labels, level)
    return _PageOptions(
        photometric="minisblack",
        compression="zlib",
        resolution=(_MICRONS_PER_CM / size[1], _MICRONS_PER_CM / size[0]) if size else None,
        resolutionunit="CENTIMETER" if size else None,
    )


def _write_pyramid(path: Path, labels: LabelExport, progress: Progress) -> None:
    shapes = arrays.level_shapes(labels.grid.shape)
    metadata: dict[str, object] = {"axes": "YX", "Description": json.dumps(labels.record(path))}
    size = _pixel_size(labels, 0)
    if size:
        metadata |= {"PhysicalSizeY": size[0], "PhysicalSizeX": size[1]}  # OME's default is µm
    tiles = _CompressedTiles(labels.labels, progress)
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level, shape in enumerate(shapes):
            progress(1 - _SHARE_OF_WRITING * 0.5**level)
            is_reduced = level > 0
            if is_reduced:
                tiles.halve(shape)
            tiff.write(
                iter(tiles),
                shape=shape,
                dtype=tiles.dtype,
                tile=CHUNK,
                subifds=None if is_reduced else len(shapes) - 1,
                subfiletype=1 if is_reduced else None,
                metadata=None if is_reduced else metadata,
                **_page_options(labels, level),
            )


class _CompressedTiles:
    """The compressed tiles of one level. Each level is made from the last, so labels are read once.

    The file's type is known only when all are read, so until then each tile has its own smallest.
    """

    def __init__(self, labels: Sliceable, progress: Progress) -> None:
        whole = Box.from_shape(labels.shape)
        self._cells = list(whole.tiles(*CHUNK))
        self._filled: dict[Box, bytes] = {}
        """The tiles that hold any label."""
        dtypes = {}
        for done, cell in enumerate(self._cells):
            progress((1 - _SHARE_OF_WRITING) * done / len(self._cells))
            inside = cell & whole
            tile = np.zeros(CHUNK, np.uint32)
            tile[inside.within(cell)] = labels[inside.slices]
            if tile.any():
                dtypes[cell] = _smallest_dtype(tile)
                self._filled[cell] = _compress(tile.astype(dtypes[cell]))
        self.dtype = np.result_type(np.uint8, *set(dtypes.values()))
        too_narrow = [cell for cell in dtypes if dtypes[cell] != self.dtype]
        self._fill(too_narrow, lambda cell: _decompress(self._filled[cell]).astype(self.dtype))

    def __iter__(self) -> Iterator[bytes]:
        empty = _compress(np.zeros(CHUNK, self.dtype))
        return (self._filled.get(cell, empty) for cell in self._cells)

    def halve(self, shape: Shape) -> None:
        """Go on to the next level, which has this shape."""
        finer = self._filled
        self._filled = {}
        self._cells = list(Box.from_shape(shape).tiles(*CHUNK))

        def downsample(cell: Box) -> _Tile:
            tile = np.zeros(CHUNK, self.dtype)
            for part in cell.finer(2).tiles(*CHUNK):
                if part in finer:
                    box, samples = arrays.downsample_block(part, _decompress(finer[part]), 1)
                    tile[box.within(cell)] = samples
            return tile

        self._fill(self._cells, downsample)

    def _fill(self, cells: list[Box], make_tile: Callable[[Box], _Tile]) -> None:
        """Make and compress the tile of each cell, in parallel."""

        def fill_band(start: int, stop: int) -> None:
            for cell in cells[start:stop]:
                tile = make_tile(cell)
                if tile.any():
                    self._filled[cell] = _compress(tile)

        if cells:
            parallel_bands(fill_band, len(cells))


def _compress(tile: _Tile) -> bytes:
    # imagecodecs takes any buffer, whatever its stubs say, and `tobytes` would copy.
    return bytes(imagecodecs.deflate_encode(tile, level=_ZLIB_LEVEL))  # type: ignore[arg-type]


def _decompress(data: bytes) -> _Tile:
    """Decode a tile, whose type follows from its length."""
    raw = imagecodecs.deflate_decode(data)
    bytes_per_pixel = len(raw) // (CHUNK[0] * CHUNK[1])
    return np.frombuffer(raw, f"u{bytes_per_pixel}").reshape(CHUNK)
