"""Antialiased bilinear resampling of any part of an image.

A pixel's value depends only on its place in the whole, never on the part that was asked for.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import parallel_bands

_PIXELS_PER_READ = 1 << 24
_PIXELS_PER_THREAD = 1 << 19


class Taps(NamedTuple):
    """The source pixels and weights that make each output pixel along one axis.

    Both arrays have a row for each output pixel.
    """

    indices: NDArray[np.int64]
    weights: NDArray[np.float32]

    def part(self, start: int, stop: int) -> "Taps":
        """Return the taps of the output pixels from `start` to `stop`."""
        return Taps(self.indices[start:stop], self.weights[start:stop])


def triangle_taps(positions: NDArray[np.integer], step: float, length: int) -> Taps:
    """Return the taps of a bilinear filter along one axis, widened to antialias when it shrinks.

    Args:
        positions: The output pixels that are wanted.
        step: Source pixels per output pixel.
        length: The number of source pixels along the axis.
    """
    centres = (positions[:, None] + 0.5) * step - 0.5
    radius = max(step, 1.0)
    indices = np.floor(centres - radius).astype(np.int64) + 1 + np.arange(math.ceil(2 * radius))
    weights = np.maximum(1 - np.abs(indices - centres) / radius, 0)
    weights *= (indices >= 0) & (indices < length)
    weights /= weights.sum(1, keepdims=True)
    return Taps(indices.clip(0, length - 1), weights.astype(np.float32))


def source_box(rows: Taps, columns: Taps) -> Box:
    """Return the box of source pixels that these taps read."""
    y = rows.indices
    x = columns.indices
    return Box(int(y.min()), int(x.min()), int(y.max()) + 1, int(x.max()) + 1)


def resample(
    read: Callable[[Box], Pixels],
    rows: Taps,
    columns: Taps,
    scale: tuple[float, ...] = (1.0,),
    shift: tuple[float, ...] = (0.0,),
) -> NDArray[np.float32]:
    """Resample an image, reading it in strips, and map each channel to pixel × scale + shift.

    Args:
        read: Gives a box of the source as (rows, columns, channels). It has a channel for each
            `scale`, or one that serves for all. Several threads may call it at once.
        rows: The taps of each output row.
        columns: The taps of each output column.
        scale: A factor for each output channel, of which there are one or three.
        shift: An offset for each output channel.

    Returns:
        An array of (rows, columns, channels).
    """
    height = len(rows.indices)
    result = np.empty((height, len(columns.indices), len(scale)), np.float32)
    pixel_count = max(source_box(rows, columns).area, result.size // len(scale))
    strip_height = max(height * _PIXELS_PER_READ // pixel_count, 1)
    affine = np.array([scale, shift], np.float32)

    def resample_band(start: int, stop: int) -> None:
        for top in range(start, stop, strip_height):
            part = rows.part(top, min(top + strip_height, stop))
            box = source_box(part, columns)
            pixels = np.require(read(box), requirements=["C", "W"])
            y = part.indices - box.top
            x = columns.indices - box.left
            _resample(pixels, y, part.weights, x, columns.weights, affine, result[top:])

    parallel_bands(resample_band, height, threads=None if pixel_count > _PIXELS_PER_THREAD else 1)
    return result


@njit(nogil=True, cache=True, fastmath={"contract"})
def _resample(
    pixels: Pixels,
    rows: NDArray[np.int64],
    row_weights: NDArray[np.float32],
    columns: NDArray[np.int64],
    column_weights: NDArray[np.float32],
    affine: NDArray[np.float32],
    result: NDArray[np.float32],
) -> None:
    """Fill each row of `result` by blending source rows into one line, and then its columns."""
    channels = pixels.shape[2]
    lines = pixels.reshape(len(pixels), -1)
    line = np.empty(lines.shape[1], np.float32)
    scale, shift = affine
    for y in range(len(rows)):
        line[:] = 0
        for tap in range(rows.shape[1]):
            source = lines[rows[y, tap]]
            weight = row_weights[y, tap]
            for i in range(len(line)):
                line[i] += weight * np.float32(source[i])
        for x in range(len(columns)):
            red = green = blue = np.float32(0)
            for tap in range(columns.shape[1]):
                at = np.uint64(columns[x, tap] * channels)  # unsigned skips numba's wraparound
                weight = column_weights[x, tap]
                red += weight * line[at]
                if channels == 3:
                    green += weight * line[at + np.uint64(1)]
                    blue += weight * line[at + np.uint64(2)]
            result[y, x, 0] = red * scale[0] + shift[0]
            if len(scale) == 3:
                result[y, x, 1] = (green if channels == 3 else red) * scale[1] + shift[1]
                result[y, x, 2] = (blue if channels == 3 else red) * scale[2] + shift[2]
