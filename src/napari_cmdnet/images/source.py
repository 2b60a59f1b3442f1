"""One plane of an image, read the same way whatever holds it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import LazyArray
from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.geometry import Box, Shape, round_up
from napari_cmdnet.images.intensity import (
    Extremes,
    Intensity,
    inside_frame,
    measure_extremes,
    measure_intensity,
)
from napari_cmdnet.images.pixel_size import PixelSize

# A level may be this much coarser than wanted: scanners' levels are never exact.
_LEVEL_TOLERANCE = 1.02
_SAMPLE_ALL_BELOW = 1 << 25
_DIGEST_ALL_BELOW = 1 << 28
_STRIP_PIXELS = 1 << 20
_SAMPLE_BLOCK = 256
_SAMPLES_PER_SIDE = 12
_DIGEST_STRIP_PIXELS = 1 << 24
# Our lazy arrays never change, and a slide's digest takes seconds, so each plane's is kept.
_digests: WeakKeyDictionary[LazyArray, dict[str, str]] = WeakKeyDictionary()


def has_same_proportions(fine: Shape, coarse: Shape) -> bool:
    """Whether two levels can show the same area, allowing for the rounding of their sides."""
    return abs(coarse[0] * fine[1] - coarse[1] * fine[0]) <= 2 * (fine[0] + fine[1])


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
    scene: int | None = None
    bounds: Box | None = None
    earlier: "Callable[[], ImageSource] | None" = None
    keeps_earlier_identity: bool = False
    """These four are as in `Image`."""

    @property
    def shape(self) -> Shape:
        return self.levels[0].shape

    def level_for(self, shape: Shape) -> Level:
        """The coarsest level that has the detail of the whole image at `shape`."""
        for level in reversed(self.levels):
            sides = zip(level.shape, shape, strict=True)
            has_detail = all(side * _LEVEL_TOLERANCE >= wanted for side, wanted in sides)
            # Another plugin's pyramid may be padded, with nothing to say by how much.
            if has_detail and has_same_proportions(self.shape, level.shape):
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
        """A digest of the pixels, so it survives a move, a rename or a lossless conversion.

        It covers every pixel of the coarsest level, and of a pyramid also samples of the finest.
        """
        if self.keeps_earlier_identity:
            return self.earlier_identity
        return self._remembered("whole", self._digest_of_whole)

    @cached_property
    def earlier_identity(self) -> str:
        """The identity that releases up to 0.2.0 gave it. They only sampled a large level."""
        if self.earlier is not None:
            earlier = self.earlier
            return self._remembered("earlier", lambda: earlier().earlier_identity)
        if not self._is_coarsest_large:
            return self._remembered("whole", self._digest_of_whole)
        ends = dict.fromkeys((self.levels[0], self.levels[-1]))
        blocks = (block for level in ends for block in self._samples(level))
        return self._remembered("earlier", lambda: self._digest(blocks))

    @property
    def had_other_identity(self) -> bool:
        """Whether `earlier_identity` may differ from `identity`. No pixels are read to tell."""
        return self.earlier is not None or self._is_coarsest_large

    @property
    def was_told_apart(self) -> bool:
        """Whether `earlier_identity` saw any tissue. If not, other slides have the same."""
        ends = dict.fromkeys((self.levels[0], self.levels[-1]))
        blocks = (block for level in ends for block in self._samples(level))
        return any((block != block[0, 0]).any() for block in blocks)

    @property
    def _is_coarsest_large(self) -> bool:
        limit = _DIGEST_ALL_BELOW if len(self.levels) == 1 else _SAMPLE_ALL_BELOW
        return Box.of(self.levels[-1].shape).area > limit

    def _digest_of_whole(self) -> str:
        coarsest, whole = self.levels[-1], Box.of(self.levels[-1].shape)
        if whole.area <= _SAMPLE_ALL_BELOW or isinstance(coarsest.array, np.ndarray):
            strips = self._strips(whole)
        else:
            rows = round_up(_DIGEST_STRIP_PIXELS // whole.right + 1, 256)
            strips = [strip & whole for strip in whole.tiles(rows, whole.right)]
        samples = self._samples(self.levels[0]) if len(self.levels) > 1 else ()
        return self._digest(chain(samples, (self.read(coarsest, strip) for strip in strips)))

    def _digest(self, blocks: Iterable[NDArray[Any]]) -> str:
        index = tuple(map(int, self.index)) if any(self.index) else ()
        digest = hashlib.sha256(repr((self.shape, index)).encode())
        for block in blocks:
            digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest()[:32]

    def _remembered(self, kind: str, compute: Callable[[], str]) -> str:
        finest = self.levels[0]
        if not isinstance(finest.array, LazyArray):
            return compute()
        known = _digests.setdefault(finest.array, {})
        key = repr((kind, finest.key, self.index, [level.shape for level in self.levels]))
        if key not in known:
            known[key] = compute()
        return known[key]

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
