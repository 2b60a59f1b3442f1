"""numba kernels: gather a block of pixels' taps into the cache, then multiply it by the weights.

Arrays are contiguous float32 as `layout` packs them. A *band* is a range of image rows, counted
through the whole batch. A *span* is the near and the far pixel of a tap along one axis: row
addresses or column offsets in bytes, whose sum is negative outside the image. A parameter `zero`
is a vector of zeros, whose length picks the length that a function is compiled for.
"""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.networks import simd
from napari_cmdnet.networks.simd import (
    FLOAT_BYTES,
    MEDIUM,
    NARROW,
    NARROW_ROWS,
    WIDE,
    WIDE_ROWS,
    Vector,
)

BLOCK = 48  # pixels; like 9 × padded channels, a multiple of every tile's rows
OUTSIDE = -(1 << 61)  # stays negative when an address or another of itself is added

Floats = NDArray[np.float32]
Span = tuple[int, int]
Spans = tuple[Span, Span, Span]
"""The spans of the taps before, at and after a pixel along one axis."""
Matrix = tuple[int, int, int]
"""An address, the bytes between rows and the bytes between columns."""


@simd.inlined
def _matrix(array: Floats) -> Matrix:
    return simd.address(array), array.strides[0], FLOAT_BYTES


@simd.routine
def _matmul(c: Matrix, a: Matrix, b: Matrix, shape: tuple[int, int, int], accumulate: bool) -> None:
    """Compute C = A B, or C += A B, tile by tile. `shape` is (rows, depth, columns)."""
    rows, depth, columns = shape
    column = 0
    while column < columns:
        left = columns - column
        lanes = WIDE if left >= WIDE else MEDIUM if left >= MEDIUM else NARROW
        panel = (b[0] + column * FLOAT_BYTES, b[1], b[2])
        for row in range(0, rows, WIDE_ROWS if lanes == WIDE else NARROW_ROWS):
            tile = (c[0] + row * c[1] + column * FLOAT_BYTES, c[1], c[2])
            strip = (a[0] + row * a[1], a[1], a[2])
            if lanes == WIDE:
                simd.multiply_tile(WIDE_ROWS, WIDE, tile, strip, panel, depth, accumulate)
            elif lanes == MEDIUM:
                simd.multiply_tile(NARROW_ROWS, MEDIUM, tile, strip, panel, depth, accumulate)
            else:
                simd.multiply_tile(NARROW_ROWS, NARROW, tile, strip, panel, depth, accumulate)
        column += lanes


@simd.inlined
def _split_rate(rate: np.float32, limit: int) -> tuple[int, np.float32]:
    """Split a rate into whole and fractional pixels.

    Beyond `limit` every tap is outside. NaN goes there too, and keeps NaN as its fraction.
    """
    if abs(rate) < np.float32(limit):
        whole = np.floor(rate)
        return int(whole), rate - whole
    return limit, rate if rate != rate else np.float32(0)


@simd.inlined
def _position(index: int, count: int, origin: int, stride: int) -> int:
    """Return the address or offset of element `index`, or OUTSIDE if it is not among `count`."""
    return origin + index * stride if np.uint64(index) < np.uint64(count) else OUTSIDE


@simd.inlined
def _spans(index: int, whole: int, count: int, origin: int, stride: int) -> Spans:
    """Return the spans around `index` for a rate whose whole part is `whole`."""
    near_before = _position(index - whole, count, origin, stride)
    far_before = _position(index - whole - 1, count, origin, stride)
    near_after = _position(index + whole, count, origin, stride)
    far_after = _position(index + whole + 1, count, origin, stride)
    centre = origin + index * stride
    return (near_before, far_before), (centre, centre), (near_after, far_after)


@simd.inlined
def _lerp(near: Vector, far: Vector, fraction: np.float32) -> Vector:
    return simd.multiply_add(fraction, simd.subtract(far, near), near)


@simd.inlined
def _read(address: int, blank: int, zero: Vector) -> Vector:
    """Read a vector, or the zeros at `blank` for an address outside the image."""
    return simd.load(address if address >= 0 else blank, zero)


@simd.inlined
def _sample_tap(
    i: int, j: int, rows: Spans, columns: Spans, fraction: np.float32, blank: int, zero: Vector
) -> tuple[Vector, Vector]:
    """Return the bilinear sample of tap (i, j), and its slope by the rate.

    Unused work folds away once this is inlined.
    """
    near_y, far_y = rows[i]
    near_x, far_x = columns[j]
    near = _read(near_y + near_x, blank, zero)
    if i == 1 and j == 1:
        return near, zero
    far = _read(far_y + far_x, blank, zero)
    if i == 1 or j == 1:
        return _lerp(near, far, fraction), simd.subtract(far, near)
    beside_near = _read(near_y + far_x, blank, zero)
    beside_far = _read(far_y + near_x, blank, zero)
    near_row = _lerp(near, beside_near, fraction)
    far_row = _lerp(beside_far, far, fraction)
    slope_x = _lerp(simd.subtract(beside_near, near), simd.subtract(far, beside_far), fraction)
    slope_y = simd.subtract(far_row, near_row)
    return _lerp(near_row, far_row, fraction), simd.add(slope_y, slope_x)


