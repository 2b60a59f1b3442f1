"""Between one of ImageJ's ROIs and rings of points."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from napari_cmdnet.storage.tracing import Polygon

_MOVE, _LINE, _CLOSE = 0, 1, 4
"""Steps of Java's paths; 2 and 3 are curves of those degrees."""
_MAX_SHORT = (1 << 15) - 1
_POINTS_PER_CURVE = 32


def roi_of(polygons: list[Polygon]) -> ImagejRoi:
    rings = [ring[:-1] for polygon in polygons for ring in polygon]
    points, roi = np.concatenate(rings), ImagejRoi()
    roi.left, roi.top = (int(edge) for edge in points.min(0))
    roi.right, roi.bottom = (int(np.ceil(edge)) for edge in points.max(0))
    if len(rings) > 1 or len(points) > _MAX_SHORT:
        steps = []
        for ring in rings:
            kinds = np.where(np.arange(len(ring)), _LINE, _MOVE)
            steps += [np.column_stack((kinds, ring)).ravel(), np.array([_CLOSE])]
        roi.roitype, roi.multi_coordinates = ROI_TYPE.RECT, np.concatenate(steps, dtype=np.float32)
        roi.shape_roi_size = len(roi.multi_coordinates)
        return roi
    is_traced = points.dtype.kind == "i" and max(roi.right, roi.bottom) <= _MAX_SHORT
    roi.roitype = ROI_TYPE.TRACED if is_traced else ROI_TYPE.POLYGON
    roi.n_coordinates = len(points)
    roi.integer_coordinates = np.rint(points - (roi.left, roi.top)).astype(np.int32)
    if not is_traced:  # these also reach past the 16 bits of whole coordinates
        roi.options |= ROI_OPTIONS.SUB_PIXEL_RESOLUTION
        roi.subpixel_coordinates = points.astype(np.float32)
    return roi


def rings_of(roi: ImagejRoi) -> list[Any]:
    if roi.multi_coordinates is not None:
        return _path_rings(roi.multi_coordinates.astype(np.float64))
    if roi.roitype in (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED):
        points = np.asarray(roi.coordinates())
        is_spline = roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2
        return [closed_spline(points) if is_spline else points]
    is_area = roi.subtype not in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE)
    if roi.roitype not in (ROI_TYPE.RECT, ROI_TYPE.OVAL) or not is_area:
        return []
    corner, size = (
        np.array([(roi.xd, roi.yd), (roi.widthd, roi.heightd)])
        if roi.subpixelrect
        else np.array([(roi.left, roi.top), (roi.right - roi.left, roi.bottom - roi.top)])
    )
    # An oval is a rectangle whose corners are rounded all the way.
    arc = size if roi.roitype == ROI_TYPE.OVAL else np.minimum(roi.rounded_rect_arc_size, size)
    angles = np.linspace(0, np.pi / 2, 2 * _POINTS_PER_CURVE if arc.any() else 1)
    quarters = []
    for turn, side in enumerate([(1, 1), (0, 1), (0, 0), (1, 0)]):
        turned = angles + turn * np.pi / 2
        around = np.column_stack((np.cos(turned), np.sin(turned)))
        quarters.append(corner + (size - arc) * side + arc / 2 * (1 + around))
    return [np.concatenate(quarters)]


def _path_rings(path: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """roifile's own `path2coords` refuses curves, which any union of ovals has."""
    count = _follow(path, np.empty((0, 3)))
    _follow(path, points := np.empty((count, 3)))
    return np.split(points[:, :2], np.flatnonzero(points[1:, 2]) + 1)


@njit(nogil=True, cache=True)
def _follow(path: NDArray[np.float64], points: NDArray[np.float64]) -> int:
    """Count a path's points, and write those that fit: x, y, and whether a ring starts there."""
    at = count = 0
    controls = np.zeros((4, 2))
    while at < len(path):
        step, at = path[at], at + 1
        if step == _CLOSE:
            continue
        degree = max(int(step), 1)
        if not _MOVE <= step < _CLOSE or at + 2 * degree > len(path):
            raise ValueError("a composite ROI is damaged")
        for value in range(2 * degree):
            controls[1 + value // 2, value % 2] = path[at + value]
        at, parts = at + 2 * degree, _POINTS_PER_CURVE if step > _LINE else 1
        for part in range(parts if count < len(points) else 0):
            t, ways = (part + 1) / parts, 1.0
            points[count + part] = 0.0, 0.0, 1.0 if step == _MOVE else 0.0
            for k in range(degree + 1):  # Bernstein's form of a Bézier curve
                share = ways * t**k * (1 - t) ** (degree - k)
                points[count + part, 0] += share * controls[k, 0]
                points[count + part, 1] += share * controls[k, 1]
                ways *= (degree - k) / (k + 1)
        controls[0, 0], controls[0, 1] = controls[degree, 0], controls[degree, 1]
        count += parts
    return count


def closed_spline(points: NDArray[Any]) -> NDArray[np.float64]:
    """A ring through the handles, spaced as in ImageJ by the root of their distance."""
    from scipy.interpolate import CubicSpline

    closed = np.concatenate((points, points[:1]), dtype=float)
    steps = np.maximum(np.hypot(*np.diff(closed, axis=0).T) ** 0.5, 1e-3)
    places = np.concatenate(([0], np.cumsum(steps)))
    curve = CubicSpline(places, closed, bc_type="periodic")
    return np.asarray(curve(np.linspace(0, places[-1], 8 * len(closed) + 100)))
