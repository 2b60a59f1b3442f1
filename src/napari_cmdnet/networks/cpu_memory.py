"""Memory for large activations on the CPU, where first touching a page costs more than using it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.geometry import round_up

_ALIGNMENT = 64
_current: ContextVar["Arena | None"] = ContextVar("arena", default=None)


class Arena:
    """One block that tensors take turns in, layer after layer and tile after tile."""

    def __init__(self, size: int) -> None:
        self.memory = _aligned(size)
        self._taken: list[tuple[int, int, weakref.ref[NDArray[np.uint8]]]] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def take(self, size: int) -> NDArray[np.uint8]:
        """The first gap that fits. It is free again once the returned array is gone."""
        self._taken = [entry for entry in self._taken if entry[2]() is not None]
        start = place = 0
        while place < len(self._taken) and self._taken[place][0] < start + size:
            start, place = self._taken[place][1], place + 1
        if start + size > len(self.memory):
            return _aligned(size)
        block = self.memory[start : start + size]
        self._taken.insert(place, (start, round_up(start + size, _ALIGNMENT), weakref.ref(block)))
        return block


def _aligned(size: int) -> NDArray[np.uint8]:
    """From NumPy, which asks for huge pages and so faults 512 times less than torch."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A channels-last tensor, in the current arena if there is one."""
    batch, channels, height, width = shape
    size, arena = batch * channels * height * width * dtype.itemsize, _current.get()
    tensor = torch.from_numpy(arena.take(size) if arena else _aligned(size)).view(dtype)
    return tensor.view(batch, height, width, channels).permute(0, 3, 1, 2)
