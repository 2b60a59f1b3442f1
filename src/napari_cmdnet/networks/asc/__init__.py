"""The adaptive-scale convolution of ASCNet."""

from torch import Tensor

from napari_cmdnet.networks.asc import reference

__all__ = ["adaptive_conv"]


def adaptive_conv(
    x: Tensor, rate: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """A 3×3 convolution whose taps lie `rate` pixels apart, bilinear, with zeros outside."""
    return reference.forward(x, rate, weight, bias, relu)
