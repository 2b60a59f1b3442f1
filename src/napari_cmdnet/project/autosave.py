"""Write to the project off the caller's thread, and keep trying when the disk fails."""

import atexit
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import ClassVar

RETRY_SECONDS = 1.0
PATIENCE_SECONDS = 120.0
# The window draws an edit before saving competes with it for the interpreter.
_HEAD_START_SECONDS = 0.08
# Starting a thread costs an edit several milliseconds, so one stays for the next.
_LINGER_SECONDS = 60.0


class Saver:
    """Does jobs in order. One that fails stays first in line, so each must bear repeating."""

    _busy: ClassVar[set["Saver"]] = set()

    def __init__(self, report: Callable[[], None]) -> None:
        """`report` is called, from any thread, when `error` changes or all is saved."""
        self.error: str | None = None
        self._report = report
        self._jobs: deque[Callable[[], None]] = deque()
        self._condition = threading.Condition()
        self._failures = self._waiters = 0
        self._has_thread = self._is_abandoned = False

    @property
    def is_idle(self) -> bool:
        return self not in self._busy

    def add(self, job: Callable[[], None]) -> None:
        with self._condition:
            self._jobs.append(job)
            self._is_abandoned = False
            if self.is_idle:
                self._busy.add(self)
                self._condition.notify_all()
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._work, name="cmdnet-saver", daemon=True).start()

    def flush(self) -> bool:
        """Wait until all is saved, or a fresh try has failed."""
        with self._condition:
            failures = self._failures
            self._waiters += 1
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: self.is_idle or self._failures > failures, PATIENCE_SECONDS
            )
            self._waiters -= 1
            return self.is_idle

    def abandon(self) -> None:
        """Drop what is waiting, and wait for the job in hand."""
        with self._condition:
            self._jobs.clear()
            self._is_abandoned = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: self.is_idle)
            self.error = None

    def _work(self) -> None:
        while self._await_jobs():
            self._do_jobs()

    def _await_jobs(self) -> bool:
        with self._condition:
            wait_for = self._condition.wait_for
            wait_for(lambda: not self.is_idle or self._is_abandoned, _LINGER_SECONDS)
            self._has_thread = not self.is_idle
            if self._has_thread:
                wait_for(lambda: self._waiters or self._is_abandoned, _HEAD_START_SECONDS)
            return self._has_thread

    def _do_jobs(self) -> None:
        while job := self._next():
            try:
                job()
            except Exception as error:  # whatever went wrong, the user must hear of it
                self._set_error(str(error) or type(error).__name__)
                with self._condition:
                    self._failures += 1
                    self._condition.notify_all()
                    if self._jobs:
                        self._condition.wait(RETRY_SECONDS)
            else:
                with self._condition:
                    if self._jobs:
                        self._jobs.popleft()
                self._set_error(None)
        self._report()

    def _next(self) -> Callable[[], None] | None:
        with self._condition:
            if self._jobs:
                return self._jobs[0]
            self._busy.discard(self)
            self._condition.notify_all()
            return None

    def _set_error(self, error: str | None) -> None:
        if error != self.error:
            self.error = error
            self._report()


def wait_for_saves() -> list[str]:
    """Let everything that this process has to save reach the disk. Returns why some could not."""
    busy = Saver._busy.copy()
    return [saver.error or "The disk does not answer." for saver in busy if not saver.flush()]


@atexit.register
def _save_before_leaving() -> None:
    for reason in wait_for_saves():
        print(f"napari-cmdnet: some corrections are not saved. {reason}", file=sys.stderr)
