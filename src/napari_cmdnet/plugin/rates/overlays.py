"""Layers that the widget lays over a rate field, and the unit in which that field is shown."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from napari.utils.colormaps import Colormap
from napari.utils.events import Event
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core.arrays import ChunkedArray, ComputedArray, Sliceable
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import nearest_indices
from napari_cmdnet.measurement.rates import LengthUnit
from napari_cmdnet.measurement.region_stats import box_around
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.layer_list import set_visible
from napari_cmdnet.plugin.model.result_layers import IN_MICRONS, IN_PIXELS
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.rates.fields import RateField

KERNEL = "kernel"
"""The name of the overlay that stays above the others."""

_Rates = NDArray[np.float32]
_LayerData = Sliceable | list[Sliceable]
"""One array, or a pyramid."""


class _Anchor(NamedTuple):
    """Where an overlay's pixels lie among those of a rate layer."""

    frame: Frame
    step: tuple[float, float]
    corner: tuple[float, float]


class FieldOverlay:
    """One layer that stays on a field. It never takes the selection, and the user may delete it."""

    def __init__(self, viewer: ViewerModel, name: str) -> None:
        self._layers = viewer.layers
        self._name = name
        self._layer: Layer | None = None
        self._anchor: _Anchor | None = None

    @property
    def layer(self) -> Layer | None:
        """The layer, while it is in the viewer."""
        return self._layer if self._layer is not None and self._layer in self._layers else None

    def show(
        self,
        field: RateField,
        layer_type: str,
        data: _LayerData,
        step: tuple[float, float] = (1, 1),
        corner: tuple[float, float] = (0, 0),
        **style: object,
    ) -> Layer:
        """Show data on a field, in the same layer as before if that is on the same field.

        Args:
            field: What it lies on.
            layer_type: napari's name for it, such as "image" or "points".
            data: The layer's data.
            step: The height and width of its pixels, in those of the rate layer.
            corner: Where it starts, in its own pixels.
            **style: Arguments for a new layer. An existing one takes only its name and limits.
        """
        anchor = _Anchor(field.frame, step, corner)
        layer = self.layer
        if layer is not None and self._anchor and self._anchor.frame.layer is field.layer:
            self._anchor = anchor
            layer.data = data
            self._follow_transform()
            for name in style.keys() & {"name", "contrast_limits"}:
                setattr(layer, name, style[name])
            set_visible(layer, True)
            return layer

        self.remove()
        arguments = {
            "name": self._name,
            "metadata": {OUTPUT: self._name},
            **style,
            **field.frame.transform(step, corner),
        }
        layer = Layer.create(data, arguments, layer_type)
        index = len(self._layers)
        if self._layers[-1].metadata.get(OUTPUT) == KERNEL:
            index -= 1
        insert_unselected(self._layers, index, layer)
        self._layer = layer
        self._anchor = anchor
        for name in TRANSFORM_EVENTS:
            getattr(field.layer.events, name).connect(self._follow_transform)
        return layer

    def hide(self) -> None:
        """Hide the layer. Removing it is slower, since napari then collects garbage for 0.2 s."""
        layer = self.layer
        if layer is not None:
            set_visible(layer, False)

    def remove(self) -> None:
        """Remove the layer from the viewer, and stop following the field."""
        if self._anchor:
            for name in TRANSFORM_EVENTS:
                getattr(self._anchor.frame.layer.events, name).disconnect(self._follow_transform)
        layer = self.layer
        self._layer = None
        self._anchor = None
        if layer is not None:
            self._layers.remove(layer)

    def _follow_transform(self) -> None:
        if self._anchor:
            self._anchor.frame.place(self._layer, self._anchor.step, self._anchor.corner)


def remove_all(viewer: ViewerModel, *overlays: FieldOverlay) -> None:
    """Remove overlays at one go, so that napari collects garbage once at most."""
    is_any_shown = any(overlay.layer is not None for overlay in overlays)
    with viewer.layers.batched_update() if is_any_shown else nullcontext():
        for overlay in overlays:
            overlay.remove()


def show_range(overlay: FieldOverlay, field: RateField, low: float, high: float) -> None:
    """Highlight the pixels whose rate, in image pixels, lies in a range."""

    def in_range(rates: _Rates, box: Box, level: int) -> NDArray[np.uint8]:
        return ((rates >= low) & (rates <= high) & field.has_rate(rates)).view(np.uint8)

    overlay.show(
        field,
        "image",
        _map_rates(field, np.uint8, in_range),
        colormap=Colormap([(1, 0.1, 0.6, 0), (1, 0.1, 0.6, 1)], name="highlight"),
        contrast_limits=(0, 1),
        opacity=0.75,
        rgb=False,
    )