@simd.inlined
def _unravel(pixel: int, height: int, width: int) -> tuple[int, int, int]:
    """Return the image, row and column of a pixel that is counted through the whole batch."""
    return pixel // (height * width), pixel // width % height, pixel % width


@simd.inlined
def _next_pixel(image: int, y: int, column: int, height: int, width: int) -> tuple[int, int, int]:
    """Step to the next image, row and column, without the divisions of `_unravel`."""
    if column + 1 < width:
        return image, y, column + 1
    return (image, y + 1, 0) if y + 1 < height else (image + 1, 0, 0)


@simd.routine
def _gather(x: Floats, rate: Floats, first: int, count: int, samples: Floats, zero: Vector) -> None:
    """Fill a row of `samples` for each of `count` pixels. Its last row must hold zeros."""
    _, height, width, channels = x.shape
    pixel_bytes = channels * FLOAT_BYTES
    blank = simd.address(samples) + BLOCK * samples.strides[0]
    image, y, column = _unravel(first, height, width)
    for pixel in range(count):
        whole, fraction = _split_rate(rate[first + pixel], max(height, width) + 1)
        origin = simd.address(x) + image * height * width * pixel_bytes
        rows = _spans(y, whole, height, origin, width * pixel_bytes)
        for offset in range(0, pixel_bytes, simd.byte_size(zero)):
            columns = _spans(column, whole, width, offset, pixel_bytes)
            slot = simd.address(samples) + pixel * 9 * pixel_bytes + offset
            for i in range(3):
                for j in range(3):
                    sample, _slope = _sample_tap(i, j, rows, columns, fraction, blank, zero)
                    simd.store(slot + (3 * i + j) * pixel_bytes, sample)
        image, y, column = _next_pixel(image, y, column, height, width)


@simd.routine
def _write_outputs(
    sums: Floats, bias: Floats, floor: np.float32, out: Floats, first: int, count: int
) -> None:
    """Add the bias to the sums of `count` pixels, raise them to `floor` and store them in `out`."""
    outputs = out.shape[1]
    zero = simd.zeros(NARROW)
    in_vectors = outputs - outputs % NARROW
    for pixel in range(count):
        source = simd.address(sums) + pixel * sums.strides[0]
        target = simd.address(out) + (first + pixel) * outputs * FLOAT_BYTES
        for at in range(0, in_vectors * FLOAT_BYTES, NARROW * FLOAT_BYTES):
            total = simd.add(simd.load(source + at, zero), simd.load(simd.address(bias) + at, zero))
            simd.store(target + at, simd.at_least(total, floor))
        for channel in range(in_vectors, outputs):
            value = sums[pixel, channel] + bias[channel]
            out[first + pixel, channel] = floor if value < floor else value


