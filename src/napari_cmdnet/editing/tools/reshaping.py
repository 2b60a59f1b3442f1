"""Change the outline of one gland: by a stroke, by filling its holes, or by smoothing."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import glands, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.editing.strokes import Points

_SLACK_SHARE = 0.1
"""How far short of the outline a stroke may stop, as a share of the root of the gland's area."""
_MAX_SLACK = 16

_SMOOTHING_SHARE = 0.05
"""The filter's radius, as a share of the root of the gland's area."""
_MAX_SMOOTHING = 16
_SMOOTHING_TILE = 512

_WIDEST_HOLE = 8192
"""How many pixels to the left of a click the gland round a hole is sought."""
_MAX_CANDIDATES = 8
"""How many of the glands that are met on that way are tried."""

_RESHAPE_HINT = "Start and end inside a gland to add to it, or outside it to cut a part off."
_ALREADY_SMOOTH = "This gland is as smooth as it gets."


def reshape(scene: Scene, stroke: ArrayLike) -> Change:
    """Redraw a part of a gland's outline.

    A stroke that leaves the gland and comes back adds what it encloses. One that enters the gland
    and leaves it again cuts the smaller side off.
    """
    path = strokes.resample_curve(strokes.checked_points(stroke))
    label = _gland_to_reshape(scene, path)
    if not label or strokes.is_click(path):
        raise NothingChanged(_RESHAPE_HINT)
    gland = glands.read_gland(scene, label)
    gained, lost = _gained_and_lost(scene, gland, _extend_over_outline(gland, path))
    return glands.make_change(scene, [(gained, label), (lost, 0)], _RESHAPE_HINT)


def _gland_to_reshape(scene: Scene, path: Points) -> int:
    """Return the label that a stroke is meant for, or 0.

    The gland that holds both ends comes first, then the one that holds most of the stroke. For a
    stroke that touches none, it is the gland beside both ends.
    """
    under = glands.values_at(scene, scene.labels, path)

    def priority(label: int) -> tuple[bool, int]:
        return under[0] == label == under[-1], int(np.count_nonzero(under == label))

    def labels_near(point: Points) -> list[int]:
        nearby = glands.values_at(scene, scene.labels, _disk_points(point, _MAX_SLACK))
        return glands.unique_labels(nearby)

    if under.any():
        return max(glands.unique_labels(under), key=priority)
    near_end = labels_near(path[-1])
    return next((label for label in labels_near(path[0]) if label in near_end), 0)


def _disk_points(centre: Points, radius: int) -> Points:
    """Return the pixels within `radius` of a point, the nearest first."""
    shifts = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T
    distances = np.hypot(*shifts.T)
    nearest = np.argsort(distances)[: np.count_nonzero(distances <= radius)]
    return np.rint(centre) + shifts[nearest]


def _extend_over_outline(gland: Runs, path: Points) -> Points:
    """Carry an end over the outline if it stops just short, as when drawn from edge to edge."""
    inside = rle.contains(gland, path)
    crosses_outline = inside.any() and not inside.all()
    if crosses_outline and inside[0] == inside[-1]:
        return path
    is_cutting = inside.mean() > 0.5
    slack = int(np.clip(_SLACK_SHARE * rle.area(gland) ** 0.5, 1, _MAX_SLACK))
    for _ in range(2):  # each pass extends the last end, and reverses the path
        nearby = _disk_points(path[-1], slack)
        target = nearby[rle.contains(gland, nearby) != is_cutting][:1]
        extension = strokes.resample_line(np.concatenate((path[-1:], target)))
        path = np.concatenate((path[:-1], extension))[::-1]
    return path


def _gained_and_lost(scene: Scene, gland: Runs, path: Points) -> tuple[Runs, Runs]:
    """Return the pixels that a stroke adds to a gland, and those that it cuts off."""
    inside = rle.contains(gland, path)
    on_plane = path.clip(0, np.subtract(scene.shape, 1))
    loops = _rasterize_stretches(on_plane, ~inside)
    gained = glands.background_in(scene, _enclosed(gland, loops))
    if inside[0] and inside[-1]:  # it only adds, even if it grazes the gland on the way
        lost = rle.EMPTY
    else:
        lost = _cut_off(gland, _rasterize_stretches(path, inside))

    kept = rle.subtract(gland, lost)
    result = rle.Components(rle.union(kept, gained))
    attached = result.select(result.overlapping(kept))
    return rle.intersect(gained, attached), lost


