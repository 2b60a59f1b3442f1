"""The data and style of the layers that show a result. They may be prepared on any thread."""

import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.colormaps import CyclicLabelColormap
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ChunkedArray, ComputedArray, Sliceable
from napari_cmdnet.core.colours import OUTLINE, to_rgb
from napari_cmdnet.core.geometry import Grid
from napari_cmdnet.core.progress import parallel_bands
from napari_cmdnet.figures import rate_field
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.labels.result import CERTAIN, ResultArrays
from napari_cmdnet.plugin.model.image_layers import OUTPUT

# The roles of a result's layers, which they hold in their metadata under `OUTPUT`.
LABELS = "labels"
RATE = "rate field"
OBJECT = "object probability"
CONTOUR = "contour probability"

# The unit of the rate layer's values, which its name ends in.
IN_PIXELS = "(px)"
IN_MICRONS = "(µm)"

RESULT_PATH = "cmdnet_result_path"
"""In a layer's metadata: the saved result that it was read from."""

LABEL_OPACITY = 0.5
"""At this opacity, outlines are solid. More makes the tint inside them stronger."""
DISTINCT_LABELS = 65_534
"""The labels up to this one each have a value of their own on the graphics card."""
_COLORMAP_NAME = "cmdnet outlines"
_rates: "WeakKeyDictionary[Segmentation, list[ComputedArray]]" = WeakKeyDictionary()
"""Kept, because finding the tissue reads the image."""

LayerData = tuple[Any, dict[str, Any], str]
"""A layer as napari's readers describe it: its data, its other arguments, and its kind."""


@dataclass(frozen=True)
class LayerContent:
    """What one layer of a result shows."""

    kind: str
    """The type of napari layer: "labels" or "image"."""
    levels: list[Sliceable]
    step: tuple[float, float]
    """Image pixels per pixel of the first level."""
    style: dict[str, Any]
    """Arguments for the layer."""
    checksum: int | None = None
    """The checksum of the labels, if they are in memory."""


def layer_contents(
    result: Segmentation | StackSegmentation, objects: str, maps: bool = True
) -> dict[str, LayerContent]:
    """Return the content of a result's layers by role, labels first.

    Labels in memory have the image's size, so that they can be edited.

    Args:
        result: What to show.
        objects: What the labels outline, such as "glands". It names their layer.
        maps: Whether to include the rate field and the probabilities.
    """
    first = result.planes[0] if isinstance(result, StackSegmentation) else result
    style = _label_style(objects)
    if first.path:
        content = LayerContent("labels", list(first.arrays.labels), first.grid.step, style)
    else:
        labels = _copy(np.asarray(result.labels))  # the prediction never changes
        content = LayerContent("labels", [labels], (1, 1), style, checksum(labels))
    return {LABELS: content, **(map_contents(result) if maps else {})}


def map_contents(result: Segmentation | StackSegmentation) -> dict[str, LayerContent]:
    """Return the content of the rate field's layer, if there is one, and of the probabilities."""
    planes = result.planes if isinstance(result, StackSegmentation) else [result]
    per_plane = [_plane_maps(plane.grid, plane.arrays, rates_of(plane)) for plane in planes]
    if planes[0].path:
        return per_plane[0]
    by_role = {}
    for role, first in per_plane[0].items():
        arrays = [np.asarray(plane[role].levels[0]) for plane in per_plane]
        data = result.stacked(arrays) if isinstance(result, StackSegmentation) else arrays[0]
        by_role[role] = LayerContent("image", [data], first.step, first.style)
    return by_role


def lazy_layer_contents(grid: Grid, arrays: ResultArrays, objects: str) -> dict[str, LayerContent]:
    """Return the content of an unfinished slide's layers by role, as pyramids that fill up."""
    labels = LayerContent("labels", list(arrays.labels), grid.step, _label_style(objects))
    return {LABELS: labels, **_plane_maps(grid, arrays, rate_field.rates_on_tissue(arrays, None))}


def rates_of(result: Segmentation) -> list[ComputedArray]:
    """Return the pyramid of a result's rates on its tissue, which is empty if it has none."""
    if result not in _rates and result.arrays.rate:
        tissue = rate_field.find_tissue(result.arrays, result.job.source if result.job else None)
        _rates[result] = rate_field.rates_on_tissue(result.arrays, tissue)
    return _rates.get(result, [])


