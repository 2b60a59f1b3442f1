"""Pick an object on the canvas, and give it a class with a button or a key."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from napari.components import ViewerModel
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QGridLayout, QLineEdit, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from napari_cmdnet.core.colours import OUTLINE
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.measure.measured_layer import MeasuredLayer
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import MouseEvent
from napari_cmdnet.plugin.qt.controls import button

NO_CLASS_KEY = "0"
CLASS_KEYS = ("J", "K", "U", "Q", "8", "9")
"""The keys that neither napari's layers nor the Correct widget use."""
_MAX_CLASSES = 11
_BUTTONS_PER_ROW = 3
_MAX_NAME_WIDTH = 72
"""In screen pixels, so that a button has room for its key too."""
_MAX_CLICK_DISTANCE = 4
"""How many screen pixels the mouse may move before a click becomes a drag."""


class ClassButtons(QWidget):
    """A button for each class, and a field in which to name another."""

    def __init__(self, classify: Callable[[str], object], workspace: Workspace) -> None:
        """Make the first buttons. `classify` gets the chosen class, which is "" for none."""
        super().__init__()
        self._outlines = Display.of(workspace).outlines
        self._classify = classify
        self.names: list[str] = []
        self.buttons: dict[str, QPushButton] = {}
        self.new_name = QLineEdit()
        self.new_name.setPlaceholderText("Another class, then Enter")
        self.new_name.setMaxLength(100)
        self.new_name.returnPressed.connect(self._add_typed_class)
        self._grid = QGridLayout()
        self._grid.setSpacing(4)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(self._grid)
        layout.addWidget(self.new_name)
        self._add_button("", "no class", NO_CLASS_KEY)
        self.add_classes(["normal", "tumour"])

    def class_for_key(self, key: str) -> str | None:
        """Return a key's class, "" for the key that removes a class, or None for any other key."""
        if key == NO_CLASS_KEY:
            return ""
        return dict(zip(CLASS_KEYS, self.names, strict=False)).get(key)

    def add_classes(self, names: list[str]) -> None:
        """Add a button for each new name. A class keeps its key while the widget is open."""
        for name in names:
            index = len(self.names)
            if name and name not in self.names and index < _MAX_CLASSES:
                self._add_button(name, name, CLASS_KEYS[index] if index < len(CLASS_KEYS) else "")
                self.names.append(name)

    def _add_button(self, name: str, text: str, key: str) -> None:
        colour = self._outlines.class_colours([name])[name] if name else OUTLINE
        text = self.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, _MAX_NAME_WIDTH)
        text = text.replace("&", "&&")  # Qt takes a single one for the mark of a shortcut
        tip = "For the selected rows. The key also acts on the object under the pointer."
        control = button(f"{text} ({key})" if key else text, partial(self._classify, name), tip)
        control.setStyleSheet(f"QPushButton {{ border-bottom: 3px solid {colour}; }}")
        control.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self._grid.addWidget(control, *divmod(len(self.buttons), _BUTTONS_PER_ROW))
        self.buttons[name] = control

    def _add_typed_class(self) -> None:
        if name := self.new_name.text().strip():
            self.new_name.clear()
            self.add_classes([name])
            self._classify(name)


class CanvasInput:
    """The clicks and the class keys on napari's canvas."""

    def __init__(
        self, viewer: ViewerModel, on_click: Callable[[], object], on_key: Callable[[str], object]
    ) -> None:
        self._viewer = viewer
        self._on_click = on_click
        self._on_key = on_key
        self._is_enabled = False

    def set_enabled(self, is_enabled: bool) -> None:
        """Bind the mouse and the keys, or give them back to the viewer."""
        if is_enabled == self._is_enabled:
            return
        self._is_enabled = is_enabled
        viewer = self._viewer
        if is_enabled:
            viewer.mouse_drag_callbacks.append(self._on_drag)
        else:
            with suppress(ValueError):  # a viewer that is closing has dropped it
                viewer.mouse_drag_callbacks.remove(self._on_drag)
        for key in (*CLASS_KEYS, NO_CLASS_KEY):
            callback = _key_callback(partial(self._on_key, key)) if is_enabled else None
            viewer.bind_key(key, callback, overwrite=True)

    def label_under_cursor(self, shown: MeasuredLayer) -> int:
        """Return the measured label under the cursor, or 0 if there is none."""
        from napari_cmdnet.core.tiles import read_labels

        viewer = self._viewer
        specimen = shown.measured.specimen
        in_layer = shown.frame.to_image(viewer, np.array([viewer.cursor.position]))[0]
        in_labels = (in_layer + 0.5) * shown.step / specimen.grid.step
        row, column = np.floor(in_labels).astype(int).tolist()
        pixel = Box(row, column, row + 1, column + 1) & Box.from_shape(specimen.grid.shape)
        if not (pixel.area and planes.is_facing(viewer, shown.frame)):
            return 0
        return int(read_labels(specimen.labels, pixel)[0, 0])

    def _on_drag(self, viewer: ViewerModel, event: MouseEvent) -> Iterator[None]:
        """Follow a press of the mouse, and report a click if it never moves far."""
        start = np.array(event.pos)
        has_moved = False
        yield
        while event.type == "mouse_move":
            has_moved |= np.hypot(*(event.pos - start)) > _MAX_CLICK_DISTANCE
            yield
        if not has_moved:
            self._on_click()


def _key_callback(action: Callable[[], object]) -> Callable[[ViewerModel], None]:
    """Wrap an action as a function of the viewer, which is what `bind_key` takes."""

    def pressed(viewer: ViewerModel) -> None:
        action()

    return pressed
