"""An image's levels in the order of axes that a viewer wants: planes, rows, columns, colour."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.geometry import Box
from napari_cmdnet.images.image import MAX_BYTES_IN_MEMORY, Image
from napari_cmdnet.lazy import LazyArray, box_of

# A viewer loads its coarsest level whole, so a slide that has none this small gets more.
_LARGEST_OVERVIEW = 8192
_READ_SIDE = 4096


def displayed_levels(image: Image, channel: int | None) -> tuple[list[Any], bool]:
    """The levels, and whether their last axis is colour. Planes of length one are left out."""
    image = replace(image, channel=channel)
    levels: list[Any] = [_Displayed(image, level, 1) for level in range(len(image.levels))]
    is_rgb = levels[0].is_rgb
    if not image.is_slide:
        is_huge_stack = levels[0].size * levels[0].dtype.itemsize > MAX_BYTES_IN_MEMORY
        return [levels[0] if is_huge_stack else np.asarray(levels[0])], is_rgb
    factor = 1
    while max(levels[-1].plane_shape) > _LARGEST_OVERVIEW:
        factor *= 4
        levels.append(_Displayed(image, len(image.levels) - 1, factor))
    return levels, is_rgb


def image_behind(array: Any) -> Image | None:
    """The image that one of `displayed_levels`' lazy arrays shows."""
    return array.image if isinstance(array, _Displayed) else None


class _Displayed(LazyArray):
    """One stored level, or every `factor`th pixel of it."""

    def __init__(self, image: Image, level: int, factor: int) -> None:
        self.image, self._level, self._factor = image, level, factor
        stored = image.plane((0,) * len(image.stack_shape)).levels[level]
        self._planes = [side for side in image.stack_shape if side > 1]
        self.plane_shape = Box.of(stored.shape).coarser(factor).shape
        self._whole = Box.of(stored.shape)
        self.is_rgb = stored.channels > 2
        shape = (*self._planes, *self.plane_shape, *[stored.channels] * self.is_rgb)
        super().__init__(shape, np.dtype(stored.array.dtype).newbyteorder("="))

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        planes, factor = len(self._planes), self._factor
        box = box_of(*slices[planes : planes + 2])
        colour = slices[-1] if self.is_rgb else 0
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        for place in np.ndindex(result.shape[:planes]):
            positions = iter(part.start + n for part, n in zip(slices, place, strict=False))
            index = tuple(next(positions) if side > 1 else 0 for side in self.image.stack_shape)
            level = self.image.plane(index).levels[self._level]
            for tile in box.tiles(*[max(_READ_SIDE // factor, 1)] * 2):
                pixels = level.read((tile & box).finer(factor) & self._whole)
                result[place][(tile & box).within(box)] = pixels[::factor, ::factor, colour]
        return result
