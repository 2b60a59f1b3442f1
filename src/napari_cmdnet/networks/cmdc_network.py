"""What the networks that take CMDC share, and ASC in place of their 3×3 convolutions."""

from collections.abc import Collection, Iterable
from contextvars import ContextVar

import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.base import Backbone, Network, Output
from napari_cmdnet.networks.cmdc import DenseDecoder, DenseEncoder
from napari_cmdnet.networks.layers import AdaptiveUnit, RateNet, Unit

# The rate field of the pass in progress, so that the host's blocks need not hand it down.
_rate: ContextVar[Tensor] = ContextVar("rate")


class SharedRateUnit(nn.Module):
    """Stands in for a 3×3 `Unit`. At a rate of 1 it is that unit, with its dilation."""

    def __init__(self, unit: Unit, coarser: int) -> None:
        super().__init__()
        conv = unit.conv
        self.coarser, self.dilation = coarser, conv.dilation[0]
        self.adaptive = AdaptiveUnit(
            conv.in_channels,
            conv.out_channels,
            norm=isinstance(unit.norm, nn.BatchNorm2d),
            relu=unit.relu,
            bias=conv.bias is not None,
        )
        self.adaptive.load_state_dict(unit.state_dict())

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y: Tensor = self.adaptive(x, _reduced(_rate.get(), self.coarser) * self.dilation, residual)
        return y


class Host(Network):
    alignment = 32
    encoder: DenseEncoder
    decoder: DenseDecoder
    backbone: Backbone | None = None
    """The plan of the encoder's stages, if they can take pretrained weights."""

    def __init__(self, contour: bool) -> None:
        super().__init__()
        self.has_contour = contour
        self.rate: RateNet | None = None

    def make_adaptive(
        self, strides: Collection[int], parts: Iterable[tuple[int, nn.Module]]
    ) -> None:
        """Give ASC to those `parts` that work at one of `strides`.

        As in ASCNet, one rate field is computed from the image and shared by all layers. Each
        reads it in its own pixels.
        """
        if not strides:
            return
        self._finest = min(strides)
        for stride, part in parts:
            if stride in strides:
                _replace_in(part, stride // self._finest)
        self.rate = RateNet(3, initial_rate=1.0)
        self.rate_stride = self.rate_stride or self._finest
        self.floats_per_pixel += 32 // self._finest**2

    def describing_layer(self) -> nn.Module:
        return self.encoder.stages[3]

    def imitated_layers(self) -> list[nn.Module]:
        return [*list(self.encoder.stages)[2:4], *self.decoder]

    def encoder_parameters(self) -> list[nn.Parameter]:
        return list(self.encoder.parameters())

    def logits_of(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """And a rate field of the host's own, which is then the one that is reported."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> Output:
        if self.rate is None:
            return self.output(*self.logits_of(image))
        shared = self.rate(_reduced(image, self._finest))
        token = _rate.set(shared)
        try:
            logits, own = self.logits_of(image)
        finally:
            _rate.reset(token)
        return self.output(logits, shared if own is None else own)


def _reduced(x: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(x, factor) if factor > 1 else x


def _replace_in(parent: nn.Module, coarser: int) -> None:
    for name, child in parent.named_children():
        if type(child) is not Unit:
            _replace_in(child, coarser)
        elif child.conv.kernel_size == (3, 3) and child.conv.stride == (1, 1):
            setattr(parent, name, SharedRateUnit(child, coarser))
