"""What the two outputs should be, and how far they are from it. Unknown pixels weigh nothing."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

# A false merge costs more than a misplaced edge, so the gaps between objects weigh more.
_GAP_WEIGHT = 4.0


def targets_of(
    labels: NDArray[Any], trust: NDArray[Any], radius: int
) -> tuple[NDArray[np.bool_], NDArray[np.bool_], NDArray[np.float32]]:
    """Object, contour and weight. The contour reaches `radius` pixels to each side of an edge."""
    inside = labels > 0
    side, wide = 2 * radius + 1, 6 * radius + 1
    contour = ndimage.maximum_filter(labels, side) != ndimage.minimum_filter(labels, side)
    nearby = ndimage.maximum_filter(labels, wide)
    between = nearby > ndimage.minimum_filter(np.where(inside, labels, labels.max()), wide)
    return inside, contour, np.where(between, _GAP_WEIGHT * trust, trust).astype(np.float32)


def segmentation_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Cross-entropy plus soft Dice, on (batch, 2, height, width). Targets may be soft."""
    weight = weight.expand_as(target)
    known = weight.clamp(max=1)
    entropy = F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    chance = logits.sigmoid() * known
    shared = (chance * target).sum((0, 2, 3))
    dice = (2 * shared + 1) / ((chance + target * known).sum((0, 2, 3)) + 1)
    return 2 * entropy / (known.sum() + 1) + (1 - dice).mean()
