"""Find what was added round or between the fields that a camera saw.

It would distort an image's statistics. A background that is truly flat differs from padding in
that objects fade into it, or are small islands in it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.geometry import Box

# JPEG smears a frame's inner edge over one block.
_SMEAR = 16
# Area over outline. A disc has this at a radius of 60 pixels, which no nucleus reaches.
_SOLID = 24
# A dark background that reaches zero does so by way of its lowest few levels.
_FADING_LEVELS = 4
_ENOUGH_FOR_A_MEDIAN = 1 << 16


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
