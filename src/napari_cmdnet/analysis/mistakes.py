"""Where a prediction is wrong, and in what way."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.analysis.matching import Matching

KINDS = ("false merge", "false split", "miss", "false find")


@dataclass(frozen=True, eq=False)
class Mistakes:
    picture: NDArray[np.uint8]
    """0, or 1 + the mistake's place in `KINDS`."""
    counts: dict[str, int]


def mistakes(matching: Matching) -> Mistakes:
    """A merge holds most of two true objects, and a split true object holds most of two found ones.

    Of the rest, a true object that nothing hits is a miss, and a find that hits nothing is false.
    """
    found, truth, (of_found, of_true) = matching.predicted, matching.truth, matching.pairs
    holds_true = 2 * matching.overlaps > truth.areas[of_true]
    is_within = 2 * matching.overlaps > found.areas[of_found]
    held = np.bincount(of_found[holds_true], minlength=len(found.areas))
    split = np.bincount(of_true[is_within], minlength=len(truth.areas)) > 1
    missed = ~split & (np.bincount(of_true[holds_true], minlength=len(truth.areas)) == 0)
    false = held == 0
    false[of_found[is_within & split[of_true]]] = False
    marked = ((found, held > 1), (truth, split), (truth, missed), (found, false))
    picture = np.zeros(found.shape, np.uint8)
    for value, (side, which) in enumerate(marked, 1):
        side.paint(picture, which * np.uint8(value))
    counts = [int(which.sum()) for _, which in marked]
    return Mistakes(picture, dict(zip(KINDS, counts, strict=True)))
