"""Whole-image statistics that a few hot or dead pixels cannot move."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A pixel this share of the image's range past either end of it is a fault of the sensor.
_OUTLIER_MARGIN = 0.5
# In pure noise, the brightest and the darkest 3×3 patch lie under two deviations apart.
_BLANK_RANGE = 2.2


@dataclass(frozen=True)
class Intensity:
    floor: float
    """The darkest value that a whole 3×3 patch reaches."""
    ceiling: float
    """The brightest value that a whole 3×3 patch reaches."""
    contrast: float
    """The greatest difference between two such patches within one channel."""
    mean: float
    deviation: float
    noise: float
    opaque: float
    """The greatest value of alpha."""

    @property
    def is_blank(self) -> bool:
        return self.contrast <= _BLANK_RANGE * self.noise or self.deviation == 0

    @property
    def plausible(self) -> tuple[float, float]:
        return _plausible(self.floor, self.ceiling)


def _plausible(floor: float, ceiling: float) -> tuple[float, float]:
    floor, ceiling = sorted((floor, ceiling))
    margin = _OUTLIER_MARGIN * (ceiling - floor)
    return floor - margin, ceiling + margin


def split_alpha(pixels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    return (pixels[..., :-1], pixels[..., -1:]) if pixels.shape[2] in (2, 4) else (pixels, None)


def measure_intensity(blocks: list[NDArray[Any]]) -> Intensity:
    colours, alphas = zip(*map(split_alpha, blocks), strict=True)
    floors = np.min([_over_patches(np.maximum, b).min(0).min(0) for b in colours], 0).astype(float)
    ceilings = np.max([_over_patches(np.minimum, b).max(0).max(0) for b in colours], 0).astype(
        float
    )
    floor, ceiling = float(floors.min()), float(ceilings.max())
    count = total = squares = steps = 0.0
    for block, alpha in zip(colours, alphas, strict=True):
        values = despeckled(block, *_plausible(floor, ceiling)).astype(np.float32) - floor
        steps += float(np.abs(np.diff(values, axis=1)).sum(dtype=np.float64))
        if alpha is not None and not alpha.all():
            values = values[alpha[..., 0] > 0]
        count += values.size
        total += float(values.sum(dtype=np.float64))
        squares += float(np.square(values, dtype=np.float64).sum())
    count = max(count, 1)
    return Intensity(
        floor,
        ceiling,
        contrast=float((ceilings - floors).max()),
        mean=floor + total / count,
        deviation=max(squares / count - (total / count) ** 2, 0) ** 0.5,
        noise=steps / count * np.pi**0.5 / 2,  # of a normal distribution with this mean step
        opaque=max(0.0 if alpha is None else float(alpha.max()) for alpha in alphas),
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
