"""The path of the mouse, as (row, column) points."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.errors import InputError

Points = NDArray[np.float64]

MAX_LENGTH = 1_000_000
"""Of a stroke, in label pixels."""
_CLICK = 3.0
"""A hand that means to click moves less than this."""
_SPACING = 0.7
"""Close enough for the rounded points to be 8-connected, so that they part 4-connected pixels."""


def points_of(stroke: ArrayLike) -> Points:
    """Checked, and without repeats."""
    try:
        points = np.atleast_2d(np.asarray(stroke, np.float64))
    except (TypeError, ValueError) as error:
        raise InputError("A stroke must be one or more (row, column) points.") from error
    if points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise InputError("A stroke must be one or more (row, column) points.")
    if not (np.abs(points) < 2**30).all():
        raise InputError("A stroke has a point that is NaN, infinite or far outside any image.")
    if travelled(points)[-1] > MAX_LENGTH:
        raise InputError(f"A stroke may be at most {MAX_LENGTH:,} pixels long.")
    return points[np.append(True, np.diff(travelled(points)) > 1e-3)]


def travelled(points: Points) -> NDArray[np.float64]:
    return np.append(0, np.cumsum(np.hypot(*np.diff(points, axis=0).T)))


def is_click(points: Points) -> bool:
    return bool(np.ptp(points, axis=0).max() <= _CLICK)


def dense(points: Points, spacing: float = _SPACING) -> Points:
    """Evenly spaced along straight lines through the points."""
    along = travelled(points)
    at = np.linspace(0, along[-1], int(np.ceil(along[-1] / spacing)) + 1)
    return np.stack([np.interp(at, along, axis) for axis in points.T], 1)


def curved(points: Points, closed: bool = False) -> Points:
    """Dense, along a curve through the points: a quick hand leaves few, and glands are round."""
    from scipy.interpolate import CubicHermiteSpline

    if closed:
        points = points_of(np.concatenate((points, points[:1])))
    if len(points) < 3:
        return dense(points)
    along, steps = travelled(points), np.diff(points, axis=0)
    sizes = np.diff(along)[:, None]
    around = [-1, *range(len(steps)), 0] if closed else [0, *range(len(steps)), -1]
    heading, sizes = (steps / sizes)[around], sizes[around]
    # Each tangent leans towards the longer of its two steps, which keeps that one from bulging.
    tangents = (heading[:-1] * sizes[:-1] + heading[1:] * sizes[1:]) / (sizes[:-1] + sizes[1:])
    at = np.linspace(0, along[-1], int(along[-1]) + 2)
    return dense(CubicHermiteSpline(along, points, tangents)(at))


def stretches(marked: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Start and stop of each stretch of marked points that has unmarked ones on both sides."""
    edges = (np.flatnonzero(np.diff(marked)) + 1).tolist()[int(marked[0]) :]
    return list(zip(edges[::2], edges[1::2], strict=False))
