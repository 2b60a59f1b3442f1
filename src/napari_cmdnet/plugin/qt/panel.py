"""The base class of the widgets, and napari's notifications."""

from napari.utils import notifications
from qtpy.QtCore import QEvent, QSize, Qt, Signal
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QDockWidget, QFrame, QScrollArea, QSizePolicy, QVBoxLayout, QWidget

from napari_cmdnet.plugin.napari_compat import shorten_dock_title

_MIN_WIDTH = 300
WIDTH = 356

_WORD_JOINER = "\u2060"


class Panel(QScrollArea):
    """A dock widget that scrolls down on a small screen, never across.

    A subclass adds its controls to the layout `column`. With `fills_height`, that gets all the room
    that there is, and otherwise only what it needs.
    """

    docked_changed = Signal(bool)
    """It was put into a dock, or its dock was closed."""
    on_show_changed = Signal(bool)
    """It came to the front, or went behind another page or tab, or out of sight."""
    wanted = Signal()
    """It asks the dock that has it among its pages to show it."""
    is_docked = True
    is_on_show = True
    _own_dock: QDockWidget | None = None
    _is_dock_on_show = True
    _is_current_page = True

    def __init__(self, fills_height: bool = False) -> None:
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
        if not fills_height:
            outer.addStretch()

    def sizeHint(self) -> QSize:
        """Ask for all the height that there is."""
        return QSize(WIDTH, 2000)

    def changeEvent(self, event: QEvent | None) -> None:
        """Notice docking and closing. A closed dock unparents its widget, and sends no close."""
        super().changeEvent(event)
        if event is not None and event.type() == QEvent.Type.ParentChange:
            self.set_docked(self.parent() is not None)

    def showEvent(self, event: QShowEvent | None) -> None:
        """Start following the dock's visibility, because a tab at the back gets no hide event."""
        super().showEvent(event)
        dock = self.parent()
        while dock is not None and not isinstance(dock, QDockWidget):
            dock = dock.parent()
        if dock is not None and dock is not self._own_dock:
            self._own_dock = dock
            shorten_dock_title(dock)  # several tabs may share the dock's width
            dock.visibilityChanged.connect(self._dock_shown)
            self._is_dock_on_show = True
            self._update_on_show()

    def set_docked(self, is_docked: bool) -> None:
        """Note that it is in a new dock, or in none. A dock with several pages tells each."""
        self._own_dock = None
        if is_docked != self.is_docked:
            self.is_docked = is_docked
            self.docked_changed.emit(is_docked)

    def set_current_page(self, is_current: bool) -> None:
        """Note whether it is the page that a dock with several pages shows."""
        self._is_current_page = is_current
        self._update_on_show()

    def bring_to_front(self) -> None:
        """Bring this panel's page and tab to the front."""
        if not self._is_current_page:
            self.wanted.emit()
        if self._own_dock is not None and not self._is_dock_on_show:
            self._own_dock.show()
            self._own_dock.raise_()

    def _dock_shown(self, is_on_show: bool) -> None:
        if self.sender() is self._own_dock:  # and not one that it has left
            self._is_dock_on_show = is_on_show
            self._update_on_show()

    def _update_on_show(self) -> None:
        is_on_show = self._is_dock_on_show and self._is_current_page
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
