"""Labels as a TIFF: a plain one for an image, and a tiled OME-TIFF pyramid for a slide."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.files import replacing
from napari_cmdnet.geometry import Box
from napari_cmdnet.storage import pyramid
from napari_cmdnet.storage.chunked import CHUNK
from napari_cmdnet.storage.label_set import LabelSet, Progress, batch_provenance, unwatched
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.threads import core_count, in_bands

_ZLIB_LEVEL = 1


def write_label_tiff(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    with replacing(path) as temporary:
        if isinstance(labels.labels, np.ndarray):
            tifffile.imwrite(
                temporary,
                labels.labels,
                compressionargs={"level": _ZLIB_LEVEL},
                metadata=labels.record(path),
                maxworkers=core_count(),
                **_options(labels, 0),
            )
        else:
            _write_pyramid(temporary, labels, progress)
        progress(1)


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
    shapes = pyramid.level_shapes(labels.grid.shape)
    metadata: dict[str, Any] = {"axes": "YX", "Description": json.dumps(labels.record(path))}
    if size := _pixel_size(labels, 0):
        metadata |= {"PhysicalSizeY": size[0], "PhysicalSizeX": size[1]}  # OME's default is µm
    tiles = _Tiles(labels.labels)
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level, shape in enumerate(shapes):
            first = {"subifds": len(shapes) - 1, "metadata": metadata}
            tiff.write(
                tiles.of_level(level, Box.of(shape), progress),
                shape=shape,
                dtype=np.uint32,
                tile=CHUNK,
                **({"subfiletype": 1, "metadata": None} if level else first),
                **_options(labels, level),
            )


def _compressed(tile: Any) -> bytes:
    return bytes(imagecodecs.deflate_encode(tile, level=_ZLIB_LEVEL))


class _Tiles:
    """Each level is made from the compressed tiles of the one before, so labels are read once."""

    def __init__(self, labels: Any) -> None:
        self._labels = labels
        self._empty = _compressed(np.zeros(CHUNK, np.uint32))
        self._finer: dict[Box, bytes] = {}

    def of_level(self, level: int, whole: Box, progress: Progress) -> Iterator[bytes]:
        kept: dict[Box, bytes] = {}
        cells, finer, self._finer = list(whole.tiles(*CHUNK)), self._finer, kept

        def encode(start: int, stop: int) -> None:
            for cell in batch[start:stop]:
                tile = self._halved(finer, cell) if level else self._read(cell, whole)
                if tile.any():
                    kept[cell] = _compressed(tile)

        for done in range(0, len(cells), 32):
            progress(1 - 0.25**level * (1 - 0.75 * done / len(cells)))
            batch = cells[done : done + 32]
            if level:
                in_bands(encode, len(batch))
            else:
                encode(0, len(batch))  # lazy labels may use the pool themselves
            yield from (kept.get(cell, self._empty) for cell in batch)

    def _read(self, cell: Box, whole: Box) -> NDArray[np.uint32]:
        tile = np.zeros(CHUNK, np.uint32)
        tile[(cell & whole).within(cell)] = self._labels[(cell & whole).slices]
        return tile

    def _halved(self, finer: dict[Box, bytes], cell: Box) -> NDArray[np.uint32]:
        tile = np.zeros(CHUNK, np.uint32)
        for part in cell.finer(2).tiles(*CHUNK):
            if part in finer:
                values = np.frombuffer(imagecodecs.deflate_decode(finer[part]), np.uint32)
                box, samples = pyramid.sampled(part, values.reshape(CHUNK), 1)
                tile[box.within(cell)] = samples
        return tile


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
