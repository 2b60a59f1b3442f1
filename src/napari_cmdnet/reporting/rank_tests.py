"""Compare two groups by their ranks, and estimate the difference with an interval.

Sizes are skewed and groups are often small and unequal, which is where t-tests find too much.
Each interval holds the differences that its test would not reject, so the two agree.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

ALPHA = 0.05
MIN_UNITS = 3
"""A smaller group is described but not tested, however large the other is."""
MIN_PAIRS = 6
"""With fewer, no outcome of the signed-rank test is significant."""

# Up to here P values are exact. They then ignore ties, which errs on the safe side.
_MAX_EXACT_DIFFERENCES = 10_000
_MAX_EXACT_PAIRS = 50

Values = NDArray[np.float64]


class Effect(NamedTuple):
    """How the second of two groups differs from the first."""

    difference: float = math.nan
    """The Hodges-Lehmann estimate, in the unit of the values."""
    low: float = math.nan
    high: float = math.nan
    """With `low`, the 95% confidence interval of the difference."""
    rank_biserial: float = math.nan
    """From -1, if the second is always the lower, to 1, if it is always the higher."""
    p: float = math.nan
    """Two-sided. Like the interval, it is NaN if no outcome could have been significant."""


def compare_independent(first: Values, second: Values) -> Effect:
    """Compare two groups of different units, by the Mann-Whitney U test."""
    if not (len(first) and len(second)):
        return Effect()
    differences = np.subtract.outer(second, first).ravel()
    effect = Effect(float(np.median(differences)), rank_biserial=float(np.sign(differences).mean()))
    smaller, larger = sorted((len(first), len(second)))
    critical = _critical_u(smaller, larger) if smaller >= MIN_UNITS else None
    if critical is None:
        return effect
    low, high = _interval(differences, critical)
    return effect._replace(low=low, high=high, p=_mann_whitney_p(first, second))


def compare_paired(first: Values, second: Values) -> Effect:
    """Compare two values of each of the same units, by the Wilcoxon signed-rank test."""
    changes = second - first
    rows, columns = np.triu_indices(len(changes))
    walsh_averages = (changes[rows] + changes[columns]) / 2
    nonzero = changes[changes != 0]
    ranks = stats.rankdata(np.abs(nonzero))
    rank_biserial = float(ranks @ np.sign(nonzero) / ranks.sum()) if len(nonzero) else 0.0
    effect = Effect(float(np.median(walsh_averages)), rank_biserial=rank_biserial)
    critical = _critical_w(len(changes))
    if critical is None:
        return effect
    low, high = _interval(walsh_averages, critical)
    return effect._replace(low=low, high=high, p=_wilcoxon_p(nonzero) if len(nonzero) else 1.0)


def _mann_whitney_p(first: Values, second: Values) -> float:
    if np.ptp(np.concatenate((first, second))) == 0:
        return 1.0
    is_small = len(first) * len(second) <= _MAX_EXACT_DIFFERENCES
    method = "exact" if is_small else "asymptotic"
    return float(stats.mannwhitneyu(first, second, method=method).pvalue)


def _wilcoxon_p(changes: Values) -> float:
    method = "exact" if len(changes) <= _MAX_EXACT_PAIRS else "auto"
    return float(stats.wilcoxon(changes, method=method).pvalue)


def _interval(estimates: Values, critical: int) -> tuple[float, float]:
    """Return the ends of what is left when `critical` estimates are cut from each side."""
    ends = [critical, len(estimates) - 1 - critical]
    low, high = np.partition(estimates, ends)[ends]
    return float(low), float(high)


def _largest_significant(p_of: Callable[[int], float], greatest: int) -> int | None:
    """Return the largest statistic in the lower tail that is significant, or None if none is.

    SciPy has no public quantiles of these statistics, so its tests are run on made-up samples.
    """
    count = bisect_right(range(greatest // 2), ALPHA, key=p_of)
    return count - 1 if count else None


@lru_cache(maxsize=1024)
def _critical_u(smaller: int, larger: int) -> int | None:
    others = np.arange(larger, dtype=float)
    just_below = np.linspace(-0.9, -0.1, smaller)

    def p_of(u: int) -> float:
        beaten = np.clip(u - larger * np.arange(smaller), 0, larger)  # they add up to u
        return _mann_whitney_p(beaten + just_below, others)

    return _largest_significant(p_of, smaller * larger)


@lru_cache(maxsize=1024)
def _critical_w(pairs: int) -> int | None:
    def p_of(w: int) -> float:
        changes = -np.arange(1.0, pairs + 1)
        for rank in range(pairs, 0, -1):  # the positive ranks add up to w
            if rank <= w:
                changes[rank - 1] = rank
                w -= rank
        return _wilcoxon_p(changes)

    return _largest_significant(p_of, pairs * (pairs + 1) // 2)
