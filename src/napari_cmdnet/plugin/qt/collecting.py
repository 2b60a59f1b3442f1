"""Free the last image's memory quickly, and for good, when a study steps to the next.

napari collects garbage whenever it removes layers. With torch, numba and pandas loaded, that takes
as long as all the rest of the step, and nearly all that it looks at belongs to those modules.
"""

import ctypes
import gc
import platform
import sys

from qtpy.QtCore import QEvent, QObject

_MANY_MODULES = 100


def return_free_memory() -> None:
    """Have glibc give back what is free. It keeps a heap for each thread, and each would grow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class CollectionShortener(QObject):
    """It has the collector pass over what is long-lived, until `window` closes or it is told."""

    def __init__(self, window: QObject | None, parent: QObject) -> None:
        super().__init__(parent)
        self._module_count = 0
        """How many modules were loaded when the objects were last set aside, if they are."""
        if window:
            window.installEventFilter(self)

    def set_aside_if_due(self) -> None:
        """Collect once in full and set aside what survives, if much was imported since last time.

        What is set aside is freed only by the next such round. Of layers, that is one image's.
        """
        if len(sys.modules) > self._module_count + _MANY_MODULES:
            self.stop()
            gc.collect()
            gc.freeze()
            self._module_count = len(sys.modules)

    def stop(self) -> None:
        """Let the collector look at everything again."""
        if self._module_count:
            self._module_count = 0
            gc.unfreeze()

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        """Stop when the window closes, or it could never be freed."""
        if event is not None and event.type() == QEvent.Type.Close:
            self.stop()
        return False