def _rasterize_stretches(path: Points, marked: NDArray[np.bool_]) -> Runs:
    """Return the pixels of each inner stretch of marked points, and one more point at each end."""
    parts = (path[start - 1 : stop + 1] for start, stop in strokes.inner_stretches(marked))
    return rle.union(rle.EMPTY, *map(rle.from_points, parts))


def _enclosed(gland: Runs, line: Runs) -> Runs:
    """Return what a line outside the gland encloses together with it."""
    around = rle.background_components(rle.union(gland, line))
    around.areas[0] = np.inf  # the outside, which is never the smaller side
    return rle.subtract(_smaller_sides(around, line), gland)


def _cut_off(gland: Runs, line: Runs) -> Runs:
    """Return what a line through the gland parts from the bulk of it."""
    pieces = rle.Components(rle.subtract(gland, line))
    return rle.intersect(_smaller_sides(pieces, line), gland)


def _smaller_sides(pieces: rle.Components, line: Runs) -> Runs:
    """Return the pieces beside a line, but for the largest, and the line where it borders them."""
    is_side = pieces.overlapping(rle.dilate_disk(line))
    if not is_side.any():
        return rle.EMPTY
    largest = np.where(is_side, pieces.areas, 0).argmax()
    is_side[largest] = False
    smaller = pieces.select(is_side)
    return rle.union(smaller, rle.intersect(line, rle.dilate_square(smaller)))


def fill_holes(scene: Scene, click: ArrayLike) -> Change:
    """Fill the background that a gland encloses. The click is on the gland or in a hole."""
    point = strokes.checked_points(click)[:1]
    leftward_ray = point - np.arange(_WIDEST_HOLE)[:, None] * (0, 1)
    under = glands.values_at(scene, scene.labels, leftward_ray)
    is_on_gland = bool(under[0])
    for label in glands.unique_labels(under)[:_MAX_CANDIDATES]:
        enclosed = rle.holes(glands.read_gland(scene, label))
        if is_on_gland or rle.contains(enclosed, point)[0]:
            gained = glands.background_in(scene, enclosed)
            return glands.make_change(scene, [(gained, label)], "This gland has no holes.")
    raise NothingChanged(glands.NO_GLAND)


def smooth(scene: Scene, click: ArrayLike) -> Change:
    """Smooth the outline of the clicked gland. It neither vanishes nor falls apart."""
    point = strokes.checked_points(click)[:1]
    label = int(glands.values_at(scene, scene.labels, point)[0])
    if not label:
        raise NothingChanged(glands.NO_GLAND)
    gland = glands.read_gland(scene, label)
    area = rle.area(gland)
    piece_count = rle.Components(gland).count
    radius = int(np.clip(_SMOOTHING_SHARE * area**0.5, 1, _MAX_SMOOTHING))
    while radius:
        smoothed = _majority_filter(gland, radius, scene.box)
        gained = glands.background_in(scene, rle.subtract(smoothed, gland))
        lost = rle.subtract(gland, smoothed)
        result = rle.Components(rle.union(rle.subtract(gland, lost), gained))
        is_attached = result.overlapping(gland)
        if is_attached.sum() <= piece_count and rle.area(lost) < area / 4:
            gained = rle.intersect(gained, result.select(is_attached))
            return glands.make_change(scene, [(gained, label), (lost, 0)], _ALREADY_SMOOTH)
        radius //= 2
    raise NothingChanged(_ALREADY_SMOOTH)


def _majority_filter(gland: Runs, radius: int, plane: Box) -> Runs:
    """Take a weighted vote among each pixel's neighbours, only in the tiles near the outline."""
    parts = [rle.EMPTY]
    extent = rle.bbox(gland).expanded(radius) & plane
    for relative_tile in Box.from_shape(extent.shape).tiles(_SMOOTHING_TILE, _SMOOTHING_TILE):
        tile = relative_tile.moved(extent.top, extent.left) & extent
        box = tile.expanded(2 * radius) & plane
        present = rle.intersect(gland, rle.from_box(box))
        if rle.area(present) == box.area:
            parts.append(rle.from_box(tile))
        elif len(present):
            votes = rle.to_mask(present, box).astype(np.float32)
            for _ in range(2):  # repeating the edge keeps a gland that the image cuts against it
                votes = ndimage.uniform_filter(votes, 2 * radius + 1, mode="nearest")
            parts.append(rle.from_mask(votes[tile.within(box)] > 0.5, tile.top, tile.left))
    return rle.union(*parts)
