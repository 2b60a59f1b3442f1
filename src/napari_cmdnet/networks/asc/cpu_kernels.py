"""numba kernels: gather a block of pixels' taps into the cache, then multiply it by the weights.

Arrays are contiguous float32 as `layout` packs them. A band is a range of image rows, counted
through the whole batch. A *span* is the near and the far pixel of a tap along one axis: row
addresses or column offsets in bytes, whose sum is negative outside the image.
"""

from typing import Any

import numpy as np
from numba import njit

from napari_cmdnet.networks.asc import simd
from napari_cmdnet.networks.asc.simd import FLOAT_BYTES, NARROW, NARROW_ROWS, WIDE, WIDE_ROWS

BLOCK = 48  # pixels; like 9 × padded channels, a multiple of every tile's rows
OUTSIDE = -(1 << 61)

Array = np.ndarray
Span = tuple[int, int]
Matrix = tuple[int, int, int]

# Vectors have no Python type, so the functions that take them can have no wrappers.
_INTERNAL: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_kernel: Any = njit(nogil=True, cache=True, error_model="numpy")
_routine: Any = njit(error_model="numpy", **_INTERNAL)
_inlined: Any = njit(forceinline=True, **_INTERNAL)


@_inlined
def _address(array: Array) -> Any:
    return np.int64(array.ctypes.data)


@_inlined
def _matrix(array: Array) -> Matrix:
    return _address(array), array.strides[0], FLOAT_BYTES


@_routine
def _multiply(c: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int, int], add: bool) -> None:
    rows, depth, columns = shape
    column = 0
    while column < columns:
        wide = columns - column >= WIDE
        panel = (b[0] + column * FLOAT_BYTES, b[1], b[2])
        for row in range(0, rows, WIDE_ROWS if wide else NARROW_ROWS):
            tile = (c[0] + row * c[1] + column * FLOAT_BYTES, c[1], c[2])
            strip = (a[0] + row * a[1], a[1], a[2])
            if wide:
                simd.multiply_tile(WIDE_ROWS, WIDE, tile, strip, panel, depth, add)
            else:
                simd.multiply_tile(NARROW_ROWS, NARROW, tile, strip, panel, depth, add)
        column += WIDE if wide else NARROW


@_inlined
def _split(rate: Any, limit: int) -> tuple[int, Any]:
    """Whole and fractional pixels. Beyond `limit` every tap is outside; NaN goes there too."""
    if abs(rate) < np.float32(limit):
        whole = np.floor(rate)
        return int(whole), rate - whole
    return limit, rate if rate != rate else np.float32(0)


@_inlined
def _place(index: int, count: int, origin: int, stride: int) -> int:
    return origin + index * stride if np.uint64(index) < np.uint64(count) else OUTSIDE


@_inlined
def _spans(index: int, whole: int, count: int, origin: int, stride: int) -> tuple[Span, ...]:
    """The spans before, at and after `index`."""
    near_before = _place(index - whole, count, origin, stride)
    far_before = _place(index - whole - 1, count, origin, stride)
    near_after = _place(index + whole, count, origin, stride)
    far_after = _place(index + whole + 1, count, origin, stride)
    centre = origin + index * stride
    return (near_before, far_before), (centre, centre), (near_after, far_after)


@_inlined
def _mix(near: Any, far: Any, fraction: Any) -> Any:
    return simd.multiply_add(fraction, simd.subtract(far, near), near)


@_inlined
def _read(address: int, blank: int, like: Any) -> Any:
    return simd.load(address if address >= 0 else blank, like)


@_inlined
def _tap(i: int, j: int, rows: Any, columns: Any, fraction: Any, blank: int, like: Any) -> Any:
    """The sample of tap (i, j), and its slope by the rate. Unused work folds away once inlined."""
    row, column = rows[i], columns[j]
    near = _read(row[0] + column[0], blank, like)
    if i == 1 and j == 1:
        return near, like
    far = _read(row[1] + column[1], blank, like)
    if i == 1 or j == 1:
        return _mix(near, far, fraction), simd.subtract(far, near)
    beside_near = _read(row[0] + column[1], blank, like)
    beside_far = _read(row[1] + column[0], blank, like)
    near_row, far_row = _mix(near, beside_near, fraction), _mix(beside_far, far, fraction)
    across = _mix(simd.subtract(beside_near, near), simd.subtract(far, beside_far), fraction)
    return _mix(near_row, far_row, fraction), simd.add(simd.subtract(far_row, near_row), across)


