"""Layers that the widget lays over a rate field, and the unit in which that field is shown."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
from napari.layers import Image, Layer
from napari.utils.colormaps import Colormap
from napari.utils.events import Event
from numpy.typing import DTypeLike, NDArray

from napari_cmdnet.core.arrays import ComputedArray, Sliceable
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import nearest_indices
from napari_cmdnet.figures.colouring import ColourBar, Legend
from napari_cmdnet.measurement.rates import LengthUnit
from napari_cmdnet.measurement.region_stats import box_around
from napari_cmdnet.plugin.common.canvas_key import bar_colours
from napari_cmdnet.plugin.common.display import LEGEND
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.managed_layer import ManagedLayer, set_visible
from napari_cmdnet.plugin.model.result_layers import IN_MICRONS, IN_PIXELS
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.rates.fields import RateField

KERNEL = "kernel"
"""The name of the overlay that stays above the others."""

_Rates = NDArray[np.float32]
_LayerData = Sliceable | list[Sliceable]
"""One array, or a pyramid."""


class FieldOverlay(ManagedLayer):
    """A layer that stays on a rate field, under the kernel."""

    def reveal(
        self,
        field: RateField,
        layer_type: str,
        data: _LayerData,
        step: tuple[float, float] = (1, 1),
        corner: tuple[float, float] = (0, 0),
        **style: object,
    ) -> Layer:
        """Put data on a field as `show` does, and make the layer visible if it was hidden."""
        layer = self.show(field.frame, layer_type, data, step, corner, **style)
        set_visible(layer, True)
        return layer

    def _insertion_index(self, frame: Frame) -> int:
        is_kernel_on_top = self._layers[-1].metadata.get(OUTPUT) == KERNEL
        return len(self._layers) - 1 if is_kernel_on_top else len(self._layers)


def show_range(overlay: FieldOverlay, field: RateField, low: float, high: float) -> None:
    """Highlight the pixels whose rate, in image pixels, lies in a range."""

    def in_range(rates: _Rates, box: Box, level: int) -> NDArray[np.uint8]:
        return ((rates >= low) & (rates <= high)).view(np.uint8)

    overlay.reveal(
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
    levels = field.shown_rates
    other_levels = other.shown_rates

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
        block = other_levels[other_level][under.slices]
        other_rates = block[np.ix_(rows - under.top, columns - under.left)]
        return np.asarray((other_rates - rates) * unit.length, np.float32)

    coarsest = levels[-1]
    sample = np.abs(
        difference(coarsest[:, :], Box.from_shape(coarsest.shape), len(levels) - 1)[::2, ::2]
    )
    limit = float(np.nanpercentile(sample, 99)) if np.isfinite(sample).any() else 0
    limit = limit or 1
    layer = overlay.reveal(
        field,
        "image",
        _map_rates(field, np.float32, difference),
        name=f"{other.model_name} − {field.model_name} ({unit.name})",
        colormap=Colormap([(0.13, 0.4, 0.8), (1, 1, 1), (0.8, 0.1, 0.15)], name="difference"),
        contrast_limits=(-limit, limit),
        opacity=0.85,
        rgb=False,
    )
    title = f"Sampling distance of {other.model_name} minus {field.model_name} ({unit.name})"
    layer.metadata[LEGEND] = Legend(title, bar=ColourBar(-limit, limit, bar_colours(layer)))


def _map_rates(
    field: RateField, dtype: DTypeLike, convert: Callable[[_Rates, Box, int], NDArray[np.number]]
) -> _LayerData:
    """Return layer data that `convert(rates, box, level)` computes only where it is displayed."""

    def lazy_level(level: int, rates: ComputedArray) -> Sliceable:
        plane = ComputedArray(
            Box.from_shape(rates.shape).shape,
            dtype,
            lambda box: convert(rates[box.slices], box, level),
        )
        return field.frame.shaped(plane)

    levels = [lazy_level(level, rates) for level, rates in enumerate(field.shown_rates)]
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
    return _map_rates(field, np.float32, lambda rates, box, level: rates * factor)


def _on_new_data(event: Event) -> None:
    """Note that a layer is in pixels again: whoever else gives it data, such as a run, does so."""
    layer = event.source
    if _layers_in_microns.pop(layer, None):
        layer.name = layer.name.replace(IN_MICRONS, IN_PIXELS, 1)
