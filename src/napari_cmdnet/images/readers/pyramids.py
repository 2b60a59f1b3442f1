"""Make each level of a pyramid cover the image exactly, as everything that reads one assumes.

Some scanners pad every level to whole tiles. The ratio of two levels' sizes is then not the
downsample, and whatever is found on a coarse level would be displaced on the finest.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import LazyArray
from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import has_same_proportions

# Files state pixel sizes to a few digits, so their ratios miss a whole number by up to this share.
_ROUNDING = 0.005
_POWERS_OF_TWO = [2**power for power in range(1, 16)]


def without_padding(
    image: Image, tiles: Sequence[Shape], stated: Sequence[float | None] | None = None
) -> Image:
    """Crop padded levels, and drop any whose downsample cannot be told.

    `tiles` is the shape of each level's tiles, and `stated` its downsample if the file gives one.
    """
    plane = image.axes.index("Y"), image.axes.index("X")
    shapes = [(level.shape[plane[0]], level.shape[plane[1]]) for level in image.levels]
    levels = []
    for level, shape, true in zip(
        image.levels, shapes, true_shapes(shapes, tiles, stated), strict=True
    ):
        if true is not None:
            levels.append(level if true == shape else _Cropped(level, plane, true))
    if _are_same(levels, image.levels):
        return image
    return replace(image, levels=levels, earlier=lambda: image)


def _are_same(levels: Sequence[Any], others: Sequence[Any]) -> bool:
    return list(map(id, levels)) == list(map(id, others))


def true_shapes(
    shapes: Sequence[Shape], tiles: Sequence[Shape], stated: Sequence[float | None] | None = None
) -> list[Shape | None]:
    """How many of each level's pixels the finest level spans, or None where that is unknown."""
    finest = shapes[0]
    found: list[Shape | None] = [finest]
    downsamples, has_padding = [1.0], False
    for index, shape in enumerate(shapes[1:], 1):
        ratio = max(finest) / shape[int(np.argmax(finest))]
        is_whole_tiles = not np.mod(shape, tiles[index]).any()
        looks_exact = not has_padding and _spans(shape, finest, max(round(ratio), 1))
        candidates = []
        if size := stated and stated[index]:
            is_rounded_ratio = _is_near(size, ratio) and not is_whole_tiles
            candidates.append(ratio if is_rounded_ratio else _whole_if_near(size))
        if is_whole_tiles and not looks_exact:
            candidates += _usual_downsamples(downsamples)
        # The finest level's own padding can make a coarser level fall short of it.
        least = np.subtract(finest, 0 if looks_exact else tiles[0])
        fitting = (
            candidate
            for candidate in candidates
            if candidate > downsamples[-1]
            and (least / candidate - 1 <= shape).all()
            and (np.divide(finest, candidate) + tiles[index] > shape).all()
        )
        downsample = next(fitting, None)
        if downsample and not _spans(shape, finest, downsample):
            height, width = (max(round(side / downsample), 1) for side in finest)
            found.append((height, width))
            has_padding = True
        elif downsample or has_same_proportions(finest, shape):
            found.append(shape)
        else:
            found.append(None)
            continue
        downsamples.append(downsample or ratio)
    return found


def _spans(shape: Shape, finest: Shape, downsample: float) -> bool:
    """Whether a level is the finest at this downsample, but for rounding."""
    return bool((abs(np.divide(finest, downsample) - shape) <= 1).all())


def _is_near(downsample: float, other: float) -> bool:
    return abs(downsample - other) < _ROUNDING * downsample


def _whole_if_near(downsample: float) -> float:
    return round(downsample) if _is_near(downsample, round(downsample)) else downsample


def _usual_downsamples(finer: Sequence[float]) -> list[float]:
    """The likeliest first. A level of one tile fits many, so the last step is tried again."""
    same_step = [finer[-1] ** 2 / finer[-2]] if len(finer) > 1 else []
    return [*same_step, *_POWERS_OF_TWO]


class _Cropped(LazyArray):
    """A level cut to `shape` along its `plane` axes. Where it is smaller, its edge is repeated."""

    def __init__(self, array: Any, plane: tuple[int, int], shape: Shape) -> None:
        sides = list(array.shape)
        sides[plane[0]], sides[plane[1]] = shape
        super().__init__(tuple(sides), array.dtype)
        self._array = array

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        stored = [
            slice(min(part.start, side - 1), min(part.stop, side))
            for part, side in zip(slices, self._array.shape, strict=True)
        ]
        block = np.asarray(self._array[tuple(stored)])
        missing = [
            (0, part.stop - part.start - side)
            for part, side in zip(slices, block.shape, strict=True)
        ]
        return np.pad(block, missing, "edge") if np.any(missing) else block
