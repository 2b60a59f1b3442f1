"""Check regions, and bring them and labels from one set of pixels over an image to another."""

import secrets
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.contours import rings_round
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing.change import NothingChanged
from napari_cmdnet.editing.entries import Region
from napari_cmdnet.labels.enlarging import enlarge_labels

MAX_APPROVED_PIXELS = 1 << 26
"""In one region, all of which is copied into the project."""


def outline_of(polygons: Iterable[ArrayLike], grid: Grid) -> Any:
    """Polygons of image pixels as one geometry on the grid, where pixel i spans i to i + 1."""
    parts = (shapely.Polygon((np.asarray(polygon) + 0.5) / grid.step) for polygon in polygons)
    valid = [shapely.make_valid(part, method="structure", keep_collapsed=False) for part in parts]
    return shapely.union_all(valid).intersection(shapely.box(*Box.of(grid.shape)))


def boxes_of(outline: Any) -> list[Box]:
    """A box round each piece of an outline."""
    bounds = [part.bounds for part in shapely.get_parts(outline) if part.area]
    return [Box(int(a), int(b), int(np.ceil(c)), int(np.ceil(d))) for a, b, c, d in bounds]


def mask_of(outline: Any, box: Box) -> NDArray[np.bool_]:
    """The pixels of `box` whose centres lie in the outline."""
    mask = np.zeros(box.shape, bool)
    near = shapely.intersection(outline, shapely.box(*box))
    if near.area:
        rows = np.arange(box.top, box.bottom) + 0.5
        ends = np.stack(np.broadcast_arrays(rows[:, None], [[box.left, box.right]]), -1)
        spans = shapely.get_parts(shapely.intersection(shapely.linestrings(ends), near))
        for row, left, _, right in shapely.bounds(spans[~shapely.is_empty(spans)]).tolist():
            mask[int(row) - box.top, int(left + 0.5) - box.left : int(right + 0.5) - box.left] = 1
    return mask


def rescaled(box: Box, source: Shape, target: Shape) -> Box:
    """The pixels of `target` that a box of `source` can reach when it is resampled."""
    return box if source == target else Grid(source, target).covering(box.grown(1))


def resampled(
    read: Callable[[Box], NDArray[np.uint32]], source: Shape, target: Shape, box: Box
) -> NDArray[np.uint32]:
    """`box` of `target`, from labels of shape `source`."""
    if source == target:
        return read(box)
    return enlarge_labels(Computed(source, np.uint32, read), Grid(target, source), box)


def traced(runs: Runs) -> list[NDArray[np.float64]]:
    """Closed lines of (row, column) round a set of pixels, good enough to draw."""
    lines = []
    for corners in rings_round(runs) if len(runs) else ():
        # Each corner is cut by half a pixel, which turns stairs into slopes.
        heading = np.sign(np.diff(corners, axis=0)) / 2
        points = np.stack((corners[:-1] + heading, corners[1:] - heading), 1).reshape(-1, 2)
        line = shapely.simplify(
            shapely.linestrings(np.vstack((points, points[0]))), 0.5, preserve_topology=False
        )
        lines.append(shapely.get_coordinates(line)[:, ::-1] - 0.5)
    return lines


def region_of(stroke: ArrayLike) -> NDArray[np.float64]:
    """A stroke that comes back round is the outline; any other spans a rectangle."""
    points = np.asarray(stroke, float)
    gap, diagonal = np.hypot(*(points[-1] - points[0])), np.hypot(*np.ptp(points, axis=0))
    if len(points) > 2 and gap < 0.75 * diagonal:
        return points
    (top, left), (bottom, right) = points[0], points[-1]
    return np.array([(top, left), (top, right), (bottom, right), (bottom, left)])


def in_image(points: ArrayLike, grid: Grid) -> NDArray[np.float64]:
    """Points of the grid, in image pixels."""
    return (np.asarray(points, float) + 0.5) * grid.step - 0.5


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