def show_difference(
    overlay: FieldOverlay, field: RateField, other: RateField, unit: LengthUnit
) -> None:
    """Show the other field minus this one, on this one's pixels."""
    levels = field.result.arrays.rate or []
    other_levels = other.result.arrays.rate or []

    def difference(rates: _Rates, box: Box, level: int) -> _Rates:
        other_level = min(level, len(other_levels) - 1)
        stride = field.stride << level
        rows, columns = nearest_indices(
            box.finer(stride),
            field.result.grid.shape,
            other.result.grid.shape,
            other.stride << other_level,
        )
        centres = slice(stride // 2, None, stride)
        rows, columns = rows[centres], columns[centres]
        under = box_around(rows, columns)
        block = other_levels[other_level].read(under)
        other_rates = block[np.ix_(rows - under.top, columns - under.left)]
        is_known = field.has_rate(rates) & other.has_rate(other_rates)
        return np.where(is_known, (other_rates - rates) * unit.length, np.nan).astype(np.float32)

    coarsest = levels[-1]
    sample = np.abs(difference(coarsest[:, :], coarsest.box, len(levels) - 1)[::2, ::2])
    limit = float(np.nanpercentile(sample, 99)) if np.isfinite(sample).any() else 0
    limit = limit or 1
    layer = overlay.show(
        field,
        "image",
        _map_rates(field, np.float32, difference),
        name=f"{other.model_name} − {field.model_name} ({unit.name})",
        colormap=Colormap([(0.13, 0.4, 0.8), (1, 1, 1), (0.8, 0.1, 0.15)], name="difference"),
        contrast_limits=(-limit, limit),
        opacity=0.85,
        rgb=False,
    )
    layer.colorbar.visible = True


def _map_rates(
    field: RateField, dtype: DTypeLike, convert: Callable[[_Rates, Box, int], NDArray[np.number]]
) -> _LayerData:
    """Return layer data that `convert(rates, box, level)` computes only where it is displayed."""

    def lazy_level(level: int, rates: ChunkedArray) -> Sliceable:
        plane = ComputedArray(
            rates.box.shape, dtype, lambda box: convert(rates.read(box), box, level)
        )
        return field.frame.shaped(plane)

    pyramid = field.result.arrays.rate or []
    levels = [lazy_level(level, rates) for level, rates in enumerate(pyramid)]
    return levels if len(levels) > 1 else levels[0]


_layers_in_microns: "WeakKeyDictionary[Image, tuple[_LayerData, float]]" = WeakKeyDictionary()
"""For each rate layer that is in µm: its data in pixels, and the size of a pixel."""


def set_unit(field: RateField, unit: LengthUnit) -> None:
    """Convert a rate layer to a unit.

    The colour bar and the status bar show the data itself, so that is what changes.
    """
    layer = field.layer
    wants_microns = unit.name == "µm"
    is_in_microns = layer in _layers_in_microns
    if is_in_microns:
        in_pixels, pixel_length = _layers_in_microns[layer]
    else:
        in_pixels = list(layer.data) if layer.multiscale else layer.data
        pixel_length = 1
    if pixel_length == unit.length and is_in_microns == wants_microns:
        return
    limits = tuple(np.multiply(layer.contrast_limits, unit.length / pixel_length))
    if wants_microns:
        layer.data = _scale_rates(field, in_pixels, np.float32(unit.length))
        _layers_in_microns[layer] = in_pixels, unit.length
        layer.name = layer.name.replace(IN_PIXELS, IN_MICRONS, 1)
        layer.events.data.connect(_on_new_data)
    else:
        layer.data = in_pixels
    layer.contrast_limits_range = limits
    layer.contrast_limits = limits


def _scale_rates(field: RateField, in_pixels: _LayerData, factor: np.float32) -> _LayerData:
    if isinstance(in_pixels, np.ndarray):
        return in_pixels * factor
    return _map_rates(
        field, np.float32, lambda rates, box, level: np.where(rates > 0, rates * factor, np.nan)
    )


def _on_new_data(event: Event) -> None:
    """Note that a layer is in pixels again: whoever else gives it data, such as a run, does so."""
    layer = event.source
    if _layers_in_microns.pop(layer, None):
        layer.name = layer.name.replace(IN_MICRONS, IN_PIXELS, 1)
