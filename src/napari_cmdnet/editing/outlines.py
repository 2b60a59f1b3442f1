"""Bring regions, boxes and labels from one set of pixels over an image to another."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.geometry import Box, Grid, Shape
from napari_cmdnet.inference.enlarging import enlarge_labels
from napari_cmdnet.lazy import Computed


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
