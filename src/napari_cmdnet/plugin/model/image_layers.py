"""Describe the viewer's image layers as images that the engine can segment."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from numpy.typing import ArrayLike

from napari_cmdnet.core.arrays import ChannelStack, Sliceable
from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.channels import are_stains
from napari_cmdnet.images.image import Header, Image, image_of_level, infer_axes
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import open_image, read_header
from napari_cmdnet.plugin.model.transform import Frame, world_to_data
from napari_cmdnet.plugin.napari_compat import read_with_builtin_reader
from napari_cmdnet.project.earlier_identities import with_project_identity
from napari_cmdnet.project.folder import default_project

# Keys of a layer's metadata.
OUTPUT = "cmdnet_output"
"""The role of a layer that this plugin computed. Such layers are never offered as images."""
GIVEN_PIXEL_SIZE = "cmdnet_pixel_size"
"""The pixel size that the user entered."""
IS_NOMINAL = "cmdnet_is_nominal"
"""True if the user only chose a magnification, and `GIVEN_PIXEL_SIZE` is typical of that."""
RECORDED_PIXEL_SIZE = "cmdnet_recorded_pixel_size"
"""The size at which labels that were opened on the image had been made."""
PIXEL_SIZE_NOTE = "cmdnet_pixel_size_note"
"""Where the layer's scale came from, in words for the user."""
PATH = "cmdnet_path"
"""The file that the layer was read from."""
STORED_LEVELS = "cmdnet_stored_levels"
"""How many of the layer's levels are in its file. Others are for display only."""
FROM_SCANNER = "cmdnet_from_scanner"
"""True if the file is in a slide scanner's format."""
IS_STACK = "cmdnet_is_stack"
"""True if three planes are known to be planes, not red, green and blue."""
IS_SAMPLE = "cmdnet_is_sample"
"""True for the bundled sample, which has no file and yet can be opened again."""
SCENE = "cmdnet_scene"
"""Which scene of its slide the layer shows, if there are several."""

# Where a pixel size is from, if the layer's scale does not show it.
FROM_FILE = "from the file"
FROM_LABELS = "from the labels' file"
# Where a pixel size is from, if it is not the file's own.
AS_ENTERED = "as you entered it"
FROM_MAGNIFICATION = "only what is typical of the magnification"
FROM_MANIFEST = "from the study's list"
FROM_STUDY = "the study's, as the file states none"
FROM_NEIGHBOUR = "as you entered it for the last image of this folder"
FROM_RESULT = "as it was segmented"

_RGB = ("red", "green", "blue")
# What was learned from the file of a layer that another reader opened.
_headers: WeakKeyDictionary[ImageLayer, Header | None] = WeakKeyDictionary()
# The checksum of a layer's file as napari reads it, and the file in its true colours.
_converted: WeakKeyDictionary[ImageLayer, tuple[int, Image]] = WeakKeyDictionary()
# Whether a layer keeps its earlier identity, by its array's id, its axes and the project.
_keeps_identity: WeakKeyDictionary[ImageLayer, dict[tuple[int, str, Path], bool]] = (
    WeakKeyDictionary()
)


