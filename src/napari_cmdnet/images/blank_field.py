"""Tell a field with objects from one of noise, faint blotches and uneven light.

In an empty field, the steps between neighbours are normally distributed at any scale. Outlines
add a few that are much larger than the rest, and crowded objects make all of them large.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# In pixels: the sides of the squares whose means are compared.
_SIDES = (2, 4, 8, 16)
# Excess kurtosis: 0 for noise, about 1 or more for a cell, and more still for nuclei.
_HEAVY_TAILS = 0.3
# In deviations: noise stays below it in a billion steps.
_LONE_STEP = 6.5
# The usual step between squares of 8 pixels or more, as a share of the brightness.
_CROWDED = 0.1
_CROWDED_SIDE = 8
_FEWEST_STEPS = 100
# Under about 120 × 120 pixels, one soft nucleus looks like a blotch.
_FEWEST_TO_JUDGE = 200


@dataclass
class _StepMoments:
    """Running sums of the steps in brightness between squares of one side, along one axis."""

    side: int
    count: int = 0
    squares: float = 0.0
    fourths: float = 0.0
    largest_square: float = 0.0

    def add(self, grey: NDArray[np.float32]) -> None:
        """Add the steps between the rows of a block, in which each value is one square."""
        steps = np.diff(grey, axis=0).astype(np.float64)
        seen = ~np.isnan(steps)
        steps[~seen] = 0
        steps -= steps.sum(1, keepdims=True) / seen.sum(1, keepdims=True).clip(1)  # banding
        squares = np.square(steps[seen])
        self.count += squares.size
        self.squares += squares.sum()
        self.fourths += np.square(squares).sum()
        self.largest_square = squares.max(initial=self.largest_square)

    def show_edges(self, brightness: float, rounding: float) -> bool:
        """Tell whether the steps are too heavy-tailed or too large to be noise."""
        if self.count < _FEWEST_STEPS or not self.squares:
            return False
        variance = self.squares / self.count
        noise = variance + rounding**2
        excess_kurtosis = (self.fourths / self.count - 3 * variance**2) / noise**2
        by_chance = 3 * (24 / self.count) ** 0.5  # three standard errors of the kurtosis
        is_crowded = variance > (_CROWDED * brightness) ** 2 + rounding**2
        return bool(
            excess_kurtosis > _HEAVY_TAILS + by_chance
            or self.largest_square > _LONE_STEP**2 * noise
            or (is_crowded and self.side >= _CROWDED_SIDE)
        )


def has_edges(blocks: Iterable[NDArray[np.float32]], brightness: float, rounding: float) -> bool:
    """Tell whether an image shows the outline of any object.

    Args:
        blocks: Grey samples of the image, with NaN where it is transparent or padded.
        brightness: The image's mean value.
        rounding: The size of the steps that quantisation alone makes, which do not count.
    """
    scales = [(_StepMoments(side), _StepMoments(side)) for side in _SIDES]
    for grey in blocks:
        for down, across in scales:
            grey = _halved(grey)
            down.add(grey)
            across.add(grey.T)
    all_steps = [steps for pair in scales for steps in pair]
    is_small = scales[_SIDES.index(_CROWDED_SIDE)][0].count < _FEWEST_TO_JUDGE
    if is_small and any(steps.largest_square > (2 * rounding) ** 2 for steps in all_steps):
        return True
    return any(steps.show_edges(brightness, rounding) for steps in all_steps)


def _halved(grey: NDArray[np.float32]) -> NDArray[np.float32]:
    """Average squares of 2 × 2 pixels, dropping an odd last row or column."""
    height, width = (side // 2 * 2 for side in grey.shape)
    rows = grey[:height:2, :width] + grey[1:height:2, :width]
    return np.asarray((rows[:, ::2] + rows[:, 1::2]) / 4, np.float32)
