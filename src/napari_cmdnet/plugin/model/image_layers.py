"""The image layers that can be segmented, described for the engine."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer

from napari_cmdnet.core.arrays import Stacked
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.image import Header, Image, image_behind, infer_axes
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.channels import are_stains
from napari_cmdnet.images.readers.opening import header_of, open_image
from napari_cmdnet.plugin.model.transform import Frame, data_at
from napari_cmdnet.project.earlier_identities import as_in_project
from napari_cmdnet.project.folder import default_project

# Keys of a layer's metadata.
OUTPUT = "cmdnet_output"
"""On layers that this plugin computed. They are never offered as images."""
GIVEN_PIXEL_SIZE = "cmdnet_pixel_size"
RECORDED_PIXEL_SIZE = "cmdnet_recorded_pixel_size"
"""The size at which labels that were opened on the image had been made."""
PIXEL_SIZE_NOTE = "cmdnet_pixel_size_note"
PATH = "cmdnet_path"
STORED_LEVELS = "cmdnet_stored_levels"
"""How many of the layer's levels are in its file. Others are for display only."""
FROM_SCANNER = "cmdnet_from_scanner"
IS_STACK = "cmdnet_is_stack"
"""True if three planes are known to be planes, not red, green and blue."""
SCENE = "cmdnet_scene"
"""Which scene of its slide the layer shows, if there are several."""

# Where a pixel size is from, if the layer's scale does not show it.
FROM_FILE, FROM_LABELS = "from the file", "from the labels' file"

_RGB = ("red", "green", "blue")
# What was learned from the file of a layer that another reader opened.
_headers: WeakKeyDictionary[ImageLayer, Header | None] = WeakKeyDictionary()
_converted: WeakKeyDictionary[ImageLayer, tuple[int, Image]] = WeakKeyDictionary()
# Whether a layer keeps its earlier identity, by its array's id, its axes and the project.
_keeps_identity: WeakKeyDictionary[ImageLayer, dict[tuple[int, str, Path], bool]] = (
    WeakKeyDictionary()
)


