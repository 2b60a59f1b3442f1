"""Controls, layouts and timers that the widgets share."""

import re
from collections.abc import Callable
from functools import partial
from types import MethodType
from weakref import WeakMethod, ref

from napari.utils.events import EventEmitter
from qtpy.QtCore import QObject, Qt, QTimer
from qtpy.QtGui import QFocusEvent, QShowEvent, QValidator, QWheelEvent
from qtpy.QtWidgets import (
    QAction,
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QMenu,
    QPushButton,
    QSizePolicy,
    QToolButton,
    QVBoxLayout,
    QWidget,
)
from superqt.utils import signals_blocked

from napari_cmdnet.images.pixel_size import MAX_PIXEL_SIZE, MIN_PIXEL_SIZE, PixelSize

# A tinted background, because no red text is legible in both the dark and the light theme.
_ERROR_STYLE = "background: rgba(229, 83, 75, 50); border-left: 3px solid #e5534b; padding: 3px;"
# napari gives a disabled button a border, which must not make it higher.
_MAIN_STYLE = (
    "QPushButton { font-weight: bold; padding: 7px } QPushButton:disabled { padding: 6px }"
)
_PRESET_WIDTH = 40

MAGNIFICATIONS = {"10×": 1.0, "20×": 0.5, "40×": 0.25}
"""Typical pixel sizes in µm, by the scanner's magnification."""


class Text(QLabel):
    """Wrapped text that is never read as markup, and takes no room while it is empty."""

    def __init__(self, text: str = "") -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setWordWrap(True)
        self.setMinimumWidth(1)  # so that a long path cannot widen the dock
        self.setText(text)
        if not text:
            self._show_if(False)

    def show_message(self, text: str, is_error: bool = False) -> None:
        """Show a message, in red if it is an error. An empty one hides the label."""
        style = _ERROR_STYLE if is_error else ""
        if style != self.styleSheet():  # setting it makes Qt style the label anew, which is slow
            self.setStyleSheet(style)
        self.setText(text)
        self._show_if(bool(text))

    def height_of(self, lines: int) -> int:
        """Return the height that so many lines take in the present theme, also as an error."""
        sample = Text("\n".join("x" * lines))
        sample.setParent(self)
        sample.setAlignment(self.alignment())  # at the top, Qt adds an indent
        heights = []
        for style in ("", _ERROR_STYLE):
            sample.setStyleSheet(style)
            sample.ensurePolished()
            heights.append(sample.sizeHint().height())
        sample.setParent(None)
        return max(heights)

    def _show_if(self, has_text: bool) -> None:
        self.setVisible(has_text)


class Hint(Text):
    """Text that keeps room for some lines even while empty, so that nothing under it moves."""

    def __init__(self, lines: int = 2, text: str = "") -> None:
        self._lines = lines
        super().__init__(text)
        self.setAlignment(Qt.AlignmentFlag.AlignTop)

    def _show_if(self, has_text: bool) -> None:
        """Stay, with or without text."""

    def showEvent(self, event: QShowEvent | None) -> None:
        """Reserve the room. napari's theme sets the font only once this is in the window."""
        super().showEvent(event)
        if not self.minimumHeight():
            self.setMinimumHeight(self.height_of(self._lines))


class Choice(QComboBox):
    """A combo box that long entries do not widen."""

    def __init__(self, *entries: str) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.addItems(entries)

    def wheelEvent(self, event: QWheelEvent | None) -> None:
        """Ignore the wheel, so that scrolling the dock does not change the choice."""
        if event is not None:
            event.ignore()

    def set_entries(self, entries: list[str], current: int) -> None:
        """Replace the entries and select the one at index `current`, without a signal."""
        with signals_blocked(self):
            self.clear()
            self.addItems(entries)
            self.setCurrentIndex(current)


class Number(QDoubleSpinBox):
    """A spin box whose decimals may follow a point or a comma. Qt would read 0,5 as 5."""

    def __init__(
        self,
        low: float = 0,
        high: float = 100,
        step: float = 1,
        decimals: int = 0,
        suffix: str = "",
        parent: QWidget | None = None,
    ) -> None:
        super().__init__(parent)
        self.setDecimals(decimals)
        self.setRange(low, high)
        self.setSingleStep(step)
        self.setSuffix(suffix)
        self.setKeyboardTracking(False)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def validate(self, text: str | None, position: int) -> tuple[QValidator.State, str, int]:
        """Turn a point or a comma into the locale's decimal separator before Qt checks it."""
        if text and self.decimals() and text != self.specialValueText():
            text = re.sub("[.,]", self.locale().decimalPoint(), text)
        return super().validate(text, position)

    def wheelEvent(self, event: QWheelEvent | None) -> None:
        """Ignore the wheel, so that scrolling the dock does not change the number."""
        if event is not None:
            event.ignore()


