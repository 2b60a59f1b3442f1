"""Where a prediction is wrong, and in what way."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.analysis.scores import Matching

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
    found, truth, overlap = matching.predicted, matching.truth, matching.overlap.tocoo()
    holds_true = 2 * overlap.data > truth.areas[overlap.col]
    is_within = 2 * overlap.data > found.areas[overlap.row]
    held = np.bincount(overlap.row[holds_true], minlength=len(found.areas))
    split = np.bincount(overlap.col[is_within], minlength=len(truth.areas)) > 1
    missed = ~split & (np.bincount(overlap.col[holds_true], minlength=len(truth.areas)) == 0)
    false = held == 0
    false[overlap.row[is_within & split[overlap.col]]] = False
    marked = ((found, held > 1), (truth, split), (truth, missed), (found, false))
    picture = np.zeros(found.labels.shape, np.uint8)
    for value, (side, which) in enumerate(marked, 1):
        picture[np.append(False, which)[side.labels]] = value
    counts = [int(which.sum()) for _, which in marked]
    return Mistakes(picture, dict(zip(KINDS, counts, strict=True)))
