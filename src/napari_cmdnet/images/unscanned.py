"""Read the parts of a brightfield slide that the scanner left black as bare glass."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.bit_depth import read_brightfield
from napari_cmdnet.images.source import ImageSource, Level

BLACK = 4
"""The lightest value, of 255, that counts as black. No stain is this dark in every channel."""
# A quarter of the scanned part of any brightfield image is lighter than this; of 255.
_LIT = 100
# Black fill is solid over at least one JPEG block.
_SQUARE = 8
# JPEG leaves dark ripples in the fill's last block, and a coarser level blends it into the glass.
_RIPPLE_WIDTH = 8
_RIPPLE_LEVEL = 40
_BLEND_WIDTH = 2
_BLEND_CHROMA = 25
_REACH = _SQUARE + _RIPPLE_WIDTH + _BLEND_WIDTH
_SAMPLE_BLOCK = 256
_MAX_SAMPLES = 64

_light_backgrounds: WeakKeyDictionary[ImageSource, bool] = WeakKeyDictionary()


def read_scanned(source: ImageSource, level: Level, box: Box) -> NDArray[np.uint8]:
    """Read a box like `read_brightfield`, with black fill made white.

    A pixel gets the same value in any box.
    """
    wider = box.expanded(_REACH) & Box.from_shape(level.shape)
    pixels = read_brightfield(source, level, wider)
    may_have_fill = (_lightest(pixels[::_SQUARE, ::_SQUARE]) <= BLACK).any()
    if may_have_fill and _has_light_background(source):
        pixels = np.where(_black_fill(pixels)[..., None], np.uint8(255), pixels)
    return pixels[box.within(wider)]


def is_lit(colours: Pixels) -> bool:
    """Tell whether colours, along the last axis and of 255, are brightfield, not fluorescence."""
    scanned = colours.mean(-1)[_lightest(colours) > 0]
    return bool(scanned.size and np.quantile(scanned, 0.75) > _LIT)


def _black_fill(pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return a mask of the solid black areas, with the rim that JPEG and downsampling add."""
    from scipy import ndimage

    def dilate(mask: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
        return np.asarray(ndimage.maximum_filter(mask, 2 * width + 1))

    lightest = _lightest(pixels)
    is_black = lightest <= BLACK
    if is_black.all():
        return is_black
    # An odd side keeps the filter centred. Past the edge there is no fill to rely on.
    centres = ndimage.minimum_filter(is_black, _SQUARE + 1, mode="constant")
    fill = dilate(centres, _SQUARE // 2 + _RIPPLE_WIDTH) & (lightest <= _RIPPLE_LEVEL)
    darkest = np.minimum.reduce(list(np.moveaxis(pixels, -1, 0)))
    is_grey = lightest - darkest < _BLEND_CHROMA
    return np.asarray(fill | (dilate(fill, _BLEND_WIDTH) & is_grey))


def _has_light_background(source: ImageSource) -> bool:
    """Tell whether an image is brightfield, judging it once from random blocks.

    In fluorescence, black is the background and has to stay.
    """
    if source not in _light_backgrounds:
        level = source.levels[-1]
        whole = Box.from_shape(level.shape)
        blocks = [block & whole for block in whole.tiles(_SAMPLE_BLOCK, _SAMPLE_BLOCK)]
        order = np.random.default_rng(0).permutation(len(blocks))
        samples = []
        for index in order:
            pixels = read_brightfield(source, level, blocks[index])[::4, ::4]
            if pixels.any():  # most of a slide may be fill, which tells nothing
                samples.append(pixels.reshape(-1, pixels.shape[-1]))
            if len(samples) == _MAX_SAMPLES:
                break
        _light_backgrounds[source] = bool(samples) and is_lit(np.concatenate(samples))
    return _light_backgrounds[source]


def _lightest(pixels: Pixels) -> Pixels:
    """Return each pixel's largest channel. NumPy is slow to reduce a short last axis."""
    return np.asarray(np.maximum.reduce(list(np.moveaxis(pixels, -1, 0))))
