"""Launch the Triton kernels, where they can run. Triton is imported on first use."""

import logging
from functools import cache

import torch
from torch import Tensor

from napari_cmdnet.networks.asc import layout
from napari_cmdnet.networks.asc.triton_loading import load_triton

_TILE_SIDE = 8  # as in `cuda_tiles`
# Several waves on the largest cards, yet long runs of tiles that share their weights and sums.
_PROGRAMS = 8192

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
        load_triton()
        forward(x, x[:, :1], weight, None, False)
    except Exception as error:  # no Triton, C compiler or matching driver: each has its own type
        _log.warning("Triton cannot run on %s, so ASC layers use plain torch: %s", device, error)
        return False
    return True


def _block(channels: int, largest: int) -> int:
    """Channels that a program handles at once: a power of two that the tensor cores accept."""
    return min(max(16, 1 << (channels - 1).bit_length()), largest)


class _Operands:
    """The packed tensors and the arguments that all three kernels share."""

    def __init__(self, x: Tensor, rate: Tensor, weight: Tensor) -> None:
        self.x, self.rate = layout.pack_image(x, x.dtype), rate.float().contiguous()
        batch, height, width, inputs = self.x.shape
        in_block = _block(inputs, 64 // x.element_size())
        out_block = _block(len(weight), 128 // x.element_size())
        rows, columns = layout.round_up(inputs, in_block), layout.round_up(len(weight), out_block)
        self.weight = layout.pack_weight(weight, rows, columns, x.dtype)
        self.in_blocks, self.out_blocks = rows // in_block, columns // out_block
        self.tiles = batch * -(-height // _TILE_SIDE) * -(-width // _TILE_SIDE)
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

    def runs(self, programs_per_run: int) -> tuple[int, int]:
        """Into how many runs the tiles fall, and the length of each."""
        length = -(-self.tiles // max(1, _PROGRAMS // programs_per_run))
        return -(-self.tiles // length), length


def forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    from napari_cmdnet.networks.asc import cuda_forward

    packed, outputs = _Operands(x, rate, weight), len(weight)
    out = x.new_empty(*packed.x.shape[:3], outputs)
    bias = x.new_zeros(outputs, dtype=torch.float32) if bias is None else bias.float().contiguous()
    runs, length = packed.runs(packed.out_blocks)
    tensors = packed.x, packed.rate, packed.weight, bias, out
    with torch.cuda.device_of(x):
        cuda_forward.forward[runs, packed.out_blocks](
            *tensors, packed.tiles, length, RELU=relu, OUTPUTS=outputs, **packed.arguments
        )
    return out.permute(0, 3, 1, 2)


def backward(
    grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from napari_cmdnet.networks.asc import cuda_backward

    packed, grad = _Operands(x, rate, weight), layout.pack_image(grad, x.dtype)
    blocks = packed.in_blocks, packed.out_blocks
    runs, length = packed.runs(9 * packed.in_blocks * packed.out_blocks)
    grad_x = x.new_zeros(packed.x.shape, dtype=torch.float32)
    grad_rate = grad_x.new_zeros(rate.shape)
    partial_sums = grad_x.new_empty(runs, *packed.weight.shape)
    tensors = grad, packed.x, packed.rate, packed.weight, grad_rate, partial_sums
    with torch.cuda.device_of(x):
        cuda_backward.input_gradient[packed.tiles, *blocks](
            grad, packed.rate, packed.weight, grad_x, OUTPUTS=grad.shape[3], **packed.arguments
        )
        cuda_backward.rate_and_weight_gradient[9 * runs, *blocks](
            *tensors, packed.tiles, length, OUTPUTS=grad.shape[3], **packed.arguments
        )
    return (
        layout.unpack_image(grad_x, x.shape[1], x.dtype),
        grad_rate.to(rate.dtype),
        layout.unpack_weight(partial_sums.sum(0), weight),
    )
