"""Make each level of a pyramid cover the image exactly, as everything that reads one assumes.

Some scanners pad every level to whole tiles. The ratio of two levels' sizes is then not the
downsample, and whatever is found on a coarse level would be displaced on the finest.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.geometry import Shape
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import has_same_proportions
from napari_cmdnet.lazy import LazyArray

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
    finest = np.array(shapes[0])
    found: list[Shape | None] = [shapes[0]]
    downsamples, is_padded = [1.0], False
    for index in range(1, len(shapes)):
        shape, tile = np.array(shapes[index]), np.array(tiles[index])
        ratio = float(finest.max() / shape[finest.argmax()])
        is_exact = bool((abs(finest / max(round(ratio), 1) - shape) <= 1).all())
        candidates = []
        if size := stated and stated[index]:
            is_whole = abs(size - round(size)) < _ROUNDING * size
            is_rounding = abs(size - ratio) < _ROUNDING * size and (shape % tile).any()
            candidates.append(ratio if is_rounding else round(size) if is_whole else size)
        if not (shape % tile).any() and (is_padded or not is_exact):
            if len(downsamples) > 1:  # a level of one tile fits many, so keep the step
                candidates.append(downsamples[-1] ** 2 / downsamples[-2])
            candidates += _POWERS_OF_TWO
        # The finest level's own padding can make a coarser level fall short of it.
        slack = 0 if is_exact and not is_padded else np.array(tiles[0])
        fitting = (
            candidate
            for candidate in candidates
            if candidate > downsamples[-1]
            and ((finest - slack) / candidate - 1 <= shape).all()
            and (shape < finest / candidate + tile).all()
        )
        downsample = next(fitting, None)
        if downsample and (abs(finest / downsample - shape) > 1).any():
            height, width = (max(round(side / downsample), 1) for side in shapes[0])
            found.append((height, width))
            is_padded = True
        elif downsample or has_same_proportions(shapes[0], shapes[index]):
            found.append(shapes[index])
        else:
            found.append(None)
            continue
        downsamples.append(downsample or ratio)
    return found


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
