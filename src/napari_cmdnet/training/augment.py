"""Random changes of stain and colour, and the artefacts of sections, on normalised crops.

Pixels are (crop, 3, side, side). The order of the random draws is part of what a seed means.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.images.tissue import STAIN_COLOURS
from napari_cmdnet.models.card import FixedColours, Standardised
from napari_cmdnet.training.crops import LATTICE, Batch, to_device, to_tensor, upsample_lattice
from napari_cmdnet.training.recipes import Augmentation

_STAINS = np.array(STAIN_COLOURS).T
"""Optical densities of haematoxylin, eosin and DAB, one stain a column."""
_GREY = np.full((3, 3), 1 / 3)
"""Projects a colour onto the grey axis."""
_QUARTER_TURN = (np.roll(np.eye(3), 1, 0) - np.roll(np.eye(3), -1, 0)) / 3**0.5
"""Rotates a colour's hue by 90° around the grey axis."""

_BLURRED_SHARE = 0.3
_COARSE_FACTORS = (1.3, 3.0)
_COARSE_NOISE = 0.08
"""The greatest σ, in normalised units."""
_BLACK_SHARE = 0.15
"""The share of bare areas that are black, as scanners leave what they skipped."""
_CRACK_SPACING = (35, 150)
"""The least and the most, in model pixels."""
_STROKES = 2
# Widths of a stroke of ink, in model pixels.
_NARROWEST_STROKE = 5
_WIDEST_OPAQUE_STROKE = 24
_WIDEST_STROKE = 160

_Normalise = Callable[[NDArray[np.float64]], Tensor]
"""Converts each crop's tone, from 0 for black to 1 for white, to normalised pixel values."""


def jitter_colours(
    pixels: Tensor,
    colours: FixedColours | Standardised,
    strengths: NDArray[np.float64],
    random: np.random.Generator,
    odd_share: float = 0,
) -> Tensor:
    """Change the stain, hue, contrast and sharpness of each crop.

    Args:
        pixels: The crops.
        colours: How they are normalised. Standardised crops have no set white, and so no stain or
            hue: they get a gain and an offset.
        strengths: For each crop: 0 leaves it, and 1 spans the differences between laboratories.
        random: For the changes.
        odd_share: The share of the crops that get any hue, or turn grey.
    """
    jitter = _Jitter(strengths, random)
    device = pixels.device
    values = pixels.flatten(2)
    if isinstance(colours, FixedColours):
        mean = to_tensor(np.array(colours.mean)[:, None], device)
        deviation = to_tensor(np.array(colours.deviation)[:, None], device)
        rgb = _jitter_stains(torch.addcmul(mean, values, deviation), jitter)
        rgb = _jitter_hue_and_contrast(rgb, jitter, random, odd_share)
        values = rgb.clamp_(0, 1).sub_(mean).div_(deviation)
    else:
        gain = np.exp(jitter(0.3) + jitter(0.05, (3, 1)))
        offset = jitter(0.25) + jitter(0.08, (3, 1))
        values = torch.addcmul(to_tensor(offset, device), values, to_tensor(gain, device))
    return _jitter_sharpness(values.reshape(pixels.shape), jitter)


