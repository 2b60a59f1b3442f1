"""Add a gland: the model's proposal at a click, or the inside of a ring that the user draws."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import distance, glands, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import ModelMaps, Scene
from napari_cmdnet.editing.strokes import Points
from napari_cmdnet.labels.result import CERTAIN

_THRESHOLDS = (192, 128, 80, 48, 28, 16, 8, 4, 2)
"""Object probabilities, of 255, at which outlines are tried."""
_SEARCHES = ((96, 1), (256, 2), (768, 4))
"""How far from the click a gland is sought, and with what stride, in the model's pixels."""
_CLICK_SLACK = 4
"""How far a click may miss, in the model's pixels."""
_HALO = 2.5
"""Probability this close to another gland, in the model's pixels, is that gland's."""
_MIN_AREA = 12
_NECK_RADIUS = 1.5
"""Candidates are opened with a disk of this radius, which cuts thin links to other shapes."""
_WEIGHT_WITHOUT_WALLS = 0.6
"""The weight of a candidate that ignores contours, against one that stops at them."""
_AREA_EXPONENT = 0.1
"""How much a candidate's area counts."""
_RIM_SHARE = 0.4
"""The probability at the final outline, as a share of the median inside it."""

_NO_OUTLINE = "The model sees no outline here, so draw round the gland."
_NO_SPACE = "That rings no free space. Draw round a gland that has no outline yet."


def add(scene: Scene, stroke: ArrayLike) -> Change:
    """Add a gland, on background only: the model's proposal at a click, or what a stroke rings."""
    points = strokes.checked_points(stroke)
    shape = _propose(scene, points[0]) if strokes.is_click(points) else _fill_ring(points)
    gland = rle.Components(glands.background_in(scene, shape)).largest()
    if not len(gland):
        raise NothingChanged(_NO_SPACE)
    return glands.make_change(scene, [(gland, glands.new_labels(scene, 1))], _NO_SPACE)


def _fill_ring(points: Points) -> Runs:
    """Return the inside of a closed curve through the points, and the curve where it borders it."""
    line = rle.from_points(strokes.resample_curve(points, closed=True))
    inside = rle.holes(line)
    return rle.union(inside, rle.intersect(line, rle.dilate_square(inside)))


def _propose(scene: Scene, click: Points) -> Runs:
    """Find the gland that the maps suggest at a click, widening the search until it fits."""
    maps = scene.maps
    row, column = np.rint(click).clip(0, np.subtract(scene.shape, 1)).astype(int).tolist()
    spot = Box(row, column, row + 1, column + 1)
    if np.abs(click - (row, column)).max() > _CLICK_SLACK * (maps.step if maps else 1):
        raise NothingChanged("That is outside the image.")
    if scene.labels(spot).any():
        raise NothingChanged("There is a gland there already.")
    if maps is None:
        raise NothingChanged("No model made these labels, so draw round the gland.")
    for reach, model_stride in _SEARCHES:
        box = spot.expanded(int(reach * maps.step)) & scene.box
        stride = max(int(model_stride * maps.step), 1)
        core = _best_candidate(scene, maps, box, spot, stride)
        if not len(core):
            break
        extent = rle.bbox(core).expanded(1)
        is_whole = (extent & scene.box) == (extent & box)
        if is_whole:
            return _refine_outline(scene, maps, core)
    raise NothingChanged(_NO_OUTLINE)


def _best_candidate(scene: Scene, maps: ModelMaps, box: Box, spot: Box, stride: int) -> Runs:
    """Threshold the maps at each level, and return the shape at `spot` with the sharpest rim."""
    objects = maps.object(box)[::stride, ::stride]
    contour = maps.contour(box)[::stride, ::stride]
    labels = scene.labels(box)[::stride, ::stride]

    clear = distance.distance_transform(labels == 0) > _HALO * maps.step / stride
    inner = objects * (1 - contour / np.float32(2 * CERTAIN))
    log_odds = np.log((inner + 1) / (CERTAIN + 1 - inner))
    slope = np.hypot(*(ndimage.sobel(log_odds, axis, mode="nearest") for axis in (0, 1)))
    walls = contour >= np.maximum(objects * 0.6, 80)
    click = spot.moved(-box.top, -box.left).coarser(stride)
    near_click = click.expanded(_CLICK_SLACK) & Box.from_shape(clear.shape)

    best = None
    best_merit = 0.0
    for threshold in _THRESHOLDS:
        likely = clear & (objects >= threshold)
        # Contours part the gland from other missed ones, unless they are all that the model sees.
        for mask, weight in ((likely & ~walls, 1), (likely, _WEIGHT_WITHOUT_WALLS)):
            candidate = _component_at(distance.binary_opening(mask, _NECK_RADIUS), near_click)
            if candidate is None:
                continue
            rim = candidate & ~ndimage.binary_erosion(candidate, border_value=1)
            area = int(candidate.sum())
            perimeter = max(int(rim.sum()), 1)
            roundness = min(3.2 * area**0.5 / perimeter, 1)
            merit = weight * slope[rim].sum() / perimeter * roundness * area**_AREA_EXPONENT
            if merit > best_merit:
                best = candidate
                best_merit = merit
    if best is None:
        return rle.EMPTY
    full_size = best.repeat(stride, 0).repeat(stride, 1)[: box.shape[0], : box.shape[1]]
    return rle.from_mask(full_size, box.top, box.left)


def _component_at(mask: NDArray[np.bool_], near_click: Box) -> NDArray[np.bool_] | None:
    """Return the component, with its holes filled, that has most pixels near the click."""
    runs = rle.from_mask(mask)
    if not len(runs):
        return None
    pieces = rle.Components(rle.union(runs, rle.holes(runs)))
    overlaps, sources, _ = rle.intersect_indexed(pieces.runs, rle.from_box(near_click))
    votes = np.bincount(pieces.labels[sources], rle.lengths(overlaps), pieces.count)
    votes[pieces.areas < _MIN_AREA] = 0
    if not votes.any():
        return None
    return rle.to_mask(pieces.runs[pieces.labels == votes.argmax()], Box.from_shape(mask.shape))


def _refine_outline(scene: Scene, maps: ModelMaps, core: Runs) -> Runs:
    """Move the rim to where the probability has fallen to a share of what it is inside."""
    reach = (_HALO + 1) * maps.step
    filter_size = 4 * max(int(maps.step), 1) + 1
    box = rle.bbox(core).expanded(int(reach) + filter_size) & scene.box
    inside = rle.to_mask(core, box)
    objects = maps.object(box)

    threshold = max(_RIM_SHARE * np.median(objects[inside]), _THRESHOLDS[-1])
    mask = (distance.distance_transform(~inside) <= reach) & (objects >= threshold)
    mask |= distance.distance_transform(inside) > 2 * _HALO * maps.step
    mask = ndimage.uniform_filter(mask.astype(np.float32), filter_size, mode="nearest") > 0.5

    gland = rle.Components(rle.from_mask(mask, box.top, box.left)).largest()
    if not len(gland):
        raise NothingChanged(_NO_OUTLINE)
    return rle.union(gland, rle.holes(gland))
