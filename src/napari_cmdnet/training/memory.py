"""Keep glibc from handing each step's memory back to the system, only to fault it in again.

That costs a quarter of a training step on the CPU.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# The most that glibc raises the thresholds to by itself, and its usual padding.
_MMAP_BYTES, _TRIM_BYTES, _PAD_BYTES = 32 << 20, 64 << 20, 128 << 10


@contextmanager
def reusing_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    libc.mallopt(_M_TOP_PAD, 64 << 20)  # or a worker thread's emptied heaps are unmapped
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        libc.mallopt(_M_TOP_PAD, _PAD_BYTES)
        libc.malloc_trim(0)
