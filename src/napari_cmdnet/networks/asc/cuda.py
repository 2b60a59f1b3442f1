"""Launch the Triton kernels, where they can run. Triton is imported on first use."""

import logging
import math
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from napari_cmdnet.core.geometry import round_up
from napari_cmdnet.networks.asc import layout, reference
from napari_cmdnet.networks.asc.triton_loading import load_triton

_TILE_SIDE = 8  # as in `cuda_tiles`
# Several waves on the largest cards, yet long runs of tiles that share their weights and sums.
_PROGRAMS = 8192
_TRIAL_TOLERANCE = 0.05
"""As a share of the largest value. Rounding stays far below it, and a misplaced tap far above."""

_log = logging.getLogger(__name__)


def can_run(x: Tensor, is_backward: bool) -> bool:
    """Return whether the kernels can take `x`. They number pixels in 32 bits and add atomically."""
    return (
        x.numel() // x.shape[1] < 2**31
        and not torch.are_deterministic_algorithms_enabled()
        and works_on(x.device, x.dtype, is_backward)
    )


@cache
def works_on(device: torch.device, dtype: torch.dtype, is_backward: bool) -> bool:
    """Return whether a device is recent enough, and gets a tiny convolution right.

    Each precision and each direction has kernels of its own, and any of them may be miscompiled.
    """
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        load_triton()
        _compare_with_reference(device, dtype, is_backward)
    except Exception as error:  # no Triton, C compiler or matching driver: each has its own type
        _log.warning("Triton cannot run on %s, so ASC layers use plain torch: %s", device, error)
        return False
    return True


def _compare_with_reference(device: torch.device, dtype: torch.dtype, is_backward: bool) -> None:
    """Run the kernels on an image of a few tiles, and raise if plain torch gives other values."""
    generator = torch.Generator().manual_seed(0)  # or the trial would change a seeded run
    images = torch.randn(2, 1, 8, _TILE_SIDE + 1, _TILE_SIDE + 3, generator=generator)
    grad, x = images.to(device, dtype)
    rate = 3 * torch.rand(x[:, :1].shape, generator=generator).to(device)
    weight = torch.randn(8, 8, 3, 3, generator=generator).to(device)
    pairs: Iterable[tuple[Tensor, Tensor]]
    if is_backward:
        operands = grad, x, rate, weight
        pairs = zip(backward(*operands), reference.backward(*operands), strict=True)
    else:
        arguments = x, rate, weight, None, False
        pairs = [(forward(*arguments), reference.forward(*arguments))]
    for found, right in pairs:
        if not (found - right).abs().max() <= _TRIAL_TOLERANCE * right.abs().max():  # NaN too
            raise RuntimeError("its kernels compute wrong results")


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Compute `adaptive_conv` on a CUDA device."""
    from napari_cmdnet.networks.asc import cuda_forward

    packed = _Operands(x, rate, weight)
    outputs = len(weight)
    out = x.new_empty(*packed.x.shape[:3], outputs)
    bias = x.new_zeros(outputs, dtype=torch.float32) if bias is None else bias.float().contiguous()
    runs, tiles_per_run = packed.split_into_runs(packed.out_blocks)
    tensors = (packed.x, packed.rate, packed.weight, bias, out)
    with torch.cuda.device_of(x):
        cuda_forward.forward[runs, packed.out_blocks](
            *tensors, packed.tiles, tiles_per_run, RELU=relu, OUTPUTS=outputs, **packed.arguments
        )
    return out.permute(0, 3, 1, 2)


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients by x, rate and weight, given that by the output before its ReLU."""
    from napari_cmdnet.networks.asc import cuda_backward

    packed = _Operands(x, rate, weight)
    grad = layout.pack_image(grad, x.dtype)
    outputs = grad.shape[3]
    blocks = (packed.in_blocks, packed.out_blocks)
    runs, tiles_per_run = packed.split_into_runs(9 * packed.in_blocks * packed.out_blocks)
    grad_x = x.new_zeros(packed.x.shape, dtype=torch.float32)
    grad_rate = grad_x.new_zeros(rate.shape)
    partial_sums = grad_x.new_empty(runs, *packed.weight.shape)
    tensors = (grad, packed.x, packed.rate, packed.weight, grad_rate, partial_sums)
    with torch.cuda.device_of(x):
        cuda_backward.input_gradient[packed.tiles, *blocks](
            grad, packed.rate, packed.weight, grad_x, OUTPUTS=outputs, **packed.arguments
        )
        cuda_backward.rate_and_weight_gradient[9 * runs, *blocks](
            *tensors, packed.tiles, tiles_per_run, OUTPUTS=outputs, **packed.arguments
        )
    return (
        layout.unpack_image(grad_x, x.shape[1], x.dtype),
        grad_rate.to(rate.dtype),
        layout.unpack_weight(partial_sums.sum(0), weight),
    )


class _Operands:
    """The packed tensors and the arguments that all three kernels share."""

    def __init__(self, x: Tensor, rate: Tensor, weight: Tensor) -> None:
        self.x = layout.pack_image(x, x.dtype)
        self.rate = rate.float().contiguous()
        batch, height, width, inputs = self.x.shape
        outputs = len(weight)
        in_block = _block_size(inputs, largest=64 // x.element_size())
        out_block = _block_size(outputs, largest=128 // x.element_size())
        rows = round_up(inputs, in_block)
        columns = round_up(outputs, out_block)
        self.weight = layout.pack_weight(weight, rows, columns, x.dtype)
        self.in_blocks = rows // in_block
        self.out_blocks = columns // out_block
        self.tiles = batch * math.ceil(height / _TILE_SIDE) * math.ceil(width / _TILE_SIDE)
        self.arguments = {
            "height": height,
            "width": width,
            "INPUTS": inputs,
            "IN_BLOCK": in_block,
            "OUT_BLOCK": out_block,
            "ROWS": rows,
            "COLUMNS": columns,
            "num_warps": 4,
            "num_stages": 1,  # gathers feed arithmetic, so staging them only costs shared memory
            "enable_fp_fusion": True,
        }

    def split_into_runs(self, programs_per_run: int) -> tuple[int, int]:
        """Return into how many runs the tiles fall, and the length of each.

        A run is a range of tiles that one program handles, one after another.
        """
        most_runs = max(1, _PROGRAMS // programs_per_run)
        tiles_per_run = math.ceil(self.tiles / most_runs)
        return math.ceil(self.tiles / tiles_per_run), tiles_per_run


def _block_size(channels: int, largest: int) -> int:
    """Return the channels that a program handles at once: a power of two for the tensor cores."""
    power_of_two = 1 << (channels - 1).bit_length()
    return min(max(16, power_of_two), largest)
