"""The recipe keys `texture`, `pasting` and `stochastic_depth`."""

import numpy as np
import torch
from torch import nn

from napari_cmdnet.models.card import IMAGENET_COLOURS
from napari_cmdnet.networks.backbones import ConvNeXtBlock
from napari_cmdnet.training.augment import jitter_texture, paste_neighbours
from napari_cmdnet.training.crops import Batch
from napari_cmdnet.training.stochastic_depth import StochasticDepth


def test_texture_changes_its_share_of_the_crops_and_leaves_the_rest():
    pixels = torch.rand(40, 3, 32, 32, generator=torch.Generator().manual_seed(0)) - 0.5
    changed = jitter_texture(pixels, IMAGENET_COLOURS, 0.5, np.random.default_rng(0))
    differences = (changed - pixels).abs().mean((1, 2, 3))
    assert 12 <= (differences < 1e-4).sum() <= 28
    assert ((differences < 1e-4) | (differences > 0.01)).all()


def test_a_pasted_neighbour_touches_an_object_with_a_contour_between():
    target = torch.zeros(1, 2, 96, 96)
    target[0, 0, 20:76, 10:52] = 1
    pixels = target[:, :1].repeat(1, 3, 1, 1) * torch.linspace(1, 2, 96)
    weight = torch.ones(1, 1, 96, 96)
    pasted = paste_neighbours(Batch(pixels, target, weight), 1, np.random.default_rng(0))
    inside, contour = pasted.target[0, :, 48]
    assert inside[10:86].all()
    assert contour[51:53].all()
    assert not contour[[30, 70]].any()
    assert pasted.pixels[0, 0, 48, 70].isclose(pixels[0, 0, 48, 25])
    assert pasted.pixels[..., :50].equal(pixels[..., :50])
    assert pasted.weight[0, 0, 48, 52] > 1


def test_crops_skip_a_block_only_in_training():
    torch.manual_seed(0)
    network = nn.Sequential(ConvNeXtBlock(8)).requires_grad_(False)
    x = torch.randn(1, 8, 4, 4).expand(200, -1, -1, -1)
    change = network(x) - x
    StochasticDepth(network, 0.5, len(x), torch.device("cpu")).draw(np.random.default_rng(0))
    factors = (network(x) - x).norm(dim=1).mean((1, 2)) / change.norm(dim=1).mean((1, 2))
    assert set(factors.round(decimals=2).tolist()) == {0, 2}
    assert 0.8 < factors.mean() < 1.2
    torch.testing.assert_close(network.eval()(x) - x, change)
