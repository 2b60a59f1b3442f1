"""Whole-image statistics that padding and a few hot or dead pixels cannot move.

It would distort an image's statistics. A background that is truly flat differs from padding in
that objects fade into it, or are small islands in it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images.blank_field import has_edges

# JPEG smears a frame's inner edge over one block.
_SMEAR = 16
# Area over outline. A disc has this at a radius of 60 pixels, which no nucleus reaches.
_SOLID = 24
# A dark background that reaches zero does so by way of its lowest few levels.
_FADING_LEVELS = 4
_ENOUGH_FOR_A_MEDIAN = 1 << 16

# A pixel this share of the image's range past either end of it is a fault of the sensor.
_OUTLIER_MARGIN = 0.5
# In pure noise, the brightest and the darkest 3×3 patch lie under two deviations apart.
_BLANK_RANGE = 2.2
# JPEG turns the noise of a flat field into sparse steps of a few levels.
_ROUNDING = 1.5


def brightness(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """The sum of the channels. NumPy is slow to reduce a short last axis."""
    total = pixels[..., 0].astype(np.float32)
    for channel in range(1, pixels.shape[2]):
        total += pixels[..., channel]
    return total


def inside_frame(pixels: NDArray[Any]) -> Box:
    """All but the bars of one colour along the image's edges."""
    whole = Box.of(pixels.shape)
    edges = pixels[0], pixels[:, 0], pixels[-1], pixels[:, -1]
    if not any((edge == edge[0]).all() for edge in edges):
        return whole
    grey = brightness(pixels)
    sides = grey, grey.T, grey[::-1], grey.T[::-1]
    flat = [int(np.argmin((side == side[0, 0]).all(1))) for side in sides]
    inner = _without(whole, flat)
    if not inner.area:
        return whole
    usual, (rows, columns) = _median(grey[inner.slices]), inner.slices
    widths = [
        _bar_width(side[:, along], width, usual) if width else 0
        for side, along, width in zip(sides, (columns, rows) * 2, flat, strict=True)
    ]
    return content if (content := _without(whole, widths)).area else whole


def _without(box: Box, widths: Sequence[int]) -> Box:
    return Box(widths[0], widths[1], box.bottom - widths[2], box.right - widths[3])


def _bar_width(lines: NDArray[np.float32], flat: int, usual: float) -> int:
    """Zero unless the lines after the flat ones step straight to the image's usual brightness."""
    gap = abs(usual - lines[0, 0])
    for index, line in enumerate(lines[flat : flat + _SMEAR + 1], flat):
        distances = np.abs(line - lines[0, 0])
        if np.quantile(distances, 0.9) > gap / 4:
            return index if np.median(distances) > gap / 2 > 0 else 0
    return 0


def is_padded_with_black(blocks: Sequence[NDArray[Any]]) -> bool:
    """As mosaics with missing fields and turned images are."""
    seen, rims = [], []
    for block in blocks:
        grey = brightness(block)
        is_seen = grey != 0
        seen.append(grey[is_seen])
        for values, lit in ((grey, is_seen), (grey.T, is_seen.T)):
            steps = lit[1:] != lit[:-1]
            rims.append(values[1:][steps] + values[:-1][steps])
    area, rim = np.concatenate(seen), np.concatenate(rims)
    if not 0 < _SOLID * len(rim) <= len(area):
        return False
    one_level = np.diff(np.unique(_some(area))).min(initial=np.inf)
    return bool(_median(rim) >= max(_median(area) / 2, _FADING_LEVELS * one_level))


