"""Spread work on the window's thread over turns of its event loop, so that it never stalls."""

from collections import deque
from collections.abc import Callable, Iterator

from qtpy.QtCore import QObject, QTimer, Signal

_BREATH_MS = 1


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
