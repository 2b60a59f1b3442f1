"""Every private name of torch that the package uses, each with a public fallback.

A release of torch may rename these or change their arguments. Each is therefore tried once, on
first use. If it fails, public functions give the same result, only more slowly.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

# oneDNN picks the layout of its weights for an input of about this height and width.
_TYPICAL_SIDE = 128


def _works(call: Callable[[], object]) -> bool:
    """Return whether a call runs: its names still exist and still take these arguments."""
    try:
        call()
    except (AttributeError, TypeError, RuntimeError):
        return False
    return True


def cpu_has_bfloat16() -> bool:
    """Return whether convolutions in bfloat16 run in this CPU's hardware, without emulation."""
    return torch.backends.mkldnn.is_available() and _probe_bfloat16()


@cache
def _probe_bfloat16() -> bool:
    try:
        return bool(
            torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
        )
    except (AttributeError, TypeError, RuntimeError):
        # Older releases have only the private names, and float32 is always safe.
        if not hasattr(torch.cpu, "get_capabilities"):
            return False
        return bool(torch.cpu.get_capabilities().get("avx512_bf16", False))


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """Multiply each tensor by `factor`, in place."""
    if _probe_foreach():
        torch._foreach_mul_(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


def add_all(totals: list[Tensor], addends: list[Tensor], alpha: float) -> None:
    """Add `alpha` times each addend to the total at the same index, in place."""
    if _probe_foreach():
        torch._foreach_add_(totals, addends, alpha=alpha)
        return
    for total, addend in zip(totals, addends, strict=True):
        total.add_(addend, alpha=alpha)


@cache
def _probe_foreach() -> bool:
    def call() -> None:
        tensors = [torch.zeros(1)]
        torch._foreach_mul_(tensors, 0.5)
        torch._foreach_add_(tensors, [torch.zeros(1)], alpha=0.5)

    return _works(call)


class FusedConvolution:
    """A convolution, a residual sum and a ReLU as one oneDNN call on the CPU.

    Make one only if `can_fuse_convolutions()`. The fallback is the `nn.Conv2d` that it came from.
    """

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype, *, relu: bool) -> None:
        weight: Tensor = conv.weight
        if conv.groups > 1:  # oneDNN is faster on the dense form of a few narrow groups
            rows = torch.block_diag(*weight.flatten(1).chunk(conv.groups))
            weight = rows.view(conv.out_channels, conv.in_channels, *conv.kernel_size)
        groups = 1
        self._geometry = (list(conv.padding), list(conv.stride), list(conv.dilation), groups)
        input_shape = [1, conv.in_channels, _TYPICAL_SIDE, _TYPICAL_SIDE]
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(
            weight.to(dtype), *self._geometry, input_shape
        )
        self._bias = None if conv.bias is None else conv.bias.to(dtype)
        self._relu = relu

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve `x`. If there is a residual, the result is written over it."""
        arguments = (x, self._weight, self._bias, *self._geometry)
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(
                *arguments, "relu" if self._relu else "none", [], ""
            )
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, *arguments, "add", None, "relu" if self._relu else None, [], None
        )


def can_fuse_convolutions() -> bool:
    """Return whether `FusedConvolution` works with this build of torch."""
    return torch.backends.mkldnn.is_available() and _probe_fused_convolution()


@cache
def _probe_fused_convolution() -> bool:
    # Initialising weights would draw random numbers, and so change a seeded run.
    conv = nn.Conv2d(2, 2, 3, padding=1, device="meta")
    conv.weight = nn.Parameter(torch.zeros(2, 2, 3, 3), requires_grad=False)
    conv.bias = None

    def call() -> None:
        fused = FusedConvolution(conv, torch.float32, relu=True)
        x = torch.zeros(1, 2, 4, 4).contiguous(memory_format=torch.channels_last)
        fused(x, residual=fused(x))

    return _works(call)
