"""A linear classifier that learns from a few examples, and its file.

It is ridge regression on the classes, fitted with two weightings of the groups of features.
Those are averaged by how well each explains the examples (Bayesian model averaging), so classes
that differ in shape are learned from the measurements, and others from the tissue.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from scipy import linalg, special

from napari_cmdnet.core.errors import CmdnetError, InputError, StorageError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.records import Record, parse_record
from napari_cmdnet.measurement.class_features import MEASURES, Features, feature_signature

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
MAX_CLASSES = 100
MAX_EXAMPLES = 1000
"""More are thinned out, the commonest class first, so that learning stays instant."""

_CARD_KEY = "cmdnet_classifier"
_MAX_FILE_BYTES = 1 << 26
_WEIGHTINGS = ((1, 1, 0.05), (0.1, 0, 1))
"""The share of an object's inside, its surroundings and its measures in each of the fits."""
_RIDGE = 0.2
_VARIANCE_FLOOR = 0.1
"""Relative to the network's mean variance. A few examples may agree in a feature by chance."""
_MIN_DEVIATION = 0.01
_MAX_DEVIATIONS = 4
"""Features are clipped to so many standard deviations, so that no single one decides."""
_SHARPNESS = 5.0
"""Turns scores into probabilities. With it, their mean is near the accuracy on other patients."""
_ROWS_AT_ONCE = 2048

Names = NDArray[np.object_]
"""The name of a class for each object."""
_Card = TypeVar("_Card", bound=Record)


class ClassifierCard(Record):
    """What a classifier tells apart, and from which features."""

    format_version: int = FORMAT_VERSION
    objects: str
    """The kind of object, as `classifier_kind` gives it."""
    features: str
    """The `feature_signature` of the features that it was fitted to."""
    examples: dict[str, PositiveInt] = Field(min_length=2, max_length=MAX_CLASSES)
    """The number of examples of each class, in the order of the weights' columns."""
    agreement: float = Field(ge=0, le=1)
    """The share of the examples that get their own class when the others alone are learned."""


class PredictedClasses(NamedTuple):
    """The likeliest class of each object."""

    classes: Names
    probability: NDArray[np.float64]
    classifier: "Classifier | None" = None

    @classmethod
    def none(cls, count: int) -> "PredictedClasses":
        """Return those of objects that have no predicted class: "" and NaN."""
        return cls(np.full(count, "", object), np.full(count, np.nan))

    def take(self, indices: NDArray[np.intp]) -> "PredictedClasses":
        """Return those of some of the objects."""
        return self._replace(classes=self.classes[indices], probability=self.probability[indices])

    def by_label(self, labels: NDArray[np.int64]) -> dict[int, tuple[str, float]]:
        """Return the class and probability of each of the objects that has a prediction."""
        rows = zip(labels.tolist(), self.classes, self.probability.tolist(), strict=True)
        return {label: (name, probability) for label, name, probability in rows if name}

    def spread(self, mask: NDArray[np.bool_]) -> "PredictedClasses":
        """Return a longer copy that has these where `mask` is true, and none elsewhere."""
        longer = self.none(len(mask))._replace(classifier=self.classifier)
        longer.classes[mask] = self.classes
        longer.probability[mask] = self.probability
        return longer


