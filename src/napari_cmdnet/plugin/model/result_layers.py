"""The data and style of the layers that show a result. They may be prepared on any thread."""

import colorsys
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.colormaps import CyclicLabelColormap
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ChunkedArray, ComputedArray, Pyramid, Sliceable
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.labels.result import CERTAIN, ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.plugin.model.image_layers import OUTPUT

# The roles of a result's layers, which they hold in their metadata under `OUTPUT`.
LABELS = "labels"
RATE = "rate field"
OBJECT = "object probability"
CONTOUR = "contour probability"

# The unit goes into the rate layer's name, because napari's colour bar has no title.
IN_PIXELS = "(px)"
IN_MICRONS = "(µm)"

RESULT_PATH = "cmdnet_result_path"
"""In a layer's metadata: the saved result that it was read from."""

LABEL_OPACITY = 0.5
_MAX_PIXELS_OUTLINED = 1 << 22
"""napari takes over 50 ms to outline more."""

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
    planes = result.planes if isinstance(result, StackSegmentation) else [result]
    if planes[0].path:
        lazy = lazy_layer_contents(planes[0].grid, planes[0].arrays, objects)
        return lazy if maps else {LABELS: lazy[LABELS]}
    labels = np.array(result.labels, order="C")  # a copy: the prediction never changes
    style = _label_style(objects)
    by_role = {LABELS: LayerContent("labels", [labels], (1, 1), style, checksum(labels))}
    if maps:
        per_plane = [_map_contents(plane.grid, plane.arrays) for plane in planes]
        for role, first in per_plane[0].items():
            arrays = [np.asarray(plane[role].levels[0]) for plane in per_plane]
            data = result.stacked(arrays) if isinstance(result, StackSegmentation) else arrays[0]
            by_role[role] = LayerContent("image", [data], first.step, first.style)
    return by_role


def lazy_layer_contents(grid: Grid, arrays: ResultArrays, objects: str) -> dict[str, LayerContent]:
    """Return the content of a slide's layers by role, as pyramids that are read on demand."""
    labels = LayerContent("labels", list(arrays.labels), grid.step, _label_style(objects))
    return {LABELS: labels, **_map_contents(grid, arrays)}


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


def apply_style(layer: Layer, role: str) -> None:
    """Apply the style that a layer's constructor does not take.

    Labels are drawn as outlines where that is fast enough, which leaves the rate field clear.
    """
    if role == RATE:
        layer.colorbar.visible = True
    elif role == LABELS:
        layer.colormap = label_colormap()
        if layer.multiscale or _can_be_outlined(layer.data.shape):
            layer.contour = 2
            layer.opacity = 1


def label_colormap() -> CyclicLabelColormap:
    """Return cyans, and purple to orange: none of the blues, greens and yellows of a rate field."""
    spread = np.arange(48) * 0.618 % 1  # by the golden ratio, so that neighbours differ
    hues = np.interp(spread, (0, 0.2, 0.201, 1), (0.5, 0.57, 0.78, 1.1)) % 1
    colours = []
    for index, hue in enumerate(hues):
        saturation = 0.85 - 0.1 * (index % 3)
        colours.append((*colorsys.hsv_to_rgb(hue, saturation, 1), 1))
    return CyclicLabelColormap(colors=[(0, 0, 0, 0), *colours])


@cache
def warm_up() -> None:
    """Have napari load the compiled kernel that makes its first Labels layer slow. For a worker."""
    apply_style(Labels(np.eye(4, dtype=np.uint32)), LABELS)


def _can_be_outlined(shape: tuple[int, ...]) -> bool:
    return shape[-2] * shape[-1] <= _MAX_PIXELS_OUTLINED


def _label_style(objects: str) -> dict[str, object]:
    return {"name": objects, "opacity": LABEL_OPACITY, "metadata": {OUTPUT: LABELS}}


def _map_contents(grid: Grid, arrays: ResultArrays) -> dict[str, LayerContent]:
    def content(role: str, levels: list[Sliceable], stride: int, **style: object) -> LayerContent:
        step = grid.step[0] * stride, grid.step[1] * stride
        style |= {
            "name": f"{role} {IN_PIXELS}" if role == RATE else role,
            "metadata": {OUTPUT: role},
            "rgb": False,
            "interpolation2d": "linear",
        }
        return LayerContent("image", levels, step, style)

    by_role = {}
    if arrays.rate and arrays.rate_stride:
        limits = _rate_limits(grid, arrays.rate, arrays.rate_stride)
        style = {"colormap": "viridis", "contrast_limits": limits, "opacity": 0.55}
        levels: list[Sliceable]
        if isinstance(arrays, ZarrResult):
            levels = [_nan_where_skipped(level) for level in arrays.rate]
        else:
            levels = list(arrays.rate)
            # Filled labels over the rate field would be muddy.
            style["visible"] = _can_be_outlined(grid.image_shape)
        by_role[RATE] = content(RATE, levels, arrays.rate_stride, **style)
    for role, pyramid, colormap in (
        (OBJECT, arrays.object, "gray"),
        (CONTOUR, arrays.contour, "magma"),
    ):
        style = {"colormap": colormap, "contrast_limits": (0, 1), "opacity": 0.7, "visible": False}
        by_role[role] = content(role, [_as_probability(level) for level in pyramid], 1, **style)
    return by_role


def _nan_where_skipped(level: ChunkedArray) -> ComputedArray:
    """Turn the rates of skipped glass into NaN, for which napari draws nothing."""

    def read(box: Box) -> NDArray[np.float32]:
        values = level.read(box)
        return np.where(values > 0, values, np.float32("nan"))

    return ComputedArray(level.box.shape, np.float32, read)


def _as_probability(level: ChunkedArray) -> ComputedArray:
    return ComputedArray(
        level.box.shape, np.float32, lambda box: level.read(box) / np.float32(CERTAIN)
    )


def _rate_limits(grid: Grid, rate: Pyramid, stride: int) -> tuple[float, float]:
    """Return contrast limits that span nearly all rates, judged by the coarsest level."""
    coarsest = rate[-1]
    every = max(max(coarsest.shape) // 512, 1)
    sample = coarsest.read(Box.from_shape(coarsest.shape))[::every, ::every]
    if not sample.any():  # nothing is computed yet: span the rates that networks learn
        return 0.0, 6.0 * stride * float(np.mean(grid.step))
    low, high = np.percentile(sample[sample > 0], (0.5, 99.5))
    return float(low), float(max(high, low * 1.01))
