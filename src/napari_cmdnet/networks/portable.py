"""A network in plain torch operations, so that it can be traced and run without this package."""

import copy
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.layers import AdaptiveUnit


class Mapper(nn.Module):
    """Normalised pixels to probabilities and tap spacings, both of the input's size."""

    def __init__(self, network: Network, mirror: int) -> None:
        super().__init__()
        self.network, self.mirror = network, mirror

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        logits, rate = self.network(F.pad(image, [self.mirror] * 4, "reflect"))
        maps = [logits.sigmoid()]
        if stride := self.network.rate_stride:
            maps.append(F.interpolate(rate * stride, scale_factor=stride, mode="bilinear"))
        return tuple(F.pad(values, [-self.mirror] * 4) for values in maps)


def portable(network: Network) -> Network:
    """A copy without the ASC operator."""
    network = copy.deepcopy(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, AdaptiveUnit):
                setattr(parent, name, _SampledUnit(child))
    return network.eval()


class _SampledUnit(nn.Module):
    def __init__(self, unit: AdaptiveUnit) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = unit.conv, unit.norm, unit.relu

    def forward(self, x: Tensor, rate: Tensor, residual: Tensor | None = None) -> Tensor:
        # Sizes and places come from tensors, or the trace would keep this input's size and device.
        rate, ones = rate[:, 0], torch.ones_like(rate[:, 0])
        rows, columns = ones.cumsum(1) - 0.5, ones.cumsum(2) - 0.5
        height, width = ones.sum(1, keepdim=True), ones.sum(2, keepdim=True)
        y = F.conv2d(x, self.conv.weight[:, :, 1:2, 1:2], self.conv.bias)
        for i, j in product(range(3), repeat=2):
            if (i, j) != (1, 1):
                places = ((columns + (j - 1) * rate) / width, (rows + (i - 1) * rate) / height)
                taps = F.grid_sample(x, torch.stack(places, -1) * 2 - 1, align_corners=False)
                y = y + F.conv2d(taps, self.conv.weight[:, :, i : i + 1, j : j + 1])
        y = self.norm(y) if residual is None else self.norm(y) + residual
        return y.relu() if self.relu else y
