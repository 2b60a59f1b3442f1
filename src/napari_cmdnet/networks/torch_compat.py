"""Every private name of torch that the package uses, each with a public fallback.

A release of torch may rename these or change their arguments. Each is therefore tried once, on
first use. If it fails, public functions give the same result, only more slowly.
"""

import platform
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

# oneDNN picks the layout of its weights for an input of about this height and width.
_TYPICAL_SIDE = 128
_TYPICAL_ROWS = 1024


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


class Int8Product:
    """A product of bytes with int8 weights as one oneDNN call on the CPU.

    Make one only if `int8_pair_limit()` is above 0, and keep to that limit.

    Args:
        weight: (outputs, inputs), in int8.
        steps: For each output, what a weight of 1 stands for.
    """

    def __init__(self, weight: Tensor, steps: Tensor) -> None:
        self._weight = torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.shape[1]])
        self._steps = steps
        self._zeros = torch.zeros(len(steps), dtype=torch.int64)

    def __call__(self, x: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Multiply (rows, inputs) by the weights, and return (rows, outputs)."""
        inputs = (torch.from_numpy(x), 1.0, 0)
        weights = (self._weight, self._steps, self._zeros, None)
        outputs = (1.0, 0, torch.float32)
        product: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            *inputs, *weights, *outputs, "none", [], ""
        )
        return product.numpy()


@cache
def int8_pair_limit() -> int:
    """Return the largest sum that two neighbouring weights of an `Int8Product` may have.

    Without VNNI, a CPU adds pairs of products in 16 bits, which larger weights would overflow.
    The limit is 0 where int8 is not to be used: only for x86 with AVX2 is it known to be faster.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not is_x86 or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return 0
    brightest = np.full((16, 64), 255, np.uint8)
    for weight, limit in ((127, 255), (64, 128)):
        try:
            multiply = Int8Product(torch.full((64, 64), weight, dtype=torch.int8), torch.ones(64))
            if (multiply(brightest) == 64 * 255 * weight).all():
                return limit
        except (AttributeError, TypeError, RuntimeError):
            break
    return 0
