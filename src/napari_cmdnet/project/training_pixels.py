"""A copy of the pixels round what the user approved, so that a project trains anywhere."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.intensity import Intensity
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project.folder import Versioned, read_record, write_record
from napari_cmdnet.project.predictions import read_plane, write_plane

_TILE, _STATISTICS = 256, "statistics.json"
FOLDER = "pixels"
REMEDY = "Open the image and restore its corrections, which copies its pixels again."


class _Statistics(Versioned):
    intensity: Intensity


class PixelStore:
    """Tiles of the image at the labels' `shape`, in the image's own type and channels."""

    def __init__(self, corrections_folder: Path, shape: Shape) -> None:
        self.shape = shape
        self.folder = corrections_folder / FOLDER / f"{shape[0]}x{shape[1]}"

    @cached_property
    def intensity(self) -> Intensity:
        """Of the whole image."""
        return read_record(_Statistics, self.folder / _STATISTICS).intensity

    def missing(self, box: Box) -> list[Box]:
        """List the tiles of a box that have not been copied. Without statistics, none is of use."""
        has_statistics = (self.folder / _STATISTICS).exists()
        return [tile for path, tile in self._tiles(box) if not (has_statistics and path.exists())]

    def keep(self, source: ImageSource, box: Box) -> str | None:
        """Copy all tiles of a box that the image can give, and return why any could not be read.

        A failure to write is raised.
        """
        statistics, fault = self.folder / _STATISTICS, None
        for path, tile in self._tiles(box):
            if path.exists() and statistics.exists():
                continue
            try:
                pixels = _read_at(source, self.shape, tile)
            except (InputError, OSError) as error:
                fault = str(error)
                continue
            if not statistics.exists():
                write_record(_Statistics(intensity=_intensity_of(source, pixels)), statistics)
            write_plane(path, pixels)
        return fault

    def read(self, box: Box) -> NDArray[Any]:
        """Return rows, columns and channels. Missing tiles get a typical colour of the image."""
        pixels = None
        for path, tile in self._tiles(box):
            if not path.exists():
                continue
            values = read_plane(path, tile.shape, f"Delete it. {REMEDY}").reshape(*tile.shape, -1)
            if pixels is None:
                colour = np.median(values[::8, ::8], (0, 1))
                pixels = np.full((*box.shape, values.shape[2]), colour, values.dtype)
            pixels[(tile & box).within(box)] = values[(tile & box).within(tile)]
        if pixels is None:
            raise StorageError(f"The pixels in {self.folder} are missing. {REMEDY}")
        return pixels

    def _tiles(self, box: Box) -> list[tuple[Path, Box]]:
        whole = Box.of(self.shape)
        tiles = (box & whole).tiles(_TILE, _TILE)
        return [(self.folder / f"{tile.top}-{tile.left}.tif", tile & whole) for tile in tiles]


def _intensity_of(source: ImageSource, tile: NDArray[Any]) -> Intensity:
    """Measure the whole image or, if some of it is damaged, a tile that could be read."""
    try:
        return source.intensity
    except InputError:
        return Image([tile], "YXS", None, source.name).plane().intensity


def _read_at(source: ImageSource, shape: Shape, box: Box) -> NDArray[Any]:
    level = source.level_for(shape)
    dtype = np.dtype(level.array.dtype)
    dtype = np.dtype(np.float32) if dtype.kind == "b" else dtype
    if level.shape == shape:
        return source.read(level, box).astype(dtype, copy=False)
    rows, columns = (
        triangle_taps(np.arange(span.start, span.stop), length / side, length)
        for span, side, length in zip(box.slices, shape, level.shape, strict=True)
    )
    count = source.read(level, Box(0, 0, 1, 1)).shape[2]
    groups = [[0, 1, 2], [3]][: count - 2] if count > 2 else [[c] for c in range(count)]

    def channels(group: list[int]) -> NDArray[np.float32]:
        ones, zeros = (1.0,) * len(group), (0.0,) * len(group)
        return resample(lambda p: source.read(level, p)[..., group], rows, columns, ones, zeros)

    pixels = np.concatenate([channels(group) for group in groups], 2)
    return (pixels if dtype.kind == "f" else np.rint(pixels)).astype(dtype)
