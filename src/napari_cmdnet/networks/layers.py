"""The few building blocks that all networks are made of, so that each is tuned in one place."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks import cpu_resizing
from napari_cmdnet.networks.asc import adaptive_conv


class Unit(nn.Module):
    """Convolution, batch norm, residual sum and ReLU; all but the first are optional.

    Inference may write the output over the residual.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        *,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm: bool = True,
        relu: bool = True,
        bias: bool | None = None,
    ) -> None:
        super().__init__()
        bias = not norm if bias is None else bias
        padding = kernel // 2 * dilation
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias)
        self.norm: nn.Module = nn.BatchNorm2d(outputs) if norm else nn.Identity()
        self.relu = relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._finish(self.conv(x), residual)

    def _finish(self, y: Tensor, residual: Tensor | None) -> Tensor:
        y = self.norm(y)
        if residual is not None:
            y += residual
        return y.relu_() if self.relu else y

    def fold(self) -> None:
        if isinstance(self.norm, nn.BatchNorm2d):
            self.absorb(*affine_of(self.norm))
            self.norm = nn.Identity()

    def absorb(self, scale: Tensor, shift: Tensor | None) -> None:
        """Change the convolution so that its output is multiplied by `scale` and shifted."""
        conv = self.conv
        conv.weight = nn.Parameter(conv.weight * scale.view(-1, 1, 1, 1))
        if conv.bias is not None:
            shift = conv.bias * scale + (0 if shift is None else shift)
        if shift is not None:
            conv.bias = nn.Parameter(shift)


class AdaptiveUnit(Unit):
    """A `Unit` whose 3×3 taps lie `rate` pixels apart."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        norm: bool = True,
        relu: bool = True,
        bias: bool | None = None,
    ) -> None:
        super().__init__(inputs, outputs, 3, norm=norm, relu=relu, bias=bias)

    def forward(self, x: Tensor, rate: Tensor, residual: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if residual is None and isinstance(self.norm, nn.Identity):
            return adaptive_conv(x, rate, self.conv.weight, self.conv.bias, relu=self.relu)
        y = adaptive_conv(x, rate, self.conv.weight, self.conv.bias)
        if y.requires_grad and isinstance(self.norm, nn.Identity):
            y = y.clone()  # autograd forbids changing the operator's output in place
        return self._finish(y, residual)


class RateNet(nn.Sequential):
    """ASCNet's three convolutions that give each pixel its rate.

    It always works in float32: half precision would move the taps by a visible share of a pixel.
    """

    def __init__(self, inputs: int, initial_rate: float = 3.0) -> None:
        units = [Unit(a, b, 3, norm=False) for a, b in ((inputs, 8), (8, 4), (4, 1))]
        super().__init__(*units)
        # Positive biases keep these narrow ReLU layers alive at the start of training.
        for unit, bias in zip(units, (0.1, 0.1, initial_rate), strict=True):
            nn.init.kaiming_normal_(unit.conv.weight, nonlinearity="relu")
            unit.conv.bias = nn.Parameter(torch.full((unit.conv.out_channels,), bias))
        nn.init.normal_(units[-1].conv.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            rate: Tensor = super().forward(x.float())
        return rate


class MaxPool(nn.Module):
    """Halves the resolution."""

    def __init__(self, size: int = 2) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, self.size, 2)


def affine_of(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The scale and shift per channel that a trained batch norm amounts to."""
    assert norm.running_var is not None
    assert norm.running_mean is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale, norm.bias - norm.running_mean * scale


def max_pool(x: Tensor, size: int, stride: int) -> Tensor:
    padding = (size - stride + 1) // 2
    if cpu_resizing.accepts(x):
        return cpu_resizing.max_pool(x, size, stride, padding)
    return F.max_pool2d(x, size, stride, padding)


def add_enlarged(total: Tensor | None, x: Tensor, factor: int) -> Tensor:
    """`total` plus `x` enlarged bilinearly. Inference may reuse the memory of `total`."""
    if cpu_resizing.accepts(x):
        return cpu_resizing.enlarge(x, factor, total, multiply=False)
    return _enlarged(x, factor) if total is None else total + _enlarged(x, factor)


def multiply_by_enlarged(total: Tensor, x: Tensor, factor: int) -> Tensor:
    """`total` times `x` enlarged bilinearly. Inference may reuse the memory of `total`."""
    if cpu_resizing.accepts(x):
        return cpu_resizing.enlarge(x, factor, total, multiply=True)
    return total * _enlarged(x, factor)


def _enlarged(x: Tensor, factor: int) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # autocast would widen it to float32
        return F.interpolate(x, scale_factor=factor, mode="bilinear")
