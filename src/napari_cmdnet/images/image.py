"""An image as the user has it: any number of planes and resolutions, in any array type."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import LazyArray, box_of
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.channels import are_stains
from napari_cmdnet.images.source import ImageSource, Level

MAX_PIXELS_IN_MEMORY = 1 << 28
"""Larger planes are treated as slides: read piece by piece, with their results on disk."""
MAX_BYTES_IN_MEMORY = 4 << 30
"""A larger file is read piece by piece."""
MAX_PLANES = 100_000
_MOST_CHANNELS_LAST = 8

# A viewer loads its coarsest level whole, so a slide that has none this small gets more.
_LARGEST_OVERVIEW = 8192
_READ_SIDE = 4096


class Header(NamedTuple):
    """What a file says without being decoded."""

    shape: Shape
    pixel_size: PixelSize | None
    needs_conversion: bool
    """Whether general readers give something other than its colours, such as inks or indices."""
    has_stains: bool = False
    """Whether its channels are stains, rather than the colours of one picture."""


@dataclass(frozen=True, eq=False)
class Image:
    levels: Sequence[Any]
    """Arrays, finest first."""
    axes: str
    """A letter per axis: Y, X, S for colour (grey or RGB, then alpha), C for channels, others
    for planes."""
    pixel_size: PixelSize | None = None
    name: str = "image"
    from_scanner: bool = False
    channel: int | None = None
    """The one channel to use, or None for all."""
    channel_names: tuple[str, ...] = ()
    scene: int | None = None
    """Which of its slide's scenes this is, counted from 1. None if there is only one."""
    bounds: Box | None = None
    """The rectangle that QuPath shows as the image, if that is not this one."""
    earlier: "Callable[[], Image] | None" = None
    """Opens the image as release 0.2.0 read it, if that was otherwise."""
    keeps_earlier_identity: bool = False
    """Whether it goes by the identity that 0.2.0 gave it, under which work on it is stored."""

    def __post_init__(self) -> None:
        shape, dtype = self.levels[0].shape, np.dtype(self.levels[0].dtype)
        letters = "".join(sorted(letter for letter in self.axes if letter in "YXSC"))
        if len(self.axes) != len(shape) or letters not in ("XY", "CXY", "SXY"):
            raise InputError(
                f"The axes '{self.axes}' do not describe an image of shape {shape}: give a letter "
                "for each axis, with one Y, one X and at most one of S (colour) and C (channels)."
            )
        if dtype.kind not in "buif":
            raise InputError(f"{self.name} holds values of type {dtype}, not pixel intensities.")
        if 0 in shape:
            raise InputError(f"{self.name} is empty: its shape is {shape}.")

    @property
    def shape(self) -> Shape:
        shape = self.levels[0].shape
        return shape[self.axes.index("Y")], shape[self.axes.index("X")]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        sides = zip(self.levels[0].shape, self.axes, strict=True)
        return tuple(side for side, letter in sides if letter not in "YXSC")

    @property
    def is_slide(self) -> bool:
        too_large = self.shape[0] * self.shape[1] > MAX_PIXELS_IN_MEMORY
        in_memory = isinstance(self.levels[0], np.ndarray) and len(self.levels) == 1
        return (
            self.from_scanner
            or len(self.levels) > 1
            or (too_large and not in_memory)
            or self.shape[0] * self.shape[1] > 4 * MAX_PIXELS_IN_MEMORY
        )

    @property
    def channel_count(self) -> int:
        """The length of its C axis. Red, green and blue along an S axis are one channel."""
        return self.levels[0].shape[self.axes.index("C")] if "C" in self.axes else 1

    @property
    def is_one_picture(self) -> bool:
        """Whether it is grey or in colour. If not, one of its channels has to be chosen."""
        count = self.channel_count
        return count == 1 or (count == 3 and not are_stains(self.channel_names))

    @property
    def identity(self) -> str:
        """A digest of all its planes."""
        first, *others = (plane.identity for plane in self.planes())
        return (
            hashlib.sha256("".join([first, *others]).encode()).hexdigest()[:32] if others else first
        )

    def planes(self) -> Iterator[ImageSource]:
        if (count := math.prod(self.stack_shape)) > MAX_PLANES:
            raise InputError(
                f"{self.name} has {count:,} planes, past the limit of {MAX_PLANES:,}. Check the "
                "order of its axes, or segment a part of it."
            )
        return (self.plane(index) for index in np.ndindex(self.stack_shape))

    def plane(self, index: tuple[int, ...] = ()) -> ImageSource:
        positions = iter(index)
        key = [self._channels(axis) if letter in "SC" else letter if letter in "YX"
               else next(positions) for axis, letter in enumerate(self.axes)]  # fmt: skip
        levels = [Level(array, tuple(key)) for array in self.levels]
        return ImageSource(
            levels,
            self.pixel_size,
            self.name,
            index,
            self.scene,
            self.bounds,
            partial(self._earlier_plane, self.earlier, index) if self.earlier else None,
            self.keeps_earlier_identity,
        )

    def _earlier_plane(self, earlier: "Callable[[], Image]", index: tuple[int, ...]) -> ImageSource:
        image = earlier() if self.channel is None else replace(earlier(), channel=self.channel)
        # A viewer leaves out the axes of length one.
        positions = iter(n for n, side in zip(index, self.stack_shape, strict=True) if side > 1)
        return image.plane(tuple(next(positions, 0) if n > 1 else 0 for n in image.stack_shape))

    def _channels(self, axis: int) -> slice:
        count = self.levels[0].shape[axis]
        if self.channel is not None:
            if not 0 <= self.channel < count:
                raise InputError(
                    f"{self.name} has no channel {self.channel}: they run from 0 to {count - 1}."
                )
            return slice(self.channel, self.channel + 1)
        if not self.is_one_picture and are_stains(self.channel_names):
            listed = ", ".join(f"{n} for {name}" for n, name in enumerate(self.channel_names))
            raise InputError(
                f"{self.name} has {count} channels that are not red, green and blue. Choose one "
                f"(channel= in Python, --channel on the command line): {listed}."
            )
        if count not in ((1, 2, 3, 4) if self.axes[axis] == "S" else (1, 3)):
            raise InputError(
                f"{self.name} has {count} channels, and the models take grey or RGB. Choose one "
                "channel (channel= in Python, --channel on the command line)."
            )
        return slice(0, count)


