"""Controls that the widgets share."""

import re
from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

from qtpy.QtCore import QObject, Qt, QTimer
from qtpy.QtWidgets import (
    QComboBox,
    QDoubleSpinBox,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QSizePolicy,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from napari_cmdnet.images.pixel_size import LARGEST, SMALLEST

# No red ink is legible in both the dark and the light theme.
_ERROR_STYLE = "background: rgba(229, 83, 75, 50); border-left: 3px solid #e5534b; padding: 3px;"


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
            self.hide()

    def say(self, text: str, is_error: bool = False) -> None:
        self.setStyleSheet(_ERROR_STYLE if is_error else "")
        self.setText(text)
        self.setVisible(bool(text))


class Choice(QComboBox):
    """A combo box that long entries do not widen."""

    def __init__(self, *entries: str) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.addItems(entries)

    def wheelEvent(self, event: Any) -> None:
        event.ignore()  # scrolling the dock must not change what passes under the pointer

    def offer(self, entries: list[str], current: int) -> None:
        """Replace the entries without a signal."""
        self.blockSignals(True)
        self.clear()
        self.addItems(entries)
        self.setCurrentIndex(current)
        self.blockSignals(False)


class Number(QDoubleSpinBox):
    """A number whose decimals follow a point or a comma. Qt would read 0,5 as 5."""

    def __init__(
        self, low: float, high: float, step: float = 1, decimals: int = 0, suffix: str = ""
    ) -> None:
        super().__init__()
        self.setDecimals(decimals)
        self.setRange(low, high)
        self.setSingleStep(step)
        self.setSuffix(suffix)
        self.setKeyboardTracking(False)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def validate(self, text: str | None, position: int) -> Any:
        if text and self.decimals() and text != self.specialValueText():
            text = re.sub("[.,]", self.locale().decimalPoint(), text)
        return super().validate(text, position)

    def wheelEvent(self, event: Any) -> None:
        event.ignore()  # as in Choice


class Microns(Number):
    """A pixel size, or words that say what holds without one."""

    def __init__(self, without: str) -> None:
        super().__init__(0, LARGEST, 0.01, 4, " µm")
        self.setSpecialValueText(without)

    @property
    def pixel_size(self) -> float | None:
        return max(self.value(), SMALLEST) if self.value() else None

    def textFromValue(self, value: float) -> str:
        return f"{value:g}".replace(".", self.locale().decimalPoint())

    def focusInEvent(self, event: Any) -> None:
        """Typing replaces what is there, words included."""
        super().focusInEvent(event)
        QTimer.singleShot(0, self.selectAll)


class Fold(QWidget):
    """A heading that unfolds a form."""

    def __init__(self, title: str, is_open: bool = False) -> None:
        super().__init__()
        self._title = title
        self.heading = QToolButton()
        self.heading.setCheckable(True)
        self.heading.setStyleSheet("background: transparent; border: none; font-weight: bold;")
        self._body = QWidget()
        self.form = form(self._body)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
        layout.addWidget(self.heading)
        layout.addWidget(self._body)
        self.heading.toggled.connect(self._show)
        self.heading.setChecked(is_open)
        self._show(is_open)

    def _show(self, is_open: bool) -> None:
        self.heading.setText(f"{'▾' if is_open else '▸'} {self._title}")
        self._body.setVisible(is_open)


def form(parent: QWidget | None = None) -> QFormLayout:
    layout = QFormLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    return layout


def row(*widgets: QWidget, parent: QWidget | None = None) -> QHBoxLayout:
    layout = QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


class _Button(QPushButton):
    def __init__(self, text: str, action: Callable[[], object]) -> None:
        super().__init__(text)
        self._action = action  # not in the connection, where PySide would keep it alive for ever
        self.clicked.connect(self._act)

    def _act(self) -> None:
        self._action()


def button(text: str, action: Callable[[], object], tip: str = "") -> QPushButton:
    result = _Button(text, action)
    result.setToolTip(tip)
    return result


def main_button(text: str, action: Callable[[], object]) -> QPushButton:
    """It takes the focus, even on macOS, so that a number that is being typed counts."""
    result = button(text, action)
    result.setStyleSheet("font-weight: bold; padding: 7px;")
    result.pressed.connect(result.setFocus)
    return result


def listen(method: Any, *events: Any) -> None:
    """Have napari's events call a method of a QObject, for as long as that exists."""
    reference = WeakMethod(method)

    def stop(*_: object) -> None:
        for event in events if (alive := reference()) else ():
            event.disconnect(alive)

    method.__self__.destroyed.connect(stop)
    for event in events:
        event.connect(method)


def single_shot(owner: QObject, action: Callable[[], object]) -> QTimer:
    """Starting it again puts the action off."""
    timer = QTimer(owner)
    timer.setSingleShot(True)
    timer.timeout.connect(action)
    return timer