@dataclass(frozen=True)
class Input:
    layers: tuple[ImageLayer, ...]
    """One layer, or one each for red, green and blue."""

    @property
    def layer(self) -> ImageLayer:
        return self.layers[0]

    @property
    def name(self) -> str:
        return f"{self.layer.name} + 2 channels" if len(self.layers) > 1 else str(self.layer.name)

    @property
    def path(self) -> Path | None:
        path = self.layer.metadata.get(PATH) or self.layer.source.path
        return Path(path) if path else None

    @property
    def axes(self) -> str:
        """A letter for each dimension of the layer."""
        if self.layer.rgb or len(self.layers) > 1 or self.layer.metadata.get(IS_STACK):
            return "Z" * (int(self.layer.ndim) - 2) + "YX"
        axes = infer_axes(_levels(self.layer)[-1])
        # napari's own reader does not say that three planes are DAPI, FITC and Cy3.
        has_stains = IS_STACK not in self.layer.metadata and self._has_stains(axes)
        return axes.replace("S", "Z") if has_stains else axes

    def _has_stains(self, axes: str) -> bool:
        return axes.endswith("SYX") and bool((header := self._header(axes)) and header.has_stains)

    def pixel_size(self) -> tuple[PixelSize | None, str]:
        """And where it is from. A scale without a unit of length is not a pixel size."""
        layer, axes = self.layer, self.axes
        if given := layer.metadata.get(GIVEN_PIXEL_SIZE):
            return pixel_sizes.given(given), "as you entered it"
        plane = axes.index("Y"), axes.index("X")
        sizes = [abs(float(layer.scale[axis])) for axis in plane]
        if stated := pixel_sizes.stated(sizes, [str(layer.units[axis]) for axis in plane]):
            return stated, layer.metadata.get(PIXEL_SIZE_NOTE, "from the layer")
        if (header := self._header(axes)) and header.pixel_size:  # napari's own reader ignores it
            return header.pixel_size, FROM_FILE
        if recorded := layer.metadata.get(RECORDED_PIXEL_SIZE):
            return recorded, FROM_LABELS
        return None, "unknown"

    def _header(self, axes: str) -> Header | None:
        """Of the layer's file, unless the layer no longer has its shape."""
        layer, path = self.layer, self.path
        if layer not in _headers:
            _headers[layer] = header_of(path) if path else None
        shape = tuple(layer.level_shapes[0][axes.index(letter)] for letter in "YX")
        return header if (header := _headers[layer]) and header.shape == shape else None

    def _in_true_colours(self) -> Image | None:
        """napari's own reader takes CMYK for RGBA, a TIFF's palette for grey, and 16 bits for 8."""
        layer, path = self.layer, self.path
        if path is None or layer.source.reader_plugin != "napari" or "Z" in self.axes:
            return None
        header = self._header(self.axes)
        if len(self.layers) > 1 or layer.multiscale or not (header and header.needs_conversion):
            return None
        if layer not in _converted:
            from napari_builtins.io import magic_imread

            _converted[layer] = _checksum(magic_imread(str(path))), open_image(path)
        as_opened, image = _converted[layer]
        # Once the layer's pixels have been replaced or changed, they are what the user means.
        return image if _checksum(layer.data) == as_opened else None

    def image(self) -> Image:
        """The layer's pixels, under the identity by which the project knows them."""
        image, layer, project = self._described(), self.layer, default_project()
        answers = _keeps_identity.setdefault(layer, {})
        question = id(_levels(layer)[0]), image.axes, project
        if question not in answers:
            answers[question] = as_in_project(image, self.path, project).keeps_earlier_identity
        return replace(image, keeps_earlier_identity=answers[question])

    def _described(self) -> Image:
        if image := self._in_true_colours():
            return replace(image, pixel_size=self.pixel_size()[0], name=str(self.layer.name))
        levels, axes = _levels(self.layer), self.axes + "S" * self.layer.rgb
        if len(self.layers) > 1:
            levels = [
                Stacked(list(level)) for level in zip(*map(_levels, self.layers), strict=True)
            ]
            axes += "S"
        from_scanner = bool(self.layer.metadata.get(FROM_SCANNER))
        image = Image(levels, axes, self.pixel_size()[0], str(self.layer.name), from_scanner)
        if opened := image_behind(levels[0]):
            earlier = opened.earlier and partial(_one_channel, opened.earlier, opened.channel)
            image = replace(image, bounds=opened.bounds, earlier=earlier)
        return replace(image, scene=self.layer.metadata.get(SCENE))

    def frame(self, viewer: ViewerModel, all_planes: bool = False) -> Frame:
        """Of the plane that is on show, or of all."""
        axes, shape = self.axes, self.layer.level_shapes[0]
        point = data_at(viewer, self.layer, viewer.dims.point)
        index = tuple(
            min(max(round(point[axis]), 0), int(shape[axis]) - 1)
            for axis, letter in enumerate(axes)
            if letter not in "YXSC"
        )
        return Frame(self.layer, axes, None if all_planes and index else index)


def _one_channel(open_all: Callable[[], Image], channel: int | None) -> Image:
    return replace(open_all(), channel=channel)


def _checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data, hash(array.shape) % 2**32)


def _levels(layer: ImageLayer) -> list:
    levels = list(layer.data) if layer.multiscale else [layer.data]
    return levels[: layer.metadata.get(STORED_LEVELS)]


def inputs_of(viewer: ViewerModel) -> list[Input]:
    """List each image layer, and each three layers that may be the channels of one picture.

    The last is the one to start with, so three layers that are named as stains come first.
    """
    layers = [
        layer
        for layer in viewer.layers
        if isinstance(layer, ImageLayer) and OUTPUT not in layer.metadata
    ]
    alike = defaultdict(list)
    for layer in layers:
        if not layer.rgb and layer.colormap.name != "gray":
            alike[str(layer.level_shapes), str(layer.scale), str(layer.translate)].append(layer)
    triples = [
        group[start : start + 3]
        for group in alike.values()
        if len(group) % 3 == 0
        for start in range(0, len(group), 3)
    ]
    stains = [triple for triple in triples if are_stains([layer.name for layer in triple])]
    pictures = [triple for triple in triples if triple not in stains]
    groups = [*map(_in_order, stains), *((layer,) for layer in layers), *map(_in_order, pictures)]
    return [Input(group) for group in groups]


def _in_order(channels: list[ImageLayer]) -> tuple[ImageLayer, ...]:
    by_colour = {layer.colormap.name: layer for layer in channels}
    is_rgb = set(by_colour) == set(_RGB)
    return tuple(by_colour[colour] for colour in _RGB) if is_rgb else tuple(channels)
