"""The slide formats that only OpenSlide reads."""

from pathlib import Path
from typing import Any

import numpy as np
import openslide
import PIL.Image
from numpy.typing import NDArray

from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image
from napari_cmdnet.lazy import LazyArray, box_of


def open_with_openslide(path: Path) -> Image:
    slide = openslide.OpenSlide(path)
    keys = openslide.PROPERTY_NAME_MPP_Y, openslide.PROPERTY_NAME_MPP_X
    size = pixel_size.stated([float(slide.properties.get(key, 0)) for key in keys], ["µm"] * 2)
    levels = [_Level(slide, level) for level in range(slide.level_count)]
    return Image(levels, "YXS", size, path.name, from_scanner=True)


class _Level(LazyArray):
    def __init__(self, slide: openslide.OpenSlide, level: int) -> None:
        super().__init__((*slide.level_dimensions[level][::-1], 3), np.uint8)
        self._slide, self._level = slide, level

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        box, factor = box_of(*slices[:2]), self._slide.level_downsamples[self._level]
        corner = round(box.left * factor), round(box.top * factor)
        region = self._slide.read_region(corner, self._level, box.shape[::-1])
        glass = PIL.Image.new("RGB", region.size, "white")  # unscanned parts are transparent
        glass.paste(region, mask=region)
        return np.array(glass)[..., slices[2]]
