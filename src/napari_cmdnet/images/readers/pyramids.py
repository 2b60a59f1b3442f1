"""Make each level of a pyramid cover the image exactly, as everything that reads one assumes.

Some scanners pad every level to whole tiles. The ratio of two levels' sizes is then not the
downsample, and whatever is found on a coarse level would be displaced on the finest.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from napari_cmdnet.core.arrays import LazyArray, Pixels, Sliceable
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

    Args:
        image: The pyramid as it is stored. It is returned as it is if no level changes.
        tiles: The shape of each level's tiles.
        stated: Each level's downsample, where the file gives one.
    """
    plane = image.axes.index("Y"), image.axes.index("X")
    shapes = [(level.shape[plane[0]], level.shape[plane[1]]) for level in image.levels]
    unpadded_shapes = true_shapes(shapes, tiles, stated)
    if unpadded_shapes == shapes:
        return image
    levels = []
    for level, shape, unpadded in zip(image.levels, shapes, unpadded_shapes, strict=True):
        if unpadded is not None:
            levels.append(level if unpadded == shape else _Cropped(level, plane, unpadded))
    return replace(image, levels=levels, earlier=lambda: image)


def true_shapes(
    shapes: Sequence[Shape], tiles: Sequence[Shape], stated: Sequence[float | None] | None = None
) -> list[Shape | None]:
    """Return the shape of the part of each level that the finest spans, or None if unknown.

    Args:
        shapes: The stored shape of each level, finest first.
        tiles: The shape of each level's tiles.
        stated: Each level's downsample, where the file gives one.
    """
    finest = shapes[0]
    found: list[Shape | None] = [finest]
    downsamples = [1.0]
    has_padding = False
    for index, shape in enumerate(shapes[1:], 1):
        ratio = max(finest) / shape[int(np.argmax(finest))]
        is_whole_tiles = not np.mod(shape, tiles[index]).any()
        looks_exact = not has_padding and _spans(shape, finest, max(round(ratio), 1))
        candidates = []
        stated_downsample = stated[index] if stated else None
        if stated_downsample:
            is_rounded_ratio = _is_near(stated_downsample, ratio) and not is_whole_tiles
            candidates.append(ratio if is_rounded_ratio else _whole_if_near(stated_downsample))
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
    """Tell whether a level is the finest at this downsample, but for rounding."""
    return bool((abs(np.divide(finest, downsample) - shape) <= 1).all())


def _is_near(downsample: float, other: float) -> bool:
    return abs(downsample - other) < _ROUNDING * downsample


def _whole_if_near(downsample: float) -> float:
    return round(downsample) if _is_near(downsample, round(downsample)) else downsample


def _usual_downsamples(finer: Sequence[float]) -> list[float]:
    """List the downsamples that may follow those of the finer levels, the likeliest first.

    A level of one tile fits many, so the last step between levels is tried before any other.
    """
    same_step = [finer[-1] ** 2 / finer[-2]] if len(finer) > 1 else []
    return [*same_step, *_POWERS_OF_TWO]


class _Cropped(LazyArray):
    """A level cut to `shape` along its `plane` axes. Where it is smaller, its edge is repeated."""

    def __init__(self, array: Sliceable, plane: tuple[int, int], shape: Shape) -> None:
        sides = list(array.shape)
        sides[plane[0]], sides[plane[1]] = shape
        super().__init__(tuple(sides), array.dtype)
        self._array = array

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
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
