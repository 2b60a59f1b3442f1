"""Zeiss CZI, through Zeiss's own library, which the `czi` extra installs."""

import weakref
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from pylibCZIrw import czi

from napari_cmdnet.core.arrays import LazyArray, box_of
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.slide import Scene, Slide

# A stored tile is larger than most reads, so decoded ones are kept.
_CACHE = czi.CacheOptions(czi.CacheType.Standard, max_memory_usage=128 << 20)
_PLANE_AXES = "TZC"
_WHITE, _BLACK = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0)


def open_czi(path: Path) -> Slide:
    """Open every scene. The label and the preview are attachments, which are not read."""
    file = _File(path)
    metadata = ElementTree.fromstring(file.reader.raw_metadata or "<ImageDocument/>")
    metres = [metadata.findtext(f".//Scaling//Distance[@Id='{axis}']/Value") for axis in "YX"]
    size = pixel_size.stated([float(value or 0) for value in metres], ["m"] * 2)
    dimensions = ".//Information/Image/Dimensions"
    channels = tuple(c.get("Name", "") for c in metadata.iterfind(f"{dimensions}/Channels/Channel"))
    names = {s.get("Index"): s.get("Name", "") for s in metadata.iterfind(f"{dimensions}/S//Scene")}
    rectangles: dict[Any, Any] = file.reader.scenes_bounding_rectangle_no_pyramid
    rectangles = rectangles or {None: file.reader.total_bounding_rectangle_no_pyramid}
    scenes = []
    for index, (left, top, width, height) in rectangles.items():
        box = Box(top, left, top + height, left + width)
        levels = [_Level(file, index, box, factor) for factor in file.downsamples(box)]
        image = Image(levels, levels[0].axes, size, channel_names=channels)
        scenes.append(Scene.of(image, names.get(str(index), "")))
    return Slide(tuple(scenes))


class _File:
    """Closes the file once no array reads from it."""

    def __init__(self, path: Path) -> None:
        self.reader = czi.CziReader(str(path), cache_options=_CACHE)
        weakref.finalize(self, self.reader.close)

    def downsamples(self, box: Box) -> list[int]:
        """Those that the file's pyramid has over a box."""
        found = {1}

        def note(index: int, tile: Any) -> bool:
            if tile.physicalSize.w >= 64:  # rounding hides the factor of a sliver at the edge
                found.add(round(tile.logicalRect.w / tile.physicalSize.w))
            return True

        self.reader.enumerate_subblocks_subset(note, roi=(box.left, box.top, *box.shape[::-1]))
        return sorted(factor for factor in found if factor == 1 or 1 < factor <= min(box.shape))


class _Level(LazyArray):
    """One scene at one downsample: its planes and channels, rows, columns and any colours."""

    def __init__(self, file: _File, scene: int | None, box: Box, factor: int) -> None:
        self._file, self._scene, self._box, self._factor = file, scene, box, factor
        corner = file.reader.read((box.left, box.top, 1, 1), scene=scene)
        self._is_colour = corner.shape[2] > 1
        counts = {axis: file.reader.total_bounding_box[axis][1] for axis in _PLANE_AXES}
        self._planes = [axis for axis in _PLANE_AXES if counts[axis] > 1]
        sides = [counts[axis] for axis in self._planes] + [round(n / factor) for n in box.shape]
        self.axes = "".join(self._planes) + "YX"
        if self._is_colour:
            self.axes = self.axes.replace("C", "Z") + "S"
            sides.append(3)
        super().__init__(tuple(sides), corner.dtype)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        count = len(self._planes)
        box = box_of(*slices[count : count + 2])
        result = np.empty([part.stop - part.start for part in slices], self.dtype)
        for place in np.ndindex(result.shape[:count]):
            plane = {axis: slices[n].start + place[n] for n, axis in enumerate(self._planes)}
            pixels = self._read_plane(plane, box)
            result[place] = (
                pixels[..., ::-1][..., slices[-1]] if self._is_colour else pixels[..., 0]
            )
        return result

    def _read_plane(self, plane: dict[str, int], box: Box) -> NDArray[Any]:
        """Rows, columns, and grey or blue, green and red. What was not scanned is bare glass."""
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
