"""Teach a network to see in a spoilt crop what its parent sees in the clean one.

Features say more than labels do, so ink is learned in fewer steps and less is forgotten.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from napari_cmdnet.inference.devices import fastest_dtype
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.frozen import freeze


class Teacher:
    def __init__(self, parent: Network, device: torch.device) -> None:
        self._dtype = fastest_dtype(device, type(parent))
        self._network = freeze(parent, device, self._dtype)

    def distance(self, clean: Tensor, features: list[Tensor]) -> Tensor:
        """The mean over the layers of the squared error, relative to the parent's features."""
        with torch.inference_mode(), recording(self._network) as taught:
            self._network(clean.to(self._dtype, memory_format=torch.channels_last))
        errors = [
            F.mse_loss(own, wanted.clone()) / (wanted.square().mean().clone() + 1e-6)
            for own, wanted in zip(features, taught, strict=True)
        ]
        return torch.stack(errors).mean()


@contextmanager
def recording(network: Network) -> Iterator[list[Tensor]]:
    """Copies of the features of a pass, since later layers may write over them."""
    features: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in network.imitated_layers():
            hook = layer.register_forward_hook(
                lambda layer, inputs, output: features.append(output.to(torch.float32, copy=True))
            )
            hooks.callback(hook.remove)
        yield features