@_routine
def _gather(x: Array, rate: Array, first: int, count: int, samples: Array, zero: Any) -> None:
    """Fill a row of `samples` for each of `count` pixels. Its last row must hold zeros."""
    _, height, width, channels = x.shape
    pixel_bytes, blank = channels * FLOAT_BYTES, _address(samples) + BLOCK * samples.strides[0]
    image, y, column = first // (height * width), first // width % height, first % width
    for pixel in range(count):
        whole, fraction = _split(rate[first + pixel], max(height, width) + 1)
        origin = _address(x) + image * height * width * pixel_bytes
        rows = _spans(y, whole, height, origin, width * pixel_bytes)
        for offset in range(0, pixel_bytes, simd.byte_size(zero)):
            columns = _spans(column, whole, width, offset, pixel_bytes)
            slot = _address(samples) + pixel * 9 * pixel_bytes + offset
            for i in range(3):
                for j in range(3):
                    sample, _ = _tap(i, j, rows, columns, fraction, blank, zero)
                    simd.store(slot + (3 * i + j) * pixel_bytes, sample)
        image, y, column = _next_pixel(image, y, column, height, width)


@_inlined
def _next_pixel(image: int, y: int, column: int, height: int, width: int) -> tuple[int, int, int]:
    if column + 1 < width:
        return image, y, column + 1
    return (image, y + 1, 0) if y + 1 < height else (image + 1, 0, 0)


@_routine
def _finish(sums: Array, bias: Array, floor: Any, out: Array, first: int, count: int) -> None:
    outputs, zero = out.shape[1], simd.zeros(NARROW)
    in_vectors = outputs - outputs % NARROW
    for pixel in range(count):
        source = _address(sums) + pixel * sums.strides[0]
        target = _address(out) + (first + pixel) * outputs * FLOAT_BYTES
        for at in range(0, in_vectors * FLOAT_BYTES, NARROW * FLOAT_BYTES):
            total = simd.add(simd.load(source + at, zero), simd.load(_address(bias) + at, zero))
            simd.store(target + at, simd.at_least(total, floor))
        for channel in range(in_vectors, outputs):
            value = sums[pixel, channel] + bias[channel]
            out[first + pixel, channel] = floor if value < floor else value


@_kernel
def forward_band(
    x: Array,
    rate: Array,
    weight: Array,
    bias: Array,
    relu: bool,
    out: Array,
    samples: Array,
    sums: Array,
    start: int,
    stop: int,
) -> None:
    """Fill the band of `out` (pixels, Cout). `samples` and `sums` are zeroed scratch space."""
    width, channels = x.shape[2:]
    floor = np.float32(0 if relu else -np.inf)
    shape = (BLOCK, weight.shape[0], weight.shape[1])
    for first in range(start * width, stop * width, BLOCK):
        count = min(BLOCK, stop * width - first)
        if channels % WIDE == 0:
            _gather(x, rate, first, count, samples, simd.zeros(WIDE))
        else:
            _gather(x, rate, first, count, samples, simd.zeros(NARROW))
        _multiply(_matrix(sums), _matrix(samples), _matrix(weight), shape, False)
        _finish(sums, bias, floor, out, first, count)


@_inlined
def _deposit(address: int, sink: int, share: Any, grad: Any) -> None:
    address = address if address >= 0 else sink
    simd.store(address, simd.multiply_add(share, grad, simd.load(address, grad)))


