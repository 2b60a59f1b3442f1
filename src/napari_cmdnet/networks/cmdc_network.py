"""The base class of the networks that take CMDC, and ASC in place of their 3×3 convolutions."""

from collections.abc import Collection, Iterable
from contextvars import ContextVar

import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.backbones import Backbone
from napari_cmdnet.networks.base import Network, NetworkOutput
from napari_cmdnet.networks.cmdc import DenseDecoder, DenseEncoder
from napari_cmdnet.networks.layers import AdaptiveConvBlock, ConvBlock, RateNet

# The rate field of the pass in progress, so that a network's blocks need not hand it down.
_shared_rate: ContextVar[Tensor] = ContextVar("rate")


class CMDCNetwork(Network):
    """An encoder and a decoder with dense connections, and optionally adaptive convolutions.

    A subclass builds `encoder` and `decoder`, calls `make_adaptive` and defines `compute_logits`.
    """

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
        """Replace the unstrided 3×3 convolutions at some strides by adaptive-scale ones.

        As in ASCNet, one rate field is computed from the image and shared by all layers. Each
        reads it in its own pixels.

        Args:
            strides: Where to replace them, in input pixels per pixel.
            parts: The network's parts, each after the stride that it works at.
        """
        if not strides:
            return
        self._shared_rate_stride = min(strides)
        for stride, part in parts:
            if stride in strides:
                _replace_convolutions(part, rate_pooling=stride // self._shared_rate_stride)
        self.rate = RateNet(3, initial_rate=1.0)
        self.rate_stride = self.rate_stride or self._shared_rate_stride
        self.floats_per_pixel += 32 // self._shared_rate_stride**2

    def embedding_layer(self) -> nn.Module:
        """Return the encoder's fourth stage."""
        return self.encoder.stages[3]

    def distillation_layers(self) -> list[nn.Module]:
        """Return the encoder's third and fourth stages, and every stage of the decoder."""
        return [self.encoder.stages[2], self.encoder.stages[3], *self.decoder]

    def encoder_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the encoder's stages and of the links between them."""
        return list(self.encoder.parameters())

    def compute_logits(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the subclass's own rate field if it has one."""
        raise NotImplementedError

    def forward(self, image: Tensor) -> NetworkOutput:
        """Run the network. A subclass's own rate field is reported in place of the shared one."""
        if self.rate is None:
            return self._make_output(*self.compute_logits(image))
        shared_rate = self.rate(_downsample(image, self._shared_rate_stride))
        token = _shared_rate.set(shared_rate)
        try:
            logits, own_rate = self.compute_logits(image)
        finally:
            _shared_rate.reset(token)
        return self._make_output(logits, shared_rate if own_rate is None else own_rate)


class SharedRateBlock(nn.Module):
    """An adaptive stand-in for a 3×3 block, which reads the network's shared rate field.

    Args:
        block: The block to replace. At a rate of 1 the stand-in equals it, with its dilation.
        rate_pooling: Pixels of the rate field per pixel of this layer.
    """

    def __init__(self, block: ConvBlock, rate_pooling: int) -> None:
        super().__init__()
        conv = block.conv
        self.rate_pooling = rate_pooling
        self.dilation = conv.dilation[0]
        self.adaptive = AdaptiveConvBlock(
            conv.in_channels,
            conv.out_channels,
            norm=isinstance(block.norm, nn.BatchNorm2d),
            relu=block.relu,
            bias=conv.bias is not None,
        )
        self.adaptive.load_state_dict(block.state_dict())

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the block with the rate field of the pass in progress."""
        rate = _downsample(_shared_rate.get(), self.rate_pooling) * self.dilation
        return self.adaptive(x, rate, residual)


def _downsample(x: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(x, factor) if factor > 1 else x


def _replace_convolutions(parent: nn.Module, rate_pooling: int) -> None:
    """Put a `SharedRateBlock` in place of each plain, unstrided 3×3 block below `parent`."""
    for name, child in parent.named_children():
        if type(child) is not ConvBlock:
            _replace_convolutions(child, rate_pooling)
        elif child.conv.kernel_size == (3, 3) and child.conv.stride == (1, 1):
            setattr(parent, name, SharedRateBlock(child, rate_pooling))
