"""Controls that the widgets share."""

import time
from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QEvent, QSize, Qt, QTimer, Signal
from qtpy.QtWidgets import (
    QComboBox,
    QDockWidget,
    QFormLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QProgressBar,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from napari_cmdnet.errors import Cancelled
from napari_cmdnet.plugin.tasks import Task, describe

_DOCK_WIDTH = 300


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
        self.setMinimumWidth(_DOCK_WIDTH)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.setWidget(content := QWidget())
        outer = QVBoxLayout(content)
        outer.setContentsMargins(6, 6, 6, 6)
        self.column = QVBoxLayout()
        outer.addLayout(self.column)
        outer.addStretch()

    def sizeHint(self) -> QSize:
        return QSize(_DOCK_WIDTH + 10, 2000)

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
        self.setStyleSheet("color: #e5534b;" if is_error else "")
        self.setText(text)
        self.setVisible(bool(text))


class Choice(QComboBox):
    """A combo box that long entries do not widen."""

    def __init__(self, *entries: str) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(6)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.addItems(entries)

    def offer(self, entries: list[str], current: int) -> None:
        """Replace the entries without a signal."""
        self.blockSignals(True)
        self.clear()
        self.addItems(entries)
        self.setCurrentIndex(current)
        self.blockSignals(False)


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


def row(*widgets: QWidget, parent: QWidget | None = None) -> QLayout:
    layout = QHBoxLayout(parent)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return layout


def button(text: str, action: Callable[[], object], tip: str = "") -> QPushButton:
    result = QPushButton(text)
    result.setToolTip(tip)
    result.clicked.connect(lambda: action())
    return result


class JobBar(QWidget):
    """Runs one job at a time, with progress, time left, Cancel, and the outcome in words."""

    busy_changed = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self.task: Task | None = None
        self.message = Text()
        self.progress = QProgressBar()
        self.cancel_button = button("Cancel", self.cancel)
        self._controls = QWidget()
        row(self.progress, self.cancel_button, parent=self._controls)
        self._controls.hide()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self._controls)
        layout.addWidget(self.message)
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._show_progress)
        self._first_progress: tuple[float, float] | None = None

    @property
    def is_busy(self) -> bool:
        return self.task is not None

    def start(
        self,
        title: str,
        work: Callable[[Task], Any],
        done: Callable[[Any], object],
        failed: Callable[[Exception], object] = lambda error: None,
    ) -> None:
        """Does nothing while another job runs. A failure is shown before `failed` is called."""
        if self.is_busy:
            return

        def succeed(result: Any) -> None:
            self._end("")
            done(result)

        def fail(error: Exception) -> None:
            self._end(describe(error), not isinstance(error, Cancelled))
            failed(error)

        self.message.say(title)
        self._first_progress = None
        self.progress.setRange(0, 0)
        self._controls.show()
        self._timer.start(100)
        self.task = Task(self, work, succeed, fail)
        self.busy_changed.emit(True)

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    def _end(self, message: str, is_error: bool = False) -> None:
        self.task = None
        self._timer.stop()
        self._controls.hide()
        self.message.say(message, is_error)
        self.busy_changed.emit(False)

    def _show_progress(self) -> None:
        if not self.task or not (share := self.task.share):
            return
        self._first_progress = began, first = self._first_progress or (time.monotonic(), share)
        self.progress.setRange(0, 1000)
        self.progress.setValue(int(1000 * share))
        left = (time.monotonic() - began) * (1 - share) / (share - first) if share > first else 0
        words = f"{left / 60:.0f} min" if left > 90 else f"{left:.0f} s"
        self.progress.setFormat(f"%p%, {words} left" if left >= 1 else "%p%")
