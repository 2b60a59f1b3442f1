"""An annotation on a model's grid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.models.card import FixedShape
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.annotations import Annotation

# In pixels of the grid. Small pieces let work stop soon, and let a part of a region be held out.
_PIECE = 768
_CONTEXT = 96


@dataclass(frozen=True, eq=False)
class Sample:
    pixels: NDArray[np.float32]
    """Rows, columns and RGB, normalised."""
    labels: NDArray[np.int32]
    known: NDArray[np.bool_]

    @property
    def shape(self) -> Shape:
        return self.labels.shape


def job_for(annotation: Annotation, model: Model, device: str = "auto") -> Job:
    return Job(annotation.source, model, model.card.labelling, Settings(device=device))


def pieces_for(annotation: Annotation, model: Model) -> list[Annotation]:
    if isinstance(model.card.sizing, FixedShape):  # the picture is only right whole
        return [annotation]
    step = max(job_for(annotation, model).grid.step)
    return list(annotation.pieces(max(round(_PIECE * step), 1), round(_CONTEXT * step)))


def sample_of(annotation: Annotation, model: Model) -> Sample:
    job = job_for(annotation, model)
    nearest = np.ix_(
        *(
            ((np.arange(side) + 0.5) * step).astype(np.intp)
            for side, step in zip(job.grid.shape, job.grid.step, strict=True)
        )
    )
    labels, objects = annotation.labels[nearest], annotation.objects[nearest]
    # Unknown neighbours keep their outlines, which place the contours and gaps beside known ones.
    labels = np.where((objects == 0) & (labels > 0), labels % (1 << 20) + (1 << 30), objects)
    pixels = job.read(Box.of(job.grid.shape))
    return Sample(pixels, labels.astype(np.int32), annotation.known[nearest])
