"""Pick an object on the canvas, and give it a class with a button or a key."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from qtpy.QtWidgets import QGridLayout, QLineEdit, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.measure.live import Shown
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.qt.controls import button

NO_CLASS_KEY = "0"
KEYS = ("J", "K", "U", "Q", "8", "9")
"""Those that neither napari's layers nor the Correct widget use."""
_MOST_BUTTONS = 11

_CLICK_PIXELS = 4


class ClassButtons(QWidget):
    def __init__(self, give: Callable[[str], object]) -> None:
        super().__init__()
        self._give = give
        self.names: list[str] = []
        self.buttons: dict[str, QPushButton] = {}
        self.new_name = QLineEdit()
        self.new_name.setPlaceholderText("Another class, then Enter")
        self.new_name.setMaxLength(100)
        self.new_name.returnPressed.connect(self._add_typed)
        self._grid = QGridLayout()
        self._grid.setSpacing(4)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(self._grid)
        layout.addWidget(self.new_name)
        self._add_button("", "no class", NO_CLASS_KEY)
        self.offer(["normal", "tumour"])

    def class_of(self, key: str) -> str | None:
        return "" if key == NO_CLASS_KEY else dict(zip(KEYS, self.names, strict=False)).get(key)

    def offer(self, names: list[str]) -> None:
        """A class keeps its key for as long as the widget is open."""
        for name in names:
            if name and name not in self.names and len(self.names) < _MOST_BUTTONS:
                self._add_button(name, name, "".join(KEYS[len(self.names) :][:1]))
                self.names.append(name)

    def _add_button(self, name: str, text: str, key: str) -> None:
        short = (text if len(text) <= 9 else f"{text[:8]}…").replace("&", "&&")
        tip = "For the selected rows. The key also acts on the object under the pointer."
        control = button(f"{short} ({key})" if key else short, partial(self._give, name), tip)
        control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._grid.addWidget(control, *divmod(len(self.buttons), 3))
        self.buttons[name] = control

    def _add_typed(self) -> None:
        if name := self.new_name.text().strip():
            self.new_name.clear()
            self.offer([name])
            self._give(name)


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
        from napari_cmdnet.core.tiles import read_labels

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
