"""Which pixels the user has vouched for."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.editing import outlines
from napari_cmdnet.editing.state import State
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.storage.pixel_store import PixelStore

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
    glands = (state.bounds(label) for label, gland in state.glands.items() if gland.is_trusted)
    erased = (outlines.rescaled(e.box, e.shape, state.grid.shape) for e in state.erasures)
    return [*filter(None, glands), *erased, *outlines.boxes_of(state.approved_outline)]


def known_mask(state: State, box: Box) -> NDArray[np.bool_]:
    """Trusted glands and their rims, what was erased and is still background, approved regions."""
    rim = round(RIM * model_pixel(state))
    wider = box.grown(rim)
    labels = state.overlay.read(wider)
    trusted = np.isin(labels, [label for label, gland in state.glands.items() if gland.is_trusted])
    near = ndimage.distance_transform_edt(~trusted) <= rim if trusted.any() else trusted
    known = trusted | ((labels == 0) & (near | state.erased(wider)))
    return known[box.within(wider)] | outlines.mask_of(state.approved_outline, box)


def keep_pixels(
    state: State, source: ImageSource, store: PixelStore, boxes: list[Box] | None
) -> None:
    """Copy what training will read round these boxes, or round all that is known."""
    for box in cells_with_context(state, known_boxes(state) if boxes is None else boxes).values():
        store.keep(source, box)
