"""Register `cmdnet::adaptive_conv` with torch, and pick an implementation for each call.

`torch.library.custom_op` would be shorter, but its first call imports `torch._dynamo`.
"""

from importlib import import_module
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from napari_cmdnet.networks.asc import cuda, reference

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def adaptive_conv(
    x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Convolve with 3×3 taps that lie `rate` pixels apart: y(p) = Σ w(n) · x(p + rate(p) · n).

    Taps are bilinear and read zeros outside the image. A negative rate mirrors the kernel, and a
    NaN rate gives a NaN pixel. At a whole rate, the gradient by the rate is the one from above.

    Args:
        x: (B, Cin, H, W), fastest in `channels_last`.
        rate: (B, 1, H, W), in pixels.
        weight: (Cout, Cin, 3, 3). It and the bias may be float32 beside a half-precision `x`.
        bias: (Cout,), or None.
        relu: Whether to apply a ReLU to the result.

    Returns:
        (B, Cout, H, W) in `channels_last`, with the dtype of `x` even under autocast.
    """
    return torch.ops.cmdnet.adaptive_conv.default(x, rate, weight, bias, relu)


def has_kernels(device: torch.device) -> bool:
    """Return whether the operator has kernels of its own on a device. If not, it is far slower."""
    if device.type == "cuda":
        return cuda.works_on(device, torch.float16, False)
    return device.type == "cpu"


def _check_arguments(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """Check the shapes and devices, which the kernels trust with raw addresses."""
    if x.ndim != 4 or not x.is_floating_point():
        raise ValueError(f"x must be floating-point (B, C, H, W), not {x.dtype} {tuple(x.shape)}")
    batch, channels, height, width = x.shape
    for name, tensor, shape in (
        ("rate", rate, (batch, 1, height, width)),
        ("weight", weight, (*weight.shape[:1], channels, 3, 3)),
        ("bias", bias, tuple(weight.shape[:1])),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")


def _implementation(x: Tensor, weight: Tensor, is_backward: bool) -> ModuleType:
    """Return the module with the fastest `forward` and `backward` that can take these tensors."""
    if x.dtype in _FUSED_DTYPES and x.numel() and weight.numel():
        if x.device.type == "cpu":
            return import_module("napari_cmdnet.networks.asc.cpu")  # numba is slow to import
        if x.is_cuda and cuda.can_run(x, is_backward):
            return cuda
    return reference


def _forward(x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    _check_arguments(x, rate, weight, bias)
    return _implementation(x, weight, is_backward=False).forward(x, rate, weight, bias, relu)


def _backward(grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    _check_arguments(x, rate, weight)
    if grad.shape != (len(x), len(weight), *x.shape[2:]):
        raise ValueError(f"grad must have the output's shape, not {tuple(grad.shape)}")
    return _implementation(x, weight, is_backward=True).backward(grad, x, rate, weight)


def _empty_image(like: Tensor, channels: int) -> Tensor:
    """Allocate a channels-last tensor with the batch, height and width of `like`."""
    batch, _, height, width = like.shape
    return like.new_empty(batch, height, width, channels).permute(0, 3, 1, 2)


def _fake_forward(
    x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None, relu: bool
) -> Tensor:
    """Give the output's shape and strides without its values, for tracing."""
    _check_arguments(x, rate, weight, bias)
    return _empty_image(x, weight.shape[0])


def _fake_backward(grad: Tensor, x: Tensor, rate: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return _empty_image(x, x.shape[1]), rate.new_empty(rate.shape), weight.new_empty(weight.shape)


class _AutogradContext(Protocol):
    """What the backward pass keeps of the forward pass."""

    bias_dtype: torch.dtype | None
    saved_tensors: tuple[Tensor, Tensor, Tensor, Tensor | None]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


def _save_for_gradients(
    ctx: _AutogradContext,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, bool],
    output: Tensor,
) -> None:
    x, rate, weight, bias, relu = inputs
    ctx.save_for_backward(x, rate, weight, output if relu else None)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _gradients(ctx: _AutogradContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradient by each argument of `adaptive_conv`."""
    x, rate, weight, relu_output = ctx.saved_tensors
    if relu_output is not None:
        grad = torch.ops.aten.threshold_backward(grad, relu_output, 0)
    grad_bias = None if ctx.bias_dtype is None else grad.sum((0, 2, 3), dtype=ctx.bias_dtype)
    grad_x, grad_rate, grad_weight = torch.ops.cmdnet.adaptive_conv_backward(grad, x, rate, weight)
    return grad_x, grad_rate, grad_weight, grad_bias, None


_library = torch.library.Library("cmdnet", "FRAGMENT")
_library.define(
    "adaptive_conv(Tensor x, Tensor rate, Tensor weight, Tensor? bias, bool relu) -> Tensor"
)
_library.define(
    "adaptive_conv_backward(Tensor grad, Tensor x, Tensor rate, Tensor weight)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("adaptive_conv", _forward, "CompositeExplicitAutograd")
_library.impl("adaptive_conv_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("cmdnet::adaptive_conv", _fake_forward, lib=_library)
torch.library.register_fake("cmdnet::adaptive_conv_backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "cmdnet::adaptive_conv", _gradients, setup_context=_save_for_gradients, lib=_library
)
