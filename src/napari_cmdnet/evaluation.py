"""Score a model on a folder of annotated images."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from napari_cmdnet.analysis.scores import Scores, score
from napari_cmdnet.errors import InputError
from napari_cmdnet.images.image import as_image
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.segmenting import segment
from napari_cmdnet.models.model import DEFAULT_MODEL, Model
from napari_cmdnet.storage.folders import labelled_pairs
from napari_cmdnet.storage.label_images import read_label_image

OBJECT_MEASURES = ("f1", "dice", "hausdorff")
PIXEL_MEASURES = ("pixel_dice", "pixel_precision", "pixel_recall")


@dataclass(frozen=True)
class Evaluation:
    """Object measures are pooled over all images, as in the GlaS challenge."""

    images: dict[str, Scores]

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

    def as_dict(self) -> dict[str, Any]:
        columns = (*OBJECT_MEASURES, *PIXEL_MEASURES, "predicted", "true")
        return {
            **{name: getattr(self.pooled, name) for name in OBJECT_MEASURES},
            **{name: self.mean(name) for name in PIXEL_MEASURES},
            "mean_per_image": {name: self.mean(name) for name in OBJECT_MEASURES},
            "images": [
                {"image": image, **{name: getattr(scores, name) for name in columns}}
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
    pairs, monitor = labelled_pairs(Path(folder).expanduser()), monitor or Monitor()
    scoring = {}
    with ThreadPoolExecutor(1) as scorer:
        for index, (path, annotation) in enumerate(pairs):
            image, truth = as_image(path), read_label_image(annotation)
            if truth.shape != (*(n for n in image.stack_shape if n > 1), *image.shape):
                raise InputError(
                    f"{annotation} has shape {truth.shape}, but {path.name} has "
                    f"{(*image.stack_shape, *image.shape)}."
                )
            part = monitor.part(index / len(pairs), 1 / len(pairs))
            labels = segment(image, model, pixel_size, monitor=part, **settings).labels
            scoring[path.name] = scorer.submit(score, labels[...].reshape(truth.shape), truth)
    return Evaluation({name: future.result() for name, future in scoring.items()})
