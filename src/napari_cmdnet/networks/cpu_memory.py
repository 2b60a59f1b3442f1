"""Memory for large activations on the CPU, where first touching a page costs more than using it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.geometry import round_up

_ALIGNMENT = 64
_current_arena: ContextVar["Arena | None"] = ContextVar("arena", default=None)


class _Allocation(NamedTuple):
    """A range of an arena's bytes, which is taken for as long as its array lives."""

    start: int
    stop: int
    array: weakref.ref[NDArray[np.uint8]]


class Arena:
    """One block of `size` bytes that tensors reuse, layer after layer and tile after tile."""

    def __init__(self, size: int) -> None:
        self.memory = _allocate_aligned(size)
        self._allocations: list[_Allocation] = []  # in the order of their addresses

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make `empty` allocate from this arena, in the calling thread."""
        token = _current_arena.set(self)
        try:
            yield
        finally:
            _current_arena.reset(token)

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Return the first gap of `size` bytes, or new memory if no gap is that large.

        The gap is free again once the returned array is gone.
        """
        self._allocations = [taken for taken in self._allocations if taken.array() is not None]
        start = 0
        index = 0
        while index < len(self._allocations) and self._allocations[index].start < start + size:
            start = self._allocations[index].stop
            index += 1
        if start + size > len(self.memory):
            return _allocate_aligned(size)
        block = self.memory[start : start + size]
        stop = round_up(start + size, _ALIGNMENT)
        self._allocations.insert(index, _Allocation(start, stop, weakref.ref(block)))
        return block


def _allocate_aligned(size: int) -> NDArray[np.uint8]:
    """Allocate bytes from NumPy, which asks for huge pages and faults 512 times less than torch."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return memory[offset : offset + size]


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate an uninitialised channels-last tensor, in the current arena if there is one."""
    batch, channels, height, width = shape
    size = batch * channels * height * width * dtype.itemsize
    arena = _current_arena.get()
    memory = arena.allocate(size) if arena else _allocate_aligned(size)
    tensor = torch.from_numpy(memory).view(dtype)
    return tensor.view(batch, height, width, channels).permute(0, 3, 1, 2)
