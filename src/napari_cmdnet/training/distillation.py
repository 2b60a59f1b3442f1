"""Teach a network to see in a crop with ink or blur what its parent sees in the clean one.

Features say more than labels do, so ink is learned in fewer steps and less is forgotten.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.inference.fast_network import FastNetwork
from napari_cmdnet.networks.base import Network


class Teacher:
    """A frozen copy of a network, whose features another network is trained to match."""

    def __init__(self, parent: Network, device: torch.device) -> None:
        self._network = FastNetwork(parent, device)

    def imitation_loss(self, pixels: Tensor, logits: Tensor, features: list[Tensor]) -> Tensor:
        """Return how far a student's logits and features on some crops are from the teacher's."""
        own_logits, targets = self._look_at(pixels)
        cross_entropy = F.binary_cross_entropy_with_logits(logits, own_logits.float().sigmoid())
        return 2 * cross_entropy + _relative_error(features, targets)

    def distance(self, clean: Tensor, features: list[Tensor]) -> Tensor:
        """Return the squared error of a student's features, relative to the teacher's own.

        Args:
            clean: The crops without ink and blur, for the teacher to look at.
            features: The student's, one for each imitated layer. The errors are averaged.
        """
        _, targets = self._look_at(clean)
        return _relative_error(features, targets)

    def _look_at(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the teacher's logits and features."""
        logits, *features = self._network.run(_logits_and_features, pixels)
        # Autograd cannot keep tensors that were made in inference mode, but it can their clones.
        return logits.clone(), [feature.clone() for feature in features]


def _logits_and_features(network: Network, pixels: Tensor) -> list[Tensor]:
    with record_features(network) as features:
        return [network(pixels).logits, *features]


def _relative_error(features: list[Tensor], targets: list[Tensor]) -> Tensor:
    errors = [
        F.mse_loss(feature, target) / (target.square().mean() + 1e-6)
        for feature, target in zip(features, targets, strict=True)
    ]
    return torch.stack(errors).mean()


@contextmanager
def record_features(network: Network, first: int = 0) -> Iterator[list[Tensor]]:
    """Yield a list that collects the imitated layers' outputs, from the crop `first` on."""
    features: list[Tensor] = []

    def record(layer: nn.Module, inputs: object, output: Tensor) -> None:
        features.append(output[first:].to(torch.float32, copy=True))  # it may be written over

    with ExitStack() as hooks:
        for layer in network.distillation_layers():
            hook = layer.register_forward_hook(record)
            hooks.callback(hook.remove)
        yield features
