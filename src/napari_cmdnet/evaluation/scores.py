"""Score labels by the measures of the GlaS challenge, and by pixel overlap.

An object's partner is the object on the other side that overlaps it most. A prediction is a hit if
it covers more than half of its partner's true area, and a true object can be hit once.
"""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.evaluation.hausdorff import ObjectLines, hausdorff_distances
from napari_cmdnet.evaluation.matching import LabelRuns, Matching


@dataclass(frozen=True)
class Scores:
    """How well labels match the truth, in one image or in several.

    The fields are sums, so `+` pools the scores of two images. The properties give the measures.
    """

    hits: int = 0
    predicted: int = 0
    true: int = 0
    """The numbers of hits, of predicted objects and of true objects."""
    predicted_area: int = 0
    true_area: int = 0
    shared_area: int = 0
    """The numbers of pixels in predicted objects, in true objects and in both."""
    predicted_dice: float = 0
    true_dice: float = 0
    """Over each side's objects, the sum of area × Dice with the partner."""
    predicted_hausdorff: float = 0
    true_hausdorff: float = 0
    """Over each side's objects, the sum of area × Hausdorff distance to the partner."""

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def f1(self) -> float:
        """Object F1: the harmonic mean of the shares of each side's objects that are in a hit."""
        return _share(2 * self.hits, self.predicted + self.true)

    @property
    def dice(self) -> float:
        """Object Dice: the overlap with the partner, weighted by area."""
        if self.predicted + self.true == 0:
            return 1.0
        return self._mean_of_sides(self.predicted_dice, self.true_dice)

    @property
    def hausdorff(self) -> float:
        """Object Hausdorff: the distance to the partner in pixels, weighted by area."""
        return self._mean_of_sides(self.predicted_hausdorff, self.true_hausdorff)

    @property
    def pixel_dice(self) -> float:
        """The Dice coefficient of object against background."""
        return _share(2 * self.shared_area, self.predicted_area + self.true_area)

    @property
    def pixel_precision(self) -> float:
        """The share of the predicted objects' pixels that are in a true object."""
        return _share(self.shared_area, self.predicted_area)

    @property
    def pixel_recall(self) -> float:
        """The share of the true objects' pixels that are in a predicted object."""
        return _share(self.shared_area, self.true_area)

    def _mean_of_sides(self, predicted_sum: float, true_sum: float) -> float:
        predicted_mean = predicted_sum / max(self.predicted_area, 1)
        true_mean = true_sum / max(self.true_area, 1)
        return (predicted_mean + true_mean) / 2


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


def score(
    predicted: ArrayLike | Sliceable, truth: ArrayLike | Sliceable, hausdorff: bool = True
) -> Scores:
    """Score one label image against the truth.

    Args:
        predicted: One plane of labels, in which 0 is background. It may be lazy, as a slide's is.
        truth: Likewise, of the same shape. Separate pieces of one label are separate objects.
        hausdorff: If False, the Hausdorff distance is left at 0, which saves time.
    """
    return score_matching(Matching(predicted, truth), hausdorff)


def score_matching(matching: Matching, hausdorff: bool = True) -> Scores:
    """Score two label images that are already matched; see `score`."""
    predicted = matching.predicted
    truth = matching.truth
    predicted_dice, true_dice = _dice_sums(matching)
    predicted_hausdorff, true_hausdorff = _hausdorff_sums(matching) if hausdorff else (0.0, 0.0)
    return Scores(
        hits=int(matching.hits().sum()),
        predicted=predicted.count,
        true=truth.count,
        predicted_area=int(predicted.areas.sum()),
        true_area=int(truth.areas.sum()),
        shared_area=int(matching.overlaps.sum()),
        predicted_dice=predicted_dice,
        true_dice=true_dice,
        predicted_hausdorff=predicted_hausdorff,
        true_hausdorff=true_hausdorff,
    )


def _dice_sums(matching: Matching) -> tuple[float, float]:
    """Return the sum of area × Dice over the predicted objects, and over the true ones."""
    predicted = matching.predicted
    truth = matching.truth
    if not (predicted.count and truth.count):
        return 0.0, 0.0

    def weighted_sum(own: LabelRuns, other: LabelRuns) -> float:
        partners, overlaps = matching.partners(of_truth=own is truth)
        dice = 2 * overlaps / (own.areas + other.areas[partners])
        return float(own.areas @ dice)

    return weighted_sum(predicted, truth), weighted_sum(truth, predicted)


def _hausdorff_sums(matching: Matching) -> tuple[float, float]:
    """Return the sum of area × distance over the predicted objects, and over the true ones.

    If one side is empty, the distance is the image's diagonal.
    """
    predicted = matching.predicted
    truth = matching.truth
    if not (predicted.count and truth.count):
        diagonal = np.hypot(*truth.shape)
        return float(predicted.areas.sum() * diagonal), float(truth.areas.sum() * diagonal)
    lines = {side: ObjectLines.from_runs(side) for side in (predicted, truth)}

    def weighted_sum(own: LabelRuns, other: LabelRuns) -> float:
        partners, overlaps = matching.partners(of_truth=own is truth)
        partners = np.where(overlaps > 0, partners, -1)
        return float(own.areas @ hausdorff_distances(lines[own], lines[other], partners))

    return weighted_sum(predicted, truth), weighted_sum(truth, predicted)
