"""Score measured labels against a reference of the same image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.tiles import read_labels
from napari_cmdnet.editing import regions
from napari_cmdnet.evaluation.matching import Matching, Mistakes, mistakes
from napari_cmdnet.evaluation.scores import Scores, scores_of
from napari_cmdnet.measurement.measurement import Measurement

MAX_PIXELS = 1 << 25
"""Of labels that are compared at once."""


@dataclass(frozen=True, eq=False)
class Comparison:
    scores: Scores
    hausdorff: float
    """In image pixels."""
    mistakes: Mistakes
    box: Box
    """What was compared, in the measured pixels."""
    is_partial: bool


def compare(measured: Measurement, reference: Any, view: Box) -> Comparison:
    """Over the analysed area or, if that is too large, the part of it in `view` of the image."""
    specimen, analysed = measured.specimen, measured.zones.analysed
    grid, shape = specimen.grid, tuple(reference.shape)
    own = (grid.image_shape, *(tuple(level.shape) for level in specimen.levels[:2]))
    if shape not in own:
        raise InputError(
            f"The reference is {shape[-1]} × {shape[-2]} pixels, but the image is "
            f"{grid.image_shape[1]} × {grid.image_shape[0]}."
        )
    if not len(analysed):
        raise InputError("The regions leave nothing to compare.")
    box = rle.bounds(analysed)
    if is_partial := box.area > MAX_PIXELS:
        box &= grid.covering(view)
    if not 0 < box.area <= MAX_PIXELS:
        raise InputError("That is too much to compare at once. Zoom in on the part to compare.")
    inside = rle.mask_of(analysed, box)
    truth = regions.resampled(lambda part: read_labels(reference, part), shape, grid.shape, box)
    matching = Matching(read_labels(specimen.labels, box), truth, inside)
    scores = scores_of(matching)
    hausdorff = scores.hausdorff * float(np.mean(grid.step))
    return Comparison(scores, hausdorff, mistakes(matching), box, is_partial)
