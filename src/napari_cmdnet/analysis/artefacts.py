"""Signs of blur and of pen ink in brightfield pixels."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.analysis.overview import Colours

SHARPNESS_MICRONS = 1.24
"""The pixel size at which sharpness is judged: the gland model's, so that noise and JPEG fade."""
SQUARE = 96
# Of 255. Where there is less contrast, there is only noise to judge.
_LEAST_CONTRAST = 4
# In optical density, past what GlaS train shows. Haematoxylin and eosin both absorb green most.
_RED_TO_GREEN, _VISIBLE, _COLOURED, _BLACK, _RED_PEN = 0.9, 0.6, 0.3, 1.15, 0.8
_NARROWEST = 5


def sharpness(colours: Colours) -> NDArray[np.float64]:
    """For each square, how much of its change from pixel to pixel a slight blur would remove.

    It runs from 0 to 1, whatever the contrast, and is NaN for a square with nothing in it.
    """
    grey = colours.mean(2)
    softened = ndimage.gaussian_filter(grey, 1.0)
    counts = [max(round(side / SQUARE), 1) for side in grey.shape]
    starts = [np.arange(n) * side // n for n, side in zip(counts, grey.shape, strict=True)]

    def sums(values: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.add.reduceat(np.add.reduceat(values, starts[0], 0, np.float64), starts[1], 1)

    def change(values: NDArray[np.floating], axis: int) -> NDArray[np.float64]:
        return sums(np.diff(values, axis=axis, prepend=values.take([0], axis)) ** 2)

    size = sums(np.ones_like(grey))
    contrast = np.sqrt(np.maximum(sums(softened**2) / size - (sums(softened) / size) ** 2, 0))
    # The worse of the two directions, because a moving stage smears only one.
    kept = np.maximum(*(change(softened, a) / (change(grey, a) + 1e-9) for a in (0, 1)))
    return np.where(contrast > _LEAST_CONTRAST, (1 - kept).clip(0, 1), np.nan)


def ink(colours: Colours) -> NDArray[np.bool_]:
    """Patches of green, blue, black or red that are wider than any nucleus, in an overview."""
    red, green, blue = np.moveaxis(-np.log(colours.clip(1) / 255), 2, 0)
    other = np.minimum(green, blue)
    is_green_or_blue = (red > np.maximum(_RED_TO_GREEN * green, _VISIBLE)) & (
        red - other > _COLOURED
    )
    is_black, is_red = np.minimum(red, other) > _BLACK, other - red > _RED_PEN
    was_scanned = colours.max(2) > 4
    marked = (is_green_or_blue | is_black | is_red) & was_scanned
    return np.asarray(ndimage.grey_opening(marked, _NARROWEST))
