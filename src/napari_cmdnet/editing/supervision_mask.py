"""Which pixels the user has vouched for."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.editing import regions
from napari_cmdnet.editing.state import State

RIM = 3
"""Pixels of the model round a trusted gland that count as background, if they are unlabelled."""
CELL = 1024
"""Slides and large images are divided into squares of this many label pixels."""
CONTEXT = 128
"""Pixels of the model that are kept round each cell."""
# With a fixed-shape model the picture is only right whole, and a small one costs little.
_WHOLE_BELOW = 2048 * 2048


def model_pixel(state: State) -> float:
    """The side of one pixel of the model, in label pixels, but at least one."""
    shape = state.provenance.grid_shape if state.provenance else state.grid.shape
    return max(state.grid.shape[0] / shape[0], 1.0)


def cells_with_context(state: State, boxes: list[Box]) -> dict[Box, Box]:
    """The cells that hold any of the boxes, each with the pixels that training reads for it."""
    whole, scale = state.overlay.box, min(model_pixel(state), 4)
    if not state.is_slide and whole.area <= _WHOLE_BELOW:
        return {whole: whole} if boxes else {}
    reach = round(RIM * model_pixel(state))
    cells = (cell for box in boxes for cell in (box.grown(reach) & whole).tiles(CELL, CELL))
    return {cell: cell.grown(round(CONTEXT * scale)) & whole for cell in cells}


def known_boxes(state: State) -> list[Box]:
    """Boxes that hold every trusted gland, erasure and approved region."""
    glands = (box for label in state.trusted for box in state.overlay.surroundings(label))
    erased = state.erasures.boxes(state.grid.shape)
    return [*glands, *erased, *regions.boxes_of(state.approved_outline)]


def known_mask(state: State, box: Box) -> NDArray[np.bool_]:
    """Trusted glands and their rims, what was erased and is still background, approved regions."""
    rim = round(RIM * model_pixel(state))
    wider = box.grown(rim)
    labels = state.overlay.read(wider)
    runs, names = label_runs(labels, wider)
    runs = runs[np.isin(names, list(state.trusted.intersection(np.unique(names).tolist())))]
    trusted, near = (rle.mask_of(r, box) for r in (runs, rle.grown_round(runs, rim)))
    known = trusted | ((labels[box.within(wider)] == 0) & (near | state.erased(box)))
    return known | regions.mask_of(state.approved_outline, box) if state.regions else known
