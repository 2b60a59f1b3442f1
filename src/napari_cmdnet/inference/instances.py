"""Split whole components of foreground into finished objects.

Cores are grown by a watershed and the objects are vetted. Then they are smoothed, small ones are
removed, and holes are filled.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.inference import object_filter
from napari_cmdnet.inference.stitching import Foreground
from napari_cmdnet.inference.watershed import flood
from napari_cmdnet.models.card import PostProcessing


@dataclass(frozen=True)
class Instances:
    """Objects as runs. Each is 4-connected.

    Once holes are filled, one may cover another that lies in its lumen.
    """

    runs: Runs
    """Object after object, each in raster order."""
    owners: NDArray[np.int32]
    """Each run's object, counted from 0 without gaps."""

    @classmethod
    def from_labels(cls, runs: Runs, labels: NDArray[np.int32]) -> "Instances":
        """Group runs that are in raster order by their labels, which may be any integers."""
        order = np.argsort(labels, kind="stable")
        is_new_object = np.diff(labels[order], prepend=labels[order[:1]]) != 0
        return cls(runs[order], np.cumsum(is_new_object, dtype=np.int32))

    def __len__(self) -> int:
        return int(self.owners[-1]) + 1 if len(self.owners) else 0

    def areas(self) -> NDArray[np.int64]:
        """Return each object's number of pixels."""
        return np.bincount(self.owners, rle.lengths(self.runs)).astype(np.int64)

    def select(self, which: NDArray[np.bool_]) -> "Instances":
        """Return the marked objects, counted anew."""
        is_kept = which[self.owners]
        new_numbers = np.cumsum(which, dtype=np.int32) - 1
        return Instances(self.runs[is_kept], new_numbers[self.owners[is_kept]])


def find_instances(
    foreground: Foreground, labelling: PostProcessing, unit: float, shape: Shape
) -> Instances:
    """Return the objects in a foreground.

    Args:
        foreground: Whole connected components.
        labelling: The thresholds and areas.
        unit: The side of a grid pixel in the labelling's units.
        shape: The grid's.
    """
    instances = _grow_cores(foreground, labelling, unit)
    if labelling.smoothing >= unit and len(instances):
        instances = _smooth(instances, labelling.smoothing / unit, shape)
    instances = instances.select(instances.areas() >= labelling.min_area / unit**2)
    if labelling.fill_holes and len(instances):
        instances = _fill_holes(instances)
    return instances


def _grow_cores(foreground: Foreground, labelling: PostProcessing, unit: float) -> Instances:
    """Share the foreground out among its cores, and vet the objects if the labelling says so."""
    pixel_labels = _seeds(foreground, labelling, unit)
    flood(foreground.runs, rle.offsets(foreground.runs), foreground.contour, pixel_labels)
    runs, begins = rle.split(foreground.runs, pixel_labels)
    labels = pixel_labels[begins]
    if labelling.vetting and len(labels):
        labels = object_filter.merge_weak_cuts(runs, begins, labels, foreground.contour, labelling)
        is_kept = object_filter.is_kept(runs, begins, labels, foreground.object, labelling, unit)
        runs = runs[is_kept]
        labels = labels[is_kept]
        # Where a cut was undone, an object has two runs that touch.
        goes_on = rle.touches_next(runs) & (labels[1:] == labels[:-1])
        runs, is_first = rle.join_runs(runs, goes_on)
        labels = labels[is_first]
    return Instances.from_labels(runs, labels)


def _seeds(foreground: Foreground, labelling: PostProcessing, unit: float) -> NDArray[np.int32]:
    """Return a label for each pixel, packed: that of its core if this is large enough, or 0."""
    pixel_count = len(foreground.contour)
    if pixel_count >= 2**31:
        raise MemoryError("one connected piece of foreground has over 2**31 pixels")
    core_runs, begins = rle.split(foreground.runs, foreground.is_core(labelling))
    cores, _ = rle.components(core_runs)
    counts = rle.lengths(core_runs)
    is_large = np.bincount(cores, counts) >= labelling.min_core_area / unit**2
    seeds = np.zeros(pixel_count, np.int32)
    rle.fill(seeds, begins, counts, (cores + 1) * is_large[cores])
    return seeds


def _smooth(instances: Instances, radius: float, shape: Shape) -> Instances:
    """Give each pixel to the object that covers over half the disk around it.

    An object may fall into several.
    """
    from scipy.signal import fftconvolve

    reach = int(radius)
    disk = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= radius
    all_runs = []
    all_labels = []
    count = 0
    for runs in np.split(instances.runs, np.flatnonzero(np.diff(instances.owners)) + 1):
        box = rle.bbox(runs).expanded(1) & Box.from_shape(shape)
        # Repeating the edge keeps an object that the image cuts from shrinking away from it.
        mask = np.pad(rle.to_mask(runs, box), reach, "edge")
        votes = fftconvolve(mask.astype(np.float32), disk.astype(np.float32), "valid")
        smooth_runs = rle.from_mask(votes > disk.sum() / 2, box.top, box.left)
        labels, piece_count = rle.components(smooth_runs)
        all_runs.append(smooth_runs)
        all_labels.append(labels + count)
        count += piece_count
    return Instances.from_labels(np.concatenate(all_runs), np.concatenate(all_labels))


def _fill_holes(instances: Instances) -> Instances:
    """Close each gap between an object's runs from which no path leads around the object.

    A *line* is one object's runs in one row, and its *span* goes from the first to the last.
    """
    runs = instances.runs
    owners = instances.owners
    with_next = (runs[1:, ROW] == runs[:-1, ROW]) & (owners[1:] == owners[:-1])
    (before_gap,) = np.nonzero(with_next)
    spans, starts_line = rle.join_runs(runs, with_next)

    # Objects stand one under another, with an empty line around each, so no two gaps meet.
    lines = np.cumsum(starts_line, dtype=np.int32) + owners
    span_of_line = np.zeros((lines[-1] + 2, 3), np.int32)
    span_of_line[lines[starts_line]] = spans
    gaps = np.stack((lines[before_gap], runs[before_gap, STOP], runs[before_gap + 1, START]), 1)

    # A gap is open if it reaches past the span above or below, or is connected to one that does.
    leaks = np.zeros(len(gaps), bool)
    for step in (-1, 1):
        next_spans = span_of_line[gaps[:, ROW] + step]
        leaks |= (gaps[:, START] < next_spans[:, START]) | (gaps[:, STOP] > next_spans[:, STOP])
    gap_labels, count = rle.components(gaps)
    with_next[before_gap] = np.bincount(gap_labels, leaks, count)[gap_labels] == 0

    filled, is_first = rle.join_runs(runs, with_next)
    return Instances(filled, owners[is_first])
