"""Launch the Triton kernels, where they can run. Triton is imported on first use."""

import logging
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from napari_cmdnet.networks.asc import layout

_TILE_WIDTH = 16
_WEIGHT_PROGRAMS = 4096  # several waves on the largest cards, yet few partial sums to add

_log = logging.getLogger(__name__)


def can_run(x: Tensor) -> bool:
    """Whether the kernels serve `x`. They number pixels in 32 bits and add atomically."""
    return (
        x.numel() // x.shape[1] < 2**31
        and not torch.are_deterministic_algorithms_enabled()
        and _works_on(x.device)
    )


@cache
def _works_on(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    x = torch.zeros(1, 8, 1, 1, dtype=torch.float16, device=device)
    weight = x.new_zeros(8, 8, 3, 3)
    try:
        forward(x, x[:, :1], weight, None, False)
    except Exception as error:  # no Triton, C compiler or matching driver: each has its own type
        _log.warning("Triton cannot run on %s, so ASC layers use plain torch: %s", device, error)
        return False
    return True


def _kernels() -> ModuleType:
    return import_module("napari_cmdnet.networks.asc.cuda_kernels")


def _block(channels: int, dtype: torch.dtype) -> int:
    """Channels that a program handles at once: a power of two, 128 bytes at most."""
    return min(max(16, 1 << (channels - 1).bit_length()), 128 // dtype.itemsize)


class _Launch:
    """The packed operands and the compile-time constants that all three kernels share."""

    def __init__(self, x: Tensor, rate: Tensor, weight: Tensor) -> None:
        self.x, self.rate = layout.pack_image(x, x.dtype), rate.float().contiguous()
        self.batch, self.height, self.width, self.inputs = self.x.shape
        self.in_block, self.out_block = _block(self.inputs, x.dtype), _block(len(weight), x.dtype)
        self.in_blocks = -(-self.inputs // self.in_block)
        self.out_blocks = -(-len(weight) // self.out_block)
        self.weight = layout.pack_weight(
            weight, self.in_blocks * self.in_block, self.out_blocks * self.out_block, x.dtype
        )

    def tiles(self, pixels: int) -> int:
        rows = -(-self.height // (pixels // _TILE_WIDTH))
        return self.batch * rows * -(-self.width // _TILE_WIDTH)

    def constants(self, outputs: int, pixels: int) -> dict[str, int]:
        return {
            "height": self.height,
            "width": self.width,
            "INPUTS": self.inputs,
            "OUTPUTS": outputs,
            "IN_BLOCK": self.in_block,
            "OUT_BLOCK": self.out_block,
            "PIXELS": pixels,
            "TILE_WIDTH": _TILE_WIDTH,
            "num_warps": 4,
            "num_stages": 1,  # gathers feed arithmetic, so staging them only costs shared memory
        }


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    launch, outputs = _Launch(x, rate, weight), len(weight)
    out = x.new_empty(launch.batch, launch.height, launch.width, outputs)
    bias = x.new_zeros(outputs, dtype=torch.float32) if bias is None else bias.float().contiguous()
    # A larger tile spreads the loading of the weights, as long as it fits the registers.
    pixels = 128 if x.dtype == torch.float16 and max(launch.inputs, outputs) <= 32 else 64
    with torch.cuda.device_of(x):
        _kernels().forward[launch.tiles(pixels), launch.out_blocks](
            launch.x,
            launch.rate,
            launch.weight,
            bias,
            out,
            0.0 if relu else -torch.inf,
            **launch.constants(outputs, pixels),
        )
    return out.permute(0, 3, 1, 2)


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    launch, grad, pixels = _Launch(x, rate, weight), layout.pack_image(grad, x.dtype), 64
    tiles, blocks = launch.tiles(pixels), launch.in_blocks * launch.out_blocks
    tiles_per_run = -(-tiles // max(1, _WEIGHT_PROGRAMS // (9 * blocks)))
    runs = -(-tiles // tiles_per_run)
    grad_x = x.new_zeros(launch.x.shape, dtype=torch.float32)
    grad_rate = grad_x.new_zeros(rate.shape)
    partial_sums = grad_x.new_empty(runs, *launch.weight.shape)
    constants = launch.constants(grad.shape[3], pixels)
    with torch.cuda.device_of(x):
        _kernels().input_gradient[tiles, launch.in_blocks, launch.out_blocks](
            grad, launch.rate, launch.weight, grad_x, **constants
        )
        _kernels().rate_and_weight_gradient[9 * runs, launch.in_blocks, launch.out_blocks](
            grad,
            launch.x,
            launch.rate,
            launch.weight,
            grad_rate,
            partial_sums,
            tiles,
            tiles_per_run,
            **constants,
        )
    return (
        layout.unpack_image(grad_x, x.shape[1], x.dtype),
        grad_rate.to(rate.dtype),
        layout.unpack_weight(partial_sums.sum(0), weight),
    )
