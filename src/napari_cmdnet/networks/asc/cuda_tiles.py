"""What the Triton kernels share: tiles of pixels, and bounded reads around them.

A tile is 8×8 pixels, held as the tuple (pixel, y, x, height, width). `pixel` counts through the
batch in 32 bits, and is widened before it is multiplied by the channels. Triton reads annotations,
so only compile-time constants carry one.
"""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

# With fewer pixels than threads, Triton loads the rates in each layout that needs them. With more,
# it passes every address and mask through shared memory.
SIDE = tl.constexpr(8)
PIXELS = tl.constexpr(64)


@triton.jit
def tile_at(number, height, width):
    """Return the tile of this number, counted in raster order through the batch."""
    across = tl.cdiv(width, SIDE)
    down = tl.cdiv(height, SIDE)
    y = number // across % down * SIDE + tl.arange(0, PIXELS) // SIDE
    x = number % across * SIDE + tl.arange(0, PIXELS) % SIDE
    pixel = (number // (across * down) * height + y) * width + x
    return pixel, y, x, height, width


@triton.jit
def shift(tile, dy, dx):
    """Return the pixels (dy, dx) away, and whether they are in the image."""
    pixel, y, x, height, width = tile
    inside_y = (y + dy).to(tl.uint32) < height.to(tl.uint32)
    inside_x = (x + dx).to(tl.uint32) < width.to(tl.uint32)
    return (pixel + dy * width + dx).to(tl.int64), inside_y & inside_x


@triton.jit
def locate(image, tile, dy, dx, wanted, channel, CHANNELS: tl.constexpr):
    """Return pointers to (pixel, channel) for the pixels (dy, dx) away, and which are valid."""
    pixel, inside = shift(tile, dy, dx)
    mask = (inside & wanted)[:, None] & (channel < CHANNELS)[None, :]
    return image + pixel[:, None] * CHANNELS + channel[None, :], mask


@triton.jit
def read(image, tile, dy, dx, wanted, channel, CHANNELS: tl.constexpr):
    """Load the pixels (dy, dx) away, with zeros where they are outside or not wanted."""
    pointers, mask = locate(image, tile, dy, dx, wanted, channel, CHANNELS)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def split_rate(rates, tile, dy, dx):
    """Return the whole and fractional rate of the pixels (dy, dx) away, and whether those exist.

    Beyond `limit` every tap is outside. NaN goes there too, and keeps NaN as its fraction.
    """
    pixel, inside = shift(tile, dy, dx)
    limit = tl.maximum(tile[3], tile[4]) + 1
    rate = tl.load(rates + pixel, inside, 0.0)
    usable = tl.abs(rate) < limit
    rate = tl.where(usable | (rate != rate), rate, 0.0)
    whole = tl.floor(tl.where(usable, rate, 0.0))
    return tl.where(usable, whole.to(tl.int32), limit), (rate - whole)[:, None], inside


@triton.jit
def corner_weight(fraction, i, j, far_y: tl.constexpr, far_x: tl.constexpr):
    """Return the bilinear weight of one corner of the tap in direction (i, j)."""
    along_y = fraction if far_y else 1 - fraction
    along_x = fraction if far_x else 1 - fraction
    return tl.where(i == 0, 1.0, along_y) * tl.where(j == 0, 1.0, along_x)


@triton.jit
def tap_matrix(weights, tap, channel, output, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return pointers to (channel, output) of one tap, in weights padded to whole blocks."""
    return weights + (tap * ROWS + channel[:, None]) * COLUMNS + output[None, :]


@triton.jit
def dot(a, b, total):
    """Return total + a @ b. Three TF32 products keep float32 accuracy on the tensor cores."""
    if b.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="tf32x3")
    else:
        return tl.dot(a, b, total)
