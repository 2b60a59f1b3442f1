"""Check a region that the user approves."""

import secrets

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.editing.change import NothingChanged
from napari_cmdnet.editing.entries import Region
from napari_cmdnet.editing.outlines import outline_of
from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box, Grid

MAX_APPROVED_PIXELS = 1 << 26
"""In one region, all of which is copied into the project."""


def corners_of(box: Box) -> NDArray[np.float64]:
    top, left, bottom, right = box
    return np.array([(top, left), (top, right), (bottom, right), (bottom, left)]) - 0.5


def region_to_approve(vertices: ArrayLike | None, grid: Grid) -> Region:
    points = np.asarray(
        corners_of(Box.of(grid.image_shape)) if vertices is None else vertices, float
    )
    if points.ndim != 2 or points.shape[1] != 2 or not np.isfinite(points).all():
        raise InputError("A region is a list of (row, column) vertices.")
    area = outline_of([points], grid).area if len(points) > 2 else 0
    if area < 1:
        raise NothingChanged("Draw round the part of the image that is right.")
    if area > MAX_APPROVED_PIXELS:
        raise InputError(
            f"That is {area / 1e6:.0f} million pixels, and one region may have "
            f"{MAX_APPROVED_PIXELS // 10**6}. Approve only the part that you have checked."
        )
    return Region(id=secrets.token_hex(8), vertices=points.tolist())
