"""Refuse a picture whose values would give the wrong objects if they were taken for labels.

The usual faults are soft edges, black objects on white, and a border drawn round each object.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.errors import InputError

_WHITES = (255, 65535)
_MIN_PIXELS = 32 * 32
"""A smaller picture has too few outlines to judge by."""
_MAX_PIXELS_COMPARED = 1 << 24
_MIN_SOFT_VALUES = 8
"""A soft brush or a smooth resize leaves at least this many values that fill no area."""
_RAMP_SHARE = 0.15
"""Of the changes of value along a row. Labels have next to none that are steps of a ramp."""
_BORDER_SHARE = 0.75
"""Of the objects' outlines. No one object lies along so much of all the others."""
_MAX_BORDER_WIDTH = 8
_MIN_OBJECT_SOLIDITY = 0.85
"""Glands and nuclei are more solid than this, and the stroma between glands is less."""


def checked_mask(labels: NDArray[np.uint32], path: Path) -> NDArray[np.uint32]:
    """Return the labels of another program's picture, or raise if they cannot be labels.

    A black and white mask with soft edges is not refused, but thresholded halfway.
    """
    if labels.size < _MIN_PIXELS or labels.min() == labels.max():
        return labels
    if _has_stray_values(labels) or _has_ramps(labels):
        labels = _threshold_soft_mask(labels, path)
    if labels.all():
        raise InputError(f"{path} has no background. Save it with 0 or black between the objects.")
    if _is_inverted(labels):
        raise InputError(
            f"{path} seems to have black objects on a white background. Invert it, so that 0 or "
            "black lies between the objects. If it really is one object with holes, save that "
            "with the value 2."
        )
    border = _border_value(labels)
    if border:
        raise InputError(
            f"{path} has a border of the value {border} round its objects, and each piece of that "
            "would count as an object. Set the border to 0, or to its object's own number."
        )
    return labels


def _threshold_soft_mask(labels: NDArray[np.uint32], path: Path) -> NDArray[np.uint32]:
    """Threshold a black and white mask halfway. Any other picture with soft edges is refused."""
    white = int(labels.max())
    if white in _WHITES:
        areas, interiors = _areas_and_interiors(labels)
        is_mostly_pure = areas[0] + areas[white] > labels.size / 2
        if is_mostly_pure and interiors[white] > interiors[1:white].sum():
            return (labels > white // 2).astype(np.uint32)
    raise InputError(
        f"{path} has soft edges or is a photograph, so its values are not labels. Save it without "
        "antialiasing or lossy compression, and resize it by nearest neighbour, not bilinearly."
    )


def _areas_and_interiors(labels: NDArray[np.uint32]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Count each value's pixels, and those whose neighbours below and to the right have it too."""
    corner = labels[:-1, :-1]
    is_interior = (corner == labels[1:, :-1]) & (corner == labels[:-1, 1:])
    areas = np.bincount(labels.ravel())
    return areas, np.bincount(corner[is_interior], minlength=len(areas))


def _has_stray_values(labels: NDArray[np.uint32]) -> bool:
    """Tell whether most values fill no area, as the shades of a soft edge or a photograph do."""
    if not _MIN_SOFT_VALUES < labels.max() <= max(labels.size, *_WHITES):
        return False
    areas, interiors = _areas_and_interiors(labels)
    is_solid = interiors > areas / 4
    stray_count = np.count_nonzero(areas[~is_solid])
    return bool(stray_count >= max(_MIN_SOFT_VALUES, int(is_solid.sum())))


def _has_ramps(labels: NDArray[np.uint32]) -> bool:
    """Tell whether edges pass through the values in between, as after a smooth resize.

    Those values are other objects' numbers, so they do fill an area elsewhere.
    """
    rows = _sample_rows(labels)
    rises = rows[:, 1:] > rows[:, :-1]
    falls = rows[:, 1:] < rows[:, :-1]
    in_ramp = (rises[:, 1:] & rises[:, :-1]) | (falls[:, 1:] & falls[:, :-1])
    return bool(np.count_nonzero(in_ramp) > _RAMP_SHARE * np.count_nonzero(rises | falls))


def _sample_rows(labels: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return evenly spaced rows, with no more than about `_MAX_PIXELS_COMPARED` pixels."""
    stride = labels.size // _MAX_PIXELS_COMPARED + 1
    return labels[::stride]


def _is_inverted(labels: NDArray[np.uint32]) -> bool:
    """Tell whether a binary mask's black pieces are round like objects, in a sheet of white.

    A tumour may fill most of a field, but the gaps in it are few and small, or else ragged.
    """
    value = labels.max()
    if value not in (1, *_WHITES) or ((labels > 0) & (labels < value)).any():
        return False
    stride = int(np.sqrt(labels.size / _MAX_PIXELS_COMPARED)) + 1
    white = labels[::stride, ::stride] > 0
    white_share_of_rim = np.concatenate((white[0], white[-1], white[:, 0], white[:, -1])).mean()
    if white_share_of_rim < 0.2:
        return False
    holes, hole_count = ndimage.label(~white)
    is_framed = white_share_of_rim >= 0.9
    has_many_holes = hole_count >= 8 or (hole_count >= 3 and white.mean() <= 0.85)
    if not hole_count or not (is_framed or has_many_holes):
        return False
    hole_solidity = _solidity(holes)
    if hole_solidity <= _MIN_OBJECT_SOLIDITY:
        return False
    return is_framed or _solidity(ndimage.label(white)[0]) < hole_solidity - 0.1


def _solidity(components: NDArray[np.int32]) -> float:
    """Return the share of their convex hulls that labelled components fill."""
    from skimage.measure import regionprops

    hull_area = sum(region.area_convex for region in regionprops(components))
    return float(np.count_nonzero(components) / hull_area)


def _border_value(labels: NDArray[np.uint32]) -> int | None:
    """Return the value that outlines the other objects or parts them, if there is one."""
    rows = _sample_rows(labels)
    is_edge = rows[:, 1:] != rows[:, :-1]
    left = rows[:, :-1][is_edge]
    right = rows[:, 1:][is_edge]
    # Each edge twice: the value on one side of it, and the value across it.
    sides = np.concatenate((left, right))
    across = np.concatenate((right, left))
    values, contacts = np.unique(sides[(sides > 0) & (across > 0)], return_counts=True)
    for index in np.argsort(contacts)[-2:]:  # with only two values, both have the same contacts
        value = int(values[index])
        own_outline = np.count_nonzero(sides == value)
        other_outlines = np.count_nonzero(sides) - own_outline
        width = 2 * np.count_nonzero(rows == value) / own_outline
        is_white_line = value in _WHITES and width < _MAX_BORDER_WIDTH
        # If the value below white is in use, white may just be the next object's number.
        if is_white_line and contacts[index] > own_outline / 3 and not (labels == value - 1).any():
            return value
        lines_others = contacts[index] > _BORDER_SHARE * other_outlines
        if lines_others and own_outline >= other_outlines:
            _, object_count = ndimage.label((labels > 0) & (labels != value))
            if object_count > 1:
                return value
    return None
