"""Pooling and enlarging for inference on the CPU, where torch's own are bound by memory traffic.

Tensors are channels-last, in float32 or in bfloat16, which numba sees as its uint16 bits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import njit, types
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.progress import in_bands
from napari_cmdnet.networks.cpu_memory import empty

# Below this, waking a second thread costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 20


def accepts(x: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.bfloat16)
        and torch.is_inference_mode_enabled()
    )


def max_pool(x: Tensor, size: int, stride: int, padding: int) -> Tensor:
    height, width = ((side + 2 * padding - size) // stride + 1 for side in x.shape[2:])
    pooled = empty((*x.shape[:2], height, width), x.dtype)
    _run(_max_pool, x, pooled, size, stride, padding)
    return pooled


def enlarge(x: Tensor, factor: int, total: Tensor | None, multiply: bool) -> Tensor:
    """Enlarge `x` bilinearly; add it to `total`, or multiply `total` by it, in place."""
    operation = _WRITE if total is None else _MULTIPLY if multiply else _ADD
    if total is None:
        total = empty((*x.shape[:2], x.shape[2] * factor, x.shape[3] * factor), x.dtype)
    total = total.contiguous(memory_format=torch.channels_last)
    _run(_enlarge, x, total, factor, operation)
    return total


def _run(kernel: Callable[..., None], x: Tensor, y: Tensor, *settings: int) -> None:
    threads = min(torch.get_num_threads(), 1 + max(x.numel(), y.numel()) // _ELEMENTS_PER_THREAD)
    for source, target in zip(_rows(x), _rows(y), strict=True):
        in_bands(partial(kernel, source, target, x.shape[1], *settings), len(target), threads)


def _rows(x: Tensor) -> NDArray[Any]:
    x = x.permute(0, 2, 3, 1).contiguous().flatten(2)
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def _widen(value: Any) -> Any:
    """An element as float32."""


def _narrow(value: Any, like: Any) -> Any:
    """A float32 as an element of the array `like`, rounded to nearest."""


@overload(_widen, strict=False)
def _widen_kernel(value: Any) -> Callable[..., Any]:
    if value == types.uint16:
        return lambda value: np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)
    return lambda value: value


@overload(_narrow, strict=False)
def _narrow_kernel(value: Any, like: Any) -> Callable[..., Any]:
    if like.dtype == types.uint16:
        return lambda value, like: np.uint16(
            np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)
        )
    return lambda value, like: value


_WRITE, _ADD, _MULTIPLY = range(3)


@njit(nogil=True, cache=True)
def _max_pool(
    x: NDArray[Any],
    y: NDArray[Any],
    channels: int,
    size: int,
    stride: int,
    padding: int,
    start: int,
    stop: int,
) -> None:
    columns = np.empty(x.shape[1] + 2 * padding * channels, np.float32)
    inside = columns[padding * channels :][: x.shape[1]]
    peak = np.empty(channels, np.float32)
    for row in range(start, stop):
        columns[:] = -np.inf
        top = row * stride - padding
        for source in x[max(top, 0) : top + size]:
            for i in range(len(source)):
                value = _widen(source[i])
                inside[i] = value if value > inside[i] else inside[i]
        for column in range(y.shape[1] // channels):
            peak[:] = -np.inf
            for offset in range(size):
                cell = columns[(column * stride + offset) * channels :]
                for c in range(channels):
                    peak[c] = cell[c] if cell[c] > peak[c] else peak[c]
            target = y[row, column * channels :]
            for c in range(channels):
                target[c] = _narrow(peak[c], y)


@njit(nogil=True, cache=True, inline="always")
def _between(position: int, factor: int, length: int) -> tuple[int, int, np.float32]:
    """The two coarse pixels around a fine one, and the share of the second."""
    centre = max((position + 0.5) / factor - 0.5, 0.0)
    first = int(centre)
    return first, min(first + 1, length - 1), np.float32(centre - first)


@njit(nogil=True, cache=True, fastmath={"contract"})
def _enlarge_row(x: NDArray[Any], y: NDArray[np.float32], channels: int, factor: int) -> None:
    for column in range(len(y) // channels):
        first, second, share = _between(column, factor, len(x) // channels)
        left, right, target = x[first * channels :], x[second * channels :], y[column * channels :]
        for c in range(channels):
            target[c] = _widen(left[c]) + share * (_widen(right[c]) - _widen(left[c]))


@njit(nogil=True, cache=True, fastmath={"contract"})
def _enlarge(
    x: NDArray[Any],
    y: NDArray[Any],
    channels: int,
    factor: int,
    operation: int,
    start: int,
    stop: int,
) -> None:
    wide = np.empty((2, y.shape[1]), np.float32)
    held = np.full(2, -1)
    for row in range(start, stop):
        first, second, share = _between(row, factor, len(x))
        for needed in (first, second):
            if held[needed % 2] != needed:
                _enlarge_row(x[needed], wide[needed % 2], channels, factor)
                held[needed % 2] = needed
        above, below, target = wide[first % 2], wide[second % 2], y[row]
        for i in range(len(target)):
            value = above[i] + share * (below[i] - above[i])
            if operation == _ADD:
                value += _widen(target[i])
            elif operation == _MULTIPLY:
                value *= _widen(target[i])
            target[i] = _narrow(value, y)