def jitter_texture(
    pixels: Tensor, colours: FixedColours | Standardised, share: float, random: np.random.Generator
) -> Tensor:
    """Give some crops the uneven stain, gamma, filter and noise of another scanner and section."""
    if not share or not isinstance(colours, FixedColours):
        return pixels
    count, side, device = len(pixels), pixels.shape[-1], pixels.device
    is_chosen = _choose_crops(count, share, random)

    def amounts(low: float, high: float) -> NDArray[np.float64]:
        return random.uniform(low, high, is_chosen.shape) * is_chosen

    black = _normalise(colours, device, np.zeros((1, 1, 1, 1)))
    white = _normalise(colours, device, np.ones((1, 1, 1, 1)))
    density = ((pixels - black) / (white - black)).clamp_(0.004, 0.9999).log_().neg_()
    thickness = random.normal(0, amounts(0, 0.35), (count, 1, 5, 5))
    tint = random.normal(0, amounts(0, 0.1), (count, 3, 5, 5))
    density *= upsample_lattice(np.exp(thickness + tint), side, device)
    gamma = to_tensor(np.exp(amounts(-0.45, 0.35)), device)
    rgb = density.pow_(gamma).neg_().exp_()

    kernels = random.normal(0, amounts(0, 0.25), (count, 1, 3, 3))
    kernels -= kernels.mean((2, 3), keepdims=True)
    kernels[:, :, 1, 1] += 1
    crops_as_channels = F.pad(rgb.transpose(0, 1), (1, 1, 1, 1), "replicate")
    rgb = F.conv2d(crops_as_channels, to_tensor(kernels, device), groups=count).transpose(0, 1)

    generator = torch.Generator(device).manual_seed(int(random.integers(1 << 62)))
    for channels, strongest in ((1, 0.05), (3, 0.025)):
        noise = torch.randn(count, channels, side, side, generator=generator, device=device)
        rgb = torch.addcmul(rgb, noise, to_tensor(amounts(-0.02, strongest).clip(0), device))
    return torch.lerp(black, white, rgb.clamp_(0, 1))


def paste_neighbours(batch: Batch, share: float, random: np.random.Generator) -> Batch:
    """Fill the gaps of some crops with their own objects, turned by 180°, so that objects touch."""
    if not share:
        return batch
    pixels, target, weight = batch
    donor = Batch(*(planes.flip(2, 3) for planes in batch))
    is_chosen = to_tensor(_choose_crops(len(pixels), share, random), pixels.device)
    inside, contour = target.split(1, dim=1)
    cover = donor.target[:, :1] * (1 - inside) * is_chosen * (weight > 0.5) * (donor.weight > 0.5)
    cover *= _dilate(_erode(cover, 7), 9)  # slivers would not look like objects
    outline = _dilate(cover, 2) - _erode(cover, 2)
    inside_after = torch.maximum(inside, cover)
    contour_after = torch.maximum(torch.lerp(contour, donor.target[:, 1:], cover), outline)
    is_gap = _dilate(cover, 4) * _dilate(inside, 4) * (weight > 0.5)
    return Batch(
        pixels=torch.lerp(pixels, donor.pixels, F.avg_pool2d(cover, 3, stride=1, padding=1)),
        target=torch.cat((inside_after, contour_after), 1),
        weight=torch.maximum(weight, 4 * is_gap),
    )


def _dilate(mask: Tensor, radius: int) -> Tensor:
    side = 2 * radius + 1
    rows = F.max_pool2d(mask, (side, 1), stride=1, padding=(radius, 0))
    return F.max_pool2d(rows, (1, side), stride=1, padding=(0, radius))


def _erode(mask: Tensor, radius: int) -> Tensor:
    return -_dilate(-mask, radius)


def add_blank_areas(
    batch: Batch,
    colours: FixedColours | Standardised,
    augmentation: Augmentation,
    random: np.random.Generator,
) -> Batch:
    """Add the marks of freezing, tears and bare glass. They all need a set white."""
    if not isinstance(colours, FixedColours):
        return batch
    normalise = partial(_normalise, colours, batch.pixels.device)
    if augmentation.freezing:
        batch = _add_freezing(batch, normalise, augmentation.freezing, random)
    if augmentation.tears:
        batch = _add_tears(batch, normalise, augmentation.tears, random)
    if augmentation.glass:
        batch = _add_glass(batch, normalise, augmentation.glass, random)
    return batch


def add_artifacts(
    pixels: Tensor,
    colours: FixedColours | Standardised,
    augmentation: Augmentation,
    random: np.random.Generator,
) -> Tensor:
    """Add ink, blur and coarse pixels, through which the objects must still be found."""
    if augmentation.ink and isinstance(colours, FixedColours):
        normalise = partial(_normalise, colours, pixels.device)
        pixels = _add_ink(pixels, normalise, augmentation.ink, random)
    if augmentation.blur:
        pixels = _add_blur(pixels, augmentation.blur, random)
    if augmentation.coarse:
        pixels = _coarsen(pixels, augmentation.coarse, random)
    return pixels


