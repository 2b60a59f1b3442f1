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
_PIECE = 640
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


class Verdict(IntEnum):
    """What a region of the corrections says of the teacher's labels in it."""

    TEACHER = 0
    BACKGROUND = 1
    IGNORE = 2
    OBJECT = 3
    """The region is the outline of one object."""


@dataclass(frozen=True)
class Teaching:
    """How a teacher labels slides, and where its results are kept for the next run."""

    teacher: Model
    results: Path
    device: str
    monitor: Monitor


def pseudo_labelled_samples(
    source: ImageSource, corrections: Path | None, student: Model, teaching: Teaching
) -> Iterator[Sample]:
    """Cut a slide into samples on the student's grid, with the teacher's corrected labels."""
    job = Job(source, student, student.card.labelling)
    whole = Box.of(job.grid.shape)
    if whole.area > MAX_ITEM_PIXELS:
        raise InputError(
            f"{source.name} has {whole.area:,} pixels at the model's resolution, past the limit of "
            f"{MAX_ITEM_PIXELS:,} for a slide that a teacher labels. Cut it into parts."
        )
    verdicts, drawn = read_corrections(corrections, job.grid)
    found, probability = _predict(source, job.grid, teaching)
    labels, known, focus = correct(found, probability, verdicts, drawn)
    for tile in whole.tiles(_PIECE, _PIECE):
        teaching.monitor.check()
        own, box = tile & whole, tile.grown(_CONTEXT) & whole
        own_focus = np.zeros(box.shape, bool)
        own_focus[own.within(box)] = focus[own.slices]
        if own_focus.any():
            yield Sample(job.read(box), labels[box.slices], known[box.slices], focus=own_focus)


def read_corrections(
    corrections: Path | None, grid: Grid
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Paint the regions of a GeoJSON file on a grid. A later region covers an earlier one.

    Returns:
        Each pixel's `Verdict`, and the labels of the objects that are drawn.
    """
    drawn = np.zeros(grid.shape, np.int32)
    verdicts = np.full(grid.shape, Verdict.TEACHER, np.uint8)
    regions = read_geojson(corrections).shapes if corrections else []
    for number, drawing in enumerate(regions, 1):
        name = drawing.category.rstrip("*").upper()  # QuPath's own class is "Ignore*"
        if name not in Verdict.__members__:
            raise InputError(
                f"{corrections} has a region of the class '{drawing.category}'. Give each region "
                "the class Teacher, Background, Object or Ignore."
            )
        region = rle.to_mask(drawing.runs(grid), Box.of(grid.shape))
        verdicts[region] = Verdict[name]
        drawn[region] = number if Verdict[name] == Verdict.OBJECT else 0
    return verdicts, drawn


def correct(
    found: NDArray[np.int32],
    probability: NDArray[np.float32],
    verdicts: NDArray[np.uint8],
    drawn: NDArray[np.int32],
) -> tuple[NDArray[np.int32], NDArray[np.bool_], NDArray[np.bool_]]:
    """Apply the verdicts to a teacher's objects, and leave out what it is unsure of.

    Returns:
        The labels, which of their pixels are known, and the pixels for crops to lie around. Those
        are the objects and the teacher's mistakes, which are the hard negatives.
    """
    is_overruled = (verdicts == Verdict.BACKGROUND) | (verdicts == Verdict.OBJECT)
    labels = np.where(is_overruled, 0, found)
    inside = labels > 0

    count = int(found.max()) + 1
    areas = np.bincount(labels[inside], minlength=count)
    totals = np.bincount(labels[inside], probability[inside], count)
    is_unsure = totals < _SURE_OF_OBJECT * areas
    is_remnant = 2 * areas < np.bincount(found.ravel(), minlength=count)
    doubted_objects = _dilate((is_unsure | is_remnant)[labels] & inside, _EDGE)
    doubted_background = (probability > _SURE_OF_BACKGROUND) & ~_dilate(inside, _EDGE)
    doubted = doubted_objects | _dilate(doubted_background, _EDGE) & ~inside
    known = is_overruled | ((verdicts == Verdict.TEACHER) & ~doubted)

    labels = np.where(drawn > 0, drawn + count, labels)
    mistakes = (drawn > 0) | (is_overruled & (found > 0))
    focus = inside | _dilate(mistakes, _AROUND_MISTAKES)
    focus[::_BACKGROUND_STEP, ::_BACKGROUND_STEP] = True
    return labels, known, focus & known


def _predict(
    source: ImageSource, grid: Grid, teaching: Teaching
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return the teacher's labels and object probability on `grid`."""
    teacher = teaching.teacher
    job = Job(source, teacher, teacher.card.labelling, Settings(device=teaching.device))
    path = teaching.results / f"{source.name}{zarr_store.SUFFIX}"
    arrays = segment_to_disk(job, path, teaching.monitor).arrays
    resampling, whole = Grid(grid.shape, job.grid.shape), Box.of(grid.shape)
    labels = enlarge_labels(arrays.labels[0], resampling, whole).astype(np.int32)
    return labels, enlarge_map(arrays.object[0], resampling, whole, 1, 1 / CERTAIN)


def _dilate(mask: NDArray[np.bool_], radius: int) -> NDArray[np.bool_]:
    dilated: NDArray[np.bool_] = ndimage.maximum_filter(mask, 2 * radius + 1)
    return dilated
