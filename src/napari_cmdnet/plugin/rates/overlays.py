"""Layers that the widget lays over a rate field, and the unit in which that field is shown."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from napari.utils.colormaps import Colormap

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import nearest
from napari_cmdnet.measurement.rates import Unit
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.layer_list import set_visible
from napari_cmdnet.plugin.model.result_layers import IN_MICRONS, IN_PIXELS
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.rates.fields import Field

KERNEL = "kernel"
"""Its layer stays above the other overlays."""


class Overlay:
    """One layer that stays on a field. It never takes the selection, and the user may delete it."""

    def __init__(self, viewer: ViewerModel, name: str) -> None:
        self._layers, self._name = viewer.layers, name
        self._layer: Layer | None = None
        self._place: tuple[Any, ...] = ()

    @property
    def layer(self) -> Layer | None:
        return self._layer if self._layer is not None and self._layer in self._layers else None

    def show(
        self,
        field: Field,
        kind: str,
        data: Any,
        step: tuple[float, float] = (1, 1),
        corner: tuple[float, float] = (0, 0),
        **style: Any,
    ) -> Layer:
        """`step` and `corner` place its pixels among the rate layer's."""
        if (layer := self.layer) is not None and self._place[0].layer is field.layer:
            self._place, layer.data = (field.frame, step, corner), data
            self._follow()
            for name in style.keys() & {"name", "contrast_limits"}:
                setattr(layer, name, style[name])
            set_visible(layer, True)
            return layer
        self.remove()
        arguments = {"name": self._name, "metadata": {OUTPUT: self._name}, **style}
        layer = Layer.create(data, arguments | field.frame.transform(step, corner), kind)
        is_kernel_on_top = self._layers[-1].metadata.get(OUTPUT) == KERNEL
        insert_unselected(self._layers, len(self._layers) - is_kernel_on_top, layer)
        self._layer, self._place = layer, (field.frame, step, corner)
        for name in TRANSFORM_EVENTS:
            getattr(field.layer.events, name).connect(self._follow)
        return layer

    def hide(self) -> None:
        """Quicker than removing it, after which napari collects garbage for 0.2 s."""
        if (layer := self.layer) is not None:
            set_visible(layer, False)

    def remove(self) -> None:
        if self._place:
            for name in TRANSFORM_EVENTS:
                getattr(self._place[0].layer.events, name).disconnect(self._follow)
        layer, self._layer, self._place = self.layer, None, ()
        if layer is not None:
            self._layers.remove(layer)

    def _follow(self) -> None:
        frame, step, corner = self._place
        frame.place(self._layer, step, corner)


def remove_all(viewer: ViewerModel, *overlays: Overlay) -> None:
    """At one go, so that napari collects garbage once at most."""
    is_any_shown = any(overlay.layer is not None for overlay in overlays)
    with viewer.layers.batched_update() if is_any_shown else nullcontext():
        for overlay in overlays:
            overlay.remove()


def _derived(field: Field, dtype: Any, convert: Callable[[Any, Box, int], Any]) -> Any:
    """Layer data that is computed from the rates of each box of each level, as it is shown."""

    def level(number: int, rates: Any) -> Any:
        plane = Computed(rates.shape, dtype, lambda box: convert(rates.read(box), box, number))
        return field.frame.shaped(plane)

    levels = [level(*entry) for entry in enumerate(field.result.arrays.rate or ())]
    return levels if len(levels) > 1 else levels[0]


def highlight(overlay: Overlay, field: Field, low: float, high: float) -> None:
    """The pixels whose rate, in image pixels, lies in a range."""

    def in_range(rates: Any, box: Box, level: int) -> Any:
        return ((rates >= low) & (rates <= high) & field.is_known(rates)).view(np.uint8)

    colours = Colormap([(1, 0.1, 0.6, 0), (1, 0.1, 0.6, 1)], name="highlight")
    style = {"colormap": colours, "contrast_limits": (0, 1), "opacity": 0.75, "rgb": False}
    overlay.show(field, "image", _derived(field, np.uint8, in_range), **style)


def show_difference(overlay: Overlay, field: Field, other: Field, unit: Unit) -> None:
    """The other field minus this one, on this one's pixels."""
    theirs, shapes = (
        other.result.arrays.rate or [],
        (field.result.grid.shape, other.result.grid.shape),
    )

    def difference(rates: Any, box: Box, level: int) -> Any:
        size, their_level = field.stride << level, min(level, len(theirs) - 1)
        places = nearest(box.finer(size), *shapes, other.stride << their_level)
        rows, columns = (along[size // 2 :: size] for along in places)
        under = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        values = theirs[their_level].read(under)[np.ix_(rows - under.top, columns - under.left)]
        is_known = field.is_known(rates) & other.is_known(values)
        return np.where(is_known, (values - rates) * unit.length, np.nan)

    own = field.result.arrays.rate or []
    sample = np.abs(difference(own[-1][:, :], own[-1].box, len(own) - 1)[::2, ::2])
    reach = float(np.nanpercentile(sample, 99)) if np.isfinite(sample).any() else 0
    colours = Colormap([(0.13, 0.4, 0.8), (1, 1, 1), (0.8, 0.1, 0.15)], name="difference")
    layer = overlay.show(
        field,
        "image",
        _derived(field, np.float32, lambda *at: difference(*at).astype(np.float32)),
        name=f"{other.model} − {field.model} ({unit.name})",
        colormap=colours,
        contrast_limits=(-(reach or 1), reach or 1),
        opacity=0.85,
        rgb=False,
    )
    layer.colorbar.visible = True


_converted: "WeakKeyDictionary[Image, tuple[Any, float]]" = WeakKeyDictionary()
"""Layers that are in µm: their data in pixels, and the size of a pixel."""


def show_in(field: Field, unit: Unit) -> None:
    """The colour bar and the status bar show the data itself, so that is what changes."""
    layer = field.layer
    data, length = _converted.get(layer, (layer.data, 1))
    if length == unit.length and (layer in _converted) == (unit.name == "µm"):
        return
    limits = np.multiply(layer.contrast_limits, unit.length / length)
    data = list(data) if layer.multiscale else data
    if unit.name == "µm":
        factor = np.float32(unit.length)
        layer.data = (
            data * factor
            if isinstance(data, np.ndarray)
            else _derived(field, np.float32, lambda r, *_: np.where(r > 0, r * factor, np.nan))
        )
        _converted[layer] = data, unit.length
        layer.name = layer.name.replace(IN_PIXELS, IN_MICRONS, 1)
        layer.events.data.connect(_back_in_pixels)
    else:
        layer.data = data
    layer.contrast_limits_range = layer.contrast_limits = tuple(limits)


def _back_in_pixels(event: Any) -> None:
    """Whoever else gives the layer new data, such as a new run, gives it pixels."""
    if _converted.pop(event.source, None):
        event.source.name = event.source.name.replace(IN_MICRONS, IN_PIXELS, 1)