@_inlined
def _spread(i: int, j: int, rows: Any, columns: Any, fraction: Any, sink: int, grad: Any) -> None:
    """The transpose of `_tap`: add a sample's gradient to the pixels that it was read from."""
    row, column, rest = rows[i], columns[j], np.float32(1) - fraction
    if i == 1 and j == 1:
        _deposit(row[0] + column[0], sink, np.float32(1), grad)
    elif i == 1 or j == 1:
        _deposit(row[0] + column[0], sink, rest, grad)
        _deposit(row[1] + column[1], sink, fraction, grad)
    else:
        _deposit(row[0] + column[0], sink, rest * rest, grad)
        _deposit(row[0] + column[1], sink, rest * fraction, grad)
        _deposit(row[1] + column[0], sink, rest * fraction, grad)
        _deposit(row[1] + column[1], sink, fraction * fraction, grad)


@_inlined
def _look_up(table: Array, span: Span) -> Span:
    near, far = span
    return table[near] if near >= 0 else OUTSIDE, table[far] if far >= 0 else OUTSIDE


@_routine
def _scatter(
    x: Array,
    rate: Array,
    first: int,
    count: int,
    samples: Array,
    grad_rows: Array,
    grad_rate: Array,
    zero: Any,
) -> None:
    """Pass on the samples' gradients in `samples`, and leave the samples in their place."""
    _, height, width, channels = x.shape
    pixel_bytes, blank = channels * FLOAT_BYTES, _address(samples) + BLOCK * samples.strides[0]
    sink = blank + pixel_bytes
    image, y, column = first // (height * width), first // width % height, first % width
    for pixel in range(count):
        whole, fraction = _split(rate[first + pixel], max(height, width) + 1)
        origin = _address(x) + image * height * width * pixel_bytes
        rows = _spans(y, whole, height, origin, width * pixel_bytes)
        above, at, below = _spans(y, whole, height, image * height, 1)
        targets = _look_up(grad_rows, above), _look_up(grad_rows, at), _look_up(grad_rows, below)
        by_rate = zero
        for offset in range(0, pixel_bytes, simd.byte_size(zero)):
            columns = _spans(column, whole, width, offset, pixel_bytes)
            for i in range(3):
                for j in range(3):
                    slot = _address(samples) + (9 * pixel + 3 * i + j) * pixel_bytes + offset
                    grad = simd.load(slot, zero)
                    sample, slope = _tap(i, j, rows, columns, fraction, blank, zero)
                    simd.store(slot, sample)
                    by_rate = simd.multiply_add(slope, grad, by_rate)
                    _spread(i, j, targets, columns, fraction, sink, grad)
        grad_rate[first + pixel] = simd.lane_sum(by_rate)
        image, y, column = _next_pixel(image, y, column, height, width)


@_kernel
def backward_band(
    x: Array,
    rate: Array,
    transposed_weight: Array,
    grad: Array,
    grad_rows: Array,
    grad_rate: Array,
    grad_weight: Array,
    samples: Array,
    tail: Array,
    start: int,
    stop: int,
) -> None:
    """Fill the band of `grad_rate`, and add to `grad_weight` and to the gradient by x.

    `grad_rows` holds, for each image row, the address to add to. `samples` and `tail` are zeroed
    scratch space.
    """
    width, channels = x.shape[2:]
    outputs, depth = transposed_weight.shape
    taps = _matrix(samples)
    for first in range(start * width, stop * width, BLOCK):
        count = min(BLOCK, stop * width - first)
        block = _matrix(grad[first:])
        if count < BLOCK:  # whole tiles would read past the end of `grad`
            for pixel in range(count):
                for channel in range(outputs):
                    tail[pixel, channel] = grad[first + pixel, channel]
            block = _matrix(tail)
        _multiply(taps, block, _matrix(transposed_weight), (BLOCK, outputs, depth), False)
        if channels % WIDE == 0:
            _scatter(x, rate, first, count, samples, grad_rows, grad_rate, simd.zeros(WIDE))
        else:
            _scatter(x, rate, first, count, samples, grad_rows, grad_rate, simd.zeros(NARROW))
        transposed_taps = (taps[0], taps[2], taps[1])
        _multiply(_matrix(grad_weight), transposed_taps, block, (depth, count, outputs), True)
