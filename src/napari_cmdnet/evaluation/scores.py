"""The measures of the GlaS challenge, and pixel overlap.

An object's partner is the object on the other side that overlaps it most. A prediction is a hit if
it covers more than half of its partner's true area, and a true object can be hit once.
"""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from napari_cmdnet.evaluation.hausdorff import Objects, distances
from napari_cmdnet.evaluation.matching import Matching


@dataclass(frozen=True)
class Scores:
    """Sums that add up over images. The properties give the measures, pooled over them."""

    hits: int = 0
    predicted: int = 0
    true: int = 0
    predicted_area: int = 0
    true_area: int = 0
    shared_area: int = 0
    predicted_dice: float = 0
    true_dice: float = 0
    predicted_hausdorff: float = 0
    true_hausdorff: float = 0

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def f1(self) -> float:
        return _share(2 * self.hits, self.predicted + self.true)

    @property
    def dice(self) -> float:
        """Object Dice."""
        return self._both_sides(self.predicted_dice, self.true_dice) if self._has_objects else 1.0

    @property
    def hausdorff(self) -> float:
        """Object Hausdorff distance, in pixels."""
        return self._both_sides(self.predicted_hausdorff, self.true_hausdorff)

    @property
    def pixel_dice(self) -> float:
        return _share(2 * self.shared_area, self.predicted_area + self.true_area)

    @property
    def pixel_precision(self) -> float:
        return _share(self.shared_area, self.predicted_area)

    @property
    def pixel_recall(self) -> float:
        return _share(self.shared_area, self.true_area)

    @property
    def _has_objects(self) -> bool:
        return self.predicted + self.true > 0

    def _both_sides(self, predicted: float, true: float) -> float:
        return (predicted / max(self.predicted_area, 1) + true / max(self.true_area, 1)) / 2


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


def score(predicted: Any, truth: Any, hausdorff: bool = True) -> Scores:
    """Score one label image against the truth. Either may be lazy, as a slide's labels are."""
    return scores_of(Matching(predicted, truth), hausdorff)


def scores_of(matching: Matching, hausdorff: bool = True) -> Scores:
    sides = matching.predicted, matching.truth
    dice, far = [0.0, 0.0], [0.0, 0.0]
    if all(len(side.areas) for side in sides):
        objects = [Objects.of(side) for side in sides] if hausdorff else []
        for own, other in ((0, 1), (1, 0)):
            areas, (partner, shared) = sides[own].areas, matching.partners(of_truth=own == 1)
            dice[own] = float(areas @ (2 * shared / (areas + sides[other].areas[partner])))
            if hausdorff:
                known = np.where(shared > 0, partner, -1)
                far[own] = float(areas @ distances(objects[own], objects[other], known))
    elif hausdorff:
        far = [float(side.areas.sum() * np.hypot(*side.shape)) for side in sides]
    return Scores(
        int(matching.hits().sum()),
        len(sides[0].areas),
        len(sides[1].areas),
        int(sides[0].areas.sum()),
        int(sides[1].areas.sum()),
        int(matching.overlaps.sum()),
        *dice,
        *far,
    )
