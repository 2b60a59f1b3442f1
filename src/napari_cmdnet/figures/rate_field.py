"""The rate field as it is shown: on tissue only, with its range and its explanation."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ChunkedArray, ComputedArray
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.tiles import nearest_indices
from napari_cmdnet.figures.colouring import ColourBar, Legend
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.images.tissue import Mask, Overview
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult

OPACITY = 0.55
EXPLANATION = (
    "It shows how far around each point the model looked to judge it, and has nothing to do with "
    "mitoses."
)
_CELL = 32
"""The tiles of a run start and end at multiples of this many pixels of its grid."""


def find_tissue(arrays: ResultArrays, source: ImageSource | None) -> Mask | None:
    """Return a coarse mask of the tissue, from a result's record or else from its image.

    Objects belong to it, or a wide lumen would pass for glass and leave a hole.
    """
    from scipy import ndimage

    stored = arrays.provenance.notes.tissue if isinstance(arrays, ZarrResult) else None
    if stored:
        tissue = stored.to_dense()
    elif source:
        tissue = Overview(source).tissue()
    else:
        return None
    whole = Box.from_shape(tissue.shape)
    labels = arrays.labels[-1]
    under_mask = np.ix_(*nearest_indices(whole, whole.shape, labels.box.shape))
    is_object = labels.read(labels.box)[under_mask] > 0
    # Smooth drawing loses half a pixel of the rate field at each edge.
    return np.asarray(ndimage.binary_dilation(tissue | is_object))


def rates_on_tissue(arrays: ResultArrays, tissue: Mask | None) -> list[ComputedArray]:
    """Return a lazy pyramid of the rates, with NaN on glass and where the network did not run.

    Args:
        arrays: A result. If it has no rate field, the pyramid is empty.
        tissue: A mask of any size that covers the image. None stands for tissue everywhere.
    """
    # The network may give a rate of 0, which is also what a skipped tile holds.
    is_done = np.zeros(Box.from_shape(arrays.shape).coarser(_CELL).shape, bool)
    for tile in list(arrays.done):
        is_done[tile.coarser(_CELL).slices] = True

    def read(level: ChunkedArray, box: Box) -> NDArray[np.float32]:
        rates = level.read(box)
        rows, columns = nearest_indices(box, level.box.shape, arrays.shape, _CELL)
        is_shown = (rates > 0) | is_done[np.ix_(rows, columns)]
        if tissue is not None:
            shape = Box.from_shape(tissue.shape).shape
            is_shown &= tissue[np.ix_(*nearest_indices(box, level.box.shape, shape))]
        return np.where(is_shown, rates, np.float32("nan"))

    levels = arrays.rate or []
    return [ComputedArray(level.box.shape, np.float32, partial(read, level)) for level in levels]


def rate_limits(levels: list[ComputedArray], grid: Grid, stride: int) -> tuple[float, float]:
    """Return the range that spans nearly all rates that are shown, judged by the coarsest level."""
    coarsest = levels[-1]
    every = max(max(coarsest.shape) // 512, 1)
    sample = coarsest[:, :][::every, ::every]
    sample = sample[~np.isnan(sample)]
    if not sample.any():  # nothing is computed yet: span the rates that networks learn
        return 0.0, 6.0 * stride * float(np.mean(grid.step))
    low, high = np.percentile(sample, (0.5, 99.5))
    return float(low), float(max(high, low * 1.01, low + 0.01))


def rate_legend(
    limits: tuple[float, float], colours: tuple[str, ...], pixel_size: PixelSize | None
) -> Legend:
    """Label the colour bar of rates that are in image pixels, in µm if their size is known."""
    low, high = np.multiply(limits, np.mean(pixel_size or 1)).tolist()
    unit = "µm" if pixel_size else "pixels"
    title = f"Rate field: sampling distance ({unit})"
    return Legend(title, bar=ColourBar(low, high, colours), note=EXPLANATION)
