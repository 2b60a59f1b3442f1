"""How doubtful a gland or a possible miss is, and why."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.review_features import GLAND_SIGNS, MISS_SIGNS

FALSE, MERGED, PART = "may not be a gland", "a boundary may run through it", "may be a fragment"
NARROW, ODD, MISSED, FINE = "has a narrow waist", "has an odd shape", "may be missed", "looks right"
REASONS = FALSE, MERGED, PART, NARROW, ODD, MISSED, FINE

# Logistic regressions, as printed by benchmarks/fit_doubts.py.
WITH_MAPS = {
    FALSE: {
        "bias": -1.03,
        "unsure": 0.79,
        "smallness": 0.5,
        "at_edge": 0.41,
        "open_outline": 3.23,
        "weak_wall": 1.66,
        "touching": -8.27,
        "haze": 0.9,
    },
    MERGED: {
        "bias": -2.56,
        "smallness": -0.27,
        "at_edge": 0.15,
        "inner_contour": 0.18,
        "inner_ridge": 0.92,
        "core_waist": 1.79,
        "waist": 1.5,
        "touching": 1.6,
        "pocket": 4.23,
        "haze": 0.47,
    },
    PART: {
        "bias": -1.3,
        "smallness": 0.56,
        "at_edge": 0.29,
        "thinness": 0.36,
        "inner_contour": 0.04,
        "inner_ridge": 1.17,
        "open_outline": 0.12,
        "spill": 6.47,
        "weak_wall": 5.14,
        "touching": -6.5,
        "pocket": 0.07,
        "haze": 1.31,
    },
}
SHAPE_ONLY = {
    NARROW: {"bias": -4.13, "waist": 6.39},
    ODD: {"bias": -4.32, "thinness": 0.25, "at_edge": 0.41, "touching": 8.92},
}
MISSES = {
    MISSED: {
        "bias": -2.66,
        "peak": 1.03,
        "mean": 2.98,
        "size": 0.41,
        "at_edge": 0.15,
        "touching": -0.56,
        "depth": 0.15,
    }
}
_WORTH = {MERGED: 1.3, NARROW: 1.3, PART: 1.4, MISSED: 0.7}
"""Against a false gland. A merge or a fragment often stands for more than one wrong object."""
_WORTH_A_REASON = 0.1


class Doubt(NamedTuple):
    label: int
    """0 for a possible miss."""
    score: float
    """From 0 to 1; higher is more doubtful."""
    place: tuple[int, int]
    """Row and column of a pixel of the gland or the miss, where the doubt is."""
    box: Box
    reason: str
    """A few words, such as "a boundary may run through it"."""

    @property
    def key(self) -> int | tuple[int, int]:
        """Names the same gland or miss after other parts of the plane are scored again."""
        return self.label or self.place


def of_glands(signs: NDArray[np.float64], with_maps: bool) -> tuple[list[float], list[str]]:
    """The score and the reason for each row of signs."""
    return _weighed(signs, GLAND_SIGNS, WITH_MAPS if with_maps else SHAPE_ONLY)


def of_miss(signs: list[float]) -> float:
    return _weighed(np.array([signs]), MISS_SIGNS, MISSES)[0][0]


def _weighed(
    signs: NDArray[np.float64], names: tuple[str, ...], faults: dict[str, dict[str, float]]
) -> tuple[list[float], list[str]]:
    """A score that rises with the number of wrong objects to expect, and the likeliest fault."""
    weights = np.array([[fault.get(name, 0) for name in names] for fault in faults.values()])
    odds = (signs[:, None] * weights).sum(2) + [fault["bias"] for fault in faults.values()]
    chances = 1 / (1 + np.exp(-odds))
    scores = 1 - np.exp(-(chances * [_WORTH.get(fault, 1) for fault in faults]).sum(1))
    reasons = np.where(scores >= _WORTH_A_REASON, chances.argmax(1), len(faults))
    return scores.tolist(), [(*faults, FINE)[reason] for reason in reasons.tolist()]
