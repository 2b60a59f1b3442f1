"""Find the *known* pixels: those that the user has checked, and that training may learn from."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.editing import regions
from napari_cmdnet.editing.state import CorrectionState

RIM = 3
"""Pixels of the model round a trusted gland that count as background, if they are unlabelled."""
_CELL_SIDE = 1024
"""Slides and large images are divided into squares of this many label pixels."""
_CONTEXT = 128
"""Pixels of the model that are kept round each cell."""
_MAX_WHOLE_AREA = 2048 * 2048
"""An image up to this size is one cell.

With a fixed-shape model the picture is only right whole, and a small one costs little.
"""


def known_mask(state: CorrectionState, box: Box) -> NDArray[np.bool_]:
    """Return which pixels of a box are known.

    They are the trusted glands and their unlabelled rims, what was erased and is still background,
    and the approved regions.
    """
    rim = round(RIM * _model_pixel_side(state))
    padded = box.expanded(rim)
    labels = state.overlay.read(padded)
    runs, run_labels = label_runs(labels, padded)
    trusted_labels = state.trusted.intersection(np.unique(run_labels).tolist())
    trusted_runs = runs[np.isin(run_labels, list(trusted_labels))]

    near_trusted = rle.to_mask(rle.dilate_disk(trusted_runs, rim), box)
    background = labels[box.within(padded)] == 0
    known = rle.to_mask(trusted_runs, box) | (background & (near_trusted | state.erased(box)))
    if state.regions:
        known |= regions.rasterize_outline(state.approved_outline, box)
    return known


def known_boxes(state: CorrectionState) -> list[Box]:
    """Return boxes that hold every trusted gland, erasure and approved region."""
    glands = [box for label in state.trusted for box in state.overlay.compact_boxes(label)]
    erased = state.erasures.boxes(state.grid.shape)
    return [*glands, *erased, *regions.outline_boxes(state.approved_outline)]


def cells_with_context(state: CorrectionState, boxes: list[Box]) -> dict[Box, Box]:
    """Map each cell that any of the boxes reaches to the wider box that training reads for it."""
    whole = state.overlay.box
    if not state.is_slide and whole.area <= _MAX_WHOLE_AREA:
        return {whole: whole} if boxes else {}
    pixel_side = _model_pixel_side(state)
    rim = round(RIM * pixel_side)
    context = round(_CONTEXT * min(pixel_side, 4))
    return {
        cell: cell.expanded(context) & whole
        for box in boxes
        for cell in (box.expanded(rim) & whole).tiles(_CELL_SIDE, _CELL_SIDE)
    }


def _model_pixel_side(state: CorrectionState) -> float:
    """Return the side of one pixel of the model, in label pixels, but at least one."""
    shape = state.provenance.grid_shape if state.provenance else state.grid.shape
    return max(state.grid.shape[0] / shape[0], 1.0)
