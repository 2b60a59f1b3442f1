"""Read scanners' own formats through OpenSlide."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import openslide
import PIL.Image
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import LazyArray, box_from_slices
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers import dicom
from napari_cmdnet.images.readers.pyramids import true_shapes
from napari_cmdnet.images.slide import Scene, Slide


def vendor_of(path: Path) -> str | None:
    """Return OpenSlide's name for the scanner that wrote a file, such as "aperio", or None."""
    vendor = openslide.OpenSlide.detect_format(path)
    # That is any tiled TIFF, of which OpenSlide would read only the first plane, in eight bits.
    return None if vendor == "generic-tiff" else vendor


def open_with_openslide(path: Path) -> Slide:
    """Open a slide. Each scanned region is a scene, unless there is only one."""
    file = _File(path)
    whole, levels = _whole_canvas(file)
    not_tissue = tuple(file.slide.associated_images)
    regions = _regions(file)
    if len(regions) < 2:
        return Slide((Scene.of(whole),), not_tissue)
    scenes = tuple(Scene.of(_region_of(whole, levels, region)) for region in regions)
    return Slide(scenes, not_tissue, canvas=Scene.of(whole))


class _File:
    """An open slide that outlives a damaged tile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = openslide.OpenSlide(path)
        self.properties = dict(self.slide.properties)

    def read(self, corner: tuple[int, int], level: int, shape: Shape) -> NDArray[np.uint8]:
        """Return `shape` RGB pixels of a level, from the (row, column) `corner` of level 0."""
        try:
            region = self.slide.read_region(corner[::-1], level, shape[::-1])
        except openslide.OpenSlideError:
            self.slide = openslide.OpenSlide(self.path)  # after one error it refuses every read
            raise
        glass = PIL.Image.new("RGB", region.size, "white")  # unscanned parts are transparent
        glass.paste(region, mask=region)
        return np.array(glass)

    def box(self, prefix: str) -> Box | None:
        """Return the rectangle in the properties whose names start with `prefix`, if any."""
        if f"{prefix}width" not in self.properties:
            return None
        keys = ("y", "x", "height", "width")
        top, left, height, width = (int(self.properties[prefix + key]) for key in keys)
        return Box(top, left, top + height, left + width)


class _Level(LazyArray):
    """`shape` pixels of a stored level, from a `corner` that is in pixels of level 0."""

    def __init__(
        self, file: _File, level: int, shape: Shape, corner: tuple[int, int] = (0, 0)
    ) -> None:
        super().__init__((*shape, 3), np.uint8)
        self.file = file
        self.level = level
        self._corner = corner
        # OpenSlide divides a corner by this, whether or not it is the level's true downsample.
        self._factor = file.slide.level_downsamples[level]

    def _read(self, slices: tuple[slice, ...]) -> NDArray[np.uint8]:
        box = box_from_slices(*slices[:2])
        top = self._corner[0] + round(box.top * self._factor)
        left = self._corner[1] + round(box.left * self._factor)
        return self.file.read((top, left), self.level, box.shape)[..., slices[2]]


def _whole_canvas(file: _File) -> tuple[Image, list[_Level]]:
    """Return the whole glass as one image without padding, and that image's levels."""
    stored = [(height, width) for width, height in file.slide.level_dimensions]
    sizes = [float(file.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "yx"]
    bounds = file.box("openslide.bounds-")
    levels = [_Level(file, level, shape) for level, shape in enumerate(stored)]
    image = Image(
        levels=levels,
        axes="YXS",
        pixel_size=pixel_size.from_metadata(sizes, ["µm"] * 2),
        from_scanner=True,
        bounds=None if bounds == Box.from_shape(stored[0]) else bounds,
    )
    tiles = [_tile_shape(file, level) for level in range(len(stored))]
    shapes = true_shapes(stored, tiles, _stated_downsamples(file, stored))
    if shapes == stored:
        return image, levels
    cropped = [_Level(file, level, shape) for level, shape in enumerate(shapes) if shape]
    return replace(image, levels=cropped, earlier=lambda: image), cropped


def _tile_shape(file: _File, level: int) -> Shape:
    """Return a level's tile shape: one pixel if tiles are irregular, as those are not padded."""
    prefix = f"openslide.level[{level}].tile-"
    height = int(file.properties.get(prefix + "height", 1))
    width = int(file.properties.get(prefix + "width", 1))
    return height, width


def _stated_downsamples(file: _File, shapes: Sequence[Shape]) -> list[float | None]:
    """Return each level's downsample as the file states it, or None where it does not."""
    if file.properties["openslide.vendor"] != "dicom":
        return list(file.slide.level_downsamples)
    by_shape = dicom.spacings_of(file.path)
    spacings = [by_shape.get(shape) for shape in shapes]
    return [spacing / spacings[0] if spacing and spacings[0] else None for spacing in spacings]


def _regions(file: _File) -> list[Box]:
    """Return the scanned rectangles, joining any that overlap so that no gland counts twice."""
    regions: list[Box] = []
    while region := file.box(f"openslide.region[{len(regions)}]."):
        regions.append(region)
    while pair := _overlapping_pair(regions):
        first, second = pair
        regions.remove(second)
        regions[regions.index(first)] = first | second
    return regions


def _overlapping_pair(boxes: list[Box]) -> tuple[Box, Box] | None:
    return next(((a, b) for a, b in combinations(boxes, 2) if (a & b).area), None)


def _region_of(whole: Image, whole_levels: list[_Level], region: Box) -> Image:
    """Crop the whole glass to a scanned region, which is in pixels of the finest level."""
    levels = []
    for level in whole_levels:
        height, width = (
            max(round(side * coarse / fine), 1)
            for side, coarse, fine in zip(region.shape, level.shape, whole.shape, strict=False)
        )
        levels.append(_Level(level.file, level.level, (height, width), (region.top, region.left)))
    bounds = (whole.bounds or Box.from_shape(whole.shape)).moved(-region.top, -region.left)
    return replace(whole, levels=levels, bounds=bounds, earlier=None)
