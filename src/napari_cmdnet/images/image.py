"""An image as the user has it: any number of planes and resolutions, in any array type."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from napari_cmdnet.core.arrays import LazyArray, Pixels, Sliceable, box_from_slices
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images.channels import are_stains
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource, Level

MAX_PIXELS_IN_MEMORY = 1 << 28
"""Larger planes are treated as slides: read piece by piece, with their results on disk."""
MAX_BYTES_IN_MEMORY = 4 << 30
"""A larger file is read piece by piece."""
MAX_PLANES = 100_000
# A last axis up to this long is taken for channels, and a longer one for columns.
_MAX_CHANNELS_LAST = 8

# A viewer loads its coarsest level whole, so a slide that has none this small gets more.
_MAX_OVERVIEW_SIDE = 8192
_READ_SIDE = 4096


class Header(NamedTuple):
    """The facts about an image file that can be read without decoding its pixels."""

    shape: Shape
    pixel_size: PixelSize | None
    needs_conversion: bool
    """Whether general readers give something other than its colours, such as inks or indices."""
    has_stains: bool = False
    """Whether its channels are stains, rather than the colours of one picture."""


@dataclass(frozen=True, eq=False)
class Image:
    """An array or a pyramid of arrays, with the meaning of its axes and its pixel size.

    Pixels are read through `plane` or `planes`, which give an `ImageSource` for each 2D plane.
    """

    levels: Sequence[Sliceable]
    """The arrays of the pyramid, finest first. A plain image has one."""
    axes: str
    """A letter per axis: Y, X, S for colour (grey or RGB, then alpha), C for channels, others
    for planes."""
    pixel_size: PixelSize | None = None
    name: str = "image"
    from_scanner: bool = False
    """Whether a slide scanner wrote the file, which makes it a slide at any size."""
    channel: int | None = None
    """The one channel to use, or None for all."""
    channel_names: tuple[str, ...] = ()
    scene: int | None = None
    """Which of its slide's scenes this is, counted from 1. None if there is only one."""
    bounds: Box | None = None
    """The rectangle that QuPath shows as the image, if that is not the whole image."""
    earlier: "Callable[[], Image] | None" = None
    """Opens the image as release 0.2.0 read it, if that release read it differently."""
    keeps_earlier_identity: bool = False
    """Whether it goes by the identity that 0.2.0 gave it, under which work on it is stored."""

    def __post_init__(self) -> None:
        shape = self.levels[0].shape
        dtype = np.dtype(self.levels[0].dtype)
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
        """The height and width of one plane at the finest level."""
        shape = self.levels[0].shape
        return shape[self.axes.index("Y")], shape[self.axes.index("X")]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The lengths of the axes that count planes, such as Z and T. Empty for a 2D image."""
        sides = zip(self.levels[0].shape, self.axes, strict=True)
        return tuple(side for side, letter in sides if letter not in "YXSC")

    @property
    def is_slide(self) -> bool:
        """Whether it is read piece by piece: it is a scanner's file, a pyramid, or very large."""
        if self.from_scanner or len(self.levels) > 1:
            return True
        is_in_memory = isinstance(self.levels[0], np.ndarray)
        limit = 4 * MAX_PIXELS_IN_MEMORY if is_in_memory else MAX_PIXELS_IN_MEMORY
        return self.shape[0] * self.shape[1] > limit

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
        """A digest of the pixels of all its planes. That of a 2D image is its plane's."""
        identities = [plane.identity for plane in self.planes()]
        if len(identities) == 1:
            return identities[0]
        return hashlib.sha256("".join(identities).encode()).hexdigest()[:32]

    def planes(self) -> Iterator[ImageSource]:
        """Iterate over the 2D planes, in raster order of `stack_shape`."""
        count = math.prod(self.stack_shape)
        if count > MAX_PLANES:
            raise InputError(
                f"{self.name} has {count:,} planes, past the limit of {MAX_PLANES:,}. Check the "
                "order of its axes, or segment a part of it."
            )
        return (self.plane(index) for index in np.ndindex(self.stack_shape))

    def plane(self, index: tuple[int, ...] = ()) -> ImageSource:
        """Return one 2D plane, given its position along each axis of `stack_shape`."""
        positions = iter(index)
        key: list[int | slice | str] = []
        for axis, letter in enumerate(self.axes):
            if letter in "SC":
                key.append(self._channel_slice(axis))
            elif letter in "YX":
                key.append(letter)
            else:
                key.append(next(positions))
        return ImageSource(
            levels=[Level(array, tuple(key)) for array in self.levels],
            pixel_size=self.pixel_size,
            name=self.name,
            index=index,
            scene=self.scene,
            bounds=self.bounds,
            earlier=partial(self._earlier_plane, self.earlier, index) if self.earlier else None,
            keeps_earlier_identity=self.keeps_earlier_identity,
        )

    def _earlier_plane(self, earlier: "Callable[[], Image]", index: tuple[int, ...]) -> ImageSource:
        """Return the same plane and channel of the image as release 0.2.0 read it."""
        image = earlier()
        if self.channel is not None:
            image = replace(image, channel=self.channel)
        # A viewer leaves out the axes of length one.
        positions = iter(n for n, side in zip(index, self.stack_shape, strict=True) if side > 1)
        return image.plane(tuple(next(positions, 0) if n > 1 else 0 for n in image.stack_shape))

    def _channel_slice(self, axis: int) -> slice:
        """Return the channels to read along `axis`, or raise if the user has to choose one."""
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
        usable_counts = (1, 2, 3, 4) if self.axes[axis] == "S" else (1, 3)
        if count not in usable_counts:
            raise InputError(
                f"{self.name} has {count} channels, and the models take grey or RGB. Choose one "
                "channel (channel= in Python, --channel on the command line)."
            )
        return slice(0, count)


