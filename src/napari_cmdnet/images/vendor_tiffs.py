"""Scanners' files that are TIFFs, which OpenSlide and tifffile can both read.

OpenSlide describes them. tifffile steps in only for what OpenSlide cannot give (focal planes,
fluorescence, more than eight bits), and to decode Aperio's tiles, which it does faster.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import openslide

from napari_cmdnet.images.image import Image
from napari_cmdnet.images.openslide_images import open_with_openslide
from napari_cmdnet.images.slide import Scene, Slide
from napari_cmdnet.images.tiff import open_largest_series, open_tiff

# Their tiles overlap, and only OpenSlide stitches them.
_STITCHED = ("ventana", "trestle")
_PROBE = np.s_[:512, :512]


def open_vendor_tiff(path: Path, vendor: str) -> Slide:
    try:
        slide = open_with_openslide(path)
    except openslide.OpenSlideError:
        if vendor in _STITCHED:
            raise
        return open_tiff(path)
    if vendor == "leica" or len(slide.scenes) > 1:
        return slide
    image = slide.scenes[0].open()
    if vendor in ("aperio", "hamamatsu"):
        stored = open_largest_series(path)
        if stored.stack_shape or stored.levels[0].dtype != np.uint8 or "C" in stored.axes:
            image = replace(stored, pixel_size=image.pixel_size or stored.pixel_size)
            return replace(slide, scenes=(Scene.of(image),))
        if vendor == "aperio":
            image = _with_faster_levels(image, stored)
            if list(map(id, image.levels)) == list(map(id, stored.levels)):
                return replace(slide, scenes=(Scene.of(image),))
    image = replace(image, earlier=lambda: open_largest_series(path))
    return replace(slide, scenes=(Scene.of(image),))


def _with_faster_levels(image: Image, stored: Image) -> Image:
    """Swap in each level of `stored` that gives the same pixels."""
    levels = [
        next((own for own in stored.levels if _reads_alike(own, level)), level)
        for level in image.levels
    ]
    return replace(image, levels=levels)


def _reads_alike(own: Any, described: Any) -> bool:
    # A damaged tile is reported, with its place, when it is needed.
    with suppress(OSError, openslide.OpenSlideError):
        return own.shape == described.shape and np.array_equal(own[_PROBE], described[_PROBE])
    return False
