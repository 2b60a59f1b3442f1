"""Read scanners' files that are TIFFs, which OpenSlide and tifffile can both read.

OpenSlide describes them. tifffile steps in only for what OpenSlide cannot give (focal planes,
fluorescence, more than eight bits), and to decode Aperio's tiles, which it does faster.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import openslide

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.openslide import open_with_openslide
from napari_cmdnet.images.readers.tiff import open_largest_series, open_tiff, tiff_header
from napari_cmdnet.images.slide import Scene, Slide

# Their tiles overlap, and only OpenSlide stitches them.
_STITCHED = ("ventana", "trestle")
_PROBE = np.s_[:512, :512]


def open_vendor_tiff(path: Path, vendor: str) -> Slide:
    """Open the TIFF of a scanner that OpenSlide calls `vendor`."""
    try:
        slide = open_with_openslide(path)
    except openslide.OpenSlideError:
        if vendor in _STITCHED:
            raise
        return open_tiff(path)
    if vendor == "leica" or len(slide.scenes) > 1:
        return slide
    image = slide.scenes[0].open()
    if image.pixel_size is None:
        image = replace(image, pixel_size=tiff_header(path).pixel_size)
    return replace(slide, scenes=(Scene.of(_best_reading(image, path, vendor)),))


def _best_reading(described: Image, path: Path, vendor: str) -> Image:
    """Return the image as OpenSlide describes it, or tifffile's if that holds more."""
    if vendor in ("aperio", "hamamatsu"):
        stored = open_largest_series(path)
        if stored.stack_shape or stored.levels[0].dtype != np.uint8 or "C" in stored.axes:
            return replace(stored, pixel_size=described.pixel_size)
        if vendor == "aperio":
            described = _with_faster_levels(described, stored)
            if list(map(id, described.levels)) == list(map(id, stored.levels)):
                return described
    return replace(described, earlier=partial(open_largest_series, path))


def _with_faster_levels(image: Image, stored: Image) -> Image:
    """Swap in each level of `stored` that gives the same pixels."""
    levels = [
        next((own for own in stored.levels if _reads_alike(own, level)), level)
        for level in image.levels
    ]
    return replace(image, levels=levels)


def _reads_alike(own: Sliceable, described: Sliceable) -> bool:
    """Tell whether two levels have the same shape, and the same pixels in one corner."""
    # A damaged tile is reported, with its place, when it is needed.
    with suppress(OSError, openslide.OpenSlideError):
        return own.shape == described.shape and np.array_equal(own[_PROBE], described[_PROBE])
    return False
