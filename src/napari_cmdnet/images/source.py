"""One plane of an image, read the same way whatever holds it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.geometry import Box, Shape, round_up
from napari_cmdnet.images.intensity import Extremes, Intensity, measure_extremes, measure_intensity
from napari_cmdnet.images.padding import inside_frame
from napari_cmdnet.images.pixel_size import PixelSize

# A level may be this much coarser than wanted: scanners' levels are never exact.
_LEVEL_TOLERANCE = 1.02
_SAMPLE_ALL_BELOW = 1 << 25
_DIGEST_ALL_BELOW = 1 << 28
_STRIP_PIXELS = 1 << 20
_SAMPLE_BLOCK = 256
_SAMPLES_PER_SIDE = 12


@dataclass(frozen=True, eq=False)
class Level:
    array: Any
    key: tuple[int | slice | str, ...]
    """For each axis of the array: "Y", "X", a plane's index, or the slice of channels."""

    @property
    def shape(self) -> Shape:
        return self.array.shape[self.key.index("Y")], self.array.shape[self.key.index("X")]

    @property
    def channels(self) -> int:
        return next((part.stop - part.start for part in self.key if isinstance(part, slice)), 1)

    def read(self, box: Box) -> NDArray[Any]:
        """Rows, columns and channels."""
        spans = dict(zip("YX", box.slices, strict=True))
        key = tuple(spans[part] if isinstance(part, str) else part for part in self.key)
        pixels = np.asarray(self.array[key])
        kept = [part for part in self.key if isinstance(part, str | slice)]
        pixels = np.moveaxis(pixels, (kept.index("Y"), kept.index("X")), (0, 1))
        return pixels if pixels.ndim == 3 else pixels[..., None]


@dataclass(frozen=True, eq=False)
class ImageSource:
    levels: list[Level]
    pixel_size: PixelSize | None
    name: str
    index: tuple[int, ...] = ()
    """Which plane of a stack this is."""

    @property
    def shape(self) -> Shape:
        return self.levels[0].shape

    def level_for(self, shape: Shape) -> Level:
        """The coarsest level that has the detail of the whole image at `shape`."""
        for level in reversed(self.levels):
            if all(a * _LEVEL_TOLERANCE >= b for a, b in zip(level.shape, shape, strict=True)):
                return level
        return self.levels[0]

    def read(self, level: Level, box: Box) -> NDArray[Any]:
        """Raw pixels, with any failure reported with its place."""
        try:
            pixels = level.read(box)
        except (CmdnetError, MemoryError):
            raise
        except Exception as error:  # any library may be behind the array
            place = box.finer(round(self.shape[0] / level.shape[0]))
            raise InputError(f"Cannot read {self.name} at {place}: {error}") from error
        if pixels.dtype.kind == "f" and not np.isfinite([pixels.min(), pixels.max()]).all():
            row, column, _ = np.argwhere(~np.isfinite(pixels))[0]
            raise InputError(
                f"{self.name} holds NaN or infinite values, first at x {box.left + column}, "
                f"y {box.top + row}. Replace them with the background's value."
            )
        return pixels

    @cached_property
    def content(self) -> Box:
        """All but a frame. In a large image it is not sought."""
        whole = Box.of(self.shape)
        if whole.area > _SAMPLE_ALL_BELOW:
            return whole
        return inside_frame(self.read(self.levels[0], whole))

    @cached_property
    def extremes(self) -> Extremes:
        """The quick part of `intensity`, which a piece of an image is given by the whole."""
        given: Intensity | None = vars(self).get("intensity")
        return given or measure_extremes(list(self._samples(self.levels[0])))

    @cached_property
    def intensity(self) -> Intensity:
        return measure_intensity(list(self._samples(self.levels[0], self.content)), self.extremes)

    @cached_property
    def identity(self) -> str:
        """A digest of the pixels, so it survives a move, a rename or a lossless conversion."""
        index = tuple(map(int, self.index)) if any(self.index) else ()
        digest, whole = hashlib.sha256(repr((self.shape, index)).encode()), Box.of(self.shape)
        if len(self.levels) == 1 and whole.area <= _DIGEST_ALL_BELOW:
            blocks = (self.read(self.levels[0], strip) for strip in self._strips(whole))
        else:
            ends = dict.fromkeys((self.levels[0], self.levels[-1]))
            blocks = (block for level in ends for block in self._samples(level))
        for block in blocks:
            digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest()[:32]

    def _strips(self, box: Box) -> list[Box]:
        """In memory, few enough rows to stay in the cache. On disk, many whole chunks."""
        in_memory = isinstance(self.levels[0].array, np.ndarray)
        rows = round_up(_STRIP_PIXELS // box.right + 1, 128) if in_memory else 2048
        return [strip & box for strip in box.tiles(rows, box.right)]

    def _samples(self, level: Level, part: Box | None = None) -> Iterator[NDArray[Any]]:
        """The whole level in strips or, if it is large, a lattice of blocks."""
        whole = part or Box.of(level.shape)
        if whole.area <= _SAMPLE_ALL_BELOW:
            boxes = self._strips(whole)
        else:
            middles = (np.arange(_SAMPLES_PER_SIDE) + 0.5) / _SAMPLES_PER_SIDE
            rows, columns = (np.unique(middles * side // _SAMPLE_BLOCK) for side in level.shape)
            cells = (Box(int(y), int(x), int(y) + 1, int(x) + 1) for y in rows for x in columns)
            boxes = [cell.finer(_SAMPLE_BLOCK) for cell in cells]
        return (self.read(level, box & whole) for box in boxes)
