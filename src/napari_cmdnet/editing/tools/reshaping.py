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

_SLACK, _MAX_SLACK = 0.1, 16
"""How far short of the outline a stroke may stop, as a share of the root of the gland's area."""
_REDRAW = "Start and end inside a gland to add to it, or outside it to cut a part off."
_SMOOTHING = 0.05
"""The filter's radius, as a share of the root of the gland's area."""
_MAX_SMOOTHING = 16
_TILE = 512
_WIDEST_HOLE = 8192
_CANDIDATES = 8


def reshape(scene: Scene, stroke: ArrayLike) -> Change:
    """A stroke that leaves a gland and comes back adds that part; the reverse cuts a part off."""
    path = strokes.curved(strokes.points_of(stroke))
    under = glands.values_at(scene, scene.labels, path)

    def claim(label: int) -> tuple[bool, int]:
        return under[0] == label == under[-1], int(np.count_nonzero(under == label))

    label = max(glands.distinct(under), key=claim, default=0) or _between(scene, path)
    if not label or strokes.is_click(path):
        raise NothingChanged(_REDRAW)
    gland = glands.gland_of(scene, label)
    gained, lost = _redrawn(scene, gland, _completed(gland, path))
    return glands.painted(scene, [(gained, label), (lost, 0)], _REDRAW)


def _nearby(point: Points, reach: int) -> Points:
    """The pixels within reach, the nearest first."""
    offsets = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
    distance = np.hypot(*offsets.T)
    return np.rint(point) + offsets[np.argsort(distance)[: np.count_nonzero(distance <= reach)]]


def _between(scene: Scene, path: Points) -> int:
    """The gland beside both ends of a stroke that touches none, or 0."""
    first, last = (
        glands.distinct(glands.values_at(scene, scene.labels, _nearby(end, _MAX_SLACK)))
        for end in path[[0, -1]]
    )
    return next((label for label in first if label in last), 0)


def _completed(gland: Runs, path: Points) -> Points:
    """Carry an end over the outline if it stops just short, as when drawn from edge to edge."""
    inside = rle.contains(gland, path)
    if inside[0] == inside[-1] and inside.any() != inside.all():
        return path
    cutting = inside.mean() > 0.5
    slack = int(np.clip(_SLACK * rle.area(gland) ** 0.5, 1, _MAX_SLACK))
    for _ in range(2):
        near = _nearby(path[-1], slack)
        over = near[rle.contains(gland, near) != cutting][:1]
        path = np.concatenate((path[:-1], strokes.dense(np.concatenate((path[-1:], over)))))[::-1]
    return path


def _redrawn(scene: Scene, gland: Runs, path: Points) -> tuple[Runs, Runs]:
    """The pixels gained and lost."""
    inside, on_plane = rle.contains(gland, path), path.clip(0, np.subtract(scene.shape, 1))
    gained = glands.background_in(scene, _enclosed(gland, _lines(on_plane, ~inside)))
    # A stroke that starts and ends in the gland only adds, even if it grazes the gland on the way.
    lost = rle.NONE if inside[0] and inside[-1] else _cut_off(gland, _lines(path, inside))
    kept = rle.without(gland, lost)
    result = rle.Pieces(rle.union(kept, gained))
    return rle.both(gained, result.chosen(result.meeting(kept))), lost


def _lines(path: Points, marked: NDArray[np.bool_]) -> Runs:
    parts = (path[start - 1 : stop + 1] for start, stop in strokes.stretches(marked))
    return rle.union(rle.NONE, *map(rle.of_points, parts))


def _enclosed(gland: Runs, line: Runs) -> Runs:
    around = rle.surroundings(rle.union(gland, line))
    around.areas[0] = np.inf
    return rle.without(_lesser_sides(around, line), gland)


def _cut_off(gland: Runs, line: Runs) -> Runs:
    return rle.both(_lesser_sides(rle.Pieces(rle.without(gland, line)), line), gland)


def _lesser_sides(pieces: rle.Pieces, line: Runs) -> Runs:
    """The pieces beside a line, but for the largest, and the line where it borders them."""
    sides = pieces.meeting(rle.beside(line))
    if not sides.any():
        return rle.NONE
    sides[np.where(sides, pieces.areas, 0).argmax()] = False
    lesser = pieces.chosen(sides)
    return rle.union(lesser, rle.both(line, rle.grown(lesser)))


def fill_holes(scene: Scene, click: ArrayLike) -> Change:
    """Fill the background that a gland encloses. The click is on the gland or in a hole."""
    point = strokes.points_of(click)[:1]
    leftward = glands.values_at(
        scene, scene.labels, point - np.arange(_WIDEST_HOLE)[:, None] * (0, 1)
    )
    for label in glands.distinct(leftward)[:_CANDIDATES]:
        holes = rle.holes(glands.gland_of(scene, label))
        if leftward[0] or rle.contains(holes, point)[0]:
            layers = glands.background_in(scene, holes), label
            return glands.painted(scene, [layers], "This gland has no holes.")
    raise NothingChanged(glands.NO_GLAND)


def smooth(scene: Scene, click: ArrayLike) -> Change:
    """Smooth the outline of the clicked gland. It neither vanishes nor falls apart."""
    label = int(glands.values_at(scene, scene.labels, strokes.points_of(click)[:1])[0])
    if not label:
        raise NothingChanged(glands.NO_GLAND)
    gland, done = glands.gland_of(scene, label), "This gland is as smooth as it gets."
    area, count = rle.area(gland), rle.Pieces(gland).count
    radius = int(np.clip(_SMOOTHING * area**0.5, 1, _MAX_SMOOTHING))
    while radius:
        rounded = _rounded(gland, radius, scene.box)
        gained = glands.background_in(scene, rle.without(rounded, gland))
        lost = rle.without(gland, rounded)
        result = rle.Pieces(rle.union(rle.without(gland, lost), gained))
        attached = result.meeting(gland)
        if attached.sum() <= count and rle.area(lost) < area / 4:
            gained = rle.both(gained, result.chosen(attached))
            return glands.painted(scene, [(gained, label), (lost, 0)], done)
        radius //= 2
    raise NothingChanged(done)


def _rounded(gland: Runs, radius: int, plane: Box) -> Runs:
    """A weighted vote among each pixel's neighbours, taken only in the tiles near the outline."""
    parts, extent = [rle.NONE], rle.bounds(gland).grown(radius) & plane
    for tile in Box.of(extent.shape).tiles(_TILE, _TILE):
        tile = tile.moved(extent.top, extent.left) & extent
        box = tile.grown(2 * radius) & plane
        present = rle.both(gland, rle.of_box(box))
        if rle.area(present) == box.area:
            parts.append(rle.of_box(tile))
        elif len(present):
            votes = rle.to_mask(present, box).astype(np.float32)
            for _ in range(2):  # repeating the edge keeps a gland that the image cuts against it
                votes = ndimage.uniform_filter(votes, 2 * radius + 1, mode="nearest")
            parts.append(rle.of_mask(votes[tile.within(box)] > 0.5, tile.top, tile.left))
    return rle.union(*parts)
