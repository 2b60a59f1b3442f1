"""The Triton backward kernels. They interpolate and accumulate in float32."""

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
def _add_at(image, values, tile, dy, dx, wanted, channel, CHANNELS: tl.constexpr):
    """Atomically add `values` to those of the pixels (dy, dx) away that are inside and wanted."""
    pointers, mask = locate(image, tile, dy, dx, wanted, channel, CHANNELS)
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit(do_not_specialize=["height", "width"])
def input_gradient(
    grad,
    rates,
    weights,
    grad_image,
    height,
    width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Add one tile's part of the gradient by the input to `grad_image`.

    Grid: tiles, blocks of inputs, blocks of outputs.

    A tap's far corner is the near corner of a neighbour with the same whole rate. That neighbour
    then adopts it, which takes 25 atomic additions per pixel down to 9 in a smooth rate field.
    """
    tile = tile_at(tl.program_id(0), height, width)
    whole, fraction, exists = split_rate(rates, tile, 0, 0)
    channel = tl.program_id(1) * IN_BLOCK + tl.arange(0, IN_BLOCK)
    output = tl.program_id(2) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
    own_grad = read(grad, tile, 0, 0, exists, output, OUTPUTS)
    zeros = tl.zeros((PIXELS, IN_BLOCK), tl.float32)
    for tap in range(9):
        i, j = tap // 3 - 1, tap % 3 - 1
        matrix = tl.trans(tl.load(tap_matrix(weights, tap, channel, output, ROWS, COLUMNS)))
        by_sample = dot(own_grad, matrix, zeros)
        merged = corner_weight(fraction, i, j, 0, 0) * own_grad.to(tl.float32)
        for corner in tl.static_range(1, 4):
            if (corner // 2 <= i * i) & (corner % 2 <= j * j):
                dy, dx = corner // 2 * i, corner % 2 * j
                # Adopt this corner from the neighbour behind, if its whole rate is the same.
                its_whole, its_fraction, it_exists = split_rate(rates, tile, -dy, -dx)
                adopt = it_exists & (its_whole == whole)
                its_weight = corner_weight(its_fraction, i, j, corner // 2, corner % 2)
                its_grad = read(grad, tile, -dy, -dx, adopt, output, OUTPUTS).to(tl.float32)
                merged += tl.where(adopt[:, None], its_weight, 0.0) * its_grad

                # Add this pixel's own corner, unless the neighbour ahead adopts it.
                its_whole, its_fraction, it_exists = split_rate(rates, tile, dy, dx)
                orphan = exists & ~(it_exists & (its_whole == whole))
                values = corner_weight(fraction, i, j, corner // 2, corner % 2) * by_sample
                to_y, to_x = i * whole + dy, j * whole + dx
                _add_at(grad_image, values, tile, to_y, to_x, orphan, channel, INPUTS)
        values = dot(merged.to(own_grad.dtype), matrix, zeros)
        _add_at(grad_image, values, tile, i * whole, j * whole, exists, channel, INPUTS)


@triton.jit(do_not_specialize=["tiles", "tiles_per_run", "height", "width"])
def rate_and_weight_gradient(
    grad,
    image,
    rates,
    weights,
    grad_rates,
    partial_sums,
    tiles,
    tiles_per_run,
    height,
    width,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    IN_BLOCK: tl.constexpr,
    OUT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Add to `grad_rates`, and store one sum of the weights' gradient per run of tiles.

    Grid: runs × 9 taps, blocks of inputs, blocks of outputs. With one tap to a program, that sum
    stays in registers and needs no atomics, and the nine programs of a run share the L2 cache.
    """
    run, tap = tl.program_id(0) // 9, tl.program_id(0) % 9
    i, j = tap // 3 - 1, tap % 3 - 1
    channel = tl.program_id(1) * IN_BLOCK + tl.arange(0, IN_BLOCK)
    output = tl.program_id(2) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
    matrix = tl.trans(tl.load(tap_matrix(weights, tap, channel, output, ROWS, COLUMNS)))
    total = tl.zeros((IN_BLOCK, OUT_BLOCK), tl.float32)
    for number in range(run * tiles_per_run, tl.minimum((run + 1) * tiles_per_run, tiles)):
        tile = tile_at(number, height, width)
        whole, fraction, exists = split_rate(rates, tile, 0, 0)
        own_grad = read(grad, tile, 0, 0, exists, output, OUTPUTS)
        dy, dx = i * whole, j * whole
        sample = read(image, tile, dy, dx, exists, channel, INPUTS)
        if tap != 4:  # the centre does not move with the rate
            near = sample.to(tl.float32)
            far = read(image, tile, dy + i, dx + j, exists, channel, INPUTS).to(tl.float32)
            slope = far - near
            rise = slope
            if i * j != 0:
                # Along a diagonal, bilinear interpolation is a parabola in the fraction.
                sides = read(image, tile, dy + i, dx, exists, channel, INPUTS).to(tl.float32)
                sides += read(image, tile, dy, dx + j, exists, channel, INPUTS).to(tl.float32)
                bend = fraction * (near + far - sides)
                rise = sides - 2 * near + bend
                slope = rise + bend
            sample = (near + fraction * rise).to(sample.dtype)
            by_sample = dot(own_grad, matrix, tl.zeros((PIXELS, IN_BLOCK), tl.float32))
            tl.atomic_add(grad_rates + tile[0], tl.sum(by_sample * slope, 1), exists, sem="relaxed")
        total = dot(tl.trans(sample), own_grad, total)
    partial_sums += run.to(tl.int64) * (9 * ROWS * COLUMNS)
    tl.store(tap_matrix(partial_sums, tap, channel, output, ROWS, COLUMNS), total)