class Microns(Number):
    """A spin box for a pixel size, which shows `placeholder` while none is entered."""

    def __init__(self, placeholder: str) -> None:
        super().__init__(0, MAX_PIXEL_SIZE, step=0.01, decimals=4, suffix=" µm")
        self.setSpecialValueText(placeholder)

    @property
    def pixel_size(self) -> float | None:
        """The size in µm, or None if none is entered."""
        return max(self.value(), MIN_PIXEL_SIZE) if self.value() else None

    def show_size(self, size: PixelSize | None) -> None:
        """Show a pixel's width, or that it is unknown, without a signal."""
        with signals_blocked(self):
            self.setValue(size[1] if size else 0)

    def textFromValue(self, value: float) -> str:
        """Write the size without trailing zeros."""
        return f"{value:g}".replace(".", self.locale().decimalPoint())

    def focusInEvent(self, event: QFocusEvent | None) -> None:
        """Select all the text, so that typing replaces the placeholder too."""
        super().focusInEvent(event)
        QTimer.singleShot(0, self.selectAll)


class Fold(QWidget):
    """A collapsible section: a heading that shows or hides `form`.

    superqt's QCollapsible only shrinks its content to no height. Tab would still reach the
    controls, and they would get the show event on which a device picker imports torch.
    """

    def __init__(self, title: str, is_open: bool = False) -> None:
        super().__init__()
        self._title = title
        self.heading = QToolButton()
        self.heading.setCheckable(True)
        self.heading.setStyleSheet("background: transparent; border: none; font-weight: bold;")
        self._body = QWidget()
        self.form = form(self._body)
        vbox(self.heading, self._body, parent=self).setSpacing(2)
        self.heading.toggled.connect(self._show)
        self.heading.setChecked(is_open)
        self._show(is_open)

    def _show(self, is_open: bool) -> None:
        arrow = "▾" if is_open else "▸"
        self.heading.setText(f"{arrow} {self._title}")
        self._body.setVisible(is_open)


def form(parent: QWidget | None = None) -> QFormLayout:
    """Return an empty form without margins, whose fields take the full width."""
    layout = QFormLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    return layout


def row(*widgets: QWidget, parent: QWidget | None = None) -> QHBoxLayout:
    """Lay widgets out side by side, without margins."""
    layout = QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def vbox(*parts: QWidget | QHBoxLayout, parent: QWidget) -> QVBoxLayout:
    """Lay widgets and rows out from top to bottom in `parent`, without margins."""
    layout = QVBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    for part in parts:
        if isinstance(part, QWidget):
            layout.addWidget(part)
        else:
            layout.addLayout(part)
    return layout


class _Button(QPushButton):
    def __init__(self, text: str, action: Callable[[], object]) -> None:
        super().__init__(text)
        self._action = action  # not in the connection, where PySide would keep it alive for ever
        self.clicked.connect(self._act)

    def _act(self) -> None:
        self._action()


def button(text: str, action: Callable[[], object], tip: str = "") -> QPushButton:
    """Return a button that calls `action` without arguments, and has `tip` as its tooltip."""
    result = _Button(text, action)
    result.setToolTip(tip)
    return result


def main_button(text: str, action: Callable[[], object]) -> QPushButton:
    """Return the large button that starts a widget's main job.

    It takes the focus, even on macOS, so that a number that is being typed counts.
    """
    result = button(text, action)
    result.setStyleSheet(_MAIN_STYLE)
    result.pressed.connect(result.setFocus)
    return result


def magnification_buttons(choose: Callable[[float], object]) -> dict[str, QPushButton]:
    """Return a button for each of `MAGNIFICATIONS`, which calls `choose` with its size in µm."""
    buttons = {}
    for name, size in MAGNIFICATIONS.items():
        tip = f"Typically {size} µm, but scanners differ"
        buttons[name] = button(name, partial(choose, size), tip)
        buttons[name].setFixedWidth(_PRESET_WIDTH)
    return buttons


def add_action(menu: QMenu, text: str, action: Callable[[], object]) -> QAction:
    """Add an entry to a menu that calls `action` without arguments. Its text is shown as it is."""
    entry = QAction(text.replace("&", "&&"), menu)
    entry.triggered.connect(lambda *_: action())
    menu.addAction(entry)
    return entry


def on_destroyed(owner: QObject, action: Callable[[], object]) -> None:
    """Call `action` when Qt destroys `owner`, unless the garbage collector is freeing both."""
    owner.destroyed.connect(_CollectableSlot(action))


class _CollectableSlot:
    """A slot that does nothing once the garbage collector has begun to take it apart.

    Qt still emits `destroyed` at that point, and calling a half-freed function ends the process.
    The collector clears weak references first, so one to this object tells.
    """

    _itself: "ref[_CollectableSlot] | None" = None

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action
        self._itself = ref(self)

    def __call__(self, *_: object) -> None:
        if self._itself is not None and self._itself() is not None:
            self._action()


def listen(method: Callable[..., object], *events: EventEmitter) -> None:
    """Connect napari's events to a method of a QObject, until that object is destroyed."""
    assert isinstance(method, MethodType)
    assert isinstance(method.__self__, QObject)
    reference = WeakMethod(method)

    def disconnect() -> None:
        if alive := reference():
            for event in events:
                event.disconnect(alive)

    on_destroyed(method.__self__, disconnect)
    for event in events:
        event.connect(method)


def single_shot(owner: QObject, action: Callable[[], object]) -> QTimer:
    """Return a stopped timer that calls `action` once. Starting it again postpones the call."""
    timer = QTimer(owner)
    timer.setSingleShot(True)
    timer.timeout.connect(action)
    return timer
