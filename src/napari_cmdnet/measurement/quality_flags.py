"""The flags that an image can get, and the images that stand out from their group.

A list of images shows these, so this module imports nothing slow.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.editing.outliers import HUGE_RATIO

LOW_CONFIDENCE = "low confidence"
BLUR = "blur"
INK = "pen ink"
EMPTY = "nothing found"
HUGE = "huge object"
FEW = "unusually few"
MANY = "unusually many"
SMALL = "unusually small"
LARGE = "unusually large"

_CHECK = "Check its pixel size and its outlines."
EXPLANATIONS = {
    LOW_CONFIDENCE: "The model is unsure of its outlines in this image.",
    BLUR: "At least a fifth of the tissue seems to be out of focus.",
    INK: "There seem to be pen marks. Draw a region to ignore round them.",
    EMPTY: "No object is outlined in this image.",
    HUGE: f"An object is at least {HUGE_RATIO} times as large as the median one.",
    FEW: f"For its tissue, it has far fewer objects than the others of its group. {_CHECK}",
    MANY: f"For its tissue, it has far more objects than the others of its group. {_CHECK}",
    SMALL: f"Its objects are far smaller than those of the others of its group. {_CHECK}",
    LARGE: f"Its objects are far larger than those of the others of its group. {_CHECK}",
}
"""A sentence for each flag."""

_MIN_IMAGES = 6
_MIN_DEVIATIONS = 3.5
_DEVIATIONS_PER_MAD = 1.4826
"""The median absolute deviation times this is the standard deviation of a normal distribution."""
_MIN_FACTOR = 2
"""However alike the other images are, a smaller difference is not worth a look."""


def flag_outliers(figures: Sequence[Mapping[str, float]], groups: Sequence[str]) -> list[list[str]]:
    """Return the flags of each image whose density or size of objects is far from its group's.

    Args:
        figures: The numbers of each image's row in the table of images. Any may be missing.
        groups: The group of each image. Groups may truly differ, so each is judged alone.
    """
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    flags: list[list[str]] = [[] for _ in figures]
    for indices in members.values():
        rows = [figures[index] for index in indices]
        densities = [
            row.get("visible_count", 0) / (row.get("tissue_area_mm2") or math.nan) for row in rows
        ]
        sizes = [row.get("typical_area_um2", math.nan) for row in rows]
        for values, low, high in ((densities, FEW, MANY), (sizes, SMALL, LARGE)):
            for index, side in zip(indices, _sides_of_outliers(values).tolist(), strict=True):
                if side:
                    flags[index].append(high if side > 0 else low)
    return flags


def _sides_of_outliers(values: list[float]) -> NDArray[np.int64]:
    """Return 1 for each value far above the others, -1 far below, and else 0, on a log scale."""
    is_known = np.greater(values, 0)
    sides = np.zeros(len(values), np.int64)
    if is_known.sum() >= _MIN_IMAGES:
        logarithms = np.log(np.array(values)[is_known])
        differences = logarithms - np.median(logarithms)
        deviation = _DEVIATIONS_PER_MAD * np.median(abs(differences))
        limit = max(_MIN_DEVIATIONS * deviation, math.log(_MIN_FACTOR))
        sides[is_known] = np.sign(differences) * (abs(differences) > limit)
    return sides
