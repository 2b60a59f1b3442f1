"""Antialiased bilinear resampling of any part of an image.

A pixel's value depends only on its place in the whole, never on the part that was asked for.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import in_bands

_PIXELS_PER_READ = 1 << 24
_PIXELS_PER_THREAD = 1 << 19


class Taps(NamedTuple):
    """For each output pixel along one axis, the source pixels that make it and their weights."""

    indices: NDArray[np.int64]
    weights: NDArray[np.float32]

    def part(self, start: int, stop: int) -> "Taps":
        return Taps(self.indices[start:stop], self.weights[start:stop])


def triangle_taps(positions: NDArray[np.integer], step: float, length: int) -> Taps:
    """`step` is source pixels per output pixel, and `length` the source's size."""
    centres = (positions[:, None] + 0.5) * step - 0.5
    reach = max(step, 1.0)
    indices = np.floor(centres - reach).astype(np.int64) + 1 + np.arange(math.ceil(2 * reach))
    weights = np.maximum(1 - np.abs(indices - centres) / reach, 0)
    weights *= (indices >= 0) & (indices < length)
    weights /= weights.sum(1, keepdims=True)
    return Taps(indices.clip(0, length - 1), weights.astype(np.float32))


def source_box(rows: Taps, columns: Taps) -> Box:
    y, x = rows.indices, columns.indices
    return Box(int(y.min()), int(x.min()), int(y.max()) + 1, int(x.max()) + 1)


def resample(
    read: Callable[[Box], NDArray[Any]],
    rows: Taps,
    columns: Taps,
    scale: tuple[float, ...] = (1.0,),
    shift: tuple[float, ...] = (0.0,),
) -> NDArray[np.float32]:
    """Rows, columns and a channel for each `scale`: the resampled pixels × scale + shift.

    `read` gives rows, columns and either as many channels or one for all.
    """
    height = len(rows.indices)
    result = np.empty((height, len(columns.indices), len(scale)), np.float32)
    work = max(source_box(rows, columns).area, result.size // len(scale))
    strip = max(height * _PIXELS_PER_READ // work, 1)
    affine = np.array([scale, shift], np.float32)

    def resample_band(start: int, stop: int) -> None:
        for top in range(start, stop, strip):
            part = rows.part(top, min(top + strip, stop))
            box = source_box(part, columns)
            pixels = np.require(read(box), requirements=["C", "W"])
            y, x = part.indices - box.top, columns.indices - box.left
            _resample(pixels, y, part.weights, x, columns.weights, affine, result[top:])

    in_bands(resample_band, height, None if work > _PIXELS_PER_THREAD else 1)
    return result


@njit(nogil=True, cache=True, fastmath={"contract"})
def _resample(
    pixels: NDArray[Any],
    rows: NDArray[np.int64],
    row_weights: NDArray[np.float32],
    columns: NDArray[np.int64],
    column_weights: NDArray[np.float32],
    affine: NDArray[np.float32],
    result: NDArray[np.float32],
) -> None:
    channels = pixels.shape[2]
    lines = pixels.reshape(len(pixels), -1)
    line = np.empty(lines.shape[1], np.float32)
    scale, shift = affine
    for y in range(len(rows)):
        line[:] = 0
        for tap in range(rows.shape[1]):
            source, weight = lines[rows[y, tap]], row_weights[y, tap]
            for i in range(len(line)):
                line[i] += weight * np.float32(source[i])
        for x in range(len(columns)):
            red = green = blue = np.float32(0)
            for tap in range(columns.shape[1]):
                at, weight = np.uint64(columns[x, tap] * channels), column_weights[x, tap]
                red += weight * line[at]
                if channels == 3:
                    green += weight * line[at + np.uint64(1)]
                    blue += weight * line[at + np.uint64(2)]
            result[y, x, 0] = red * scale[0] + shift[0]
            if len(scale) == 3:
                result[y, x, 1] = (green if channels == 3 else red) * scale[1] + shift[1]
                result[y, x, 2] = (blue if channels == 3 else red) * scale[2] + shift[2]