@simd.kernel
def forward_band(
    x: Floats,
    rate: Floats,
    weight: Floats,
    bias: Floats,
    relu: bool,
    out: Floats,
    samples: Floats,
    sums: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill rows `start` to `stop` of the output.

    Args:
        x: (batch, height, width, Cin).
        rate: (pixels,).
        weight: (9 × Cin, padded Cout).
        bias: (Cout,).
        relu: Whether to apply a ReLU.
        out: (pixels, Cout).
        samples: Zeroed scratch space of (BLOCK + 1, 9 × Cin).
        sums: Zeroed scratch space of (BLOCK, padded Cout).
        start: The band's first row.
        stop: The row after its last.
    """
    width, channels = x.shape[2:]
    floor = np.float32(0 if relu else -np.inf)
    shape = (BLOCK, weight.shape[0], weight.shape[1])
    for first in range(start * width, stop * width, BLOCK):
        count = min(BLOCK, stop * width - first)
        if channels % WIDE == 0:
            _gather(x, rate, first, count, samples, simd.zeros(WIDE))
        elif x.shape[3] % MEDIUM == 0:
            _gather(x, rate, first, count, samples, simd.zeros(MEDIUM))
        else:
            _gather(x, rate, first, count, samples, simd.zeros(NARROW))
        _matmul(_matrix(sums), _matrix(samples), _matrix(weight), shape, False)
        _write_outputs(sums, bias, floor, out, first, count)


@simd.inlined
def _add_at(address: int, sink: int, weight: np.float32, grad: Vector) -> None:
    """Add weight × grad to a vector, or to the unused `sink` for an address outside the image."""
    address = address if address >= 0 else sink
    simd.store(address, simd.multiply_add(weight, grad, simd.load(address, grad)))


@simd.inlined
def _scatter_tap(
    i: int, j: int, rows: Spans, columns: Spans, fraction: np.float32, sink: int, grad: Vector
) -> None:
    """Add a sample's gradient to the pixels that `_sample_tap` read it from."""
    near_y, far_y = rows[i]
    near_x, far_x = columns[j]
    rest = np.float32(1) - fraction
    if i == 1 and j == 1:
        _add_at(near_y + near_x, sink, np.float32(1), grad)
    elif i == 1 or j == 1:
        _add_at(near_y + near_x, sink, rest, grad)
        _add_at(far_y + far_x, sink, fraction, grad)
    else:
        _add_at(near_y + near_x, sink, rest * rest, grad)
        _add_at(near_y + far_x, sink, rest * fraction, grad)
        _add_at(far_y + near_x, sink, rest * fraction, grad)
        _add_at(far_y + far_x, sink, fraction * fraction, grad)


@simd.inlined
def _look_up(addresses: NDArray[np.int64], span: Span) -> Span:
    """Turn a span of row numbers into a span of row addresses."""
    near, far = span
    return addresses[near] if near >= 0 else OUTSIDE, addresses[far] if far >= 0 else OUTSIDE


@simd.routine
def _scatter(
    x: Floats,
    rate: Floats,
    first: int,
    count: int,
    samples: Floats,
    grad_rows: NDArray[np.int64],
    grad_rate: Floats,
    zero: Vector,
) -> None:
    """Pass the samples' gradients in `samples` on to x and the rate.

    The samples themselves are left in their place, for the gradient by the weights.
    """
    _, height, width, channels = x.shape
    pixel_bytes = channels * FLOAT_BYTES
    blank = simd.address(samples) + BLOCK * samples.strides[0]
    sink = blank + pixel_bytes
    image, y, column = _unravel(first, height, width)
    for pixel in range(count):
        whole, fraction = _split_rate(rate[first + pixel], max(height, width) + 1)
        origin = simd.address(x) + image * height * width * pixel_bytes
        rows = _spans(y, whole, height, origin, width * pixel_bytes)
        above, at, below = _spans(y, whole, height, image * height, 1)
        targets = _look_up(grad_rows, above), _look_up(grad_rows, at), _look_up(grad_rows, below)
        by_rate = zero
        for offset in range(0, pixel_bytes, simd.byte_size(zero)):
            columns = _spans(column, whole, width, offset, pixel_bytes)
            for i in range(3):
                for j in range(3):
                    slot = simd.address(samples) + (9 * pixel + 3 * i + j) * pixel_bytes + offset
                    grad = simd.load(slot, zero)
                    sample, slope = _sample_tap(i, j, rows, columns, fraction, blank, zero)
                    simd.store(slot, sample)
                    by_rate = simd.multiply_add(slope, grad, by_rate)
                    _scatter_tap(i, j, targets, columns, fraction, sink, grad)
        grad_rate[first + pixel] = simd.lane_sum(by_rate)
        image, y, column = _next_pixel(image, y, column, height, width)


@simd.kernel
def backward_band(
    x: Floats,
    rate: Floats,
    transposed_weight: Floats,
    grad: Floats,
    grad_rows: NDArray[np.int64],
    grad_rate: Floats,
    grad_weight: Floats,
    samples: Floats,
    tail: Floats,
    start: int,
    stop: int,
) -> None:
    """Fill the band of `grad_rate`, and add to `grad_weight` and to the gradient by x.

    Args:
        x: (batch, height, width, Cin).
        rate: (pixels,).
        transposed_weight: (Cout, 9 × Cin).
        grad: The gradient by the output, (pixels, Cout).
        grad_rows: For each image row, the address to add its gradient by x to.
        grad_rate: (pixels,).
        grad_weight: (9 × Cin, Cout).
        samples: Zeroed scratch space of (BLOCK + 1, 9 × Cin).
        tail: Zeroed scratch space of (BLOCK, Cout).
        start: The band's first row.
        stop: The row after its last.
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
        _matmul(taps, block, _matrix(transposed_weight), (BLOCK, outputs, depth), False)
        if channels % WIDE == 0:
            _scatter(x, rate, first, count, samples, grad_rows, grad_rate, simd.zeros(WIDE))
        else:
            _scatter(x, rate, first, count, samples, grad_rows, grad_rate, simd.zeros(NARROW))
        transposed_taps = (taps[0], taps[2], taps[1])
        _matmul(_matrix(grad_weight), transposed_taps, block, (depth, count, outputs), True)