def checksum(labels: object) -> int | None:
    """Return the checksum of a layer's data, or None if that is not in memory."""
    return zlib.crc32(np.ascontiguousarray(labels).data) if isinstance(labels, np.ndarray) else None


def standalone_placement(
    size: PixelSize | None, step: tuple[float, float], ndim: int
) -> dict[str, tuple[object, ...]]:
    """Return the scale, translation and units of a layer that has no image to lie on.

    Args:
        size: The size of the image's pixels in µm, if it is known.
        step: Image pixels per pixel of the layer.
        ndim: The layer's number of dimensions.
    """
    leading = ndim - 2
    sizes = np.array(size or (1, 1))
    unit = "µm" if size else "pixel"
    return {
        "scale": (1,) * leading + tuple(sizes * step),
        "translate": (0,) * leading + tuple(sizes * (np.array(step) - 1) / 2),
        "units": ("pixel",) * leading + (unit, unit),
    }


def apply_style(layer: Layer) -> None:
    """Have a Labels layer drawn as outlines. Other layers stay as they are."""
    if isinstance(layer, Labels) and not is_outlined(layer):
        layer.colormap = label_colormap()
        if layer.opacity:  # at 0, a layer of colours stands in for it
            layer.opacity = LABEL_OPACITY


def label_colormap() -> CyclicLabelColormap:
    """Return the colormap by which a Labels layer is known to be drawn as outlines.

    All its colours are the same. There are many, because napari sends the graphics card each
    label's place in the cycle, and a line is drawn between two objects only if those differ.
    """
    colours = np.empty((DISTINCT_LABELS + 1, 4), np.float32)
    colours[0] = 0
    colours[1:] = (*to_rgb(OUTLINE), 1)
    return CyclicLabelColormap(colors=colours, name=_COLORMAP_NAME)


def is_outlined(layer: Layer) -> bool:
    """Return whether a layer has the colormap that `label_colormap` returns."""
    return isinstance(layer, Labels) and layer.colormap.name == _COLORMAP_NAME


@cache
def warm_up() -> None:
    """Have napari load the compiled kernel that makes its first Labels layer slow. For a worker."""
    apply_style(Labels(np.eye(4, dtype=np.uint32)))


def _copy(labels: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Copy an array on all cores. Most of the time goes into first touching its memory."""
    copy = np.empty(labels.shape, labels.dtype)
    parallel_bands(lambda start, stop: np.copyto(copy[start:stop], labels[start:stop]), len(copy))
    return copy


def _label_style(objects: str) -> dict[str, object]:
    return {
        "name": objects,
        "colormap": label_colormap(),
        "opacity": LABEL_OPACITY,
        "metadata": {OUTPUT: LABELS},
    }


def _plane_maps(
    grid: Grid, arrays: ResultArrays, rates: list[ComputedArray]
) -> dict[str, LayerContent]:
    """Return the content of one plane's maps. All start hidden, so that the tissue is seen."""

    def content(role: str, levels: list[Sliceable], stride: int, **style: object) -> LayerContent:
        step = grid.step[0] * stride, grid.step[1] * stride
        style |= {
            "name": f"{role} {IN_PIXELS}" if role == RATE else role,
            "metadata": {OUTPUT: role},
            "rgb": False,
            "interpolation2d": "linear",
            "visible": False,
        }
        return LayerContent("image", levels, step, style)

    by_role = {}
    if rates and arrays.rate_stride:
        limits = rate_field.rate_limits(rates, grid, arrays.rate_stride)
        style = {"colormap": "viridis", "contrast_limits": limits, "opacity": rate_field.OPACITY}
        by_role[RATE] = content(RATE, list(rates), arrays.rate_stride, **style)
    for role, pyramid, colormap in (
        (OBJECT, arrays.object, "gray"),
        (CONTOUR, arrays.contour, "magma"),
    ):
        style = {"colormap": colormap, "contrast_limits": (0, 1), "opacity": 0.7}
        by_role[role] = content(role, [_as_probability(level) for level in pyramid], 1, **style)
    return by_role


def _as_probability(level: ChunkedArray) -> ComputedArray:
    return ComputedArray(
        level.box.shape, np.float32, lambda box: level.read(box) / np.float32(CERTAIN)
    )
