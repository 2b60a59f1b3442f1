"""Spread a kernel that releases the GIL over the cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise


def core_count() -> int:
    """The cores that this process may use, which a cluster job limits."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits the object but not its threads."""
    return ThreadPoolExecutor(core_count(), thread_name_prefix="cmdnet-band")


def in_bands(work: Callable[[int, int], object], count: int, threads: int | None = None) -> None:
    """Call `work(start, stop)` on equal slices of `range(count)` at once, and wait for all."""
    bands = max(1, min(threads or core_count(), count))
    first, *others = pairwise(count * band // bands for band in range(bands + 1))
    futures = [_pool(os.getpid()).submit(work, *band) for band in others]
    try:
        work(*first)
    finally:
        wait(futures)
    for future in futures:
        future.result()
