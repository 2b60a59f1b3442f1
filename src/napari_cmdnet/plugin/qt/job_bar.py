"""Show a background job, and let the user stop it."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from qtpy.QtCore import QTimer, Signal
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import QProgressBar, QWidget

from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.qt.controls import Text, button, row, vbox
from napari_cmdnet.plugin.qt.panel import escape_markup, show_error
from napari_cmdnet.plugin.qt.tasks import Task, describe

T = TypeVar("T")

_MAX_NOTES = 40
_REFRESH_MS = 300
"""Each repaint composes the whole window anew, which without a GPU takes time from the job."""


class JobBar(QWidget):
    """A bar that runs one job at a time, with progress, time left, Cancel, and the outcome.

    It always keeps room for `message_lines` lines of text, so that what is under it stays there.
    """

    busy_changed = Signal(bool)

    def __init__(self, message_lines: int = 0) -> None:
        super().__init__()
        self.task: Task | None = None
        self._message_lines = message_lines
        self.message = Text()
        self.progress = QProgressBar()
        self.cancel_button = button("Cancel", self.cancel)
        self._controls = QWidget()
        row(self.progress, self.cancel_button, parent=self._controls)
        self._controls.hide()
        layout = vbox(self._controls, self.message, parent=self)
        if message_lines:
            layout.setSpacing(2)
            layout.addStretch()
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._show_progress)
        self._start_time = 0.0
        self._queue: deque[Callable[[], None]] = deque()
        self._first_progress: tuple[float, float] | None = None
        """The time and the share done when progress was first seen, to estimate the speed."""

    @property
    def is_busy(self) -> bool:
        """Whether a job is running."""
        return self.task is not None

    def start(
        self,
        title: str,
        work: Callable[[Task], T],
        done: Callable[[T], object],
        failed: Callable[[Exception], object] = lambda error: None,
    ) -> None:
        """Run a job in the background. Do nothing if another is running.

        Args:
            title: The message to show while it runs.
            work: Called on a new thread.
            done: Called on the window's thread with what `work` returned.
            failed: Called on the window's thread with what `work` raised, once that is shown.
        """
        if self.is_busy:
            return

        def succeed(result: T) -> None:
            self._end("")
            done(result)
            self._start_next()

        def fail(error: Exception) -> None:
            is_error = not isinstance(error, Cancelled)
            self._end(describe(error), is_error)
            failed(error)
            if self._queue and is_error:
                show_error(describe(error))  # the next job's title takes its place in the bar
            self._start_next()

        self.message.show_message(title)
        self.message.setToolTip("")
        self._start_time = time.monotonic()
        self._first_progress = None
        self.progress.setValue(0)
        self.progress.setFormat("")
        self._controls.show()
        self._timer.start(_REFRESH_MS)
        self.task = Task(self, work, succeed, fail)
        self.busy_changed.emit(True)

    def enqueue(self, title: str, work: Callable[[Task], T], done: Callable[[T], object]) -> None:
        """Start a job now or after the others. A file that was asked for must not be dropped."""
        self._queue.append(partial(self.start, title, work, done))
        self._start_next()

    def show_notes(self, sentences: list[str]) -> None:
        """Show the first of some sentences, and all of them in the tooltip."""
        first, *others = sentences or [""]
        more = f" Point here for {format_count(len(others), 'more notes')}." if others else ""
        self.message.show_message(first + more)
        self.message.setToolTip(escape_markup("\n".join(sentences[:_MAX_NOTES])) if others else "")

    def forget(self) -> None:
        """Clear the last job's message, when what it was about is no longer displayed."""
        if not self.is_busy:
            self.message.show_message("")

    def add_advice(self, advice: str) -> None:
        """Add to an error message what the user can do about it in the window."""
        self.message.show_message(f"{self.message.text()} {advice}", is_error=True)

    def cancel(self) -> None:
        """Ask the running job, if there is one, to stop."""
        if self.task:
            self.task.cancel()

    def showEvent(self, event: QShowEvent | None) -> None:
        """Reserve the room. napari's theme sets the font only once this is in the window."""
        super().showEvent(event)
        if self._message_lines and not self.minimumHeight():
            self.setMinimumHeight(self.message.height_of(self._message_lines))

    def _start_next(self) -> None:
        if self._queue and not self.is_busy:
            start = self._queue.popleft()
            start()

    def _end(self, message: str, is_error: bool = False) -> None:
        self.task = None
        self._timer.stop()
        self._controls.hide()
        self.message.show_message(message, is_error)
        self.busy_changed.emit(False)

    def _show_progress(self) -> None:
        now = time.monotonic()
        share = self.task.share if self.task else 0
        if not share:  # show the time that has passed, as a sign of life
            elapsed = now - self._start_time
            self.progress.setFormat(_format_duration(elapsed) if elapsed >= 1 else "")
            return
        if self._first_progress is None:
            self._first_progress = now, share
        first_time, first_share = self._first_progress
        left = 0.0
        if share > first_share:
            left = (now - first_time) * (1 - share) / (share - first_share)
        self.progress.setFormat(f"%p%, {_format_duration(left)} left" if left >= 1 else "%p%")
        self.progress.setValue(int(100 * share))  # last, because it repaints at once


def _format_duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
