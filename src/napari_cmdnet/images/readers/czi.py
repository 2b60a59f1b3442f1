"""Read Zeiss CZI files through Zeiss's own library, which the `czi` extra installs."""

import weakref
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree

import numpy as np
from pylibCZIrw import czi

from napari_cmdnet.core.arrays import LazyArray, Pixels, box_from_slices
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.slide import Scene, Slide

# A stored tile is larger than most reads, so decoded ones are kept.
_CACHE = czi.CacheOptions(czi.CacheType.Standard, max_memory_usage=128 << 20)
_PLANE_AXES = "TZC"
_WHITE = (1.0, 1.0, 1.0)
_BLACK = (0.0, 0.0, 0.0)


class _Size(Protocol):
    w: int


class _SubBlock(Protocol):
    """The library's description of a stored tile, for which it has no Python type."""

    logicalRect: _Size
    """Its extent in pixels of the finest level."""
    physicalSize: _Size
    """Its size as it is stored."""


def open_czi(path: Path) -> Slide:
    """Open every scene. The label and the preview are attachments, which are not read."""
    file = _File(path)
    metadata = ElementTree.fromstring(file.reader.raw_metadata or "<ImageDocument/>")
    metres = [metadata.findtext(f".//Scaling//Distance[@Id='{axis}']/Value") for axis in "YX"]
    size = pixel_size.from_metadata([float(value or 0) for value in metres], ["m"] * 2)
    dimensions = ".//Information/Image/Dimensions"
    channel_entries = metadata.iterfind(f"{dimensions}/Channels/Channel")
    channel_names = tuple(entry.get("Name", "") for entry in channel_entries)
    scene_entries = metadata.iterfind(f"{dimensions}/S//Scene")
    scene_names = {entry.get("Index"): entry.get("Name", "") for entry in scene_entries}
    rectangles: list[tuple[int | None, czi.Rectangle]]
    rectangles = list(file.reader.scenes_bounding_rectangle_no_pyramid.items())
    if not rectangles:
        rectangles = [(None, file.reader.total_bounding_rectangle_no_pyramid)]
    scenes = []
    for index, (left, top, width, height) in rectangles:
        box = Box(top, left, top + height, left + width)
        levels = [_Level(file, index, box, factor) for factor in file.downsamples(box)]
        image = Image(levels, levels[0].axes, size, channel_names=channel_names)
        scenes.append(Scene.of(image, scene_names.get(str(index), "")))
    return Slide(tuple(scenes))


class _File:
    """An open CZI file, which is closed once no array reads from it."""

    def __init__(self, path: Path) -> None:
        self.reader = czi.CziReader(str(path), cache_options=_CACHE)
        weakref.finalize(self, self.reader.close)

    def downsamples(self, box: Box) -> list[int]:
        """Return the downsample of each level that the file's pyramid has over a box."""
        found = {1}

        def visit(index: int, tile: _SubBlock) -> bool:
            if tile.physicalSize.w >= 64:  # rounding hides the factor of a sliver at the edge
                found.add(round(tile.logicalRect.w / tile.physicalSize.w))
            return True  # go on to the next tile

        self.reader.enumerate_subblocks_subset(visit, roi=(box.left, box.top, *box.shape[::-1]))
        return sorted(factor for factor in found if factor == 1 or 1 < factor <= min(box.shape))


class _Level(LazyArray):
    """One scene at one downsample: its planes and channels, rows, columns and any colours."""

    def __init__(self, file: _File, scene: int | None, box: Box, factor: int) -> None:
        self._file = file
        self._scene = scene
        self._box = box
        self._factor = factor
        corner = file.reader.read((box.left, box.top, 1, 1), scene=scene)
        self._is_colour = corner.shape[2] > 1
        counts = {axis: file.reader.total_bounding_box[axis][1] for axis in _PLANE_AXES}
        self._stack_axes = [axis for axis in _PLANE_AXES if counts[axis] > 1]
        sides = [counts[axis] for axis in self._stack_axes]
        sides += [round(side / factor) for side in box.shape]
        self.axes = "".join(self._stack_axes) + "YX"
        if self._is_colour:
            self.axes = self.axes.replace("C", "Z") + "S"
            sides.append(3)
        super().__init__(tuple(sides), corner.dtype)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        count = len(self._stack_axes)
        box = box_from_slices(*slices[count : count + 2])
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        for place in np.ndindex(result.shape[:count]):
            plane = {axis: slices[n].start + place[n] for n, axis in enumerate(self._stack_axes)}
            pixels = self._read_plane(plane, box)
            if self._is_colour:
                rgb = pixels[..., ::-1]
                result[place] = rgb[..., slices[-1]]
            else:
                result[place] = pixels[..., 0]
        return result

    def _read_plane(self, plane: dict[str, int], box: Box) -> Pixels:
        """Return (rows, columns, grey or BGR). What was not scanned reads as bare glass."""
        area = box.finer(self._factor).moved(self._box.top, self._box.left)
        pixels = self._file.reader.read(
            (area.left, area.top, *area.shape[::-1]),
            plane,
            self._scene,
            zoom=1 / self._factor,
            background_pixel=_WHITE if self._is_colour else _BLACK,
        )
        # The library rounds the zoomed size down.
        missing = [(0, wanted - got) for wanted, got in zip(box.shape, pixels.shape, strict=False)]
        return np.pad(pixels, [*missing, (0, 0)], "edge")
