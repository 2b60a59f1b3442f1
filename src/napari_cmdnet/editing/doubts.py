"""How doubtful a gland or a possible miss is, and why."""

from typing import NamedTuple

import numpy as np

from napari_cmdnet.editing.signs import GLAND_SIGNS, MISS_SIGNS
from napari_cmdnet.geometry import Box

FALSE, MERGED, PART = "may not be a gland", "a boundary may run through it", "may be only a part"
NARROW, ODD, MISSED, FINE = "has a narrow waist", "has an odd shape", "may be missed", "looks right"
REASONS = FALSE, MERGED, PART, NARROW, ODD, MISSED, FINE

# Logistic regressions, as printed by benchmarks/fit_doubts.py.
WITH_MAPS = {
    FALSE: {
        "bias": -3.11,
        "unsure": 0.77,
        "smallness": 1.01,
        "at_edge": 0.94,
        "inner_contour": 0.09,
        "open_outline": 1.94,
        "weak_wall": 1.23,
        "touching": -0.25,
    },
    MERGED: {
        "bias": -6.55,
        "smallness": -0.55,
        "at_edge": 0.73,
        "inner_ridge": 2.44,
        "core_waist": 0.49,
        "waist": 1.72,
        "open_outline": 1.87,
        "weak_wall": 0.48,
        "touching": 2.11,
    },
    PART: {
        "bias": 0.96,
        "unsure": 1.06,
        "smallness": 0.2,
        "thinness": 0.29,
        "inner_contour": 0.77,
        "inner_ridge": 0.15,
        "open_outline": 1.62,
        "spill": 3.28,
        "weak_wall": 0.86,
        "touching": -1.46,
    },
}
SHAPE_ONLY = {
    NARROW: {"bias": -4.27, "waist": 6.78},
    ODD: {"bias": -4.42, "thinness": 0.11, "at_edge": 0.87, "touching": 7.96},
}
MISSES = {MISSED: {"bias": -2.8, "peak": 0.5, "mean": 3.8, "size": 0.54, "touching": -0.31}}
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


def of_gland(signs: list[float], with_maps: bool) -> tuple[float, str]:
    return _weighed(
        dict(zip(GLAND_SIGNS, signs, strict=True)), WITH_MAPS if with_maps else SHAPE_ONLY
    )


def of_miss(signs: list[float]) -> float:
    return _weighed(dict(zip(MISS_SIGNS, signs, strict=True)), MISSES)[0]


def _weighed(signs: dict[str, float], faults: dict[str, dict[str, float]]) -> tuple[float, str]:
    """The chance of any of the faults, and the likeliest one."""
    odds = [sum(w * signs.get(name, 1) for name, w in fault.items()) for fault in faults.values()]
    chances = 1 / (1 + np.exp(-np.array(odds)))
    score = float(1 - np.prod(1 - chances))
    return score, [*faults][chances.argmax()] if score >= _WORTH_A_REASON else FINE