class _Jitter:
    """A source of random amounts for each crop, scaled by that crop's strength."""

    def __init__(self, strengths: NDArray[np.float64], random: np.random.Generator) -> None:
        self._strengths = strengths.reshape(-1, 1, 1)
        self._random = random

    def __call__(self, limit: float, shape: tuple[int, int] = (1, 1)) -> NDArray[np.float64]:
        """Draw (crop, *shape) values, within ±`limit` at a strength of 1."""
        values = self._random.uniform(-limit, limit, (len(self._strengths), *shape))
        return values * self._strengths


def _jitter_stains(rgb: Tensor, jitter: _Jitter) -> Tensor:
    """Scale and shift the amount of each stain. `rgb` is (crop, 3, pixel), and is overwritten."""
    amounts = np.exp(jitter(0.5, (1, 3)) + jitter(0.4))
    restain = to_tensor(_STAINS * amounts @ np.linalg.inv(_STAINS), rgb.device)
    offset = to_tensor(_STAINS @ jitter(0.06, (3, 1)), rgb.device)
    log_rgb = rgb.clamp_(min=0.004).log_()
    return torch.baddbmm(offset, restain, log_rgb).exp_()


def _jitter_hue_and_contrast(
    rgb: Tensor, jitter: _Jitter, random: np.random.Generator, odd_share: float
) -> Tensor:
    """Change hue, saturation, contrast, white balance and brightness in one matrix product."""
    chance = random.random((len(rgb), 1, 1))
    is_odd = chance < odd_share
    has_colour = chance >= odd_share / 3
    hue = jitter(0.1 * math.pi) + random.uniform(0, 2 * math.pi, chance.shape) * is_odd
    saturation = np.exp(jitter(0.7)) * has_colour
    chroma = saturation * (np.cos(hue) * (np.eye(3) - _GREY) + np.sin(hue) * _QUARTER_TURN)
    contrast = np.exp(jitter(0.4))
    balance = np.exp(jitter(0.08, (3, 1)))
    brightness = to_tensor(jitter(0.1), rgb.device)
    # Contrast pivots on the crop's mean.
    pivot = rgb.mean((1, 2), keepdim=True) * to_tensor((1 - contrast) * balance, rgb.device)
    matrix = to_tensor(balance * contrast * (_GREY + chroma), rgb.device)
    return torch.baddbmm(pivot + brightness, matrix, rgb)


def _jitter_sharpness(pixels: Tensor, jitter: _Jitter) -> Tensor:
    """Move each crop towards its 3×3 mean, which blurs it, or away, which sharpens it."""
    padded = F.pad(pixels, (1, 1, 1, 1), "replicate")
    row_sums = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    blurred = (row_sums[..., :-2] + row_sums[..., 1:-1] + row_sums[..., 2:]) / 9
    return torch.lerp(pixels, blurred, to_tensor(jitter(1.0), pixels.device)[..., None])


def _add_freezing(
    batch: Batch, normalise: _Normalise, share: float, random: np.random.Generator
) -> Batch:
    """Make some crops look like frozen sections: purple, riddled with holes, and cracked.

    Muscle that has split into purple bands otherwise passes for a row of glands.
    """
    pixels, target, _ = batch
    count, device = len(pixels), pixels.device
    black = normalise(np.zeros((count, 1, 1, 1)))
    white = normalise(np.ones((count, 1, 1, 1)))
    rgb = _stain_purple((pixels - black) / (white - black), random)
    between_objects = 1 - target.amax(1, keepdim=True)
    gaps = torch.maximum(_ice_holes(pixels, random), _cracks(pixels, random) * between_objects)
    light = to_tensor(random.uniform(0.75, 1, (count, 1, 1, 1)), device)
    rgb = torch.lerp(rgb, torch.ones_like(rgb), gaps) * light
    is_frozen = to_tensor(_choose_crops(count, share, random), device) > 0
    return batch._replace(pixels=torch.where(is_frozen, torch.lerp(black, white, rgb), pixels))


