"""Fold batch norm into the convolutions for fine-tuning, and put it back afterwards.

A few crops cannot estimate batch statistics, so fine-tuning keeps the parent's. Batch norm is then
a fixed scale and shift, and folding it away saves its time in both directions.
"""

import copy

import torch
from torch import Tensor, nn

from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.cmdc import Fuse
from napari_cmdnet.networks.layers import ConvBlock, batch_norm_affine


@torch.no_grad()
def fold_batch_norm(network: Network) -> Network:
    """Return an equivalent copy without batch norm, which can still be trained."""
    network = copy.deepcopy(network).eval()
    for module in list(network.modules()):
        if isinstance(module, ConvBlock | Fuse):
            module.fold()
    return network


@torch.no_grad()
def unfold_batch_norm(trained: Network, network: Network) -> None:
    """Make `network`, which has batch norm, equal to `trained`, which was folded from it."""
    state = trained.state_dict()
    network.load_state_dict(state, strict=False)
    for name, module in network.named_modules():
        if isinstance(module, ConvBlock) and isinstance(module.norm, nn.BatchNorm2d):
            _set_to_shift(module.norm, state[f"{name}.conv.bias"])
            if module.conv.bias is not None:
                module.conv.bias.zero_()
        elif isinstance(module, Fuse) and module.finish:
            norm = module.finish[0]
            assert isinstance(norm, nn.BatchNorm2d)
            last_part = len(module.parts) - 1
            _set_to_shift(norm, state[f"{name}.parts.{last_part}.conv.bias"])


def _set_to_shift(norm: nn.BatchNorm2d, shift: Tensor) -> None:
    """Make a batch norm only add `shift`, with statistics that still describe its input."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    scale, _ = batch_norm_affine(norm)
    norm.running_mean.mul_(scale)
    norm.running_var.mul_(scale.square())
    norm.weight.copy_((norm.running_var + norm.eps).sqrt())
    norm.bias.copy_(shift.to(norm.bias) + norm.running_mean)
