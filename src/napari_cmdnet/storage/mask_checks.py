"""Refuse pictures whose values look like labels, but would give the wrong objects."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.errors import InputError

Labels = NDArray[np.uint32]

_WHITES = (255, 65535)
_LEAST_PIXELS = 32 * 32
"""A smaller picture has too few outlines to judge by."""
_MOST_PIXELS_COMPARED = 1 << 24
# A soft brush or a smooth resize leaves at least this many values that fill no area.
_SOFT_VALUES = 8
# Of the changes of value along a row. Labels have next to none that are steps of a ramp.
_RAMP_SHARE = 0.15
# Of the objects' outlines. No one object lies along so much of all the others.
_BORDER_SHARE = 0.75
_WIDEST_BORDER = 8
_ROUND = 0.85
"""Glands and nuclei are more solid than this, and the stroma between glands is less."""


def checked_mask(labels: Labels, path: Path) -> Labels:
    """The labels of another program's picture. The soft edges of a white mask are cut halfway."""
    if labels.size < _LEAST_PIXELS or labels.min() == labels.max():
        return labels
    if _has_stray_values(labels) or _has_ramps(labels):
        labels = _sharpened(labels, path)
    if labels.all():
        raise InputError(f"{path} has no background. Save it with 0 or black between the objects.")
    if _is_inverted(labels):
        raise InputError(
            f"{path} seems to have black objects on a white background. Invert it, so that 0 or "
            "black lies between the objects. If it really is one object with holes, save that "
            "with the value 2."
        )
    if border := _border_value(labels):
        raise InputError(
            f"{path} has a border of the value {border} round its objects, and each piece of that "
            "would count as an object. Set the border to 0, or to its object's own number."
        )
    return labels


def _sharpened(labels: Labels, path: Path) -> Labels:
    """Cut a black and white mask halfway. Any other picture with soft edges is refused."""
    white = int(labels.max())
    if white in _WHITES:
        areas, inner = _areas_and_interiors(labels)
        is_mostly_pure = areas[0] + areas[white] > labels.size / 2
        if is_mostly_pure and inner[white] > inner[1:white].sum():
            return (labels > white // 2).astype(np.uint32)
    raise InputError(
        f"{path} has soft edges or is a photograph, so its values are not labels. Save it without "
        "antialiasing or lossy compression, and resize it by nearest neighbour, not bilinearly."
    )


def _areas_and_interiors(labels: Labels) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """By value: its pixels, and those of them whose next neighbours have it too."""
    corner = labels[:-1, :-1]
    is_inner = (corner == labels[1:, :-1]) & (corner == labels[:-1, 1:])
    areas = np.bincount(labels.ravel())
    return areas, np.bincount(corner[is_inner], minlength=len(areas))


def _has_stray_values(labels: Labels) -> bool:
    """Whether most values fill no area, as the shades of a soft edge or a photograph do."""
    if not _SOFT_VALUES < labels.max() <= max(labels.size, *_WHITES):
        return False
    areas, inner = _areas_and_interiors(labels)
    is_solid = inner > areas / 4
    return bool(np.count_nonzero(areas[~is_solid]) >= max(_SOFT_VALUES, int(is_solid.sum())))


def _has_ramps(labels: Labels) -> bool:
    """Whether edges pass through the values in between, as after a smooth resize.

    Those values are other objects' numbers, so they do fill an area elsewhere.
    """
    rows = _some_rows(labels)
    rises, falls = rows[:, 1:] > rows[:, :-1], rows[:, 1:] < rows[:, :-1]
    in_ramp = (rises[:, 1:] & rises[:, :-1]) | (falls[:, 1:] & falls[:, :-1])
    return bool(np.count_nonzero(in_ramp) > _RAMP_SHARE * np.count_nonzero(rises | falls))


def _some_rows(labels: Labels) -> Labels:
    return labels[:: labels.size // _MOST_PIXELS_COMPARED + 1]


def _is_inverted(labels: Labels) -> bool:
    """Whether the black pieces of a two-valued mask are round like objects, in a sheet of white.

    A tumour may fill most of a field, but the gaps in it are few and small, or else ragged.
    """
    value = labels.max()
    if value not in (1, *_WHITES) or ((labels > 0) & (labels < value)).any():
        return False
    step = int(np.sqrt(labels.size / _MOST_PIXELS_COMPARED)) + 1
    white = labels[::step, ::step] > 0
    white_rim = np.concatenate((white[0], white[-1], white[:, 0], white[:, -1])).mean()
    if white_rim < 0.2:
        return False
    holes, hole_count = ndimage.label(~white)
    is_framed = white_rim >= 0.9
    has_many_holes = hole_count >= 8 or (hole_count >= 3 and white.mean() <= 0.85)
    if not hole_count or not (is_framed or has_many_holes):
        return False
    solidity = _solidity(holes)
    return solidity > _ROUND and (is_framed or _solidity(ndimage.label(white)[0]) < solidity - 0.1)


def _solidity(pieces: NDArray[np.int32]) -> float:
    """The share of their convex hulls that the pieces fill."""
    from skimage.measure import regionprops

    hulls = sum(piece.area_convex for piece in regionprops(pieces))
    return float(np.count_nonzero(pieces) / hulls)


def _border_value(labels: Labels) -> int | None:
    """The value that outlines the other objects or parts them, if there is one."""
    rows = _some_rows(labels)
    is_edge = rows[:, 1:] != rows[:, :-1]
    left, right = rows[:, :-1][is_edge], rows[:, 1:][is_edge]
    sides, across = np.concatenate((left, right)), np.concatenate((right, left))
    values, contacts = np.unique(sides[(sides > 0) & (across > 0)], return_counts=True)
    for at in np.argsort(contacts)[-2:]:  # with only two values, both have the same contacts
        value = int(values[at])
        own_outline = np.count_nonzero(sides == value)
        other_outlines = np.count_nonzero(sides) - own_outline
        width = 2 * np.count_nonzero(rows == value) / own_outline
        surrounds = contacts[at] > _BORDER_SHARE * other_outlines and own_outline >= other_outlines
        is_white_line = value in _WHITES and width < _WIDEST_BORDER
        if is_white_line and contacts[at] > own_outline / 3 and (labels == value - 1).sum() == 0:
            return value
        if surrounds and ndimage.label((labels > 0) & (labels != value))[1] > 1:
            return value
    return None