@dataclass(frozen=True)
class ImageInput:
    """An image in the viewer that can be segmented."""

    layers: tuple[ImageLayer, ...]
    """One layer, or one each for red, green and blue."""

    @property
    def layer(self) -> ImageLayer:
        """The first layer, which gives the image its place and holds its metadata."""
        return self.layers[0]

    @property
    def name(self) -> str:
        """The name under which it is listed."""
        return f"{self.layer.name} + 2 channels" if len(self.layers) > 1 else str(self.layer.name)

    @property
    def path(self) -> Path | None:
        """The file that it was read from, if any."""
        path = self.layer.metadata.get(PATH) or self.layer.source.path
        return Path(path) if path else None

    @property
    def axes(self) -> str:
        """A letter for each dimension of the layer, as in `Image.axes`."""
        if self.layer.rgb or len(self.layers) > 1 or self.layer.metadata.get(IS_STACK):
            return "Z" * (int(self.layer.ndim) - 2) + "YX"
        axes = infer_axes(_stored_levels(self.layer)[-1])
        # napari's own reader does not say that three planes are DAPI, FITC and Cy3.
        has_stains = IS_STACK not in self.layer.metadata and self._has_stains(axes)
        return axes.replace("S", "Z") if has_stains else axes

    @property
    def plane_shape(self) -> Shape:
        """The number of rows and columns."""
        return _plane_shape(self.layer, self.axes)

    def pixel_size(self) -> tuple[PixelSize | None, str]:
        """Return the pixel size in µm, and where it is from in words for the user.

        A scale without a unit of length is not a pixel size.
        """
        layer = self.layer
        axes = self.axes
        if given := layer.metadata.get(GIVEN_PIXEL_SIZE):
            origin = FROM_MAGNIFICATION if layer.metadata.get(IS_NOMINAL) else AS_ENTERED
            return pixel_sizes.check_pixel_size(given), origin
        plane_dims = axes.index("Y"), axes.index("X")
        sizes = [abs(float(layer.scale[dim])) for dim in plane_dims]
        units = [str(layer.units[dim]) for dim in plane_dims]
        if stated := pixel_sizes.from_metadata(sizes, units):
            return stated, layer.metadata.get(PIXEL_SIZE_NOTE, "as the image states it")
        header = self._header(axes)
        if header and header.pixel_size:  # napari's own reader ignores it
            return header.pixel_size, FROM_FILE
        if recorded := layer.metadata.get(RECORDED_PIXEL_SIZE):
            return recorded, FROM_LABELS
        return None, "unknown"

    def image(self) -> Image:
        """Return the layer's pixels, under the identity by which the project knows them."""
        image = self._to_image()
        project = default_project()
        cache = _keeps_identity.setdefault(self.layer, {})
        key = id(_stored_levels(self.layer)[0]), image.axes, project
        if key not in cache:
            cache[key] = with_project_identity(image, self.path, project).keeps_earlier_identity
        return replace(image, keeps_earlier_identity=cache[key])

    def frame(self, viewer: ViewerModel, all_planes: bool = False) -> Frame:
        """Return the frame of the displayed plane, or of all planes."""
        axes = self.axes
        shape = self.layer.level_shapes[0]
        point = world_to_data(viewer, self.layer, viewer.dims.point)
        index = tuple(
            min(max(round(point[dim]), 0), int(shape[dim]) - 1)
            for dim, letter in enumerate(axes)
            if letter not in "YXSC"
        )
        return Frame(self.layer, axes, None if all_planes and index else index)

    def _has_stains(self, axes: str) -> bool:
        header = self._header(axes) if axes.endswith("SYX") else None
        return bool(header and header.has_stains)

    def _header(self, axes: str) -> Header | None:
        """Return the header of the layer's file, unless the layer no longer has its shape."""
        if self.layer not in _headers:
            _headers[self.layer] = read_header(self.path) if self.path else None
        header = _headers[self.layer]
        return header if header and header.shape == _plane_shape(self.layer, axes) else None

    def _to_image(self) -> Image:
        layer = self.layer
        if image := self._reread_in_true_colours():
            return replace(image, pixel_size=self.pixel_size()[0], name=str(layer.name))
        levels = _stored_levels(layer)
        axes = self.axes + "S" if layer.rgb else self.axes
        if len(self.layers) > 1:
            by_level = zip(*map(_stored_levels, self.layers), strict=True)
            levels = [ChannelStack(list(channels)) for channels in by_level]
            axes += "S"
        image = Image(
            levels,
            axes,
            pixel_size=self.pixel_size()[0],
            name=str(layer.name),
            from_scanner=bool(layer.metadata.get(FROM_SCANNER)),
        )
        if opened := image_of_level(levels[0]):
            earlier = opened.earlier and partial(_open_channel, opened.earlier, opened.channel)
            image = replace(image, bounds=opened.bounds, earlier=earlier)
        return replace(image, scene=layer.metadata.get(SCENE))

    def _reread_in_true_colours(self) -> Image | None:
        """Read the file again if napari's own reader got its colours wrong, else return None.

        That reader takes CMYK for RGBA, a TIFF's palette for grey, and 16 bits for 8.
        """
        layer = self.layer
        path = self.path
        if path is None or layer.source.reader_plugin != "napari" or "Z" in self.axes:
            return None
        header = self._header(self.axes)
        if len(self.layers) > 1 or layer.multiscale or not (header and header.needs_conversion):
            return None
        if layer not in _converted:
            _converted[layer] = _checksum(read_with_builtin_reader(path)), open_image(path)
        checksum_as_opened, image = _converted[layer]
        # Once the layer's pixels have been replaced or changed, they are what the user means.
        return image if _checksum(layer.data) == checksum_as_opened else None


def list_inputs(viewer: ViewerModel) -> list[ImageInput]:
    """List each image layer, and each three layers that may be the channels of one picture.

    The last is the one to start with, so three layers that are named as stains come first.
    """
    layers = [
        layer
        for layer in viewer.layers
        if isinstance(layer, ImageLayer) and OUTPUT not in layer.metadata
    ]
    by_geometry = defaultdict(list)
    for layer in layers:
        if not layer.rgb and layer.colormap.name != "gray":
            geometry = str(layer.level_shapes), str(layer.scale), str(layer.translate)
            by_geometry[geometry].append(layer)
    triples = [
        group[start : start + 3]
        for group in by_geometry.values()
        if len(group) % 3 == 0
        for start in range(0, len(group), 3)
    ]
    stains = [triple for triple in triples if are_stains([layer.name for layer in triple])]
    pictures = [triple for triple in triples if triple not in stains]
    return [
        *(ImageInput(_in_rgb_order(triple)) for triple in stains),
        *(ImageInput((layer,)) for layer in layers),
        *(ImageInput(_in_rgb_order(triple)) for triple in pictures),
    ]


def _in_rgb_order(channels: list[ImageLayer]) -> tuple[ImageLayer, ...]:
    by_colour = {layer.colormap.name: layer for layer in channels}
    is_rgb = set(by_colour) == set(_RGB)
    return tuple(by_colour[colour] for colour in _RGB) if is_rgb else tuple(channels)


def _plane_shape(layer: ImageLayer, axes: str) -> Shape:
    shape = layer.level_shapes[0].tolist()
    return shape[axes.index("Y")], shape[axes.index("X")]


def _stored_levels(layer: ImageLayer) -> list[Sliceable]:
    """Return the layer's levels, without those that were added for display only."""
    levels = list(layer.data) if layer.multiscale else [layer.data]
    return levels[: layer.metadata.get(STORED_LEVELS)]


def _open_channel(open_all: Callable[[], Image], channel: int | None) -> Image:
    return replace(open_all(), channel=channel)


def _checksum(array: ArrayLike) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data, hash(np.shape(array)) % 2**32)
