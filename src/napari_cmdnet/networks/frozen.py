"""Turn a trained network into the fastest equivalent for one device. It no longer trains."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks import cpu_memory
from napari_cmdnet.networks.backbones import LAYER_NORM_EPSILON, ConvNeXtBlock
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.cmdc import Fuse
from napari_cmdnet.networks.int8 import use_int8
from napari_cmdnet.networks.layers import AdaptiveConvBlock, ConvBlock, RateNet, batch_norm_affine
from napari_cmdnet.networks.torch_compat import FusedConvolution, can_fuse_convolutions

# From this size on, adding into zeroed memory of our own beats letting torch allocate the output.
_LARGE_OUTPUT = 1 << 21


@torch.no_grad()
def freeze(
    network: Network, device: torch.device, dtype: torch.dtype, int8: bool = False
) -> Network:
    """Return a copy for inference: without batch norm, in `dtype`, and fused on the CPU.

    With `int8`, ConvNeXt blocks multiply in int8 on a CPU where that is faster.
    """
    network = copy.deepcopy(network).eval()
    for module in list(network.modules()):
        if isinstance(module, ConvBlock | Fuse):
            module.fold()
    network.requires_grad_(False)
    if int8 and device.type == "cpu":
        use_int8(network)
    _convert(network, device, dtype)
    return network


def _convert(parent: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Move each layer below `parent` to the device and dtype, or replace it by a faster one."""
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    for name, child in parent.named_children():
        if isinstance(child, RateNet):
            _convert(child, device, torch.float32)
        elif isinstance(child, AdaptiveConvBlock):
            child.to(device, torch.float32 if device.type == "cpu" else dtype)
        elif isinstance(child, ConvBlock) and has_onednn and can_fuse_convolutions():
            setattr(parent, name, FusedConvBlock(child, dtype))
        elif isinstance(child, ConvNeXtBlock) and has_onednn:
            setattr(parent, name, FusedConvNeXtBlock(child, dtype))
        elif isinstance(child, nn.Upsample) and device.type == "cpu":
            setattr(parent, name, nn.Sequential(AsFloatPlanes(), child))
        elif isinstance(child, nn.BatchNorm2d):
            setattr(parent, name, ScaleAndShift(child).to(device, dtype))
        elif isinstance(child, nn.Conv2d | nn.ConvTranspose2d | nn.LayerNorm | ConvNeXtBlock):
            child.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        else:
            _convert(child, device, dtype)


class AsFloatPlanes(nn.Module):
    """A change of layout before logits are enlarged, which is slow for two interleaved channels."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` in float32, with one channel after the other."""
        return x.contiguous().float()


class ScaleAndShift(nn.Module):
    """A stand-in for a batch norm that has no convolution to be folded into.

    The batch norm's own variances would overflow half precision.
    """

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        scale, shift = batch_norm_affine(norm)
        self.scale = nn.Parameter(scale.view(-1, 1, 1), requires_grad=False)
        self.shift = nn.Parameter(shift.view(-1, 1, 1), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return `x * scale + shift`."""
        return torch.addcmul(self.shift, x, self.scale)


class FusedConvBlock(nn.Module):
    """A folded convolution block as one oneDNN call, on weights that are already in its layout."""

    def __init__(self, block: ConvBlock, dtype: torch.dtype) -> None:
        super().__init__()
        self.convolve = FusedConvolution(block.conv, dtype, relu=block.relu)
        self.stride = block.conv.stride[0]
        self.out_channels = block.conv.out_channels

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the block. If there is a residual, the result is written over it."""
        sides = [math.ceil(side / self.stride) for side in x.shape[2:]]
        shape = (len(x), self.out_channels, *sides)
        if residual is None and math.prod(shape) > _LARGE_OUTPUT:
            residual = cpu_memory.empty(shape, x.dtype).zero_()
        return self.convolve(x, residual)


class FusedConvNeXtBlock(nn.Module):
    """A `ConvNeXtBlock` that writes over its input, in bands whose hidden layer stays in cache.

    Its perceptron uses matrix products: without AVX-512, oneDNN's 1×1 convolutions are three times
    slower at these widths.
    """

    def __init__(self, block: ConvNeXtBlock, dtype: torch.dtype) -> None:
        super().__init__()
        self.depthwise = block.conv_dw.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        first, second = block.folded_perceptron()
        self.first_weight, self.first_bias = (tensor.to(dtype) for tensor in first)
        self.second_weight, self.second_bias = (tensor.to(dtype) for tensor in second)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block, in place if `x` is channels-last."""
        x = x.contiguous(memory_format=torch.channels_last)
        channels = x.shape[1]
        totals = x.permute(0, 2, 3, 1).view(-1, channels)
        mixed = self.depthwise(x).permute(0, 2, 3, 1).reshape(-1, channels)
        band_pixels = _LARGE_OUTPUT // len(self.first_bias)
        for total, band in zip(totals.split(band_pixels), mixed.split(band_pixels), strict=True):
            normalised = F.layer_norm(band, (channels,), eps=LAYER_NORM_EPSILON)
            hidden = F.gelu(F.linear(normalised, self.first_weight, self.first_bias))
            total += F.linear(hidden, self.second_weight, self.second_bias)
        return x
