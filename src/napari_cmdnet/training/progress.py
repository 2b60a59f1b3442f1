"""How a caller follows and stops training. Nothing here imports torch."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from napari_cmdnet.core.progress import Monitor

DEFAULT_SECONDS = 45
MAX_SECONDS = 24 * 3600


class Progress(NamedTuple):
    step: int
    done: float
    """The share of the training budget that is spent."""
    loss: float | None
    """The mean since the last report."""
    score: float | None
    """On held-out data, if it was measured at this step."""


@dataclass
class TrainingMonitor(Monitor):
    """`cancel` abandons the run and saves nothing."""

    report: Callable[[Progress], None] = lambda progress: None
    """Told the points of the loss and validation curves, from the training thread."""
    stop: threading.Event = field(default_factory=threading.Event)
    """Ends training early. The best model so far is still compared and saved."""

    @classmethod
    def around(cls, monitor: Monitor | None) -> "TrainingMonitor":
        if isinstance(monitor, TrainingMonitor):
            return monitor
        return cls(monitor.progress, monitor.cancel) if monitor else cls()
