"""Push neighbouring objects together until they touch, to teach a network to keep them apart.

Each object is stretched over the gap to its neighbour. Unlike pasting one over another, this
leaves both their walls whole, as they are in a crowded tumour.
"""

from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.training.samples import Sample

# All in model pixels.
_WIDEST_GAP = 10
"""Gaps up to this wide are closed. Those up to twice as wide are narrowed."""
_DEPTH = 20
"""How far from the middle of a gap an object is still stretched."""
_SMOOTHING = 1.5

_Scalar = TypeVar("_Scalar", bound=np.generic)


def crowd(sample: Sample) -> Sample | None:
    """Return a copy in which near neighbours touch, or None if no two objects are near."""
    whole = Box.from_shape(sample.shape)
    shifts = np.zeros((2, *sample.shape), np.float32)
    for label, slices in enumerate(ndimage.find_objects(sample.labels), 1):
        if slices is None:
            continue
        rows, columns = slices
        bbox = Box(rows.start, columns.start, rows.stop, columns.stop)
        box = bbox.expanded(2 * _WIDEST_GAP) & whole
        shifts[:, *box.slices] += _shifts_into(sample.labels[box.slices], label)
    if not shifts.any():
        return None
    coordinates = np.indices(sample.shape) + shifts

    def warp(plane: NDArray[_Scalar], order: int) -> NDArray[_Scalar]:
        warped: NDArray[_Scalar] = ndimage.map_coordinates(
            plane, coordinates, order=order, mode="nearest"
        )
        return warped

    channels = np.moveaxis(sample.pixels, 2, 0)
    return replace(
        sample,
        pixels=np.dstack([warp(channel, order=1) for channel in channels]),
        labels=warp(sample.labels, order=0),
        known=warp(sample.known, order=0),
    )


def _shifts_into(labels: NDArray[np.int32], label: int) -> NDArray[np.float64] | float:
    """Compute where the pixels on one object's side of its gaps are taken from, as offsets."""
    own = labels == label
    others = (labels > 0) & ~own
    if not others.any():
        return 0.0
    to_own = ndimage.distance_transform_edt(~own) - ndimage.distance_transform_edt(own)
    to_others = ndimage.distance_transform_edt(~others)
    half_gap = ((to_own + to_others) / 2 - 0.5).clip(min=0)
    closing = (2 - 2 * half_gap / _WIDEST_GAP).clip(0, 1)
    nearness = (1 - (to_others - half_gap) / _DEPTH).clip(0, 1)
    length = ndimage.gaussian_filter(half_gap * closing * nearness, _SMOOTHING)
    outward = [ndimage.gaussian_filter(to_own, _SMOOTHING, order) for order in ((1, 0), (0, 1))]
    is_on_own_side = to_own < to_others
    return -np.stack(outward) * length * is_on_own_side
