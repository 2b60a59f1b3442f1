"""Read pixels of any bit depth in the range that a model expects: 8-bit, or standardised."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.images.intensity import brightness, despeckled, split_alpha
from napari_cmdnet.images.source import ImageSource, Level

_BIT_DEPTHS = (8, 10, 12, 14, 16, 32)
# Resampling and sharpening leave floats a little outside their range.
_OVERSHOOT = 1.25
# Floats for a few rows stay in the cache.
_ROWS_AT_ONCE = 16


def read_brightfield(source: ImageSource, level: Level, box: Box) -> NDArray[np.uint8]:
    """Read a box of a level as 8-bit grey or RGB, with transparent parts as white glass."""
    dtype = np.dtype(level.array.dtype)
    if dtype == np.uint8:
        pixels, alpha = split_alpha(source.read(level, box))
        opaque = 255.0
    else:
        white = _white_level(source, dtype)
        pixels, alpha = _read_despeckled(source, level, box, -white, _OVERSHOOT * white)
        pixels = _to_uint8(pixels, white)
        opaque = source.extremes.opaque or 1
    if alpha is not None and alpha.min() < opaque:
        pixels = np.rint(_composite(pixels, alpha / np.float32(opaque), 255))
    return pixels.astype(np.uint8, copy=False)


def _to_uint8(pixels: Pixels, white: float) -> NDArray[np.uint8]:
    """Scale pixels so that `white` becomes 255.

    Low bits are dropped and not rounded, which undoes every usual way of widening eight bits.
    """
    scale = np.float32(256 / (white + 1) if white > 255 else 255 / white)
    to_integer = np.floor if white > 255 else np.rint
    result = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), _ROWS_AT_ONCE):
        values = pixels[top : top + _ROWS_AT_ONCE] * scale
        to_integer(values, out=values)
        result[top : top + _ROWS_AT_ONCE] = values.clip(0, 255, out=values)
    return result


def read_standardised(source: ImageSource, level: Level, box: Box) -> NDArray[np.float32]:
    """Read a box of a level, scaled to zero mean and unit variance over the whole image.

    Transparent parts, black padding and a frame become zero.
    """
    intensity = source.intensity
    pixels, alpha = _read_despeckled(source, level, box, *intensity.plausible)
    values = (pixels.astype(np.float32) - intensity.mean) / (intensity.deviation or 1)
    if alpha is not None and alpha.min() < intensity.opaque:
        values = _composite(values, alpha / np.float32(intensity.opaque), 0)
    if intensity.black_is_padding:
        values[brightness(pixels) == 0] = 0
    content = Grid(source.shape, level.shape).covering(source.content) & box
    if content != box:
        unframed = np.zeros_like(values)
        unframed[content.within(box)] = values[content.within(box)]
        values = unframed
    return values.astype(np.float32, copy=False)


def _white_level(source: ImageSource, dtype: np.dtype[np.generic]) -> float:
    """Return the value of white: the top of the smallest usual range that holds the image.

    A brightfield image always comes near the top of its range.
    """
    floor = source.extremes.floor
    ceiling = source.extremes.ceiling
    if floor < -0.25 * abs(ceiling):
        raise InputError(
            f"{source.name} has values down to {floor:.3g}, and this model needs colours "
            "from 0 (black) up. Use the image as it was before it was normalised."
        )
    slack = _OVERSHOOT if dtype.kind == "f" else 1
    tops = [2**bits - 1 for bits in _BIT_DEPTHS]
    if dtype.kind in "fb":
        tops.insert(0, 1)
    return float(next((top for top in tops if ceiling <= top * slack), ceiling))


def _read_despeckled(
    source: ImageSource, level: Level, box: Box, low: float, high: float
) -> tuple[Pixels, Pixels | None]:
    """Return the colours of a box, without values outside `low` to `high`, and any alpha."""
    wider = box.expanded(1) & Box.from_shape(level.shape)
    pixels, alpha = split_alpha(source.read(level, wider))
    inside = box.within(wider)
    return despeckled(pixels, low, high)[inside], None if alpha is None else alpha[inside]


def _composite(pixels: Pixels, opacity: NDArray[np.floating], background: float) -> Pixels:
    """Blend pixels over a plain background, by an opacity from 0 to 1."""
    return pixels * opacity + background * (1 - opacity)
