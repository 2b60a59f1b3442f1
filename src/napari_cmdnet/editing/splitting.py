"""Split a gland along a stroke, or between clicks."""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from napari_cmdnet import runs as rle
from napari_cmdnet.editing import glands, masks, pixels, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.editing.strokes import Points
from napari_cmdnet.errors import InputError
from napari_cmdnet.inference.watershed import flood
from napari_cmdnet.runs import Runs
from napari_cmdnet.storage.result import CERTAIN

_REACH = 0.12
"""How far the cut may stray from the stroke, as a share of the root of the gland's area."""
_MAX_REACH = 40
_STRAYING, _BENDING, _CUTTING = 0.3, 0.1, 0.1
"""Costs per pixel of the cut, beside the 1 for going where the model sees no contour at all."""
_SLIVER = 0.01
"""A part below this share of the gland, and below the reach squared, is an accident."""
_CROSS = "Draw right across a gland, from one side to the other."


def split(scene: Scene, stroke: ArrayLike) -> Change:
    """Cut the gland that a rough stroke crosses. The largest part keeps the label."""
    points = strokes.points_of(stroke)
    if strokes.is_click(points):
        raise NothingChanged("Draw across the gland, or click once in each part.")
    path = strokes.dense(points)
    under = glands.values_at(scene, scene.labels, path)

    def claim(label: int) -> float:
        """A stroke that ends in one gland after crossing another has merely overshot."""
        overshot = (under[0] == label) != (under[-1] == label)
        return np.count_nonzero(under == label) * (0.3 if overshot else 1)

    for label in sorted(glands.distinct(under), key=claim, reverse=True)[:1]:
        gland = glands.gland_of(scene, label)
        reach = int(np.clip(_REACH * pixels.area(gland) ** 0.5, 2, _MAX_REACH))
        across = _right_across(path, gland, reach)
        for cut in (_guided(scene, across, gland, reach), across):
            if parts := _parts(gland, pixels.of_points(strokes.dense(cut)), reach):
                return _relabelled(scene, parts)
    raise NothingChanged(_CROSS)


def _right_across(path: Points, gland: Runs, reach: int) -> Points:
    """The part of the path that matters, drawn on to the outline where it stops short."""
    (inside,) = np.nonzero(pixels.contains(gland, path))
    path = path[max(inside[0] - reach, 0) : inside[-1] + reach + 1]
    length = strokes.travelled(path)[-1]
    for _ in range(2):
        heading = path[-1] - path[max(len(path) - 4 * reach, 0)]
        heading /= max(np.hypot(*heading), 1e-6)
        onward = path[-1] + np.arange(0, length + 2 * reach, 0.7)[:, None] * heading
        (out,) = np.nonzero(~pixels.contains(gland, onward))
        path = np.concatenate((path, onward[1 : out[0] + reach if len(out) else 0]))[::-1]
    return path


def _guided(scene: Scene, path: Points, gland: Runs, reach: int) -> Points:
    """The cheapest path near this one: along contours, or without maps through the waist."""
    spine = ndimage.gaussian_filter1d(strokes.dense(path, 1), reach / 2, axis=0, mode="nearest")
    spine = strokes.dense(np.concatenate((path[:1], spine, path[-1:])), 1)
    if len(spine) < 2:
        return path
    normals = np.gradient(spine, axis=0)[:, ::-1] * (1, -1)
    normals /= np.hypot(*normals.T)[:, None].clip(1e-6)
    offsets = np.arange(-reach, reach + 1)
    lattice = spine[:, None] + normals[:, None] * offsets[:, None]
    inside = pixels.contains(gland, lattice)
    cost = np.ones(inside.shape)
    if scene.maps:
        contour = glands.values_at(scene, scene.maps.contour, lattice) / CERTAIN
        cost -= np.sqrt(contour)  # in a false merge, a faint contour is all there is
    cost = (cost + _CUTTING) * inside + _STRAYING * (offsets / reach) ** 2
    cost[[0, -1]] += inside[[0, -1]] * len(spine)
    return lattice[np.arange(len(spine)), _cheapest(cost, _BENDING)]


