"""Clicks and class keys on the canvas, whichever layer is selected."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel

from napari_cmdnet.geometry import Box
from napari_cmdnet.plugin.correct import planes
from napari_cmdnet.plugin.measure.classes import KEYS, NO_CLASS_KEY
from napari_cmdnet.plugin.measure.live import Shown

_CLICK_PIXELS = 4


class Pointer:
    def __init__(
        self, viewer: ViewerModel, clicked: Callable[[], object], pressed: Callable[[str], object]
    ) -> None:
        self._viewer, self._clicked, self._pressed = viewer, clicked, pressed
        self._is_listening = False

    def listen(self, is_listening: bool) -> None:
        if is_listening == self._is_listening:
            return
        viewer, self._is_listening = self._viewer, is_listening
        if is_listening:
            viewer.mouse_drag_callbacks.append(self._drag)
        else:
            with suppress(ValueError):  # a viewer that is closing has dropped it
                viewer.mouse_drag_callbacks.remove(self._drag)
        for key in (*KEYS, NO_CLASS_KEY):
            viewer.bind_key(
                key, _on_key(partial(self._pressed, key)) if is_listening else None, overwrite=True
            )

    def label_in(self, shown: Shown) -> int:
        """Under the pointer; 0 if there is none."""
        from napari_cmdnet.analysis.tiles import read_labels

        specimen = shown.measured.specimen
        place = shown.frame.to_image(self._viewer, np.array([self._viewer.cursor.position]))[0]
        row, column = np.floor((place + 0.5) * shown.step / specimen.grid.step).astype(int).tolist()
        box = Box(row, column, row + 1, column + 1) & Box.of(specimen.grid.shape)
        is_inside = box.area and planes.is_facing(self._viewer, shown.frame)
        return int(read_labels(specimen.labels, box)[0, 0]) if is_inside else 0

    def _drag(self, viewer: ViewerModel, event: Any) -> Iterator[None]:
        start, has_moved = np.array(event.pos), False
        yield
        while event.type == "mouse_move":
            has_moved |= np.hypot(*(event.pos - start)) > _CLICK_PIXELS
            yield
        if not has_moved:
            self._clicked()


def _on_key(action: Callable[[], object]) -> Callable[[ViewerModel], None]:
    def pressed(viewer: ViewerModel) -> None:
        action()

    return pressed
