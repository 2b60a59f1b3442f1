"""The numba kernels that come before, between and after the int8 products of a ConvNeXt block.

A *band* is some rows of one image. Each of its pixels' values are rounded to bytes on a scale of
their own, as `step * (byte - zero)`. So nothing has to be calibrated on images, and a pixel does
not depend on its tile. Arrays are contiguous, and their channels fill whole wide vectors.
"""

import math

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.networks import simd
from napari_cmdnet.networks.backbones import LAYER_NORM_EPSILON
from napari_cmdnet.networks.simd import FLOAT_BYTES, WIDE, Vector

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_KERNEL_SIDE = 7
MARGIN = _KERNEL_SIDE // 2
"""The zeros around an image, for the depthwise convolution."""
COLUMNS_AT_ONCE = 4
"""The depthwise convolution makes this many pixels together, and so may read past the margin."""

_CACHED_COLUMNS = 16
_GELU_REACH = 4.0
"""Further from zero, GELU is ReLU."""


def _fit_gelu(degree: int) -> tuple[np.float32, ...]:
    """Return the coefficients of a polynomial in |x| that is close to GELU less ReLU."""
    points = _GELU_REACH * (1 - np.cos(np.linspace(0, math.pi, degree + 1))) / 2
    gaps = [-point * math.erfc(point / math.sqrt(2)) / 2 for point in points]
    return tuple(np.polyfit(points, gaps, degree).astype(np.float32))


_GELU_POLYNOMIAL = _fit_gelu(degree=7)  # off by less than 0.001


@simd.inlined
def _read(array: Floats, index: int) -> Vector:
    """Read a wide vector, from an index that is counted through the whole array."""
    return simd.load(simd.address(array) + index * FLOAT_BYTES, simd.zeros(WIDE))


@simd.inlined
def _write(array: Floats, index: int, vector: Vector) -> None:
    simd.store(simd.address(array) + index * FLOAT_BYTES, vector)


@simd.inlined
def _round_to_bytes(
    values: Floats, low: Vector, high: Vector, out: Bytes, pixel: int
) -> tuple[np.float32, np.float32]:
    """Spread a pixel's values over the range of a byte. Return its step and its zero.

    The values lie between the lanes of `low` and `high`, and so does 0. That gets a byte of its
    own, because most values are near it, and their errors would otherwise add up.
    """
    least = simd.lane_min(low)
    spread = simd.lane_max(high) - least + np.float32(1e-20)
    per_step = np.float32(254) / spread  # leaves room for rounding the zero up
    zero = np.ceil(-least * per_step)
    target = simd.address(out) + pixel * len(values)
    for channel in range(0, len(values), WIDE):
        shifted = simd.multiply_add(per_step, _read(values, channel), zero + np.float32(0.5))
        simd.store_bytes(target + channel, shifted)
    return spread / np.float32(254), zero


@simd.inlined
def _convolve(padded: Floats, row: int, left: int, count: int, taps: Floats, out: Floats) -> None:
    """Convolve `count` pixels of a row. Four neighbours share the loads of their inputs."""
    _, width, channels = padded.shape
    for channel in range(0, channels, WIDE):
        for column in range(0, count, COLUMNS_AT_ONCE):
            sum0 = sum1 = sum2 = sum3 = simd.zeros(WIDE)
            for y in range(_KERNEL_SIDE):
                source = ((row + y) * width + left + column) * channels + channel
                in0 = _read(padded, source)
                in1 = _read(padded, source + channels)
                in2 = _read(padded, source + 2 * channels)
                for x in range(_KERNEL_SIDE):
                    in3 = _read(padded, source + (x + 3) * channels)
                    tap = _read(taps, (y * _KERNEL_SIDE + x) * channels + channel)
                    sum0 = simd.multiply_add(tap, in0, sum0)
                    sum1 = simd.multiply_add(tap, in1, sum1)
                    sum2 = simd.multiply_add(tap, in2, sum2)
                    sum3 = simd.multiply_add(tap, in3, sum3)
                    in0, in1, in2 = in1, in2, in3
            target = column * channels + channel
            _write(out, target, sum0)
            _write(out, target + channels, sum1)
            _write(out, target + 2 * channels, sum2)
            _write(out, target + 3 * channels, sum3)


