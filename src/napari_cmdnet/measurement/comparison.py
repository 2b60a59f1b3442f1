"""Score measured labels against a reference of the same image."""

from dataclasses import dataclass

import numpy as np

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import read_labels
from napari_cmdnet.editing import regions
from napari_cmdnet.evaluation.matching import Matching, Mistakes, mistakes
from napari_cmdnet.evaluation.scores import Scores, score_matching
from napari_cmdnet.measurement.measurement import Measurement

MAX_PIXELS = 1 << 25
"""The most pixels of labels that are compared at once."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """The scores and mistakes of measured labels against a reference."""

    scores: Scores
    hausdorff: float
    """The object Hausdorff distance in image pixels. That of `scores` is in measured pixels."""
    mistakes: Mistakes
    box: Box
    """What was compared, in the measured pixels."""
    is_partial: bool
    """Whether only the part in view was compared."""


def compare_with_reference(measured: Measurement, reference: Sliceable, view: Box) -> Comparison:
    """Score the analysed area or, if that is too large, the part of it that is in view.

    Args:
        measured: The labels to score.
        reference: The true labels, of the image's shape or of that of the measured labels.
        view: What the user sees, in image pixels.
    """
    specimen = measured.specimen
    grid = specimen.grid
    analysed = measured.zones.analysed
    accepted_shapes = [grid.image_shape, *(tuple(level.shape) for level in specimen.levels[:2])]
    if tuple(reference.shape) not in accepted_shapes:
        raise InputError(
            f"The reference is {reference.shape[-1]} × {reference.shape[-2]} pixels, but the image "
            f"is {grid.image_shape[1]} × {grid.image_shape[0]}."
        )
    if not len(analysed):
        raise InputError("The regions leave nothing to compare.")
    box = rle.bbox(analysed)
    is_partial = box.area > MAX_PIXELS
    if is_partial:
        box &= grid.covering(view)
    if not 0 < box.area <= MAX_PIXELS:
        raise InputError("That is too much to compare at once. Zoom in on the part to compare.")

    shape = Box.from_shape(reference.shape).shape
    truth = regions.resample_labels(
        lambda part: read_labels(reference, part), shape, grid.shape, box
    )
    matching = Matching(read_labels(specimen.labels, box), truth, rle.to_mask(analysed, box))
    scores = score_matching(matching)
    hausdorff = scores.hausdorff * float(np.mean(grid.step))
    return Comparison(scores, hausdorff, mistakes(matching), box, is_partial)