def pyramid_levels(image: object) -> list[Sliceable]:
    """Check an array or a list of arrays from the user, and return it as levels, finest first."""
    arrays = list(image) if isinstance(image, Sequence) else [image]
    if not arrays or not all(hasattr(array, "shape") for array in arrays):
        raise InputError(f"Expected an image array or a path, not {type(image).__name__}.")
    levels = [_without_torch(array) for array in arrays]
    sizes = [float(math.prod(level.shape)) for level in levels]
    axis_counts = {len(level.shape) for level in levels}
    if len(axis_counts) > 1 or any(np.diff(sizes) >= 0):
        raise InputError(
            "A list of arrays must be a pyramid, largest first. Stack planes or channels into one "
            "array, or segment separate images one by one."
        )
    return levels


def _without_torch(array: object) -> Sliceable:
    """Convert a torch tensor, whose dtypes are not NumPy's. Return any other array as it is."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().numpy()
    return cast(Sliceable, array)


def infer_axes(array: Sliceable) -> str:
    """Guess the letters of an array's axes from its shape.

    Three or four values last are colour, as are three values before the rows.
    """
    shape = tuple(array.shape)
    if len(shape) < 2:
        raise InputError(f"An image needs rows and columns, but this array has shape {shape}.")
    if len(shape) == 2:
        return "YX"
    planes = "Z" * (len(shape) - 3)
    if shape[-1] in (1, 3, 4):
        return planes + "YXS"
    if shape[-3] == 3 or (shape[-3] == 4 and _fourth_plane_is_alpha(array)):
        return planes + "SYX"
    if shape[-1] <= _MAX_CHANNELS_LAST < min(shape[-3:-1]):
        return planes + "YXC"
    return planes + "ZYX"


def _fourth_plane_is_alpha(array: Sliceable) -> bool:
    """Tell whether the last of four planes is opaque or a mask, which no picture of tissue is."""
    first_stack = (0,) * (len(array.shape) - 3)
    corner = np.asarray(array[*first_stack, 3, :1024, :1024])
    return bool(corner.any()) and bool(((corner == 0) | (corner == corner.max())).all())


def displayed_levels(image: Image, channel: int | None) -> tuple[list[Sliceable], bool]:
    """Arrange an image, or one channel of it, as the arrays that a viewer shows.

    Returns:
        The levels, and whether their last axis is colour. Planes come first, without any axis of
        length one.
    """
    image = replace(image, channel=channel)
    levels = [_DisplayedLevel(image, level, stride=1) for level in range(len(image.levels))]
    finest = levels[0]
    if not image.is_slide:
        is_huge_stack = finest.size * finest.dtype.itemsize > MAX_BYTES_IN_MEMORY
        return [finest if is_huge_stack else np.asarray(finest)], finest.is_rgb
    stride = 1
    while max(levels[-1].plane_shape) > _MAX_OVERVIEW_SIDE:
        stride *= 4
        levels.append(_DisplayedLevel(image, len(image.levels) - 1, stride))
    return list(levels), finest.is_rgb


def image_of_level(array: object) -> Image | None:
    """Return the image that a lazy array from `displayed_levels` shows, or None for any other."""
    return array.image if isinstance(array, _DisplayedLevel) else None


class _DisplayedLevel(LazyArray):
    """Every `stride`th pixel of one stored level, with the axes in a viewer's order."""

    def __init__(self, image: Image, level: int, stride: int) -> None:
        self.image = image
        self._level = level
        self._stride = stride
        stored = image.plane((0,) * len(image.stack_shape)).levels[level]
        self._stack_shape = [side for side in image.stack_shape if side > 1]
        self._whole = Box.from_shape(stored.shape)
        self.plane_shape = self._whole.coarser(stride).shape
        self.is_rgb = stored.channels > 2
        colour_shape = (stored.channels,) if self.is_rgb else ()
        dtype = np.dtype(stored.array.dtype).newbyteorder("=")
        super().__init__((*self._stack_shape, *self.plane_shape, *colour_shape), dtype)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        stack_axes = len(self._stack_shape)
        stride = self._stride
        tile_side = max(_READ_SIDE // stride, 1)
        box = box_from_slices(*slices[stack_axes : stack_axes + 2])
        colour = slices[-1] if self.is_rgb else 0
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        for place in np.ndindex(result.shape[:stack_axes]):
            positions = iter(part.start + n for part, n in zip(slices, place, strict=False))
            index = tuple(next(positions) if side > 1 else 0 for side in self.image.stack_shape)
            level = self.image.plane(index).levels[self._level]
            for tile in box.tiles(tile_side, tile_side):
                inside = tile & box
                pixels = level.read(inside.finer(stride) & self._whole)
                result[place][inside.within(box)] = pixels[::stride, ::stride, colour]
        return result
