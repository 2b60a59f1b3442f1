"""The Triton forward kernel: gather one tap for a tile of pixels, and feed the tensor cores."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from napari_cmdnet.networks.asc.cuda_tiles import (
    PIXELS,
    corner_weight,
    dot,
    locate,
    read,
    split_rate,
    tap_matrix,
    tile_at,
)


@triton.jit
def _sample(image, tile, rate, i: tl.constexpr, j: tl.constexpr, channel, INPUTS: tl.constexpr):
    """Return the bilinear samples of the tap in direction (i, j), as (pixels, channels)."""
    # float16 interpolates two channels per instruction. bfloat16 has too few bits for a fraction.
    MIX: tl.constexpr = tl.float16 if image.dtype.element_ty == tl.float16 else tl.float32
    whole, fraction, exists = rate
    for far_y in tl.static_range(1 + i * i):
        for far_x in tl.static_range(1 + j * j):
            dy, dx = i * (whole + far_y), j * (whole + far_x)
            corner = read(image, tile, dy, dx, exists, channel, INPUTS).to(MIX)
            weight = corner_weight(fraction, i, j, far_y, far_x).to(MIX)
            if far_y + far_x == 0:  # noqa: SIM108 (a ternary would read as using `total` unset)
                total = weight * corner
            else:
                total = tl.fma(weight, corner, total)
    return total.to(image.dtype.element_ty)


@triton.jit
def _as_operand(sample):
    """Reorder pixels and channels so that a thread already holds what a tensor core wants of it.

    A thread loads 8 adjacent channels of two pixels 32 apart, but multiplies 4 spread pairs of
    channels of two pixels 8 apart. Reordering saves a trip through shared memory and its barriers.
    """
    if sample.shape[1] == 32:
        digits = tl.reshape(sample, 2, 4, 8, 4, 4, 2)
        sample = tl.reshape(tl.permute(digits, 1, 0, 2, 4, 3, 5), PIXELS, 32)
    return sample


@triton.jit
def _operand_channels(IN_BLOCK: tl.constexpr):
    """Return the order in which `_as_operand` leaves the channels."""
    channel = tl.arange(0, IN_BLOCK)
    if IN_BLOCK == 32:
        channel = channel // 2 % 4 * 8 + channel // 8 * 2 + channel % 2
    return channel


@triton.jit
def _as_pixels(total, IN_BLOCK: tl.constexpr):
    """Undo the order in which `_as_operand` leaves the pixels."""
    if IN_BLOCK == 32:
        digits = tl.reshape(total, 4, 2, 8, total.shape[1])
        total = tl.reshape(tl.permute(digits, 1, 0, 2, 3), total.shape)
    return total


@triton.jit(do_not_specialize=["tiles", "tiles_per_run", "height", "width"])
def forward(
    image,
    rates,
    weights,
    bias,
    out,
    tiles,
    tiles_per_run,
    height,
    width,
    RELU: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Fill `out` for one run of tiles and one block of outputs.

    Grid: runs of tiles, blocks of outputs. A narrow layer loads its weights once per run.
    """
    start = tl.program_id(0) * tiles_per_run
    channel = tl.arange(0, IN_BLOCK)
    row = _operand_channels(IN_BLOCK)
    output = tl.program_id(1) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
    KEEPS_WEIGHTS: tl.constexpr = ROWS == IN_BLOCK
    if KEEPS_WEIGHTS:
        kept = ()  # type: tuple
        for tap in tl.static_range(9):
            kept += (tl.load(tap_matrix(weights, tap, row, output, ROWS, COLUMNS)),)
    for number in range(start, tl.minimum(start + tiles_per_run, tiles)):
        tile = tile_at(number, height, width)
        rate = split_rate(rates, tile, 0, 0)
        total = tl.zeros((PIXELS, OUT_BLOCK), tl.float32)
        for tap in tl.static_range(9):
            for first in range(0, ROWS, IN_BLOCK):
                if KEEPS_WEIGHTS:
                    matrix = kept[tap]
                else:
                    matrix = tl.load(tap_matrix(weights, tap, first + row, output, ROWS, COLUMNS))
                sample = _sample(
                    image, tile, rate, tap // 3 - 1, tap % 3 - 1, first + channel, INPUTS
                )
                total = dot(_as_operand(sample), matrix, total)
        total += tl.load(bias + output, output < OUTPUTS, 0.0)[None, :]
        if RELU:
            total = tl.where(total < 0, 0.0, total)
        pointers, mask = locate(out, tile, 0, 0, rate[2], output, OUTPUTS)
        tl.store(pointers, _as_pixels(total.to(out.dtype.element_ty), IN_BLOCK), mask)
