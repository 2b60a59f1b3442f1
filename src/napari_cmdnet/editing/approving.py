"""Turn a click, a box or an item of the review queue into an approval."""

import numpy as np
import shapely
from numpy.typing import ArrayLike

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.change import NothingChanged
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.regions import box_to_polygon, grid_to_image, union_outline
from napari_cmdnet.editing.review_scores import ReviewItem
from napari_cmdnet.editing.state import CorrectionState


def toggle_approval(corrections: Corrections, point: ArrayLike) -> None:
    """Approve or withdraw what lies at a (row, column) point, in label pixels.

    An approved gland is withdrawn first, then the approved regions there. If there is neither, the
    gland is approved.
    """
    row, column = np.rint(point).astype(int).tolist()
    label = _label_at(corrections, row, column)
    centre = shapely.Point(row + 0.5, column + 0.5)
    regions = [
        region
        for region in corrections.regions
        if union_outline([region.vertices], corrections.grid).covers(centre)
    ]
    if label and corrections.gland(label).approved:
        corrections.approve([label], approved=False)
    elif regions:
        corrections.withdraw_regions(regions)
    elif label:
        corrections.approve([label])
    else:
        raise NothingChanged("Click on a gland, or drag over a region.")


def approve_box(corrections: Corrections, box: Box) -> None:
    """Approve a box of label pixels as a region, unless all of it is approved already."""
    if corrections.approved_outline.covers(shapely.box(*box)):
        raise NothingChanged("That is already approved.")
    corrections.approve_region(grid_to_image(box_to_polygon(box), corrections.grid))


def approve_review_item(corrections: Corrections, item: ReviewItem) -> None:
    """Approve what is now at an item of the review queue: a gland, or else the background."""
    if item.label and corrections.bounds(item.label):
        label = item.label
    else:
        label = _label_at(corrections, *item.place)
    if label:
        corrections.approve([label])
    elif not item.label:  # a deleted gland already counts as background
        approve_box(corrections, _free_box(corrections, item))


def is_settled(state: CorrectionState, item: ReviewItem) -> bool:
    """Return whether the user has approved, corrected or erased an item of the review queue."""
    if item.label and state.gland(item.label).is_trusted:
        return True
    if not item.label and state.erased(_pixel_box(*item.place)).any():
        return True
    return bool(state.regions) and bool(state.in_approved_region(item.place)[0])


def _free_box(state: CorrectionState, miss: ReviewItem) -> Box:
    """Return the part of a possible miss's box, round its peak, that holds no gland."""
    rows, columns = np.nonzero(state.overlay.read(miss.box))
    if not len(rows):
        return miss.box
    row, column = miss.place
    gaps = np.maximum(abs(rows + miss.box.top - row), abs(columns + miss.box.left - column))
    return _pixel_box(row, column).expanded(int(gaps.min()) - 1) & miss.box


def _label_at(state: CorrectionState, row: int, column: int) -> int:
    return int(state.overlay.read(_pixel_box(row, column))[0, 0])


def _pixel_box(row: int, column: int) -> Box:
    return Box(row, column, row + 1, column + 1)