def _some(values: NDArray[Any]) -> NDArray[Any]:
    return values.ravel()[:: values.size // _ENOUGH_FOR_A_MEDIAN | 1]


def _median(values: NDArray[Any]) -> float:
    return float(np.median(_some(values)))


@dataclass(frozen=True)
class Extremes:
    floor: float
    """The darkest value that a whole 3×3 patch reaches."""
    ceiling: float
    """The brightest value that a whole 3×3 patch reaches."""
    contrast: float
    """The greatest difference between two such patches within one channel."""
    opaque: float
    """The greatest value of alpha."""

    @property
    def plausible(self) -> tuple[float, float]:
        floor, ceiling = sorted((self.floor, self.ceiling))
        margin = _OUTLIER_MARGIN * (ceiling - floor)
        return floor - margin, ceiling + margin


@dataclass(frozen=True)
class Intensity(Extremes):
    """Projects store it, so a new field needs a default."""

    mean: float
    deviation: float
    noise: float
    has_edges: bool = True
    black_is_padding: bool = False

    @property
    def is_blank(self) -> bool:
        is_noise = self.contrast <= _BLANK_RANGE * self.noise
        return is_noise or self.deviation == 0 or not self.has_edges


def split_alpha(pixels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    return (pixels[..., :-1], pixels[..., -1:]) if pixels.shape[2] in (2, 4) else (pixels, None)


def measure_extremes(blocks: list[NDArray[Any]]) -> Extremes:
    floors = np.min([_over_patches(np.maximum, b).min(0).min(0) for b in blocks], 0).astype(float)
    tops = np.max([_over_patches(np.minimum, b).max(0).max(0) for b in blocks], 0).astype(float)
    alphas = [alpha for _, alpha in map(split_alpha, blocks) if alpha is not None]
    if alphas:
        floors, tops = floors[:-1], tops[:-1]
    opaque = max((float(alpha.max()) for alpha in alphas), default=0.0)
    return Extremes(float(floors.min()), float(tops.max()), float((tops - floors).max()), opaque)


def measure_intensity(blocks: list[NDArray[Any]], extremes: Extremes) -> Intensity:
    colours, alphas = zip(*map(split_alpha, blocks), strict=True)
    is_padded = extremes.floor == 0 and is_padded_with_black(colours)
    count = total = squares = steps = 0.0
    greys = []
    for block, alpha in zip(colours, alphas, strict=True):
        values = despeckled(block, *extremes.plausible).astype(np.float32)
        values -= extremes.floor
        steps += float(np.abs(np.diff(values, axis=1)).sum(dtype=np.float64))
        greys.append(brightness(values) / np.float32(values.shape[2]))
        seen = np.ones(block.shape[:2], bool) if alpha is None else alpha[..., 0] > 0
        if is_padded:
            seen &= brightness(block) != 0
        if not seen.all():
            values, greys[-1][~seen] = values[seen], np.nan
        count += values.size
        total += float(values.sum(dtype=np.float64))
        squares += float(np.square(values, dtype=np.float64).sum())
    count = max(count, 1)
    mean = extremes.floor + total / count
    return Intensity(
        **vars(extremes),
        mean=mean,
        deviation=max(squares / count - (total / count) ** 2, 0) ** 0.5,
        noise=steps / count * np.pi**0.5 / 2,  # of a normal distribution with this mean step
        has_edges=has_edges(greys, mean, _ROUNDING * (blocks[0].dtype.kind in "ui")),
        black_is_padding=is_padded,
    )


def _over_patches(reduce: Callable[..., NDArray[Any]], pixels: NDArray[Any]) -> NDArray[Any]:
    for _ in range(2):
        if len(pixels) >= 3:
            pixels = reduce(reduce(pixels[:-2], pixels[1:-1]), pixels[2:])
        pixels = pixels.swapaxes(0, 1)
    return pixels


def despeckled(pixels: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    """Replace values outside the range by the median of their 3×3 neighbourhood."""
    if low <= pixels.min() and pixels.max() <= high:
        return pixels
    rows, columns, channels = np.nonzero((pixels < low) | (pixels > high))
    padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)), "reflect")
    around = [padded[rows + y, columns + x, channels] for y in range(3) for x in range(3)]
    pixels = pixels.copy()
    pixels[rows, columns, channels] = np.sort(around, 0)[4]
    return pixels
