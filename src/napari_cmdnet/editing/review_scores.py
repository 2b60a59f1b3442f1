"""Turn the features of a gland or a possible miss into a score of doubt, and a reason.

Each kind of fault has a logistic regression. The score ranks; it is not a calibrated probability.
scripts/fit_review_weights.py writes their weights to review_weights.json.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.review_features import GLAND_FEATURES, MISS_FEATURES
from napari_cmdnet.editing.review_kernels import LEAST_UNSURE

FALSE = "may not be a gland"
MERGED = "may hold more than one gland"
PART = "may cover only a part of a gland"
NARROW = "has a narrow waist"
ODD = "has an odd shape"
HUGE = "is far larger than the others"
MISSED = "may be missed"
FINE = "looks right"
REASONS = FALSE, MERGED, PART, NARROW, ODD, HUGE, MISSED, FINE

DOUBTFUL = 0.15
"""The score from which an item deserves a look. Below it, a gland's reason is `FINE`."""
_THIN_NECK = 0.6
"""The `waist` at which a gland has narrowed to two fifths of its width."""

WEIGHTS_FILE = Path(__file__).with_name("review_weights.json")
Regression = dict[str, float]
"""Its "bias", the weight of each feature that it uses, and for a fault its "worth".

That is the mean number of wrong objects that an item with the fault leads the user to.
"""
_FITTED = json.loads(WEIGHTS_FILE.read_text("utf-8"))
LEAST_CONFIDENCE: float = _FITTED["least_confidence"]
"""An image of glands whose mean confidence is lower than this is flagged."""
_WEIGHTS: dict[str, Regression] = _FITTED["regressions"]
_WITH_MAPS = {FALSE: _WEIGHTS["false"], MERGED: _WEIGHTS["merged"], PART: _WEIGHTS["part"]}
_SHAPE_ONLY = {NARROW: _WEIGHTS["narrow"], ODD: _WEIGHTS["odd"]}


class ReviewItem(NamedTuple):
    """One item of the review queue: a gland, or a place where one may have been missed."""

    label: int
    """0 for a possible miss."""
    score: float
    """From 0 to 1; higher is more doubtful."""
    place: tuple[int, int]
    """Row and column of a pixel of the gland or the miss, where the doubt is."""
    box: Box
    reason: str
    """A few words, such as "may hold more than one gland"."""
    area: int = 0
    """Roughly how many label pixels the gland has."""

    @property
    def key(self) -> int | tuple[int, int]:
        """An identifier that stays the same when other parts of the plane are scored again."""
        return self.label or self.place

    @property
    def is_doubtful(self) -> bool:
        """Whether it deserves a look. The queue has all of these before any other."""
        return self.score >= DOUBTFUL


def score_glands(features: NDArray[np.float64], with_maps: bool) -> tuple[list[float], list[str]]:
    """Return the score and the reason for each row of `GLAND_FEATURES`."""
    scores, reasons = _score(features, GLAND_FEATURES, _WITH_MAPS if with_maps else _SHAPE_ONLY)
    # However sure the model is, two lobes on a thin neck do not look right.
    is_narrow = features[:, GLAND_FEATURES.index("waist")] >= _THIN_NECK
    for index in np.flatnonzero(is_narrow & np.less(scores, DOUBTFUL)):
        scores[index] = DOUBTFUL + 0.01
        reasons[index] = NARROW
    return scores, reasons


def score_miss(features: list[float]) -> float:
    """Return the score of a possible miss, from its `MISS_FEATURES`."""
    scores, _ = _score(np.array([features]), MISS_FEATURES, {MISSED: _WEIGHTS["missed"]})
    return scores[0]


def outline_errors(
    features: NDArray[np.float64], confidence: NDArray[np.float64] | None = None
) -> NDArray[np.float64]:
    """Return how far each gland's Dice is expected to fall short of 1.

    Args:
        features: A row of `GLAND_FEATURES` for each gland.
        confidence: If they were measured without maps, each gland's mean object probability.
    """
    name = "outline_error"
    if confidence is not None:
        name = "outline_error_without_maps"
        features = features.copy()
        features[:, GLAND_FEATURES.index("unsure")] = np.log(1 - confidence + LEAST_UNSURE)
    return _chances(features, GLAND_FEATURES, [_WEIGHTS[name]])[:, 0]


def _chances(
    features: NDArray[np.float64], columns: tuple[str, ...], regressions: list[Regression]
) -> NDArray[np.float64]:
    """Return what each regression says of each object, given a row of named features for each."""
    weights = np.array([[one.get(name, 0) for name in columns] for one in regressions])
    log_odds = (features[:, None] * weights).sum(2) + [one["bias"] for one in regressions]
    return np.asarray(1 / (1 + np.exp(-log_odds)))


def _score(
    features: NDArray[np.float64], columns: tuple[str, ...], faults: dict[str, Regression]
) -> tuple[list[float], list[str]]:
    """Return scores that rise with the wrong objects to expect, and the likeliest faults."""
    chances = _chances(features, columns, list(faults.values()))
    expected_errors = (chances * [fault["worth"] for fault in faults.values()]).sum(1)
    scores = 1 - np.exp(-expected_errors)

    reasons = (*faults, FINE)
    choices = np.where(scores >= DOUBTFUL, chances.argmax(1), len(faults))
    return scores.tolist(), [reasons[choice] for choice in choices.tolist()]
