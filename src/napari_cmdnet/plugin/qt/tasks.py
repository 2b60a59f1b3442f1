"""Run work off the window's thread, or spread it over turns of the event loop.

napari's own workers swallow RuntimeError, which is how torch reports running out of memory, and
cannot stop a function.
"""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from qtpy.QtCore import QCoreApplication, QObject, Qt, QTimer, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.progress import Monitor

_BREATH_MS = 1


class Task(QObject):
    """Calls `work(task)` on a new thread, then `done(result)` or `failed(error)` on the window's.

    A cancelled task fails with `Cancelled`. Once `owner` is destroyed, the task is cancelled and
    nothing more is called.
    """

    running: ClassVar[set["Task"]] = set()
    _posted = Signal(object)

    def __init__(
        self,
        owner: QObject,
        work: Callable[["Task"], Any],
        done: Callable[[Any], object],
        failed: Callable[[Exception], object],
    ) -> None:
        super().__init__()
        self.share = 0.0
        """How much of the work is done."""
        self.monitor = Monitor(lambda share: setattr(self, "share", share))
        self._orphaned = False
        self._posted.connect(self._call, Qt.ConnectionType.QueuedConnection)
        owner.destroyed.connect(self._orphan)
        if application := QCoreApplication.instance():
            application.aboutToQuit.connect(self._orphan)
        Task.running.add(self)
        threading.Thread(target=self._run, args=(work, done, failed), name="cmdnet").start()

    def cancel(self) -> None:
        self.monitor.cancel.set()

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """From the work's thread: have the window's thread call `function`."""
        self._posted.emit(lambda: self._orphaned or function(*arguments))

    def _run(
        self,
        work: Callable[["Task"], Any],
        done: Callable[[Any], object],
        failed: Callable[[Exception], object],
    ) -> None:
        try:
            callback, outcome = done, work(self)
        except Exception as error:
            if not (isinstance(error, CmdnetError) or _is_out_of_memory(error)):
                logging.getLogger(__name__).exception("A background job failed")
            # Its traceback would keep the job's arrays alive.
            callback, outcome = failed, error.with_traceback(None)
        self._posted.emit(lambda: self._finish(callback, outcome))

    def _finish(self, callback: Callable[[Any], object], outcome: Any) -> None:
        Task.running.discard(self)
        self.deleteLater()
        if not self._orphaned:
            callback(outcome)

    def _call(self, function: Callable[[], object]) -> None:
        function()

    def _orphan(self, *_: object) -> None:
        self._orphaned = True
        self.cancel()


def describe(error: Exception) -> str:
    """A sentence for the user."""
    if isinstance(error, CmdnetError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    if _is_out_of_memory(error):
        return "Out of memory. Close other programs or layers, or work on a smaller region."
    return f"Unexpected {type(error).__name__}: {error}"


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, RuntimeError) and "torch" in sys.modules:
        from napari_cmdnet.inference.devices import is_out_of_memory

        return is_out_of_memory(error)
    return isinstance(error, MemoryError)


class Steps(QObject):
    idle_changed = Signal()

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._queue: deque[Iterator[object]] = deque()
        self.timer = QTimer(self)
        self.timer.timeout.connect(self._step)

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def add(self, steps: Iterator[object]) -> None:
        """It is advanced once for each turn, after all that was added before."""
        self._queue.append(steps)
        if not self.timer.isActive():
            self.timer.start(_BREATH_MS)
            self.idle_changed.emit()

    def call(self, function: Callable[[], object]) -> None:
        self.add(each() for each in [function])

    def _step(self) -> None:
        try:
            next(self._queue[0])
            self.timer.start(_BREATH_MS)  # from now, so that what is overdue goes first
        except StopIteration:  # also in the turn after one has raised
            self._queue.popleft()
            if not self._queue:
                self.timer.stop()
                self.idle_changed.emit()