@njit(nogil=True, cache=True)
def _cheapest(cost: NDArray[np.float64], bending: float) -> NDArray[np.int64]:
    """One column for each row, each at most two from the last."""
    rows, columns = cost.shape
    total, came_from = cost.copy(), np.zeros((rows, columns), np.int64)
    for row in range(1, rows):
        for column in range(columns):
            best = np.inf
            for other in range(max(column - 2, 0), min(column + 3, columns)):
                longer = (1 + (other - column) ** 2) ** 0.5 - 1
                price = total[row - 1, other] + longer * (cost[row, column] + bending)
                if price < best:
                    best, came_from[row, column] = price, other
            total[row, column] += best
    path = np.full(rows, total[-1].argmin())
    for row in range(rows - 1, 0, -1):
        path[row - 1] = came_from[row, path[row]]
    return path


def _parts(gland: Runs, cut: Runs, reach: int) -> list[Runs]:
    """What the cut parts, with its own pixels and any slivers shared out. Empty if nothing."""
    whole = pixels.Pieces(gland)
    crossed = whole.meeting(cut)
    gland = whole.chosen(crossed)
    pieces = pixels.Pieces(pixels.without(gland, cut))
    large = pieces.areas >= max(min(_SLIVER * pixels.area(gland), reach**2), 2)
    if large.sum() <= crossed.sum():
        return []
    sure = pieces.chosen(large)
    zone = pixels.both(gland, pixels.grown(pixels.without(gland, sure)))
    seeds, source, _ = pixels.shared(sure, zone)
    names = pieces.names[large[pieces.names]]
    grown, owners = _flooded(zone, seeds, names[source] + 1, np.zeros(pixels.area(zone), np.uint8))
    return [
        pixels.union(sure[names == name], grown[owners == name + 1])
        for name in np.flatnonzero(large)
    ]


def _flooded(
    runs: Runs, seeds: Runs, names: NDArray[np.integer], height: NDArray[np.uint8]
) -> tuple[Runs, NDArray[np.int32]]:
    """Grow seeds, which lie within `runs`, over the packed heights."""
    offsets, labels = rle.offsets(runs), np.zeros(len(height), np.int32)
    pieces, seed, run = pixels.shared(seeds, runs)
    begins = offsets[run] + pieces[:, rle.START] - runs[run, rle.START]
    rle.fill(labels, begins, rle.lengths(pieces), names[seed].astype(np.int32))
    flood(runs, offsets, height, labels)
    pieces, begins = rle.split(runs, labels)
    return pieces, labels[begins]


def _relabelled(scene: Scene, parts: list[Runs]) -> Change:
    smaller = sorted(parts, key=pixels.area, reverse=True)[1:]
    labels = glands.new_labels(scene, len(smaller))
    return glands.painted(scene, list(zip(smaller, labels, strict=True)), _CROSS)


def split_between(scene: Scene, clicks: ArrayLike) -> Change:
    """Cut a gland so that each of two or more clicks in it lies in a part of its own."""
    points = np.unique(np.rint(strokes.points_of(clicks)), axis=0)
    under = glands.values_at(scene, scene.labels, points)
    if len(points) < 2 or not under.all() or len(glands.distinct(under)) > 1:
        raise NothingChanged("Click once in each part of the same gland.")
    gland = glands.gland_of(scene, int(under[0]))
    if rle.bounds(gland).area > glands.MAX_WINDOW:
        raise InputError("This gland is too large to split by clicks. Draw across it instead.")
    rows, columns = points.astype(np.int32).T
    seeds = np.stack((rows, columns, columns + 1), 1)
    runs, owners = _flooded(gland, seeds, np.arange(len(seeds)) + 1, _ridges(scene, gland, points))
    return _relabelled(scene, [runs[owners == index + 1] for index in range(len(seeds))])


def _ridges(scene: Scene, gland: Runs, clicks: Points) -> NDArray[np.uint8]:
    """Packed heights that are greatest on contours, in waists, and midway between the clicks."""
    box = rle.bounds(gland).grown(1) & scene.box
    inside = rle.to_mask(gland, box)
    where = rle.positions(gland, box), rle.lengths(gland)
    contour = scene.maps.contour(box) if scene.maps else np.zeros(box.shape, np.uint8)
    # Depth below faint contours too, since that bridges the breaks in them.
    depth = masks.depth(inside & (contour < 0.15 * CERTAIN))[inside].clip(max=max(box.shape))
    unclicked = np.ones(box.shape, bool)
    unclicked[tuple((clicks - box[:2]).astype(int).T)] = False
    away = masks.depth(unclicked)[inside]
    height = 120 * (1 - np.sqrt(depth / max(depth.max(), 1))) + 70 * away / max(away.max(), 1)
    return (height + rle.take(contour.ravel(), *where) // 4).astype(np.uint8)
