"""The base class of the five widgets, and napari's notifications."""

from napari.utils import notifications
from qtpy.QtCore import QEvent, QSize, Qt, Signal
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QDockWidget, QFrame, QScrollArea, QSizePolicy, QVBoxLayout, QWidget

from napari_cmdnet.plugin.napari_compat import shorten_dock_title

_MIN_WIDTH = 300
_WIDTH = 356
"""Room for the titles of five tabs."""

_WORD_JOINER = "\u2060"


class Panel(QScrollArea):
    """A dock widget that scrolls down on a small screen, never across.

    A subclass adds its controls to the layout `column`.
    """

    docked_changed = Signal(bool)
    """It was put into a dock, or its dock was closed."""
    on_show_changed = Signal(bool)
    """Its dock came to the front, or went behind another tab or out of sight."""
    is_docked = True
    is_on_show = True
    _own_dock: QDockWidget | None = None

    def __init__(self) -> None:
        super().__init__()
        self.setWidgetResizable(True)
        self.setFrameShape(QFrame.Shape.NoFrame)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setMinimumWidth(_MIN_WIDTH)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        content = QWidget()
        self.setWidget(content)
        outer = QVBoxLayout(content)
        outer.setContentsMargins(6, 6, 6, 6)
        self.column = QVBoxLayout()
        outer.addLayout(self.column)
        outer.addStretch()

    def sizeHint(self) -> QSize:
        """Ask for all the height that there is."""
        return QSize(_WIDTH, 2000)

    def changeEvent(self, event: QEvent | None) -> None:
        """Notice docking and closing. A closed dock unparents its widget, and sends no close."""
        super().changeEvent(event)
        is_reparented = event is not None and event.type() == QEvent.Type.ParentChange
        if is_reparented and self.is_docked != (self.parent() is not None):
            self.is_docked = not self.is_docked
            self._own_dock = None
            self.docked_changed.emit(self.is_docked)

    def showEvent(self, event: QShowEvent | None) -> None:
        """Start following the dock's visibility, because a tab at the back gets no hide event."""
        super().showEvent(event)
        dock = self.parent()
        while dock is not None and not isinstance(dock, QDockWidget):
            dock = dock.parent()
        if dock is not None and dock is not self._own_dock:
            self._own_dock = dock
            shorten_dock_title(dock)  # five tabs share the dock's width
            dock.visibilityChanged.connect(self._set_on_show)
            self._set_on_show(True)

    def bring_to_front(self) -> None:
        """Bring this panel's tab to the front."""
        if self._own_dock is not None and not self.is_on_show:
            self._own_dock.show()
            self._own_dock.raise_()

    def _set_on_show(self, is_on_show: bool) -> None:
        if is_on_show != self.is_on_show:
            self.is_on_show = is_on_show
            self.on_show_changed.emit(is_on_show)


def escape_markup(text: str) -> str:
    """Break each tag with an invisible character, for places where Qt guesses at markup."""
    return text.replace("<", f"<{_WORD_JOINER}").replace("&lt;", f"&{_WORD_JOINER}lt;")


def show_info(text: str) -> None:
    """Show plain text as one of napari's notifications."""
    notifications.show_info(escape_markup(text))


def show_error(text: str) -> None:
    """Show plain text as one of napari's error notifications."""
    notifications.show_error(escape_markup(text))
