"""Random changes of stain and colour, and bare glass, tears, ink and blur, on normalised crops."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.models.card import FixedColours, Standardised
from napari_cmdnet.training.crops import LATTICE, Batch, on_device, smooth_field
from napari_cmdnet.training.recipes import Augmentation

# Optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston), one stain a column.
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]).T
_GREY = np.full((3, 3), 1 / 3)
_QUARTER_TURN = (np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), -1, 0)) / 3**0.5

_BLURRED_SHARE = 0.3
_BLACK_SHARE = 0.15
"""Of bare areas: scanners leave what they skipped black."""
_STROKES = 2
_NARROWEST, _THIN, _WIDEST = 5, 24, 160

Shade = Callable[[NDArray[np.float64]], Tensor]
"""From tones between 0 and 1, for each crop, to normalised values."""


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


def blanked(
    batch: Batch,
    colours: FixedColours | Standardised,
    changes: Augmentation,
    random: np.random.Generator,
) -> Batch:
    """With tears, and glass that hides the objects. Both need a set white."""
    if isinstance(colours, FixedColours):
        shade = partial(_normalised, colours, batch.pixels.device)
        if changes.tears:
            batch = _torn(batch, shade, changes.tears, random)
        if changes.glass:
            batch = _bared(batch, shade, changes.glass, random)
    return batch


def spoilt(
    pixels: Tensor,
    colours: FixedColours | Standardised,
    changes: Augmentation,
    random: np.random.Generator,
) -> Tensor:
    """With ink and blur, through which the objects must still be found."""
    if changes.ink and isinstance(colours, FixedColours):
        pixels = _inked(pixels, partial(_normalised, colours, pixels.device), changes.ink, random)
    return _blurred(pixels, changes.blur, random) if changes.blur else pixels


def _normalised(colours: FixedColours, device: torch.device, tones: NDArray[np.float64]) -> Tensor:
    mean, deviation = np.reshape((colours.mean, colours.deviation), (2, 1, 3, 1, 1))
    return on_device((tones - mean) / deviation, device)


def _chosen(count: int, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    return random.random((count, 1, 1, 1)) < share


def _torn(batch: Batch, shade: Shade, share: float, random: np.random.Generator) -> Batch:
    """Whiten patches of what lies between the objects, which must not pass for a lumen."""
    pixels, target, _ = batch
    count, device = len(pixels), pixels.device
    lattice = random.normal(random.uniform(-0.5, 1, (count, 1, 1, 1)), 1, (count, 1, 8, 8))
    lattice[~_chosen(count, share, random).ravel()] = -1
    patches = smooth_field(lattice, pixels.shape[-1], device).mul_(6).clamp_(0, 1)
    between = 1 - target.amax(1, keepdim=True)
    white = shade(random.uniform(0.85, 1, (count, 1, 1, 1)))
    return batch._replace(pixels=torch.lerp(pixels, white, patches * between))


def _bared(batch: Batch, shade: Shade, share: float, random: np.random.Generator) -> Batch:
    pixels, target, weight = batch
    count, device = len(pixels), pixels.device
    is_bare = _distances(pixels, random) < 0
    is_bare &= on_device(_chosen(count, share, random), device) > 0
    tone = random.uniform(0.85, 1, (count, 1, 1, 1)) * ~_chosen(count, _BLACK_SHARE, random)
    pixels = torch.where(is_bare, shade(tone), pixels)
    return Batch(pixels, target * ~is_bare, weight.masked_fill(is_bare, 1))


def _inked(pixels: Tensor, shade: Shade, share: float, random: np.random.Generator) -> Tensor:
    """Strokes of any colour. Dyes absorb light, pigments cover the tissue, and some do both."""
    count, device, each = len(pixels), pixels.device, (len(pixels), 1, 1, 1)
    cover, is_inked = torch.zeros_like(pixels[:, :1]), _chosen(count, share, random)
    for stroke in range(_STROKES):
        width = np.exp(random.uniform(math.log(_NARROWEST), math.log(_WIDEST), each))
        edge = np.exp(random.uniform(0, 2, each))
        inward = on_device(width / 2, device) - _distances(pixels, random).abs_()
        drawn = (inward / on_device(edge, device) + 0.5).clamp_(0, 1)
        # Nothing can be known of what lies under a wide stroke that is opaque.
        opacity = random.uniform(0.45, 1.1, each).clip(max=np.where(width < _THIN, 1, 0.93))
        opacity *= is_inked & _chosen(count, 0.5**stroke, random)
        cover = torch.maximum(cover, drawn * on_device(opacity, device))
    streaks = random.uniform(-0.2, 0.3, each).clip(min=0) * random.random((count, 1, 12, 12))
    cover *= smooth_field(1 - streaks, pixels.shape[-1], device)
    ink = random.random((count, 3, 1, 1)) ** 2 * random.uniform(0.1, 1.4, each).clip(max=1)
    black, pigment = shade(np.zeros(each)), random.uniform(-0.5, 1.5, each).clip(0, 1)
    dyed = torch.lerp(black, pixels, on_device(ink, device))
    return torch.lerp(pixels, torch.lerp(dyed, shade(ink), on_device(pigment, device)), cover)


def _distances(like: Tensor, random: np.random.Generator) -> Tensor:
    """Signed, in pixels, from a wavy line across each crop."""
    count, side = len(like), like.shape[-1]
    rows, columns = np.indices((LATTICE, LATTICE)) / (LATTICE - 1) - 0.5
    angle = random.uniform(0, 2 * math.pi, (count, 1, 1, 1))
    shift = random.uniform(-0.3, 0.4, angle.shape)
    lattice = random.normal(rows * np.cos(angle) + columns * np.sin(angle) + shift, 0.04)
    return smooth_field(lattice * side, side, like.device)


def _blurred(pixels: Tensor, most: float, random: np.random.Generator) -> Tensor:
    """As two products with banded matrices, which is several times faster than convolving."""
    count, side = len(pixels), pixels.shape[-1]
    chosen = np.flatnonzero(_chosen(count, _BLURRED_SHARE, random))
    sigma = on_device(random.uniform(0.25 * most, most, (len(chosen), 1, 1, 1)), pixels.device)
    places = torch.arange(side, device=pixels.device)
    bands = F.softmax(-0.5 * ((places - places[:, None]) / sigma).square_().clamp_(max=40), -1)
    index = torch.from_numpy(chosen).to(pixels.device)
    return pixels.index_copy(0, index, bands @ pixels[index] @ bands.mT)
