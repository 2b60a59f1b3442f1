"""Pooling and upsampling for inference on the CPU, where torch's own are bound by memory traffic.

Tensors are channels-last, in float32 or in bfloat16, which numba sees as its uint16 bits. A kernel
takes one image as (height, width × channels), and fills rows `start` to `stop` of its output.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numba import njit, types
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.progress import parallel_bands
from napari_cmdnet.networks.cpu_memory import empty

# Below this, waking a second thread costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 20

# How the upsampling kernel combines its values with those that its output holds.
_WRITE, _ADD, _MULTIPLY = range(3)

_Element = np.float32 | np.uint16


def accepts(x: Tensor) -> bool:
    """Return whether these kernels can take `x`. They have no gradients."""
    return (
        x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.bfloat16)
        and torch.is_inference_mode_enabled()
    )


def max_pool(x: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """Take the maximum of each window, as `torch.nn.functional.max_pool2d` does."""
    batch, channels, *sides = x.shape
    height, width = ((side + 2 * padding - size) // stride + 1 for side in sides)
    pooled = empty((batch, channels, height, width), x.dtype)
    _run(_max_pool, x, pooled, size, stride, padding)
    return pooled


def upsample(x: Tensor, factor: int) -> Tensor:
    """Enlarge `x` bilinearly by a whole factor."""
    batch, channels, height, width = x.shape
    upsampled = empty((batch, channels, height * factor, width * factor), x.dtype)
    return _upsample_into(upsampled, x, factor, _WRITE)


def add_upsampled(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """Add the upsampled `x` to `total`, in place if `total` is channels-last."""
    return _upsample_into(total, x, factor, _ADD)


def multiply_by_upsampled(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """Multiply `total` by the upsampled `x`, in place if `total` is channels-last."""
    return _upsample_into(total, x, factor, _MULTIPLY)


def _upsample_into(total: Tensor, x: Tensor, factor: int, operation: int) -> Tensor:
    total = total.contiguous(memory_format=torch.channels_last)
    _run(_upsample, x, total, factor, operation)
    return total


def _run(kernel: Callable[..., None], x: Tensor, y: Tensor, *settings: int) -> None:
    """Run a kernel from each image of `x` to that of `y`, with a band of rows for each thread."""
    useful_threads = 1 + max(x.numel(), y.numel()) // _ELEMENTS_PER_THREAD
    threads = min(torch.get_num_threads(), useful_threads)
    channels = x.shape[1]
    for source, target in zip(_as_rows(x), _as_rows(y), strict=True):
        parallel_bands(partial(kernel, source, target, channels, *settings), len(target), threads)


def _as_rows(x: Tensor) -> NDArray[_Element]:
    """Return `x` as (batch, height, width × channels): a view, if it is channels-last."""
    rows = x.permute(0, 2, 3, 1).contiguous().flatten(2)
    if rows.dtype == torch.bfloat16:
        rows = rows.view(torch.uint16)
    return rows.numpy()


def _widen(value: _Element) -> np.float32:
    """Convert an element to float32. Only kernels can call this."""
    raise NotImplementedError


def _narrow(value: np.float32, like: NDArray[_Element]) -> _Element:
    """Round a float32 to the nearest element of the array's type. Only kernels can call this."""
    raise NotImplementedError


@overload(_widen, strict=False)
def _widen_kernel(value: types.Type) -> Callable[..., np.float32]:
    if value == types.uint16:  # a bfloat16 is the upper half of a float32
        return lambda value: np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32)
    return lambda value: value


@overload(_narrow, strict=False)
def _narrow_kernel(value: types.Type, like: types.Array) -> Callable[..., _Element]:
    if like.dtype == types.uint16:
        return lambda value, like: np.uint16(
            np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)
        )
    return lambda value, like: value


@njit(nogil=True, cache=True)
def _max_pool(
    x: NDArray[_Element],
    y: NDArray[_Element],
    channels: int,
    size: int,
    stride: int,
    padding: int,
    start: int,
    stop: int,
) -> None:
    """Take the maximum down the window's rows first, and then across its columns."""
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
def _neighbours(position: int, factor: int, length: int) -> tuple[int, int, np.float32]:
    """Return the two coarse pixels around a fine one, and the weight of the second."""
    centre = max((position + 0.5) / factor - 0.5, 0.0)
    first = int(centre)
    return first, min(first + 1, length - 1), np.float32(centre - first)


@njit(nogil=True, cache=True, fastmath={"contract"})
def _upsample_row(x: NDArray[_Element], y: NDArray[np.float32], channels: int, factor: int) -> None:
    for column in range(len(y) // channels):
        first, second, weight = _neighbours(column, factor, len(x) // channels)
        left = x[first * channels :]
        right = x[second * channels :]
        target = y[column * channels :]
        for c in range(channels):
            target[c] = _widen(left[c]) + weight * (_widen(right[c]) - _widen(left[c]))


@njit(nogil=True, cache=True, fastmath={"contract"})
def _upsample(
    x: NDArray[_Element],
    y: NDArray[_Element],
    channels: int,
    factor: int,
    operation: int,
    start: int,
    stop: int,
) -> None:
    """Upsample each row of `x` once, keep the latest two, and interpolate between them."""
    wide_rows = np.empty((2, y.shape[1]), np.float32)
    held_rows = np.full(2, -1)
    for row in range(start, stop):
        first, second, weight = _neighbours(row, factor, len(x))
        for needed in (first, second):
            if held_rows[needed % 2] != needed:
                _upsample_row(x[needed], wide_rows[needed % 2], channels, factor)
                held_rows[needed % 2] = needed
        above = wide_rows[first % 2]
        below = wide_rows[second % 2]
        target = y[row]
        for i in range(len(target)):
            value = above[i] + weight * (below[i] - above[i])
            if operation == _ADD:
                value += _widen(target[i])
            elif operation == _MULTIPLY:
                value *= _widen(target[i])
            target[i] = _narrow(value, y)
