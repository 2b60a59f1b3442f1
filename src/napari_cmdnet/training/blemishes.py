"""Bare glass, pen ink and blur, drawn on normalised crops."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from napari_cmdnet.models.card import FixedColours, Standardised
from napari_cmdnet.training.batches import LATTICE, on_device, smooth_field
from napari_cmdnet.training.crops import Batch
from napari_cmdnet.training.recipes import Augmentation

_BLURRED_SHARE = 0.3


def blemished(
    batch: Batch,
    colours: FixedColours | Standardised,
    changes: Augmentation,
    random: np.random.Generator,
) -> Batch:
    """Glass hides the objects; ink and blur do not. Without a set white there is only blur."""
    pixels, target, weight = batch
    count, device = len(pixels), pixels.device
    if isinstance(colours, FixedColours):
        mean, deviation = np.reshape((colours.mean, colours.deviation), (2, 1, 3, 1, 1))
        if changes.glass:
            is_glass = _distances(pixels, changes.glass, random) < 0
            tone = random.uniform(0.85, 1, (count, 1, 1, 1))
            pixels = torch.where(is_glass, on_device((tone - mean) / deviation, device), pixels)
            target, weight = target * ~is_glass, weight.masked_fill(is_glass, 1)
        if changes.ink:
            reach = on_device(random.uniform(0.02, 0.15, (count, 1, 1, 1)), device)
            is_inked = _distances(pixels, changes.ink, random).abs() < reach
            absorbed = on_device(random.uniform(0.1, 0.9, (count, 3, 1, 1)), device) * is_inked
            pixels = torch.lerp(pixels, on_device(-mean / deviation, device), absorbed)
    if changes.blur:
        pixels = _blurred(pixels, changes.blur, random)
    return Batch(pixels, target, weight)


def _distances(like: Tensor, share: float, random: np.random.Generator) -> Tensor:
    """From a wavy line, in sides of a crop. It crosses `share` of them, and is far from others."""
    count = len(like)
    rows, columns = np.indices((LATTICE, LATTICE)) / (LATTICE - 1) - 0.5
    angle = random.uniform(0, 2 * math.pi, (count, 1, 1, 1))
    shift = random.uniform(-0.2, 0.4, angle.shape) + 9 * (random.random(angle.shape) >= share)
    lattice = random.normal(rows * np.cos(angle) + columns * np.sin(angle) + shift, 0.04)
    return smooth_field(lattice, like.shape[-1], like.device)


def _blurred(pixels: Tensor, most: float, random: np.random.Generator) -> Tensor:
    count, reach = len(pixels), math.ceil(3 * most)
    sigma = random.uniform(0, most, (count, 1)) * (random.random((count, 1)) < _BLURRED_SHARE)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / np.maximum(sigma, 0.01)) ** 2)
    kernels = on_device((taps / taps.sum(1, keepdims=True)).repeat(3, 0), pixels.device)
    x = F.pad(pixels.flatten(0, 1)[None], [reach] * 4, "replicate")
    x = F.conv2d(x, kernels[:, None, :, None], groups=3 * count)
    return F.conv2d(x, kernels[:, None, None, :], groups=3 * count).reshape(pixels.shape)
