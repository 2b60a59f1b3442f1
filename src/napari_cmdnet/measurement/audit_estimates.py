"""Estimate a study's precision and recall, with intervals, from the counts at sampled places."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.text import format_count, singular

CITATIONS = (
    "Duffield N, Lund C, Thorup M. Priority sampling for estimation of arbitrary subset sums. "
    "Journal of the ACM 2007; 54(6): 32.",
    "Korn EL, Graubard BI. Confidence intervals for proportions with small expected number of "
    "positive counts estimated from survey data. Survey Methodology 1998; 24(2): 193-201.",
)
"""What `AuditResult.methods` cites."""

_TAIL = 0.025
"""What a 95% interval leaves out on each side."""

Values = NDArray[np.float64]


class Estimate(NamedTuple):
    """A share from 0 to 1, with its 95% confidence interval."""

    value: float
    """NaN if the sample held nothing to judge it by."""
    low: float
    high: float

    def __str__(self) -> str:
        if math.isnan(self.value):
            return "unknown"
        if self.low == self.high:
            return f"{self.value:.1%}"
        # Outwards, so that rounding never claims more than is known.
        low = math.floor(1000 * self.low) / 1000
        high = math.ceil(1000 * self.high) / 1000
        return f"{self.value:.1%} (95% CI {low:.1%} to {high:.1%})"


class Counts(NamedTuple):
    """What the user found at each place, as arrays with one value for each."""

    right: Values
    """The outlines that each stand for a true object."""
    wrong: Values
    """The other outlines."""
    missed: Values
    """The true objects without an outline of their own."""

    def precision(self, probabilities: Values) -> Estimate:
        """Estimate the share of all outlines that are right."""
        return estimate_share(self.right, self.wrong, probabilities)

    def recall(self, probabilities: Values) -> Estimate:
        """Estimate the share of all true objects that have an outline of their own."""
        return estimate_share(self.right, self.missed, probabilities)


def estimate_share(successes: Values, failures: Values, probabilities: Values) -> Estimate:
    """Estimate the share of successes in a population, from counts in a sample of its places.

    The share is the ratio of two Horvitz-Thompson totals. Failures come in clusters, and a sample
    that has met no large cluster looks both better and surer than it is. So the lower limit is
    that of the sample with one more place, at which half a usual place's objects have failed.

    Args:
        successes: The count at each place.
        failures: Likewise.
        probabilities: The probability that each place had of being in the sample.
    """
    weights = 1 / probabilities
    trials = successes + failures
    if not trials.any():
        return Estimate(math.nan, 0, 1)
    share = float(weights @ successes / (weights @ trials))
    if (probabilities == 1).all():  # the whole population was seen
        return Estimate(share, share, share)
    if np.count_nonzero(trials) < 2:
        return Estimate(share, 0, 1)

    unseen_failures = max(trials[trials > 0].mean() / 2, 1)
    usual_weight = np.average(weights, weights=trials)
    low, _ = _korn_graubard(
        np.append(successes, 0),
        np.append(trials, unseen_failures),
        np.append(weights, usual_weight),
    )
    _, high = _korn_graubard(successes, trials, weights)
    return Estimate(share, low, high)


def _korn_graubard(successes: Values, trials: Values, weights: Values) -> tuple[float, float]:
    """Return the exact binomial interval for as many independent trials as have this variance."""
    from scipy.special import betaincinv, ndtri, stdtrit

    total = weights @ trials
    share = weights @ successes / total
    # A place that was sure to be drawn adds no variance.
    variance_weights = weights * (weights - 1) / total**2
    variance = variance_weights @ (successes - share * trials) ** 2
    # A sample that happens to look even does not count for more than independent objects would.
    inverse_size = max(variance_weights @ trials, variance_weights.max())
    if 0 < share < 1:
        inverse_size = max(inverse_size, variance / (share * (1 - share)))
    degrees_of_freedom = np.count_nonzero(trials) - 1
    size = (ndtri(_TAIL) / stdtrit(degrees_of_freedom, _TAIL)) ** 2 / inverse_size

    hits = share * size
    low = betaincinv(hits, size - hits + 1, _TAIL) if share > 0 else 0
    high = betaincinv(hits + 1, size - hits, 1 - _TAIL) if share < 1 else 1
    return float(low), float(high)


@dataclass(frozen=True)
class AuditResult:
    """What an audit says of the outlines of a whole study."""

    precision: Estimate
    recall: Estimate
    objects: str
    """The kind of object, such as "glands"."""
    image_count: int
    """The images that the places were drawn from."""
    place_count: int
    """The places that were judged."""
    skipped_count: int
    """The further places that could not be judged."""
    outline_count: int
    wrong_count: int
    missed_count: int
    is_full_count: bool
    """Whether every place of the study was judged, so that there is no sampling error."""

    def summary(self) -> str:
        """Return the figures in a few plain sentences."""
        return (
            f"Precision, the share of the outlines that are right, is {self.precision}. "
            f"Recall, the share of the {self.objects} that were found, is {self.recall}. "
            f"{self._evidence()}"
        )

    def methods(self) -> str:
        """Return a paragraph for the methods of a paper."""
        images = format_count(self.image_count, "images")
        one = singular(self.objects)
        sentences = [f"The outlines were audited in the analysed tissue of {images}."]
        if not self.is_full_count:
            sentences.append(
                "The tissue was divided into fields, which were drawn at random with a probability "
                "that rose with their number of outlines (priority sampling; Duffield et al. 2007)."
            )
        sentences.append(
            f"Each {one} was assigned to the field that held its centre. An outline counted as "
            f"right if it covered most of one {one}, and every {one} without an outline of its own "
            f"counted as missed. {self._evidence()}"
        )
        if not self.is_full_count:
            sentences.append(
                "Counts were weighted by the inverse of each field's probability, and confidence "
                "intervals allow for clustering within fields (Korn and Graubard 1998). Their "
                "lower limits allow for one further field with errors."
            )
        sentences.append(f"Precision was {self.precision} and recall was {self.recall}.")
        return " ".join(sentences)

    def _evidence(self) -> str:
        places = format_count(self.place_count, "fields")
        where = f"all of the tissue ({places})" if self.is_full_count else places
        outlines = format_count(self.outline_count, "outlines")
        text = (
            f"The audit of {where} found {self.wrong_count:,} of {outlines} wrong, "
            f"and {format_count(self.missed_count, self.objects)} missed."
        )
        if self.skipped_count:
            text += f" Another {format_count(self.skipped_count, 'fields')} could not be judged."
        return text
