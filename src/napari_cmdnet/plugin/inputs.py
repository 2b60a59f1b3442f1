"""The image layers that can be segmented, described for the engine."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakKeyDictionary

from napari.components import ViewerModel
from napari.layers import Image as ImageLayer

from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.formats import header_of, open_image
from napari_cmdnet.images.image import Header, Image, infer_axes
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.lazy import Stacked
from napari_cmdnet.plugin.placement import Frame, data_at

# Keys of a layer's metadata.
OUTPUT = "cmdnet_output"
"""On layers that this plugin computed. They are never offered as images."""
GIVEN_PIXEL_SIZE = "cmdnet_pixel_size"
PIXEL_SIZE_NOTE = "cmdnet_pixel_size_note"
PATH = "cmdnet_path"
STORED_LEVELS = "cmdnet_stored_levels"
"""How many of the layer's levels are in its file. Others are for display only."""
FROM_SCANNER = "cmdnet_from_scanner"
IS_STACK = "cmdnet_is_stack"
"""True if three planes are known to be planes, not red, green and blue."""

_RGB = ("red", "green", "blue")
# What was learned from the file of a layer that another reader opened.
_headers: WeakKeyDictionary[ImageLayer, Header | None] = WeakKeyDictionary()
_converted: WeakKeyDictionary[ImageLayer, Image] = WeakKeyDictionary()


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
        return infer_axes(_levels(self.layer)[-1])

    def pixel_size(self) -> tuple[PixelSize | None, str]:
        """And where it is from. A scale without a unit of length is not a pixel size."""
        layer, axes = self.layer, self.axes
        if given := layer.metadata.get(GIVEN_PIXEL_SIZE):
            return pixel_sizes.given(given), "as you entered it"
        plane = axes.index("Y"), axes.index("X")
        sizes = [abs(float(layer.scale[axis])) for axis in plane]
        if stated := pixel_sizes.stated(sizes, [str(layer.units[axis]) for axis in plane]):
            return stated, layer.metadata.get(PIXEL_SIZE_NOTE, "from the layer")
        if (header := self._header()) and header.pixel_size:  # napari's own reader ignores it
            return header.pixel_size, "from the file"
        return None, "unknown"

    def _header(self) -> Header | None:
        """Of the layer's file, unless the layer no longer has its shape."""
        layer, axes, path = self.layer, self.axes, self.path
        if layer not in _headers:
            _headers[layer] = header_of(path) if path else None
        shape = tuple(layer.level_shapes[0][axes.index(letter)] for letter in "YX")
        return header if (header := _headers[layer]) and header.shape == shape else None

    def _in_true_colours(self) -> Image | None:
        """napari's own reader takes CMYK for RGBA, a TIFF's palette for grey, and 16 bits for 8."""
        layer, path = self.layer, self.path
        if path is None or layer.source.reader_plugin != "napari" or "Z" in self.axes:
            return None
        if len(self.layers) > 1 or not ((header := self._header()) and header.needs_conversion):
            return None
        if layer not in _converted:
            _converted[layer] = open_image(path)
        return _converted[layer]

    def image(self) -> Image:
        if image := self._in_true_colours():
            return replace(image, pixel_size=self.pixel_size()[0], name=str(self.layer.name))
        levels, axes = _levels(self.layer), self.axes + "S" * self.layer.rgb
        if len(self.layers) > 1:
            levels = [
                Stacked(list(level)) for level in zip(*map(_levels, self.layers), strict=True)
            ]
            axes += "S"
        from_scanner = bool(self.layer.metadata.get(FROM_SCANNER))
        return Image(levels, axes, self.pixel_size()[0], str(self.layer.name), from_scanner)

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


def _levels(layer: ImageLayer) -> list:
    levels = list(layer.data) if layer.multiscale else [layer.data]
    return levels[: layer.metadata.get(STORED_LEVELS)]


def inputs_of(viewer: ViewerModel) -> list[Input]:
    """Each image layer and, after them, each set of layers that are the channels of one picture."""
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
    return [Input((layer,)) for layer in layers] + [Input(_in_order(t)) for t in triples]


def _in_order(channels: list[ImageLayer]) -> tuple[ImageLayer, ...]:
    by_colour = {layer.colormap.name: layer for layer in channels}
    is_rgb = set(by_colour) == set(_RGB)
    return tuple(by_colour[colour] for colour in _RGB) if is_rgb else tuple(channels)
