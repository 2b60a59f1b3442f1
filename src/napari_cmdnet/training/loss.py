"""The targets of the object and contour outputs, and the loss. Unknown pixels weigh nothing."""

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from napari_cmdnet.models.card import ContourRadius

_GAP_WEIGHT = 4.0
"""A false merge costs more than a misplaced edge, so the gaps between objects weigh more."""
_EDGE_DEPTH = 0.3
"""In pixels. Above 0, so that an object that is all edge still has a middle."""
_GRADED_SHARE = 0.85
"""A graded contour fades out at this share of an object's depth."""
_GRADED_REACH = 14
"""Or after this many pixels, so that the lobes of a large object keep one core."""


def make_targets(
    labels: NDArray[np.int32], trust: NDArray[np.float32], radius: ContourRadius
) -> tuple[NDArray[np.bool_], NDArray[np.bool_ | np.float32], NDArray[np.float32]]:
    """Compute what the network should output for a label image.

    Args:
        labels: 0 for background.
        trust: For each pixel, from 0 where its label is unknown to 1 where it is certain.
        radius: How many pixels the contour reaches to each side of an outline, or "graded".

    Returns:
        The object mask, the contour mask, and each pixel's weight in the loss.
    """
    if radius == "graded":
        inside, outline, weight = make_targets(labels, trust, radius=1)
        return inside, np.where(inside, _shallowness(labels), outline), weight
    inside = labels > 0
    side = 2 * radius + 1
    contour = ndimage.maximum_filter(labels, side) != ndimage.minimum_filter(labels, side)

    gap_side = 6 * radius + 1
    highest_nearby = ndimage.maximum_filter(labels, gap_side)
    lowest_nearby = ndimage.minimum_filter(np.where(inside, labels, labels.max()), gap_side)
    is_between_objects = highest_nearby > lowest_nearby
    weight = np.where(is_between_objects, _GAP_WEIGHT * trust, trust).astype(np.float32)
    return inside, contour, weight


def _shallowness(labels: NDArray[np.int32]) -> NDArray[np.float32]:
    """Return how near each pixel is to its object's edge: from 1 there to 0 in the middle.

    A band of one width would leave thin nuclei without a core, and tell little of plump ones.
    """
    cross = ndimage.generate_binary_structure(2, 1)
    is_edge = ndimage.morphological_gradient(labels, footprint=cross) > 0
    depth = ndimage.distance_transform_edt(~is_edge) + _EDGE_DEPTH
    deepest = np.zeros(labels.max() + 1)
    np.maximum.at(deepest, labels.ravel(), depth.ravel())
    reach = np.minimum(_GRADED_SHARE * deepest, _GRADED_REACH)
    shallowness: NDArray[np.float64] = 1 - depth / reach[labels]
    return shallowness.clip(0).astype(np.float32)


def contour_weight(target: Tensor, inner_weight: float | Tensor) -> Tensor:
    """Return a factor for the contour's loss: `inner_weight` inside the objects, elsewhere 1.

    Masks often merge objects that touch, so "no contour" is doubtful inside them.

    Args:
        target: (batch, 2, height, width): object and contour.
        inner_weight: From 0 to 1: one for all, or (batch, 1, 1, 1).

    Returns:
        (batch, 1, height, width).
    """
    interior = target[:, :1] * (1 - target[:, 1:])
    return 1 - (1 - inner_weight) * interior


def segmentation_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Compute weighted cross-entropy plus soft Dice.

    Args:
        logits: (batch, outputs, height, width).
        target: Of the same shape, from 0 to 1.
        weight: Broadcast to that shape. Weights above 1 count in the cross-entropy only.
    """
    weight = weight.expand_as(target)
    known = weight.clamp(max=1)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    probability = logits.sigmoid() * known
    overlap = (probability * target).sum((0, 2, 3))
    dice = (2 * overlap + 1) / ((probability + target * known).sum((0, 2, 3)) + 1)
    return 2 * cross_entropy / (known.sum() + 1) + (1 - dice).mean()
