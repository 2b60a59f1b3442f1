"""The data and looks of the layers that show a result. It may be prepared on any thread."""

import colorsys
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.colormaps import CyclicLabelColormap

from napari_cmdnet.core.arrays import Computed, Pyramid
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.labels.result import CERTAIN, ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.plugin.model.image_layers import OUTPUT

LABELS, RATE, OBJECT, CONTOUR = "labels", "rate field", "object probability", "contour probability"
LABEL_OPACITY = 0.5
IN_PIXELS, IN_MICRONS = "(px)", "(µm)"
"""In the rate layer's name, because napari's colour bar has no title."""
_MOST_PIXELS_OUTLINED = 1 << 22
"""napari takes over 50 ms to outline more."""

LayerData = tuple[Any, dict[str, Any], str]

RESULT_PATH = "cmdnet_result_path"


@dataclass(frozen=True)
class Content:
    kind: str
    levels: list[Any]
    step: tuple[float, float]
    """Image pixels per pixel of the first level."""
    style: dict[str, Any]
    checksum: int | None = None
    """Of labels that are in memory."""


def checksum(labels: Any) -> int | None:
    return zlib.crc32(np.ascontiguousarray(labels).data) if isinstance(labels, np.ndarray) else None


def contents(
    result: Segmentation | StackSegmentation, objects: str, maps: bool = True
) -> dict[str, Content]:
    """By role, labels first. In memory, labels have the image's size so that they can be edited."""
    planes = result.planes if isinstance(result, StackSegmentation) else [result]
    if planes[0].path:
        lazy = lazy_contents(planes[0].grid, planes[0].arrays, objects)
        return lazy if maps else {LABELS: lazy[LABELS]}
    labels = result.labels.copy()  # the layer's own: the prediction never changes
    found = {LABELS: Content("labels", [labels], (1, 1), _label_style(objects), checksum(labels))}
    if maps:
        per_plane = [_maps(plane.grid, plane.arrays) for plane in planes]
        for role, first in per_plane[0].items():
            arrays = [np.asarray(plane[role].levels[0]) for plane in per_plane]
            data = result.stacked(arrays) if isinstance(result, StackSegmentation) else arrays[0]
            found[role] = Content("image", [data], first.step, first.style)
    return found


def lazy_contents(grid: Grid, arrays: ResultArrays, objects: str) -> dict[str, Content]:
    labels = Content("labels", list(arrays.labels), grid.step, _label_style(objects))
    return {LABELS: labels, **_maps(grid, arrays)}


def dress(layer: Layer, role: str) -> None:
    """The looks that a layer's constructor does not take. Outlines leave the rate field clear."""
    if role == RATE:
        layer.colorbar.visible = True
    elif role == LABELS:
        layer.colormap = bright_colours()
        if layer.multiscale or _can_be_outlined(layer.data.shape):
            layer.contour, layer.opacity = 2, 1


@cache
def warm_up() -> None:
    """For a worker: napari loads a compiled kernel for its first Labels layer, which is slow."""
    dress(Labels(np.eye(4, dtype=np.uint32)), LABELS)


def _can_be_outlined(shape: tuple[int, ...]) -> bool:
    return shape[-2] * shape[-1] <= _MOST_PIXELS_OUTLINED


def bright_colours() -> CyclicLabelColormap:
    """Cyans, and purple to orange: none of the blues, greens and yellows of the rate field."""
    hues = np.interp(np.arange(48) * 0.618 % 1, (0, 0.2, 0.201, 1), (0.5, 0.57, 0.78, 1.1)) % 1
    colours = [(*colorsys.hsv_to_rgb(h, 0.85 - 0.1 * (n % 3), 1), 1) for n, h in enumerate(hues)]
    return CyclicLabelColormap(colors=[(0, 0, 0, 0), *colours])


def _label_style(objects: str) -> dict[str, Any]:
    return {"name": objects, "opacity": LABEL_OPACITY, "metadata": {OUTPUT: LABELS}}


def _maps(grid: Grid, arrays: ResultArrays) -> dict[str, Content]:
    def content(role: str, levels: list[Any], stride: int, **style: Any) -> Content:
        step = grid.step[0] * stride, grid.step[1] * stride
        style |= {
            "name": f"{role} {IN_PIXELS}" if role == RATE else role,
            "metadata": {OUTPUT: role},
            "rgb": False,
            "interpolation2d": "linear",
        }
        return Content("image", levels, step, style)

    found = {}
    if arrays.rate and arrays.rate_stride:
        limits = _rate_limits(grid, arrays.rate, arrays.rate_stride)
        style = {"colormap": "viridis", "contrast_limits": limits, "opacity": 0.55}
        if isinstance(arrays, ZarrResult):
            levels: list[Any] = [_clear_where_unseen(level) for level in arrays.rate]
        else:  # filled labels over the rate field would be muddy
            levels, style["visible"] = list(arrays.rate), _can_be_outlined(grid.image_shape)
        found[RATE] = content(RATE, levels, arrays.rate_stride, **style)
    for role, pyramid, colours in (
        (OBJECT, arrays.object, "gray"),
        (CONTOUR, arrays.contour, "magma"),
    ):
        style = {"colormap": colours, "contrast_limits": (0, 1), "opacity": 0.7, "visible": False}
        found[role] = content(role, _as_shares(pyramid), 1, **style)
    return found


def _clear_where_unseen(level: Any) -> Computed:
    """napari draws nothing for NaN, so the glass that was skipped stays as it is."""

    def read(box: Box) -> Any:
        values = level.read(box)
        return np.where(values > 0, values, np.float32("nan"))

    return Computed(level.shape, np.float32, read)


def _as_shares(pyramid: Pyramid) -> list[Computed]:
    def shares(level: Any) -> Computed:
        return Computed(level.shape, np.float32, lambda box: level.read(box) / np.float32(CERTAIN))

    return [shares(level) for level in pyramid]


def _rate_limits(grid: Grid, rate: Pyramid, stride: int) -> tuple[float, float]:
    stride_of_sample = max(max(rate[-1].shape) // 512, 1)
    sample = rate[-1].read(Box.of(rate[-1].shape))[::stride_of_sample, ::stride_of_sample]
    if not sample.any():  # nothing is computed yet: span the rates that networks learn
        return 0.0, 6.0 * stride * float(np.mean(grid.step))
    low, high = np.percentile(sample[sample > 0], (0.5, 99.5))
    return float(low), float(max(high, low * 1.01))


def calibration(size: PixelSize | None, step: tuple[float, float], ndim: int) -> dict[str, Any]:
    planes, sizes = ndim - 2, np.array(size or (1, 1))
    return {
        "scale": (1,) * planes + tuple(sizes * step),
        "translate": (0,) * planes + tuple(sizes * (np.array(step) - 1) / 2),
        "units": ("pixel",) * planes + ("µm" if size else "pixel",) * 2,
    }
