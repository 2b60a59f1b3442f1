"""How a caller follows and stops training. Nothing here imports torch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from napari_cmdnet.core.progress import Monitor

DEFAULT_SECONDS = 45
MAX_SECONDS = 24 * 3600


class Progress(NamedTuple):
    """One point of the loss and validation curves."""

    step: int
    done: float
    """The share of the training budget that is spent."""
    loss: float | None
    """The mean since the last report."""
    score: float | None
    """Pixel Dice on held-out data, if it was measured at this step."""


@dataclass
class TrainingMonitor(Monitor):
    """A monitor that also follows the training curves, and can end training early.

    Setting `cancel` abandons the run and saves no model.
    """

    report: Callable[[Progress], None] = lambda progress: None
    """Told the points of the loss and validation curves, from the training thread."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Ends training early. The best model so far is still compared and saved."""

    @classmethod
    def from_monitor(cls, monitor: Monitor | None) -> "TrainingMonitor":
        """Return a training monitor as it is, or make one that passes on to a plain monitor."""
        if monitor is None:
            return cls()
        if isinstance(monitor, TrainingMonitor):
            return monitor
        return cls(progress=monitor.progress, cancel=monitor.cancel)

    def for_loop(self, start: float, share: float) -> "TrainingMonitor":
        """Return a monitor whose reports also advance `progress`, from `start` by `share`."""

        def report(progress: Progress) -> None:
            self.progress(start + share * progress.done)
            self.report(progress)

        return replace(self, report=report)