def as_image(
    image: Any, axes: str | None = None, channel: int | None = None, scene: int | None = None
) -> Image:
    """Describe a file, an array of any library, or a list of arrays that form a pyramid."""
    if isinstance(image, str | os.PathLike):
        from napari_cmdnet.images.readers.opening import open_image

        image = open_image(Path(image), scene)
    elif not isinstance(image, Image):
        if scene is not None:
            raise InputError("An array has no scenes. Leave out scene=, or give the slide's path.")
        levels = _levels_of(image)
        image = Image(levels, axes.upper() if axes else infer_axes(levels[-1]))
    described: Image = image
    if channel is not None:
        described = replace(described, channel=channel)
    return replace(described, axes=axes.upper()) if axes else described


def _levels_of(image: Any) -> list[Any]:
    levels = list(image) if isinstance(image, Sequence) else [image]
    if not levels or not all(hasattr(level, "shape") for level in levels):
        if not hasattr(image, "getbands"):
            raise InputError(f"Expected an image array or a path, not {type(image).__name__}.")
        from napari_cmdnet.images.readers.pillow import in_rgb

        levels = [in_rgb(image)]
    if hasattr(levels[0], "detach"):  # torch tensors do not have NumPy's dtypes
        levels = [level.detach().cpu().numpy() for level in levels]
    sizes = [float(math.prod(level.shape)) for level in levels]
    if len({len(level.shape) for level in levels}) > 1 or any(np.diff(sizes) >= 0):
        raise InputError(
            "A list of arrays must be a pyramid, largest first. Stack planes or channels into one "
            "array, or segment separate images one by one."
        )
    return levels


def infer_axes(array: Any) -> str:
    """Three or four values last are colour, as are three values before the rows."""
    shape = tuple(array.shape)
    if len(shape) < 2:
        raise InputError(f"An image needs rows and columns, but this array has shape {shape}.")
    if len(shape) == 2:
        return "YX"
    planes = "Z" * (len(shape) - 3)
    if shape[-1] in (1, 3, 4):
        return planes + "YXS"
    if shape[-3] == 3 or (shape[-3] == 4 and _is_alpha(array)):
        return planes + "SYX"
    if shape[-1] <= _MOST_CHANNELS_LAST < min(shape[-3:-1]):
        return planes + "YXC"
    return planes + "ZYX"


def _is_alpha(array: Any) -> bool:
    """Whether the last of four planes is opaque or a mask, which no picture of tissue is."""
    corner = np.asarray(array[(*[0] * (len(array.shape) - 3), 3, slice(1024), slice(1024))])
    return bool(corner.any()) and bool(((corner == 0) | (corner == corner.max())).all())


def displayed_levels(image: Image, channel: int | None) -> tuple[list[Any], bool]:
    """The levels, and whether their last axis is colour. Planes of length one are left out."""
    image = replace(image, channel=channel)
    levels: list[Any] = [_Displayed(image, level, 1) for level in range(len(image.levels))]
    is_rgb = levels[0].is_rgb
    if not image.is_slide:
        is_huge_stack = levels[0].size * levels[0].dtype.itemsize > MAX_BYTES_IN_MEMORY
        return [levels[0] if is_huge_stack else np.asarray(levels[0])], is_rgb
    factor = 1
    while max(levels[-1].plane_shape) > _LARGEST_OVERVIEW:
        factor *= 4
        levels.append(_Displayed(image, len(image.levels) - 1, factor))
    return levels, is_rgb


def image_behind(array: Any) -> Image | None:
    """The image that one of `displayed_levels`' lazy arrays shows."""
    return array.image if isinstance(array, _Displayed) else None


class _Displayed(LazyArray):
    """One stored level, or every `factor`th pixel of it."""

    def __init__(self, image: Image, level: int, factor: int) -> None:
        self.image, self._level, self._factor = image, level, factor
        stored = image.plane((0,) * len(image.stack_shape)).levels[level]
        self._planes = [side for side in image.stack_shape if side > 1]
        self.plane_shape = Box.of(stored.shape).coarser(factor).shape
        self._whole = Box.of(stored.shape)
        self.is_rgb = stored.channels > 2
        shape = (*self._planes, *self.plane_shape, *[stored.channels] * self.is_rgb)
        super().__init__(shape, np.dtype(stored.array.dtype).newbyteorder("="))

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        planes, factor = len(self._planes), self._factor
        box = box_of(*slices[planes : planes + 2])
        colour = slices[-1] if self.is_rgb else 0
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        for place in np.ndindex(result.shape[:planes]):
            positions = iter(part.start + n for part, n in zip(slices, place, strict=False))
            index = tuple(next(positions) if side > 1 else 0 for side in self.image.stack_shape)
            level = self.image.plane(index).levels[self._level]
            for tile in box.tiles(*[max(_READ_SIDE // factor, 1)] * 2):
                pixels = level.read((tile & box).finer(factor) & self._whole)
                result[place][(tile & box).within(box)] = pixels[::factor, ::factor, colour]
        return result