@simd.inlined
def _centre(
    mixed: Floats, column: int, bias: Floats, balance: Floats, out: Floats
) -> tuple[Vector, Vector, np.float32]:
    """Add the bias to a pixel, take away its mean, and balance it.

    Returns:
        The least and greatest values of `out` in each lane, and the deviation before balancing.
    """
    channels = len(bias)
    total = squares = low = high = simd.zeros(WIDE)
    for channel in range(0, channels, WIDE):
        x = simd.add(_read(mixed, column * channels + channel), _read(bias, channel))
        total = simd.add(total, x)
        _write(out, channel, x)
    mean = simd.lane_sum(total) / np.float32(channels)
    for channel in range(0, channels, WIDE):
        x = simd.subtract(_read(out, channel), mean)
        squares = simd.multiply_add(x, x, squares)
        x = simd.multiply(x, _read(balance, channel))
        low, high = simd.at_most(low, x), simd.at_least(high, x)
        _write(out, channel, x)
    variance = simd.lane_sum(squares) / np.float32(channels)
    return low, high, np.sqrt(variance + np.float32(LAYER_NORM_EPSILON))


@simd.kernel
def convolve_and_normalise(
    padded: Floats, taps: Floats, bias: Floats, balance: Floats, out: Bytes, scales: Floats
) -> None:
    """Apply the depthwise convolution and the layer norm, and round the result to bytes.

    Args:
        padded: The band with its margin, as (row, column, channel).
        taps: The convolution's weights, as (row, column, channel).
        bias: The convolution's bias.
        balance: A factor for each channel, applied before rounding.
        out: For the bytes, as (row, column, channel).
        scales: For each pixel's step and zero, as (pixel, 2).
    """
    height, width, channels = out.shape
    mixed = np.empty((_CACHED_COLUMNS, channels), np.float32)
    values = np.empty(channels, np.float32)
    for left in range(0, width, _CACHED_COLUMNS):
        count = min(_CACHED_COLUMNS, width - left)
        for row in range(height):
            _convolve(padded, row, left, count, taps, mixed)
            for column in range(count):
                pixel = row * width + left + column
                low, high, deviation = _centre(mixed, column, bias, balance, values)
                step, zero = _round_to_bytes(values, low, high, out, pixel)
                scales[pixel, 0] = step / deviation
                scales[pixel, 1] = zero


@simd.inlined
def _linear(
    products: Floats, sums: Floats, bias: Floats, scales: Floats, pixel: int, channel: int
) -> Vector:
    """Return a linear layer's outputs for a pixel, from the products of its bytes."""
    product = _read(products, pixel * len(bias) + channel)
    without_zero = simd.multiply_add(-scales[pixel, 1], _read(sums, channel), product)
    return simd.multiply_add(scales[pixel, 0], without_zero, _read(bias, channel))


@simd.inlined
def _gelu(x: Vector) -> Vector:
    relu = simd.at_least(x, 0)
    distance = simd.at_most(simd.subtract(simd.add(relu, relu), x), _GELU_REACH)
    gap = simd.multiply_add(_GELU_POLYNOMIAL[0], distance, _GELU_POLYNOMIAL[1])
    for coefficient in _GELU_POLYNOMIAL[2:]:
        gap = simd.multiply_add(distance, gap, coefficient)
    return simd.add(relu, gap)


@simd.kernel
def activate(
    products: Floats, sums: Floats, bias: Floats, scales: Floats, balance: Floats, out: Bytes
) -> None:
    """Finish the first linear layer, apply GELU, and round the result to bytes.

    Args:
        products: Of the bytes and the weights, as (pixel, channel).
        sums: Of each channel's weights, which is what a pixel's zero has added.
        bias: The layer's bias.
        scales: Each pixel's step and zero. Those of `out` are written over them.
        balance: A factor for each channel, applied before rounding.
        out: For the bytes, as (pixel, channel).
    """
    values = np.empty(len(bias), np.float32)
    for pixel in range(len(products)):
        low = high = simd.zeros(WIDE)
        for channel in range(0, len(bias), WIDE):
            x = _gelu(_linear(products, sums, bias, scales, pixel, channel))
            x = simd.multiply(x, _read(balance, channel))
            low, high = simd.at_most(low, x), simd.at_least(high, x)
            _write(values, channel, x)
        scales[pixel, 0], scales[pixel, 1] = _round_to_bytes(values, low, high, out, pixel)


@simd.kernel
def add_to_input(
    products: Floats, sums: Floats, bias: Floats, scales: Floats, padded: Floats, out: Floats
) -> None:
    """Finish the second linear layer, and write its sum with the block's input.

    `products` is (row, column, channel). `padded` and `out` are the band with its margin.
    """
    height, width, channels = products.shape
    for row in range(height):
        for column in range(width):
            first = ((row + MARGIN) * padded.shape[1] + column + MARGIN) * channels
            for channel in range(0, channels, WIDE):
                change = _linear(products, sums, bias, scales, row * width + column, channel)
                _write(out, first + channel, simd.add(_read(padded, first + channel), change))
