"""The frame of each of the five widgets, and napari's notices."""

import re
from typing import Any

from napari.utils import notifications
from qtpy.QtCore import QEvent, QSize, Qt, Signal
from qtpy.QtWidgets import QDockWidget, QFrame, QScrollArea, QSizePolicy, QVBoxLayout, QWidget

_LEAST_WIDTH = 300
_WIDTH = 356
"""Room for the titles of five tabs."""

_WORD_JOINER = "\u2060"


class Panel(QScrollArea):
    """A dock widget: add to `column`. It scrolls down on a small screen, never across."""

    docked_changed = Signal(bool)
    on_show_changed = Signal(bool)
    """Its dock came to the front, or went behind another tab or out of sight."""
    is_docked = is_on_show = True
    _own_dock: QDockWidget | None = None

    def __init__(self) -> None:
        super().__init__()
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setMinimumWidth(_LEAST_WIDTH)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.setWidget(content := QWidget())
        outer = QVBoxLayout(content)
        outer.setContentsMargins(6, 6, 6, 6)
        self.column = QVBoxLayout()
        outer.addLayout(self.column)
        outer.addStretch()

    def sizeHint(self) -> QSize:
        return QSize(_WIDTH, 2000)

    def changeEvent(self, event: QEvent | None) -> None:
        """A dock that is closed hands its widget back without a parent, and sends no close."""
        super().changeEvent(event)
        is_moved = event is not None and event.type() == QEvent.Type.ParentChange
        if is_moved and self.is_docked != (self.parent() is not None):
            self.is_docked = not self.is_docked
            self._own_dock = None
            self.docked_changed.emit(self.is_docked)

    def showEvent(self, event: Any) -> None:
        """A tab at the back gets no hide event, but its dock tells."""
        super().showEvent(event)
        dock = self.parent()
        while dock is not None and not isinstance(dock, QDockWidget):
            dock = dock.parent()
        if dock is not None and dock is not self._own_dock:
            self._own_dock = dock
            # Five tabs share the dock's width, so they do without the plugin's name.
            dock.setWindowTitle(re.split(r" \(| and ", dock.windowTitle())[0])
            dock.visibilityChanged.connect(self._set_on_show)
            self._set_on_show(True)

    def come_forward(self) -> None:
        if self._own_dock is not None and not self.is_on_show:
            self._own_dock.show()
            self._own_dock.raise_()

    def _set_on_show(self, is_on_show: bool) -> None:
        if is_on_show != self.is_on_show:
            self.is_on_show = is_on_show
            self.on_show_changed.emit(is_on_show)


def plain(text: str) -> str:
    """For notices and tooltips, where Qt guesses at markup. An invisible mark breaks each tag."""
    return text.replace("<", f"<{_WORD_JOINER}").replace("&lt;", f"&{_WORD_JOINER}lt;")


def show_info(text: str) -> None:
    notifications.show_info(plain(text))


def show_error(text: str) -> None:
    notifications.show_error(plain(text))