@dataclass(frozen=True, eq=False)
class Classifier:
    """Scores for each class, as `standardised features @ weights + bias`."""

    card: ClassifierCard
    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]
    weights: NDArray[np.float32]
    bias: NDArray[np.float32]

    @classmethod
    def fit(cls, features: Features, classes: Names, objects: str = "glands") -> "Classifier":
        """Learn from examples of at least two classes. Each class counts the same, however rare."""
        names, numbers = np.unique(classes, return_inverse=True)
        if not 2 <= len(names) <= MAX_CLASSES:
            raise InputError(
                f"A classifier learns from 2 to {MAX_CLASSES} classes, and there are "
                f"{len(names):,}."
            )
        kept = thin_out(classes)
        features, numbers = features[kept], numbers[kept]
        counts = np.bincount(numbers)
        mean, deviation = _mean_and_deviation(features)
        standardised = _standardise(features, mean, deviation).astype(np.float64)
        targets = np.eye(len(names))[numbers] - 1 / len(names)
        noise = _RIDGE * counts[numbers] / counts.mean()

        fits = _fit_each_weighting(standardised, targets, noise)
        shares = special.softmax([fit.log_evidence for fit in fits])
        weights = np.average([fit.weights for fit in fits], 0, shares)
        bias = np.average([fit.bias for fit in fits], 0, shares)
        left_out = np.average([fit.left_out_scores for fit in fits], 0, shares)
        card = ClassifierCard(
            objects=objects,
            features=feature_signature(),
            examples=dict(zip(names.tolist(), counts.tolist(), strict=True)),
            agreement=float(np.mean(left_out.argmax(1) == numbers)),
        )
        return cls(card, mean, deviation, weights.astype(np.float32), bias.astype(np.float32))

    @classmethod
    def load(cls, path: Path) -> "Classifier":
        """Open a saved classifier. One that was fitted to other features than ours is refused."""
        card, arrays = read_arrays(ClassifierCard, path)
        if card.features != feature_signature():
            raise InputError(
                f"The classifier {path} learned from the network of another release of "
                "napari-cmdnet, so its predictions would be wrong. Give its project in place of "
                "this file, and the same examples are learned again."
            )
        width = arrays["mean"].size if "mean" in arrays else 0
        count = len(card.examples)
        shapes = {"mean": (width,), "deviation": (width,), "weights": (width, count)}
        is_whole = {name: array.shape for name, array in arrays.items()} == shapes | {
            "bias": (count,)
        }
        is_finite = all(np.isfinite(array).all() for array in arrays.values())
        if not (is_whole and is_finite and (arrays["deviation"] > 0).all() and all(card.examples)):
            raise StorageError(f"The classifier {path} is damaged. Copy or save it again.")
        return cls(card, **{name: array.astype(np.float32) for name, array in arrays.items()})

    def save(self, path: Path) -> None:
        """Write it to one file, which holds no tissue and names no image."""
        arrays = {name: getattr(self, name) for name in ("mean", "deviation", "weights", "bias")}
        write_arrays(self.card, arrays, path)

    @cached_property
    def digest(self) -> str:
        """A short text that differs between classifiers that may predict differently."""
        content = self.card.model_dump_json().encode() + self.weights.tobytes()
        return hashlib.sha256(content).hexdigest()[:16]

    def predict(self, features: Features) -> PredictedClasses:
        """Return the likeliest class of each object, and its probability."""
        if features.shape[1] != len(self.mean):
            raise StorageError("The classifier is damaged: it has the wrong number of features.")
        scores = np.empty((len(features), len(self.bias)))
        for start in range(0, len(features), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            standardised = _standardise(features[rows], self.mean, self.deviation)
            scores[rows] = standardised @ self.weights + self.bias
        names = np.array(list(self.card.examples), object)
        probability = special.softmax(_SHARPNESS * scores, 1).max(1)
        return PredictedClasses(names[scores.argmax(1)], probability, self)


def thin_out(classes: Names) -> NDArray[np.intp]:
    """Return the indices of at most `MAX_EXAMPLES`, evenly spaced among those of each class."""
    groups = [np.flatnonzero(classes == name) for name in np.unique(classes)]
    kept = [np.empty(0, np.intp)]
    room = MAX_EXAMPLES
    for done, group in enumerate(sorted(groups, key=len)):
        count = min(len(group), room // (len(groups) - done))
        kept.append(group[np.linspace(0, len(group) - 1, count).round().astype(np.intp)])
        room -= count
    return np.sort(np.concatenate(kept))


# Fitting


class _Fit(NamedTuple):
    """One ridge regression."""

    weights: NDArray[np.float64]
    bias: NDArray[np.float64]
    left_out_scores: NDArray[np.float64]
    """Each example's scores from a fit to all the others."""
    log_evidence: float
    """The log of the marginal likelihood of the classes, up to a constant."""


def _mean_and_deviation(features: Features) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the mean and standard deviation of each feature, over the examples that have it."""
    known = np.ma.masked_invalid(features.astype(np.float32))
    variance = known.var(0).filled(0)
    of_network = variance[: -len(MEASURES)]
    of_network += _VARIANCE_FLOOR * of_network.mean()
    deviation = np.maximum(np.sqrt(variance), _MIN_DEVIATION)
    return known.mean(0).filled(0).astype(np.float32), deviation.astype(np.float32)


def _standardise(
    features: Features, mean: NDArray[np.float32], deviation: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the features in standard deviations from the mean. An unknown one is at the mean."""
    scaled = ((features - mean) / deviation).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    scaled[np.isnan(scaled)] = 0
    return scaled


def _fit_each_weighting(
    features: NDArray[np.float64], targets: NDArray[np.float64], noise: NDArray[np.float64]
) -> list[_Fit]:
    """Solve the regressions in their dual form, since there are fewer examples than features."""
    count, class_count = targets.shape
    half = (features.shape[1] - len(MEASURES)) // 2
    sizes = np.array([half, half, len(MEASURES)])
    kernels = [group @ group.T for group in np.split(features, sizes.cumsum()[:-1], axis=1)]
    fits = []
    for weighting in _WEIGHTINGS:
        variances = np.divide(weighting, sum(weighting)) / sizes  # of one weight in each group
        covariance = np.tensordot(variances, kernels, 1) + 1 + np.diag(noise)  # 1 is the bias's
        factor = linalg.cholesky(covariance)
        precision = linalg.cho_solve((factor, False), np.eye(count))
        dual = precision @ targets
        misfit = count / 2 * np.log((dual * targets).sum())
        complexity = np.log(factor.diagonal()).sum()
        fits.append(
            _Fit(
                weights=np.repeat(variances, sizes)[:, None] * (features.T @ dual),
                bias=dual.sum(0),
                left_out_scores=targets - dual / precision.diagonal()[:, None],
                log_evidence=-(class_count - 1) * (misfit + complexity),
            )
        )
    return fits


# Files


def write_arrays(card: Record, arrays: Mapping[str, NDArray[np.floating]], path: Path) -> None:
    """Write arrays as a safetensors file whose metadata is a card, replacing any file whole."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(contiguous, {_CARD_KEY: card.model_dump_json()}))


def read_arrays(kind: type[_Card], path: Path) -> tuple[_Card, dict[str, NDArray[np.floating]]]:
    """Read what `write_arrays` wrote, or raise `StorageError`. Nothing is unpickled."""
    not_ours = StorageError(f"{path} is not a classifier of napari-cmdnet, or it is damaged.")
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise not_ours
        with safe_open(path, "numpy") as file:
            card = parse_record(kind, json.loads((file.metadata() or {})[_CARD_KEY]), path)
            return card, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except CmdnetError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise not_ours from None
