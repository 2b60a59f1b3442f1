"""Memory during training: reuse it, and say so when it runs short."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from napari_cmdnet.core.errors import TrainingError

# The parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

# The most that glibc raises the thresholds to by itself, and its usual padding.
_MMAP_BYTES = 32 << 20
_TRIM_BYTES = 64 << 20
_PAD_BYTES = 128 << 10


@contextmanager
def explain_out_of_memory(advice: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into a `TrainingError` that gives `advice`."""
    from napari_cmdnet.inference.devices import is_out_of_memory

    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise TrainingError(
            f"Out of memory while training, and no model was saved. {advice}"
        ) from None


def require_memory(size: float) -> None:
    """Raise `MemoryError` if the computer has fewer than `size` bytes of memory in all.

    A system that runs out kills the process, where a GPU raises an error.
    """
    if size > psutil.virtual_memory().total:
        raise MemoryError


@contextmanager
def reuse_freed_memory() -> Iterator[None]:
    """Keep glibc from handing each step's memory back to the system, only to fault it in again.

    That costs a quarter of a training step on the CPU.
    """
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
