"""Tell more of the same objects from a new kind, and size a model for a new kind."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.bit_depth import read_brightfield
from napari_cmdnet.models.card import AtPixelSize, Card, FixedColours, Native, Standardised
from napari_cmdnet.models.model import Model
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training.holdout import Agreement, scores_on
from napari_cmdnet.training.samples import Annotation, job_for

# Corrections are by nature where the model failed, so only many objects in fully outlined regions
# can show that it does not know their kind.
_FEWEST_TO_JUDGE = 20
_UNKNOWN_BELOW_DICE = 0.3
_PROBE_SIDE, _PROBES = 384, 3
# Times the smallest area. A model's own objects are larger even at half its resolution.
_TOO_SMALL_AT_ANY_SCALE = 3
_LARGEST_DIAMETER_IN_CROPS = 0.5
_DARK = 64


def is_new_kind(
    annotations: list[Annotation], parent: Model, device: str, monitor: Monitor
) -> bool:
    """Whether the parent finds next to none of the outlined objects, or could not keep them."""
    card, count = parent.card, sum(annotation.count for annotation in annotations)
    if count and _needs_standardising(annotations, card):
        return True
    if count < _FEWEST_TO_JUDGE:
        return False
    smallest = card.labelling.min_area / (card.pixel_size or 1) ** 2
    if card.pixel_size and not all(annotation.source.pixel_size for annotation in annotations):
        # Otherwise they may well be the parent's objects, and the pixel size has to be asked for.
        return _usual([a.areas for a in annotations]) < _TOO_SMALL_AT_ANY_SCALE * smallest
    on_grid = [a.areas / np.prod(job_for(a, parent).grid.step) for a in annotations]
    if np.quantile(np.concatenate(on_grid), 0.75) < smallest:
        return True
    complete = [a for a in annotations if a.count and a.known_pixels > 0.5 * a.known.size]
    if sum(annotation.count for annotation in complete) < _FEWEST_TO_JUDGE:
        return False
    scores = []
    for annotation in complete[:_PROBES]:
        step = max(job_for(annotation, parent).grid.step)
        parts = annotation.pieces(round(_PROBE_SIDE * step) + 1, 0)
        part = max(parts, key=lambda part: np.count_nonzero(part.labels * part.known))
        scores.append(scores_on(part, parent, device, monitor))
    return Agreement.of(scores).object_dice < _UNKNOWN_BELOW_DICE


def card_for_new_kind(annotations: list[Annotation], card: Card, network: Network) -> Card:
    """Scale, normalisation and smallest area from the annotations."""
    if not any(annotation.count for annotation in annotations):
        raise InputError("No object is outlined, so a new kind of object cannot be learned.")
    sizes = [annotation.source.pixel_size for annotation in annotations]
    is_physical = all(sizes)
    sides = [float(np.prod(size)) ** 0.5 if size and is_physical else 1.0 for size in sizes]
    each = [a.areas * side**2 for a, side in zip(annotations, sides, strict=True)]
    areas, unit = np.concatenate(each), float(np.median(sides))
    diameter = 2 * (_usual(each) / np.pi) ** 0.5 / unit
    largest = _LARGEST_DIAMETER_IN_CROPS * network.training_crop
    zoom = float(np.clip(np.clip(diameter, network.object_diameter, largest) / diameter, 0.02, 4))
    sizing: AtPixelSize | Native
    if is_physical:
        sizing = AtPixelSize(microns=float(np.clip(round(unit / zoom, 3), 0.05, 20)))
    else:
        sizing = Native(zoom=round(zoom, 2))
        areas = areas * sizing.zoom**2
    min_area = round(float(np.quantile(areas, 0.05)) / 2, 1)
    labelling = card.labelling.changed(
        object_threshold=0.5,
        core_threshold=0.5,
        contour_threshold=0.5,
        min_area=min_area,
        min_core_area=round(min_area / 4, 1),
        smoothing=0,
        vetting=False,
    )
    normalisation = (
        Standardised() if _needs_standardising(annotations, card) else card.normalisation
    )
    return card.changed(sizing=sizing, labelling=labelling, normalisation=normalisation, limits="")


def _usual(areas: list[NDArray[Any]]) -> float:
    """Each image has one vote, or the one with the most and smallest objects would decide."""
    return float(np.median([np.median(part) for part in areas if len(part)]))


def _needs_standardising(annotations: list[Annotation], card: Card) -> bool:
    """Whether a brightfield model meets dark fields. Fluorescence has no set white."""
    if not isinstance(card.normalisation, FixedColours):
        return False
    medians = []
    for annotation in annotations[:16]:
        source = annotation.source
        try:
            pixels = read_brightfield(
                source, source.levels[0], Box(0, 0, 1024, 1024) & Box.of(source.shape)
            )
        except InputError:  # negative values are no colours
            return True
        medians.append(np.median(pixels[::4, ::4]))
    return bool(np.median(medians) < _DARK)
