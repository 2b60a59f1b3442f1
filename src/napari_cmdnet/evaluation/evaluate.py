"""Score a model on a folder of annotated images."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.evaluation.matching import Matching
from napari_cmdnet.evaluation.scores import Scores, scores_of
from napari_cmdnet.formats.datasets import left_out_beside, scoring_pairs
from napari_cmdnet.formats.masks import read_label_image
from napari_cmdnet.images.image import as_image
from napari_cmdnet.inference.segment import segment
from napari_cmdnet.models.model import DEFAULT_MODEL, Model

OBJECT_MEASURES = ("f1", "dice", "hausdorff")
PIXEL_MEASURES = ("pixel_dice", "pixel_precision", "pixel_recall")
ERRORS = ("count_error", "median_area_error")


class Errors(NamedTuple):
    """How far one image's figures are from the truth, over all its objects, cut or not."""

    count_error: int
    """Found less true."""
    median_area: float | None
    """In pixels; None if there is no object."""
    true_median_area: float | None
    median_area_error: float | None
    """As a share of the true median: -1 if nothing is found, None if there is nothing to find."""

    @classmethod
    def of(cls, matching: Matching) -> "Errors":
        sides = matching.predicted.areas.tolist(), matching.truth.areas.tolist()
        found, true = (float(median(areas)) if areas else None for areas in sides)
        area_error = None if true is None else (found or 0) / true - 1
        return cls(len(sides[0]) - len(sides[1]), found, true, area_error)


@dataclass(frozen=True)
class Evaluation:
    """Object measures are pooled over all images, as in the GlaS challenge."""

    images: dict[str, Scores]
    errors: dict[str, Errors] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    """Sentences that name the images without an annotation, and the reverse."""

    @property
    def pooled(self) -> Scores:
        return sum(self.images.values(), Scores())

    @property
    def f1(self) -> float:
        return self.pooled.f1

    @property
    def dice(self) -> float:
        return self.pooled.dice

    @property
    def hausdorff(self) -> float:
        return self.pooled.hausdorff

    @property
    def pixel_dice(self) -> float:
        return self.mean("pixel_dice")

    def mean(self, measure: str) -> float:
        """A measure's mean over the images."""
        return fmean(getattr(scores, measure) for scores in self.images.values())

    def mean_error(self, name: str, absolute: bool = True) -> float | None:
        """Of "count_error" or "median_area_error". With its sign, it shows a bias."""
        values = [getattr(errors, name) for errors in self.errors.values()]
        known = [abs(value) if absolute else value for value in values if value is not None]
        return fmean(known) if known else None

    def as_dict(self) -> dict[str, Any]:
        columns = (*OBJECT_MEASURES, *PIXEL_MEASURES, "predicted", "true")
        return {
            **{name: getattr(self.pooled, name) for name in OBJECT_MEASURES},
            **{name: self.mean(name) for name in PIXEL_MEASURES},
            "mean_per_image": {name: self.mean(name) for name in OBJECT_MEASURES},
            "mean_absolute_error": {name: self.mean_error(name) for name in ERRORS},
            "mean_error": {name: self.mean_error(name, absolute=False) for name in ERRORS},
            "left_out": list(self.left_out),
            "images": [
                {
                    "image": image,
                    **{name: getattr(scores, name) for name in columns},
                    **(self.errors[image]._asdict() if image in self.errors else {}),
                }
                for image, scores in self.images.items()
            ],
        }


def evaluate(
    folder: "str | os.PathLike[str]",
    model: "str | os.PathLike[str] | Model" = DEFAULT_MODEL,
    pixel_size: float | Sequence[float] | None = None,
    *,
    monitor: Monitor | None = None,
    **settings: Any,
) -> Evaluation:
    """Segment each annotated image of `folder` and score it. `settings` are those of `segment`."""
    pairs, monitor = scoring_pairs(Path(folder).expanduser()), monitor or Monitor()
    scoring: dict[str, Future[tuple[Any, Any]]] = {}
    with ThreadPoolExecutor(1) as scorer:
        for index, (path, annotation) in enumerate(pairs):
            image, truth = as_image(path, settings.get("axes")), read_label_image(annotation, path)
            if truth.shape != (*(n for n in image.stack_shape if n > 1), *image.shape):
                raise InputError(
                    f"{annotation} has shape {truth.shape}, but {path.name} has "
                    f"{(*image.stack_shape, *image.shape)}."
                )
            part = monitor.part(index / len(pairs), 1 / len(pairs))
            labels = segment(image, model, pixel_size, monitor=part, **settings).labels
            wait(list(scoring.values())[-2:-1])  # so that labels do not pile up in memory
            scoring[path.name] = scorer.submit(_judged, labels[...].reshape(truth.shape), truth)
    scores, errors = ({name: f.result()[at] for name, f in scoring.items()} for at in (0, 1))
    return Evaluation(scores, errors, tuple(left_out_beside(pairs)))


def _judged(labels: Any, truth: Any) -> tuple[Any, Any]:
    matching = Matching(labels, truth)
    return scores_of(matching), Errors.of(matching)
