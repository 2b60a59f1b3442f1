"""Samples from slides without annotations: a teacher labels them, and drawn regions correct it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.geojson import read_geojson
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.segment import segment_to_disk
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.enlarging import enlarge_labels, enlarge_map
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.datasets import MAX_ITEM_PIXELS
from napari_cmdnet.training.samples import Sample

# In pixels of the student's grid.
_SAMPLE_SIDE = 640
_CONTEXT = 64
_EDGE = 3
"""So near an outline, the teacher's probability is expected to be middling."""
_AROUND_MISTAKES = 12
_BACKGROUND_STEP = 8
"""Where the teacher rightly found nothing, crops lie around one pixel in this many squared."""

_SURE_OF_OBJECT = 0.9
"""An object with a lower mean probability is not learned from."""
_SURE_OF_BACKGROUND = 0.25
"""Nor is background with a higher probability."""


class RegionClass(IntEnum):
    """What a region of the corrections says of the teacher's labels in it."""

    TEACHER = 0
    BACKGROUND = 1
    IGNORE = 2
    OBJECT = 3
    """The region is the outline of one object."""


@dataclass(frozen=True)
class PseudoLabeller:
    """A teacher that labels slides for a student to learn from."""

    teacher: Model
    results: Path
    """The folder where the teacher's results are kept for the next run."""
    device: str
    monitor: Monitor

    def samples(
        self, source: ImageSource, corrections: Path | None, student: Model
    ) -> Iterator[Sample]:
        """Cut a slide into samples on the student's grid, with the teacher's corrected labels."""
        job = Job(source, student, student.card.labelling)
        whole = Box.from_shape(job.grid.shape)
        if whole.area > MAX_ITEM_PIXELS:
            raise InputError(
                f"{source.name} has {whole.area:,} pixels at the model's resolution, past the "
                f"limit of {MAX_ITEM_PIXELS:,} for a slide that a teacher labels. Cut it into "
                "parts."
            )
        classes, drawn = read_corrections(corrections, job.grid)
        predicted, probability = self._predict(source, job.grid)
        labels, known, focus = apply_corrections(predicted, probability, classes, drawn)
        for tile in whole.tiles(_SAMPLE_SIDE, _SAMPLE_SIDE):
            self.monitor.check()
            own = tile & whole
            box = tile.expanded(_CONTEXT) & whole
            own_focus = np.zeros(box.shape, bool)
            own_focus[own.within(box)] = focus[own.slices]
            if own_focus.any():
                yield Sample(job.read(box), labels[box.slices], known[box.slices], focus=own_focus)

    def _predict(
        self, source: ImageSource, grid: Grid
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return the teacher's labels and object probability on `grid`."""
        job = Job(source, self.teacher, self.teacher.card.labelling, Settings(device=self.device))
        path = self.results / f"{source.name}{zarr_store.SUFFIX}"
        arrays = segment_to_disk(job, path, self.monitor).arrays
        # The student's grid takes the place of the image that results are usually enlarged to.
        resampling = Grid(grid.shape, job.grid.shape)
        whole = Box.from_shape(grid.shape)
        labels = enlarge_labels(arrays.labels[0], resampling, whole).astype(np.int32)
        probability = enlarge_map(arrays.object[0], resampling, whole, stride=1, scale=1 / CERTAIN)
        return labels, probability


def read_corrections(
    corrections: Path | None, grid: Grid
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Rasterize the regions of a GeoJSON file on a grid. A later region covers an earlier one.

    Returns:
        Each pixel's `RegionClass`, and the labels of the objects that are drawn.
    """
    drawn = np.zeros(grid.shape, np.int32)
    classes = np.full(grid.shape, RegionClass.TEACHER, np.uint8)
    regions = read_geojson(corrections).shapes if corrections else []
    for number, drawing in enumerate(regions, 1):
        name = drawing.category.rstrip("*").upper()  # QuPath's own class is "Ignore*"
        if name not in RegionClass.__members__:
            raise InputError(
                f"{corrections} has a region of the class '{drawing.category}'. Give each region "
                "the class Teacher, Background, Object or Ignore."
            )
        region = rle.to_mask(drawing.runs(grid), Box.from_shape(grid.shape))
        classes[region] = RegionClass[name]
        drawn[region] = number if RegionClass[name] == RegionClass.OBJECT else 0
    return classes, drawn


def apply_corrections(
    predicted: NDArray[np.int32],
    probability: NDArray[np.float32],
    classes: NDArray[np.uint8],
    drawn: NDArray[np.int32],
) -> tuple[NDArray[np.int32], NDArray[np.bool_], NDArray[np.bool_]]:
    """Overrule a teacher's objects where regions are drawn, and leave out what it is unsure of.

    Args:
        predicted: The teacher's labels.
        probability: The teacher's object probability.
        classes: Each pixel's `RegionClass`.
        drawn: The labels of the objects that are drawn.

    Returns:
        The labels, which of their pixels are known, and the pixels for crops to lie around. Those
        are the objects and the teacher's mistakes, which are the hard negatives.
    """
    is_overruled = (classes == RegionClass.BACKGROUND) | (classes == RegionClass.OBJECT)
    labels = np.where(is_overruled, 0, predicted)
    inside = labels > 0

    label_count = int(predicted.max()) + 1
    areas = np.bincount(labels[inside], minlength=label_count)
    probability_sums = np.bincount(labels[inside], probability[inside], minlength=label_count)
    is_unsure = probability_sums < _SURE_OF_OBJECT * areas
    is_remnant = 2 * areas < np.bincount(predicted.ravel(), minlength=label_count)
    unsure_objects = _dilate((is_unsure | is_remnant)[labels] & inside, _EDGE)
    unsure_background = (probability > _SURE_OF_BACKGROUND) & ~_dilate(inside, _EDGE)
    unsure = unsure_objects | (_dilate(unsure_background, _EDGE) & ~inside)
    known = is_overruled | ((classes == RegionClass.TEACHER) & ~unsure)

    labels = np.where(drawn > 0, drawn + label_count, labels)
    mistakes = (drawn > 0) | (is_overruled & (predicted > 0))
    focus = inside | _dilate(mistakes, _AROUND_MISTAKES)
    focus[::_BACKGROUND_STEP, ::_BACKGROUND_STEP] = True
    return labels, known, focus & known


def _dilate(mask: NDArray[np.bool_], radius: int) -> NDArray[np.bool_]:
    dilated: NDArray[np.bool_] = ndimage.maximum_filter(mask, 2 * radius + 1)
    return dilated
