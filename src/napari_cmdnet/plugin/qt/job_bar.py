"""Show a background job, and let the user stop it."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from qtpy.QtCore import QTimer, Signal
from qtpy.QtWidgets import QProgressBar, QVBoxLayout, QWidget

from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.plugin.qt.controls import Text, button, row
from napari_cmdnet.plugin.qt.panel import show_error
from napari_cmdnet.plugin.qt.tasks import Task, describe

_REFRESH_MS = 300
"""Each repaint composes the whole window anew, which without a GPU takes time from the job."""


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
        self._began = 0.0
        self._queue: deque[Callable[[], None]] = deque()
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
            self._start_next()

        def fail(error: Exception) -> None:
            self._end(describe(error), not isinstance(error, Cancelled))
            failed(error)
            if self._queue and not isinstance(error, Cancelled):
                show_error(describe(error))  # the next job's title takes its place
            self._start_next()

        self.message.say(title)
        self._began, self._first_progress = time.monotonic(), None
        self.progress.setValue(0)
        self.progress.setFormat("")
        self._controls.show()
        self._timer.start(_REFRESH_MS)
        self.task = Task(self, work, succeed, fail)
        self.busy_changed.emit(True)

    def enqueue(
        self, title: str, work: Callable[[Task], Any], done: Callable[[Any], object]
    ) -> None:
        """Start a job now or after the others. A file that was asked for must not be dropped."""
        self._queue.append(partial(self.start, title, work, done))
        self._start_next()

    def forget(self) -> None:
        """Clear the last job's message, when what it was about is no longer on show."""
        if not self.is_busy:
            self.message.say("")

    def advise(self, advice: str) -> None:
        """After a failure: what to do about it in the window."""
        self.message.say(f"{self.message.text()} {advice}", is_error=True)

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()

    def _start_next(self) -> None:
        if self._queue and not self.is_busy:
            self._queue.popleft()()

    def _end(self, message: str, is_error: bool = False) -> None:
        self.task = None
        self._timer.stop()
        self._controls.hide()
        self.message.say(message, is_error)
        self.busy_changed.emit(False)

    def _show_progress(self) -> None:
        now, share = time.monotonic(), self.task.share if self.task else 0
        if not share:  # the time that has passed, as a sign of life
            self.progress.setFormat(_in_words(now - self._began) * (now >= self._began + 1))
            return
        self._first_progress = began, first = self._first_progress or (now, share)
        left = (now - began) * (1 - share) / (share - first) if share > first else 0
        self.progress.setFormat(f"%p%, {_in_words(left)} left" if left >= 1 else "%p%")
        self.progress.setValue(int(100 * share))  # last, because it repaints at once


def _in_words(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
