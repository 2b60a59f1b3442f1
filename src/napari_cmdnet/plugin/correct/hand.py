"""The mouse and the keys on the layers that are being corrected."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from napari.layers import Labels

_CLICK_PIXELS = 4


class Hand:
    """While it holds a tool, a drag is a stroke. Space lets go of it for panning."""

    def __init__(
        self,
        keys: dict[str, Callable[[], object]],
        drawing: Callable[[list[Any]], object],
        drawn: Callable[[list[Any]], object],
        dropped: Callable[[], object],
    ) -> None:
        """Strokes are lists of world points; a click has one."""
        self._keys, self._drawing, self._drawn, self._dropped = keys, drawing, drawn, dropped
        self._layers: list[Labels] = []
        self._is_holding = self._is_panning = False

    def attach(self, layers: list[Labels]) -> None:
        if layers == self._layers:
            return
        is_holding = self._is_holding
        self.hold(False)
        for layer in self._layers:
            layer.mouse_drag_callbacks.remove(self._drag)
            layer.events.mode.disconnect(self._mode_changed)
            for key in self._keys:
                layer.bind_key(key, None, overwrite=True)
        self._layers = layers
        for layer in layers:
            layer.mouse_drag_callbacks.append(self._drag)
            layer.events.mode.connect(self._mode_changed)
            for key, action in self._keys.items():
                layer.bind_key(key, _on_key(action), overwrite=True)
        self.hold(is_holding)

    def hold(self, is_holding: bool) -> None:
        if is_holding == self._is_holding:
            return
        self._is_holding = is_holding
        keys = {"Space": self._pan, "Escape": _on_key(self._dropped)}
        for layer in self._layers:
            if is_holding:
                layer.mode = "pan_zoom"
            for key, action in keys.items():
                layer.bind_key(key, action if is_holding else None, overwrite=True)
        self._show_grip()

    def _show_grip(self) -> None:
        is_drawing = self._is_holding and not self._is_panning
        for layer in self._layers:
            if layer.mode == "pan_zoom":
                layer.mouse_pan = not is_drawing
                layer.cursor = "cross" if is_drawing else "standard"

    def _pan(self, layer: Labels) -> Iterator[None]:
        self._is_panning = True
        self._show_grip()
        yield
        self._is_panning = False
        self._show_grip()

    def _mode_changed(self, event: Any) -> None:
        if self._is_holding and event.mode != "pan_zoom":
            self._dropped()

    def _drag(self, layer: Labels, event: Any) -> Iterator[None]:
        if not self._is_holding or self._is_panning or event.button != 1:
            return
        start, points, has_moved = np.array(event.pos), [event.position], False
        yield
        while True:
            points.append(event.position)
            has_moved |= np.hypot(*(event.pos - start)) > _CLICK_PIXELS
            if event.type != "mouse_move":
                break
            if has_moved and self._is_holding:
                self._drawing(points)
            yield
        if self._is_holding:
            self._drawn(points if has_moved else points[:1])


def _on_key(action: Callable[[], object]) -> Callable[[Labels], None]:
    def pressed(layer: Labels) -> None:
        action()

    return pressed
