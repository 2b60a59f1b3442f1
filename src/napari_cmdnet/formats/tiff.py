"""Labels as a TIFF: a plain one from memory, and a tiled OME-TIFF pyramid for a large slide."""

import json
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import CHUNK
from napari_cmdnet.core.files import replacing
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Progress, core_count, in_bands, unwatched
from napari_cmdnet.labels.label_set import LabelSet, batch_provenance
from napari_cmdnet.labels.provenance import Provenance

_ZLIB_LEVEL = 1
_SHARE_OF_WRITING = 0.25
"""Of the time for a pyramid. The rest goes into reading the labels."""


def write_label_tiff(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    with replacing(path) as temporary:
        if isinstance(labels.labels, np.ndarray):
            tifffile.imwrite(
                temporary,
                labels.labels.astype(_smallest_type(labels.labels)),
                compressionargs={"level": _ZLIB_LEVEL},
                metadata=labels.record(path),
                maxworkers=core_count(),
                **_options(labels, 0),
            )
        else:
            _write_pyramid(temporary, labels, progress)
        progress(1)


def _smallest_type(labels: NDArray[Any]) -> np.dtype[Any]:
    """QuPath opens 8 and 16 bits, and refuses 32."""
    return np.min_scalar_type(int(labels.max(initial=0)))


def _pixel_size(labels: LabelSet, level: int) -> list[float] | None:
    if labels.pixel_size is None:
        return None
    return [a * b * 2**level for a, b in zip(labels.pixel_size, labels.grid.step, strict=True)]


def _options(labels: LabelSet, level: int) -> dict[str, Any]:
    size = _pixel_size(labels, level)
    return {
        "photometric": "minisblack",
        "compression": "zlib",
        "resolution": (1e4 / size[1], 1e4 / size[0]) if size else None,
        "resolutionunit": "CENTIMETER" if size else None,
    }


def _write_pyramid(path: Path, labels: LabelSet, progress: Progress) -> None:
    shapes = arrays.level_shapes(labels.grid.shape)
    metadata: dict[str, Any] = {"axes": "YX", "Description": json.dumps(labels.record(path))}
    if size := _pixel_size(labels, 0):
        metadata |= {"PhysicalSizeY": size[0], "PhysicalSizeX": size[1]}  # OME's default is µm
    tiles = _Tiles(labels.labels, progress)
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level, shape in enumerate(shapes):
            progress(1 - _SHARE_OF_WRITING * 0.5**level)
            if level:
                tiles.halve(shape)
            first = {"subifds": len(shapes) - 1, "metadata": metadata}
            tiff.write(
                iter(tiles),
                shape=shape,
                dtype=tiles.dtype,
                tile=CHUNK,
                **({"subfiletype": 1, "metadata": None} if level else first),
                **_options(labels, level),
            )


def _compressed(tile: Any) -> bytes:
    return bytes(imagecodecs.deflate_encode(tile, level=_ZLIB_LEVEL))


def _decompressed(data: bytes) -> NDArray[Any]:
    """A tile, whose type follows from its length."""
    raw = imagecodecs.deflate_decode(data)
    return np.frombuffer(raw, f"u{len(raw) // (CHUNK[0] * CHUNK[1])}").reshape(CHUNK)


class _Tiles:
    """The compressed tiles of one level. Each level is made from the last, so labels are read once.

    The file's type is known only when all are read, so until then each tile has its own smallest.
    """

    def __init__(self, labels: Any, progress: Progress) -> None:
        whole = Box.of(labels.shape)
        self._cells = list(whole.tiles(*CHUNK))
        self._filled: dict[Box, bytes] = {}
        types = {}
        for done, cell in enumerate(self._cells):
            progress((1 - _SHARE_OF_WRITING) * done / len(self._cells))
            tile = np.zeros(CHUNK, np.uint32)
            tile[(cell & whole).within(cell)] = labels[(cell & whole).slices]
            if tile.any():
                types[cell] = _smallest_type(tile)
                self._filled[cell] = _compressed(tile.astype(types[cell]))
        self.dtype = np.result_type(np.uint8, *set(types.values()))
        narrower = [cell for cell in types if types[cell] != self.dtype]
        self._fill(narrower, lambda cell: _decompressed(self._filled[cell]).astype(self.dtype))

    def __iter__(self) -> Iterator[bytes]:
        empty = _compressed(np.zeros(CHUNK, self.dtype))
        return (self._filled.get(cell, empty) for cell in self._cells)

    def halve(self, shape: Shape) -> None:
        """Go on to the next level, which has this shape."""
        finer, self._filled = self._filled, {}
        self._cells = list(Box.of(shape).tiles(*CHUNK))

        def halved(cell: Box) -> NDArray[Any]:
            tile = np.zeros(CHUNK, self.dtype)
            for part in cell.finer(2).tiles(*CHUNK):
                if part in finer:
                    box, samples = arrays.sampled(part, _decompressed(finer[part]), 1)
                    tile[box.within(cell)] = samples
            return tile

        self._fill(self._cells, halved)

    def _fill(self, cells: list[Box], make: Callable[[Box], NDArray[Any]]) -> None:
        def fill_band(start: int, stop: int) -> None:
            for cell in cells[start:stop]:
                if (tile := make(cell)).any():
                    self._filled[cell] = _compressed(tile)

        if cells:
            in_bands(fill_band, len(cells))


def tiff_record(path: Path) -> Any:
    try:
        with tifffile.TiffFile(path) as tiff:
            text = tiff.pages.first.description
            if tiff.is_ome:
                text = ElementTree.fromstring(text).findtext("{*}Image/{*}Description", "")
        return json.loads(text)
    except (OSError, ValueError, IndexError, struct.error, ElementTree.ParseError):
        return None


def label_tiff_provenance(path: Path) -> Provenance | None:
    return batch_provenance(tiff_record(path), path)
