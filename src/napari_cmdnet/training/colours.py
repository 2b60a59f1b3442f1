"""Random changes of stain, colour, contrast and sharpness, on normalised crops."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.models.card import FixedColours, Standardised
from napari_cmdnet.training.crops import on_device

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston), one stain a column.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN = (np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), -1, 0)) / 3**0.5


def recoloured(
    pixels: Tensor,
    colours: FixedColours | Standardised,
    strengths: NDArray[np.float64],
    random: np.random.Generator,
    odd: float = 0,
) -> Tensor:
    """Each crop has a strength: 0 leaves it, and 1 spans the differences between laboratories.

    A share `odd` of them gets any hue, or turns grey.
    """

    def jitter(amount: float, *shape: int) -> NDArray[np.float64]:
        values = random.uniform(-amount, amount, (len(pixels), *(shape or (1, 1))))
        return values * strengths.reshape(-1, 1, 1)

    tensor = partial(on_device, device=pixels.device)
    x = pixels.flatten(2)
    if isinstance(colours, FixedColours):
        mean, deviation = (tensor(np.array(v)[:, None]) for v in (colours.mean, colours.deviation))
        amounts = np.exp(jitter(0.5, 1, 3) + jitter(0.4))
        restain = _STAINS * amounts @ np.linalg.inv(_STAINS)
        x = torch.addcmul(mean, x, deviation).clamp_(min=0.004).log_()
        x = torch.baddbmm(tensor(_STAINS @ jitter(0.06, 3, 1)), tensor(restain), x).exp_()
        chance = random.random((len(pixels), 1, 1))
        hue = jitter(0.1 * math.pi) + random.uniform(0, 2 * math.pi, chance.shape) * (chance < odd)
        saturation = np.exp(jitter(0.7)) * (chance >= odd / 3)
        chroma = saturation * (np.cos(hue) * (np.eye(3) - _GREY) + np.sin(hue) * _QUARTER_TURN)
        contrast, balance = np.exp(jitter(0.4)), np.exp(jitter(0.08, 3, 1))
        shift = x.mean((1, 2), keepdim=True) * tensor((1 - contrast) * balance) + tensor(
            jitter(0.1)
        )
        x = torch.baddbmm(shift, tensor(balance * contrast * (_GREY + chroma)), x)
        x = x.clamp_(0, 1).sub_(mean).div_(deviation)
    else:
        gain = np.exp(jitter(0.3) + jitter(0.05, 3, 1))
        x = torch.addcmul(tensor(jitter(0.25) + jitter(0.08, 3, 1)), x, tensor(gain))
    x = x.reshape(pixels.shape)
    padded = F.pad(x, (1, 1, 1, 1), "replicate")
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    blurred = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9
    return torch.lerp(x, blurred, tensor(jitter(1.0))[..., None])
