"""What a click or a key means to approvals."""

import numpy as np
import shapely
from numpy.typing import ArrayLike

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import regions as outlines
from napari_cmdnet.editing.change import NothingChanged
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.regions import corners_of
from napari_cmdnet.editing.review import Doubt
from napari_cmdnet.editing.state import State


def toggle_at(corrections: Corrections, point: ArrayLike) -> None:
    """Withdraw the approved regions at a point; elsewhere, approve or withdraw the gland there."""
    row, column = np.rint(point).astype(int).tolist()
    label = int(corrections.overlay.read(Box(row, column, row + 1, column + 1))[0, 0])
    spot, grid = shapely.Point(row + 0.5, column + 0.5), corrections.grid
    regions = [
        r for r in corrections.regions if outlines.outline_of([r.vertices], grid).covers(spot)
    ]
    if label and (corrections.gland(label).approved or not regions):
        corrections.approve([label], not corrections.gland(label).approved)
    elif regions:
        corrections.withdraw_regions(regions)
    else:
        raise NothingChanged("Click on a gland, or drag over a region.")


def approve_box(corrections: Corrections, box: Box) -> None:
    if corrections.approved_outline.covers(shapely.box(*box)):
        raise NothingChanged("That is already approved.")
    corrections.approve_region(outlines.in_image(corners_of(box), corrections.grid))


def approve_doubt(corrections: Corrections, doubt: Doubt) -> None:
    """What is there now is right: the gland or, where there is none, the background."""
    row, column = doubt.place
    spot = Box(row, column, row + 1, column + 1)
    label = doubt.label if doubt.label and corrections.bounds(doubt.label) else None
    if label := label or int(corrections.overlay.read(spot)[0, 0]):
        corrections.approve([label])
    elif not doubt.label:  # a deleted gland already counts as background
        rows, columns = np.nonzero(corrections.overlay.read(doubt.box))
        gaps = np.maximum(abs(rows + doubt.box.top - row), abs(columns + doubt.box.left - column))
        free = spot.grown(int(gaps.min()) - 1) & doubt.box if len(gaps) else doubt.box
        approve_box(corrections, free)


def is_settled(state: State, doubt: Doubt) -> bool:
    """Whether the user has already approved, corrected or deleted it."""
    if doubt.label and state.gland(doubt.label).is_trusted:
        return True
    row, column = doubt.place
    if not doubt.label and state.erased(Box(row, column, row + 1, column + 1)).any():
        return True
    return bool(state.regions) and bool(state.in_approved_region(doubt.place)[0])
