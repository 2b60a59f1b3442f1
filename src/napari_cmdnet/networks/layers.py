"""The few building blocks that all networks are made of, so that each is tuned in one place."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks import cpu_resizing
from napari_cmdnet.networks.asc import adaptive_conv


class ConvBlock(nn.Module):
    """Convolution, batch norm, residual sum and ReLU; all but the first are optional.

    The convolution is padded, so that only the stride changes the size. By default it has a bias
    only if no batch norm follows.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm: bool = True,
        relu: bool = True,
        bias: bool | None = None,
    ) -> None:
        super().__init__()
        if bias is None:
            bias = not norm
        self.conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            padding=kernel_size // 2 * dilation,
            dilation=dilation,
            groups=groups,
            bias=bias,
        )
        self.norm: nn.Module = nn.BatchNorm2d(out_channels) if norm else nn.Identity()
        self.relu = relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the block. Inference may write the output over the residual."""
        return self._after_convolution(self.conv(x), residual)

    def _after_convolution(self, y: Tensor, residual: Tensor | None) -> Tensor:
        y = self.norm(y)
        if residual is not None:
            y += residual
        return y.relu_() if self.relu else y

    def fold(self) -> None:
        """Fold the batch norm, with its running statistics, into the convolution."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.fold_affine(*batch_norm_affine(self.norm))
            self.norm = nn.Identity()

    def fold_affine(self, scale: Tensor, shift: Tensor | None) -> None:
        """Change the convolution so that each output channel is scaled and then shifted."""
        conv = self.conv
        conv.weight = nn.Parameter(conv.weight * scale.view(-1, 1, 1, 1))
        if conv.bias is not None:
            shift = conv.bias * scale + (0 if shift is None else shift)
        if shift is not None:
            conv.bias = nn.Parameter(shift)


class AdaptiveConvBlock(ConvBlock):
    """A 3×3 block with the adaptive-scale convolution: its taps lie `rate` pixels apart."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        norm: bool = True,
        relu: bool = True,
        bias: bool | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, 3, norm=norm, relu=relu, bias=bias)

    def forward(self, x: Tensor, rate: Tensor, residual: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """Apply the block, with a `rate` of (batch, 1, height, width) in the pixels of `x`."""
        has_norm = not isinstance(self.norm, nn.Identity)
        if residual is None and not has_norm:
            return adaptive_conv(x, rate, self.conv.weight, self.conv.bias, relu=self.relu)
        y = adaptive_conv(x, rate, self.conv.weight, self.conv.bias)
        if y.requires_grad and not has_norm:
            y = y.clone()  # autograd forbids changing the operator's output in place
        return self._after_convolution(y, residual)


class RateNet(nn.Sequential):
    """ASCNet's three convolutions that give each pixel its rate."""

    def __init__(self, in_channels: int, initial_rate: float = 3.0) -> None:
        widths = (in_channels, 8, 4, 1)
        blocks = [ConvBlock(inputs, outputs, 3, norm=False) for inputs, outputs in pairwise(widths)]
        super().__init__(*blocks)
        # Positive biases keep these narrow ReLU layers alive at the start of training.
        for block, bias in zip(blocks, (0.1, 0.1, initial_rate), strict=True):
            nn.init.kaiming_normal_(block.conv.weight, nonlinearity="relu")
            block.conv.bias = nn.Parameter(torch.full((block.conv.out_channels,), bias))
        nn.init.normal_(blocks[-1].conv.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        """Return the rate field of `x`, as (batch, 1, height, width) in float32.

        Half precision would move the taps by a visible share of a pixel.
        """
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class MaxPool(nn.Module):
    """Max pooling with a stride of 2."""

    def __init__(self, size: int = 2) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        """Halve the height and width of `x`."""
        return max_pool(x, self.size, stride=2)


def batch_norm_affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the scale and shift per channel that a trained batch norm amounts to."""
    assert norm.running_var is not None
    assert norm.running_mean is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    shift = norm.bias - norm.running_mean * scale
    return scale, shift


def max_pool(x: Tensor, size: int, stride: int) -> Tensor:
    """Take the maximum of each window, padded so that the sides shrink by exactly `stride`."""
    padding = (size - stride + 1) // 2
    if cpu_resizing.accepts(x):
        return cpu_resizing.max_pool(x, size, stride, padding)
    return F.max_pool2d(x, size, stride, padding)


def upsample(x: Tensor, factor: int) -> Tensor:
    """Enlarge `x` bilinearly by a whole factor."""
    if cpu_resizing.accepts(x):
        return cpu_resizing.upsample(x, factor)
    with torch.autocast(x.device.type, enabled=False):  # autocast would widen it to float32
        return F.interpolate(x, scale_factor=factor, mode="bilinear")


def add_upsampled(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """Return `total + upsample(x, factor)`. Inference may reuse the memory of `total`."""
    if cpu_resizing.accepts(x):
        return cpu_resizing.add_upsampled(total, x, factor)
    return total + upsample(x, factor)


def multiply_by_upsampled(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """Return `total * upsample(x, factor)`. Inference may reuse the memory of `total`."""
    if cpu_resizing.accepts(x):
        return cpu_resizing.multiply_by_upsampled(total, x, factor)
    return total * upsample(x, factor)