def _stain_purple(rgb: Tensor, random: np.random.Generator) -> Tensor:
    """Show a part of each crop's eosin as haematoxylin, as a quick stain leaves it."""
    count = len(rgb)
    moved = random.uniform(0, 0.7, count)
    mixing = np.tile(np.eye(3), (count, 1, 1))
    mixing[:, 0, 1] = moved
    mixing[:, 1, 1] = 1 - moved
    mixing *= random.uniform(0.8, 1.5, (count, 1, 1))
    restain = to_tensor(_STAINS @ mixing @ np.linalg.inv(_STAINS), rgb.device)
    log_rgb = rgb.flatten(2).clamp(0.004, 1).log_()
    return (restain @ log_rgb).exp_().clamp_(max=1).reshape(rgb.shape)


def _ice_holes(pixels: Tensor, random: np.random.Generator) -> Tensor:
    """Return how much of each pixel is one of the small holes that ice crystals leave."""
    count, side = len(pixels), pixels.shape[-1]
    level = random.uniform(-2.2, -0.6, (count, 1, 1, 1))
    lattice = random.normal(level, 1, (count, 1, side // 2, side // 2))
    return upsample_lattice(lattice, side, pixels.device).clamp_(0, 0.9)


def _cracks(pixels: Tensor, random: np.random.Generator) -> Tensor:
    """Return how much of each pixel is one of a set of ragged, roughly parallel cracks."""
    count, side, device = len(pixels), pixels.shape[-1], pixels.device
    per_crop = (count, 1, 1, 1)
    spacing = to_tensor(random.uniform(*_CRACK_SPACING, per_crop), device)
    wave = torch.cos(_distance_from_random_line(pixels, random) * (2 * math.pi / spacing))
    narrowness = random.normal(random.uniform(0.1, 1.2, per_crop), 0.35, (count, 1, 4, 4))
    raggedness = random.normal(0, 0.12, (count, 1, side // 8, side // 8))
    depth = wave - upsample_lattice(narrowness, side, device)
    return (depth + upsample_lattice(raggedness, side, device)).mul_(10).clamp_(0, 1)


def _add_tears(
    batch: Batch, normalise: _Normalise, share: float, random: np.random.Generator
) -> Batch:
    """Whiten patches of what lies between the objects, which must not pass for a lumen."""
    pixels, target, _ = batch
    count = len(pixels)
    coverage = random.uniform(-0.5, 1, (count, 1, 1, 1))
    lattice = random.normal(coverage, 1, (count, 1, 8, 8))
    lattice[~_choose_crops(count, share, random).ravel()] = -1
    patches = upsample_lattice(lattice, pixels.shape[-1], pixels.device).mul_(6).clamp_(0, 1)
    between_objects = 1 - target.amax(1, keepdim=True)
    white = normalise(random.uniform(0.85, 1, (count, 1, 1, 1)))
    return batch._replace(pixels=torch.lerp(pixels, white, patches * between_objects))


def _add_glass(
    batch: Batch, normalise: _Normalise, share: float, random: np.random.Generator
) -> Batch:
    """Blank one side of a wavy line, and make it known background."""
    pixels, target, weight = batch
    count = len(pixels)
    is_bare = _distance_from_random_line(pixels, random) < 0
    is_bare &= to_tensor(_choose_crops(count, share, random), pixels.device) > 0
    white = random.uniform(0.85, 1, (count, 1, 1, 1))
    is_black = _choose_crops(count, _BLACK_SHARE, random)
    pixels = torch.where(is_bare, normalise(white * ~is_black), pixels)
    return Batch(pixels, target * ~is_bare, weight.masked_fill(is_bare, 1))


def _add_ink(
    pixels: Tensor, normalise: _Normalise, share: float, random: np.random.Generator
) -> Tensor:
    """Draw strokes of any colour. Dyes absorb light, pigments cover the tissue, some do both."""
    count = len(pixels)
    per_crop = (count, 1, 1, 1)
    cover = _random_strokes(pixels, share, random)
    ink = random.random((count, 3, 1, 1)) ** 2 * random.uniform(0.1, 1.4, per_crop).clip(max=1)
    pigment_share = random.uniform(-0.5, 1.5, per_crop).clip(0, 1)
    black = normalise(np.zeros(per_crop))
    dyed = torch.lerp(black, pixels, to_tensor(ink, pixels.device))
    inked = torch.lerp(dyed, normalise(ink), to_tensor(pigment_share, pixels.device))
    return torch.lerp(pixels, inked, cover)


def _random_strokes(pixels: Tensor, share: float, random: np.random.Generator) -> Tensor:
    """Return how much ink covers each pixel, from 0 to 1. Only `share` of the crops get any."""
    count = len(pixels)
    device = pixels.device
    per_crop = (count, 1, 1, 1)
    cover = torch.zeros_like(pixels[:, :1])
    is_inked = _choose_crops(count, share, random)
    for stroke in range(_STROKES):
        log_width = random.uniform(math.log(_NARROWEST_STROKE), math.log(_WIDEST_STROKE), per_crop)
        width = np.exp(log_width)
        edge_width = np.exp(random.uniform(0, 2, per_crop))
        depth = to_tensor(width / 2, device) - _distance_from_random_line(pixels, random).abs_()
        drawn = (depth / to_tensor(edge_width, device) + 0.5).clamp_(0, 1)
        # Nothing can be known of what lies under a wide stroke that is opaque.
        max_opacity = np.where(width < _WIDEST_OPAQUE_STROKE, 1, 0.93)
        opacity = random.uniform(0.45, 1.1, per_crop).clip(max=max_opacity)
        opacity *= is_inked & _choose_crops(count, 0.5**stroke, random)
        cover = torch.maximum(cover, drawn * to_tensor(opacity, device))
    streaks = random.uniform(-0.2, 0.3, per_crop).clip(min=0) * random.random((count, 1, 12, 12))
    cover *= upsample_lattice(1 - streaks, pixels.shape[-1], device)
    return cover


def _add_blur(pixels: Tensor, max_sigma: float, random: np.random.Generator) -> Tensor:
    """Blur some crops with a Gaussian.

    Two products with banded matrices are several times faster than convolving.
    """
    device = pixels.device
    chosen = np.flatnonzero(_choose_crops(len(pixels), _BLURRED_SHARE, random))
    sigma = to_tensor(random.uniform(0.25 * max_sigma, max_sigma, (len(chosen), 1, 1, 1)), device)
    positions = torch.arange(pixels.shape[-1], device=device)
    offsets = (positions - positions[:, None]) / sigma
    bands = F.softmax(-0.5 * offsets.square_().clamp_(max=40), -1)
    index = to_device(chosen, device)
    return pixels.index_put((index,), bands @ pixels[index] @ bands.mT)


def _coarsen(pixels: Tensor, share: float, random: np.random.Generator) -> Tensor:
    """Reduce some crops, add a camera's noise, and enlarge them again as `segment` would."""
    chosen = np.flatnonzero(_choose_crops(len(pixels), share, random))
    if not len(chosen):
        return pixels
    side = pixels.shape[-1]
    index = to_device(chosen, pixels.device)
    coarse_side = round(side / random.uniform(*_COARSE_FACTORS))
    reduced = F.interpolate(pixels[index], coarse_side, mode="bilinear", antialias=True)
    noise = random.normal(0, random.uniform(0, _COARSE_NOISE), reduced.shape)
    enlarged = F.interpolate(reduced + to_tensor(noise, pixels.device), side, mode="bilinear")
    return pixels.index_put((index,), enlarged)


def _distance_from_random_line(pixels: Tensor, random: np.random.Generator) -> Tensor:
    """Return each pixel's signed distance from a wavy line across its crop."""
    side = pixels.shape[-1]
    rows, columns = np.indices((LATTICE, LATTICE)) / (LATTICE - 1) - 0.5
    angle = random.uniform(0, 2 * math.pi, (len(pixels), 1, 1, 1))
    shift = random.uniform(-0.3, 0.4, angle.shape)
    lattice = random.normal(rows * np.cos(angle) + columns * np.sin(angle) + shift, 0.04)
    return upsample_lattice(lattice * side, side, pixels.device)


def _choose_crops(count: int, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """Return a (crop, 1, 1, 1) mask that is true for about `share` of the crops."""
    return random.random((count, 1, 1, 1)) < share


def _normalise(colours: FixedColours, device: torch.device, tones: NDArray[np.float64]) -> Tensor:
    mean, deviation = np.reshape((colours.mean, colours.deviation), (2, 1, 3, 1, 1))
    return to_tensor((tones - mean) / deviation, device)
