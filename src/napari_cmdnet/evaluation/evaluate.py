"""Score a model on a folder of annotated images."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.evaluation.matching import LabelRuns, Matching
from napari_cmdnet.evaluation.scores import Scores, score_matching
from napari_cmdnet.formats.datasets import scoring_pairs, unpaired_warnings
from napari_cmdnet.formats.masks import read_label_image
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.inference.segment import segment
from napari_cmdnet.models.model import DEFAULT_MODEL, Model

OBJECT_MEASURES = ("f1", "dice", "hausdorff")
PIXEL_MEASURES = ("pixel_dice", "pixel_precision", "pixel_recall")
ERRORS = ("count_error", "median_area_error")


class CountAndAreaErrors(NamedTuple):
    """How far one image's count and median area are from the truth, cut objects included."""

    count_error: int
    """The number of predicted objects less that of true ones."""
    median_area: float | None
    true_median_area: float | None
    """In pixels; None if there is no object."""
    median_area_error: float | None
    """As a share of the true median: -1 if nothing is found, None if there is nothing to find."""

    @classmethod
    def of(cls, matching: Matching) -> "CountAndAreaErrors":
        """Compare the two sides of a matching."""
        predicted_median = _median_area(matching.predicted)
        true_median = _median_area(matching.truth)
        area_error = None if true_median is None else (predicted_median or 0) / true_median - 1
        return cls(
            count_error=matching.predicted.count - matching.truth.count,
            median_area=predicted_median,
            true_median_area=true_median,
            median_area_error=area_error,
        )


def _median_area(objects: LabelRuns) -> float | None:
    return float(median(objects.areas.tolist())) if objects.count else None


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on a folder of annotated images.

    Object measures are pooled over all images, as in the GlaS challenge.
    """

    images: dict[str, Scores]
    """Each image's scores, by its file's name."""
    errors: dict[str, CountAndAreaErrors] = field(default_factory=dict)
    """Each image's errors in count and area, likewise."""
    left_out: tuple[str, ...] = ()
    """Sentences that name the images without an annotation, and the reverse."""

    @property
    def pooled(self) -> Scores:
        """The scores of all images' objects together."""
        return sum(self.images.values(), Scores())

    @property
    def f1(self) -> float:
        """Object F1, pooled."""
        return self.pooled.f1

    @property
    def dice(self) -> float:
        """Object Dice, pooled."""
        return self.pooled.dice

    @property
    def hausdorff(self) -> float:
        """The object Hausdorff distance in pixels, pooled."""
        return self.pooled.hausdorff

    @property
    def pixel_dice(self) -> float:
        """The mean over the images of the Dice of object against background."""
        return self.mean("pixel_dice")

    def mean(self, measure: str) -> float:
        """Return the mean over the images of a property of `Scores`, such as "f1"."""
        return fmean(getattr(scores, measure) for scores in self.images.values())

    def mean_error(self, name: str, absolute: bool = True) -> float | None:
        """Return the mean "count_error" or "median_area_error", or None if no image has one.

        With `absolute=False` errors keep their sign, so that the mean shows a bias.
        """
        values = [getattr(errors, name) for errors in self.errors.values()]
        known = [abs(value) if absolute else value for value in values if value is not None]
        return fmean(known) if known else None

    def as_dict(self) -> dict[str, JsonValue]:
        """Return all figures, for JSON."""
        return {
            **{name: getattr(self.pooled, name) for name in OBJECT_MEASURES},
            **{name: self.mean(name) for name in PIXEL_MEASURES},
            "mean_per_image": {name: self.mean(name) for name in OBJECT_MEASURES},
            "mean_absolute_error": {name: self.mean_error(name) for name in ERRORS},
            "mean_error": {name: self.mean_error(name, absolute=False) for name in ERRORS},
            "left_out": list(self.left_out),
            "images": [self._image_as_dict(image) for image in self.images],
        }

    def _image_as_dict(self, image: str) -> dict[str, JsonValue]:
        figures: dict[str, JsonValue] = {"image": image}
        for name in (*OBJECT_MEASURES, *PIXEL_MEASURES, "predicted", "true"):
            figures[name] = getattr(self.images[image], name)
        if image in self.errors:
            figures.update(self.errors[image]._asdict())
        return figures


def evaluate(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
    pixel_size: float | Sequence[float] | None = None,
    *,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Evaluation:
    """Segment each annotated image of a folder, and score it.

    Args:
        folder: Images with their annotations.
        model: A bundled model's name, a model file, or what `load_model` returns.
        pixel_size: Micrometres per pixel, or (y, x). By default, what each file states.
        monitor: For progress and cancelling.
        settings: Further arguments of `segment`.
    """
    pairs = scoring_pairs(Path(folder).expanduser())
    monitor = monitor or Monitor()
    scoring: dict[str, Future[tuple[Scores, CountAndAreaErrors]]] = {}
    # Each image is scored while the next is segmented.
    with ThreadPoolExecutor(1) as scorer:
        for index, (path, annotation) in enumerate(pairs):
            image = as_image(path, settings.get("axes"))
            truth = read_label_image(annotation, path)
            stack_shape = [length for length in image.stack_shape if length > 1]
            if truth.shape != (*stack_shape, *image.shape):
                raise InputError(
                    f"{annotation} has shape {truth.shape}, but {path.name} has "
                    f"{(*image.stack_shape, *image.shape)}."
                )
            image_monitor = monitor.part(index / len(pairs), 1 / len(pairs))
            labels = segment(image, model, pixel_size, monitor=image_monitor, **settings).labels
            last_but_one = list(scoring.values())[-2:-1]
            wait(last_but_one)  # so that labels do not pile up in memory
            predicted = labels[...].reshape(truth.shape)
            scoring[path.name] = scorer.submit(_score_image, predicted, truth)
    scores = {}
    errors = {}
    for name, future in scoring.items():
        scores[name], errors[name] = future.result()
    return Evaluation(scores, errors, left_out=tuple(unpaired_warnings(pairs)))


def _score_image(
    predicted: NDArray[np.integer], truth: NDArray[np.integer]
) -> tuple[Scores, CountAndAreaErrors]:
    matching = Matching(predicted, truth)
    return score_matching(matching), CountAndAreaErrors.of(matching)
