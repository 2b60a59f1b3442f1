"""How a caller follows, steers and stops a run."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from napari_cmdnet.errors import Cancelled


@dataclass
class Monitor:
    progress: Callable[[float], None] = lambda share: None
    """Told the share of the work that is done, from any thread."""
    cancel: threading.Event = field(default_factory=threading.Event)
    focus: tuple[float, float] | None = None
    """Tiles nearest to this row and column of the image go first. It may change during a run."""

    def check(self) -> None:
        if self.cancel.is_set():
            raise Cancelled

    def part(self, start: float, share: float) -> "Monitor":
        """For a step that begins at `start` of the work and is `share` of it."""
        return Monitor(lambda done: self.progress(start + done * share), self.cancel, self.focus)
