"""Read pixels of any bit depth as the tones that a model expects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    """Eight-bit grey or RGB, with transparent parts as white glass."""
    dtype = np.dtype(level.array.dtype)
    if dtype == np.uint8:
        pixels, alpha = split_alpha(source.read(level, box))
        opaque = 255.0
    else:
        white = _white(source, dtype)
        pixels, alpha = _read_despeckled(source, level, box, -white, _OVERSHOOT * white)
        pixels, opaque = _in_eight_bits(pixels, white), source.extremes.opaque or 1
    if alpha is not None and alpha.min() < opaque:
        pixels = np.rint(_over(pixels, alpha / np.float32(opaque), 255))
    return pixels.astype(np.uint8, copy=False)


def _in_eight_bits(pixels: NDArray[Any], white: float) -> NDArray[np.uint8]:
    """Low bits are dropped, which undoes every usual way of widening eight."""
    scale = np.float32(256 / (white + 1) if white > 255 else 255 / white)
    result = np.empty(pixels.shape, np.uint8)
    for top in range(0, len(pixels), _ROWS_AT_ONCE):
        values = pixels[top : top + _ROWS_AT_ONCE] * scale
        (np.floor if white > 255 else np.rint)(values, out=values)
        result[top : top + _ROWS_AT_ONCE] = values.clip(0, 255, out=values)
    return result


def read_standardised(source: ImageSource, level: Level, box: Box) -> NDArray[np.float32]:
    """Grey or RGB with zero mean and unit variance over the whole image. Padding becomes zero."""
    intensity = source.intensity
    pixels, alpha = _read_despeckled(source, level, box, *intensity.plausible)
    values = (pixels.astype(np.float32) - intensity.mean) / (intensity.deviation or 1)
    if alpha is not None and alpha.min() < intensity.opaque:
        values = _over(values, alpha / np.float32(intensity.opaque), 0)
    if intensity.black_is_padding:
        values[brightness(pixels) == 0] = 0
    seen = Grid(source.shape, level.shape).covering(source.content) & box
    if seen != box:
        framed, values = values, np.zeros_like(values)
        values[seen.within(box)] = framed[seen.within(box)]
    return values.astype(np.float32, copy=False)


def _white(source: ImageSource, dtype: np.dtype[Any]) -> float:
    """The top of the smallest usual range that holds the image. Brightfield always nears it."""
    floor, ceiling = source.extremes.floor, source.extremes.ceiling
    if floor < -0.25 * abs(ceiling):
        raise InputError(
            f"{source.name} has values down to {floor:.3g}, and this model needs colours "
            "from 0 (black) up. Use the image as it was before it was normalised."
        )
    slack = _OVERSHOOT if dtype.kind == "f" else 1
    tops = [1] * (dtype.kind in "fb") + [2**bits - 1 for bits in _BIT_DEPTHS]
    return float(next((top for top in tops if ceiling <= top * slack), ceiling))


def _read_despeckled(
    source: ImageSource, level: Level, box: Box, low: float, high: float
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    wider = box.grown(1) & Box.of(level.shape)
    pixels, alpha = split_alpha(source.read(level, wider))
    inside = box.within(wider)
    return despeckled(pixels, low, high)[inside], None if alpha is None else alpha[inside]


def _over(pixels: NDArray[Any], opacity: NDArray[Any], background: float) -> NDArray[Any]:
    blended: NDArray[Any] = pixels * opacity + background * (1 - opacity)
    return blended
