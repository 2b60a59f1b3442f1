"""Check and resample strokes: paths of the mouse, as (row, column) points."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.errors import InputError

Points = NDArray[np.float64]

MAX_LENGTH = 1_000_000
"""The length of the longest stroke, in label pixels."""
SPACING = 0.7
"""Points this close are 8-connected when rounded, so that they part 4-connected pixels."""
_CLICK_TOLERANCE = 3.0
"""A hand that means to click moves by at most this many pixels."""
_NOT_POINTS = "A stroke must be one or more (row, column) points."


def checked_points(stroke: ArrayLike) -> Points:
    """Check a stroke, and return it with shape (n, 2) and without immediate repeats."""
    try:
        points = np.atleast_2d(np.asarray(stroke, np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(_NOT_POINTS) from error
    if points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise InputError(_NOT_POINTS)
    if not (np.abs(points) < 2**30).all():
        raise InputError("A stroke has a point that is NaN, infinite or far outside any image.")
    along = arc_lengths(points)
    if along[-1] > MAX_LENGTH:
        raise InputError(f"A stroke may be at most {MAX_LENGTH:,} pixels long.")
    has_moved = np.append(True, np.diff(along) > 1e-3)
    return points[has_moved]


def arc_lengths(points: Points) -> NDArray[np.float64]:
    """Return the distance along the stroke to each point, starting at 0."""
    step_lengths = np.hypot(*np.diff(points, axis=0).T)
    return np.append(0, np.cumsum(step_lengths))


def is_click(points: Points) -> bool:
    """Return whether a stroke moves so little that it was meant as a click."""
    return bool(np.ptp(points, axis=0).max() <= _CLICK_TOLERANCE)


def resample_line(points: Points, spacing: float = SPACING) -> Points:
    """Resample a stroke evenly, at most `spacing` apart, along straight lines."""
    along = arc_lengths(points)
    count = int(np.ceil(along[-1] / spacing)) + 1
    positions = np.linspace(0, along[-1], count)
    return np.stack([np.interp(positions, along, axis) for axis in points.T], 1)


def resample_curve(points: Points, closed: bool = False) -> Points:
    """Resample a stroke evenly along a smooth curve, which if `closed` returns to its start.

    A quick hand leaves few points, and glands are round.
    """
    from scipy.interpolate import CubicHermiteSpline

    if closed:
        points = checked_points(np.concatenate((points, points[:1])))
    if len(points) < 3:
        return resample_line(points)
    along = arc_lengths(points)
    steps = np.diff(points, axis=0)
    step_lengths = np.diff(along)[:, None]

    # Each point needs a step on both sides, so the ends wrap round or repeat.
    inner = range(len(steps))
    padded = [-1, *inner, 0] if closed else [0, *inner, -1]
    directions = (steps / step_lengths)[padded]
    weights = step_lengths[padded]
    # Each tangent leans towards the longer of its two steps, which keeps that one from bulging.
    weighted = directions * weights
    tangents = (weighted[:-1] + weighted[1:]) / (weights[:-1] + weights[1:])

    spline = CubicHermiteSpline(along, points, tangents)
    return resample_line(spline(np.linspace(0, along[-1], int(along[-1]) + 2)))


def inner_stretches(marked: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and stop of each stretch of marked points that reaches neither end."""
    edges = (np.flatnonzero(np.diff(marked)) + 1).tolist()
    if marked[0]:
        edges = edges[1:]
    return list(zip(edges[::2], edges[1::2], strict=False))
