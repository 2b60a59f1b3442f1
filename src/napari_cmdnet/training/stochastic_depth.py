"""Let crops skip residual blocks at random in training (Huang et al., 2016)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from napari_cmdnet.networks.backbones import ConvNeXtBlock
from napari_cmdnet.training.crops import to_tensor


class StochasticDepth:
    """Hooks on a network's ConvNeXt blocks that scale what each adds to its input, crop by crop.

    The scales come from the run's own generator and lie in one lasting tensor, so that a run can
    be resumed exactly, and replayed as a CUDA graph.
    """

    def __init__(
        self, network: nn.Module, last_share: float, batch_size: int, device: torch.device
    ) -> None:
        """Add the hooks. `last_share` of the crops skip the last block, and fewer earlier ones."""
        blocks = [module for module in network.modules() if isinstance(module, ConvNeXtBlock)]
        if not last_share:
            blocks = []
        self._kept_shares = 1 - np.linspace(0, last_share, len(blocks) + 1)[1:, None]
        self._scales = torch.ones(len(blocks), batch_size, device=device)
        for block, scales in zip(blocks, self._scales, strict=True):
            block.register_forward_hook(partial(_scale_change, scales.view(-1, 1, 1, 1)))

    def draw(self, random: np.random.Generator) -> None:
        """Choose which crops of the next batch skip which blocks."""
        is_kept = random.random(tuple(self._scales.shape)) < self._kept_shares
        self._scales.copy_(to_tensor(is_kept / self._kept_shares, self._scales.device))


def _scale_change(
    scales: Tensor, block: nn.Module, inputs: tuple[Tensor], output: Tensor
) -> Tensor:
    if not block.training:
        return output
    (x,) = inputs
    return torch.addcmul(x, output - x, scales.to(output.dtype))
