"""Split a gland along a stroke, or between clicks.

A watershed would leak, since the contour between two merged glands is broken. Giving each pixel to
its nearest seed would move the cut with the clicks, often onto the edge of a lumen.
"""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import spsolve
from skimage.morphology import reconstruction

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import glands, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.editing.strokes import Points
from napari_cmdnet.inference.watershed import flood
from napari_cmdnet.labels.result import CERTAIN

Mask = NDArray[np.bool_]
_FAINT = 0.02
"""A contour of this probability halves the cost of cutting there."""
_SEED_WEIGHT = 1e3

_REACH = 0.06
"""How far the cut may stray from the stroke, as a share of the root of the gland's area."""
_MAX_REACH = 40
_STRAYING, _BENDING, _CUTTING = 1.0, 0.2, 0.1
"""Costs per pixel of the cut, beside the 1 for going where the model sees no contour at all."""
_SLIVER = 0.01
"""A part below this share of the gland, and below the reach squared, is an accident."""
_COARSE_PIXELS, _COARSE_BOX_PIXELS = 4_000, 40_000
_NEARER = "Click nearer the middle of each part."
_CROSS = "Draw right across a gland, from one side to the other."


def partition(
    mask: Mask, contour: NDArray[np.float64], seeds: NDArray[np.int64]
) -> NDArray[np.int32]:
    """Number each pixel by its seed, from 1. Pieces of the mask that hold no seed stay 0.

    Args:
        contour: The probability of a contour at each pixel.
        seeds: Different (row, column) points of the mask.
    """
    strength = _FAINT / (_FAINT + _joined_to_outline(contour, mask))
    rim = mask & ~ndimage.binary_erosion(mask)
    owners = np.zeros(mask.shape, np.int32)
    rest = _holding(mask, seeds)
    for index in range(len(seeds) - 1):
        part = _first_part(rest, strength, rim, seeds[index:])
        owners[part] = index + 1
        rest = _holding(rest & ~part, seeds[index + 1 :])
    owners[rest] = len(seeds)
    return owners


def _joined_to_outline(contour: NDArray[np.float64], mask: Mask) -> NDArray[np.float64]:
    """Keep the ridges that reach the outline. A wall between glands does; a lumen's does not."""
    outside = np.pad(~mask, 1, constant_values=True)
    ridges = np.where(outside, 1.0, np.pad(contour, 1))
    joined: NDArray[np.float64] = reconstruction(outside.astype(float), ridges)
    return joined[1:-1, 1:-1]


def _holding(mask: Mask, seeds: NDArray[np.int64]) -> Mask:
    """Return the connected pieces of a mask that hold a seed."""
    pieces, _ = ndimage.label(mask)
    return mask & np.isin(pieces, pieces[tuple(seeds.T)])


def _first_part(
    mask: Mask, strength: NDArray[np.float64], rim: Mask, seeds: NDArray[np.int64]
) -> Mask:
    """Cut the first seed's part off from the others."""
    count = int(np.count_nonzero(mask))
    nodes = np.full(mask.shape, -1)
    nodes[mask] = np.arange(count)
    edges = _neighbours(nodes)
    weights = strength[mask][edges].min(0)
    seed_nodes = nodes[tuple(seeds.T)]
    chances = _walk(count, edges, weights, seed_nodes)
    chances[seed_nodes] = 2  # rounding must not put a seed on the wrong side of any cut
    chances[seed_nodes[0]] = -1
    order = np.argsort(chances, kind="stable")
    ranks = np.argsort(order)

    # Cut number n parts the first n + 1 nodes of that order from the rest.
    opened = np.bincount(ranks[edges].min(0), weights, count)
    closed = np.bincount(ranks[edges].max(0), weights, count)
    costs = np.cumsum(opened - closed).clip(min=1e-9)
    # A gland has both area and a share of the outer outline. A lumen alone has no such share.
    areas = np.arange(1.0, count + 1)
    rims = np.cumsum(rim[mask][order])
    balance = areas * (count - areas) * rims * (rims[-1] - rims) + 1e-9
    best = np.argmin((costs / balance)[: count - len(seeds) + 1])

    part = np.zeros(mask.shape, bool)
    part[mask] = ranks <= best
    return part


def _neighbours(nodes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the pairs of nodes that share a side, with shape (2, pairs)."""
    down = np.stack((nodes[:-1].ravel(), nodes[1:].ravel()))
    across = np.stack((nodes[:, :-1].ravel(), nodes[:, 1:].ravel()))
    pairs = np.concatenate((down, across), 1)
    return pairs[:, (pairs >= 0).all(0)]


def _walk(
    count: int, edges: NDArray[np.int64], weights: NDArray[np.float64], seeds: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return each node's chance that a random walk meets another seed before the first."""
    graph = sparse.coo_array((weights, tuple(edges)), (count, count))
    held, chances = np.zeros(count), np.zeros(count)
    held[seeds] = _SEED_WEIGHT
    chances[seeds[1:]] = 1
    system = laplacian(graph + graph.T) + sparse.diags_array(held)
    solution: NDArray[np.float64] = spsolve(system.tocsc(), held * chances)
    return solution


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

    if under.any():
        gland = glands.gland_of(scene, max(glands.distinct(under), key=claim))
        reach = int(np.clip(_REACH * rle.area(gland) ** 0.5, 2, _MAX_REACH))
        across = _right_across(path, gland, reach)
        for cut in (_guided(scene, across, gland, reach), across):
            if parts := _parts(gland, rle.of_points(strokes.dense(cut)), reach):
                return _relabelled(scene, parts)
    raise NothingChanged(_CROSS)


def _right_across(path: Points, gland: Runs, reach: int) -> Points:
    """The part of the path that matters, drawn on to the outline where it stops short."""
    (inside,) = np.nonzero(rle.contains(gland, path))
    path = path[max(inside[0] - reach, 0) : inside[-1] + reach + 1]
    length = strokes.travelled(path)[-1]
    for _ in range(2):
        heading = path[-1] - path[max(len(path) - 4 * reach, 0)]
        heading /= max(np.hypot(*heading), 1e-6)
        onward = path[-1] + np.arange(0, length + 2 * reach, 0.7)[:, None] * heading
        (out,) = np.nonzero(~rle.contains(gland, onward))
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
    inside = rle.contains(gland, lattice)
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
    whole = rle.Pieces(gland)
    crossed = whole.meeting(cut)
    gland = whole.chosen(crossed)
    pieces = rle.Pieces(rle.without(gland, cut))
    large = pieces.areas >= max(min(_SLIVER * rle.area(gland), reach**2), 2)
    if large.sum() <= crossed.sum():
        return []
    return _grown_over(gland, [pieces.runs[pieces.names == n] for n in np.flatnonzero(large)])


def _grown_over(
    gland: Runs, cores: list[Runs], contour: tuple[Box, NDArray[np.uint8]] | None = None
) -> list[Runs]:
    """Share out the rest of a gland among its cores, which meet on the contour if there is one."""
    zone = rle.both(gland, rle.grown(rle.without(gland, np.concatenate(cores))))
    offsets = rle.offsets(zone)
    owners, height = np.zeros(offsets[-1], np.int32), np.zeros(offsets[-1], np.uint8)
    if contour:
        height = rle.take(contour[1].flatten(), rle.positions(zone, contour[0]), rle.lengths(zone))
    for owner, core in enumerate(cores, 1):
        seeds, _, run = rle.shared(core, zone)
        begins = offsets[run] + seeds[:, rle.START] - zone[run, rle.START]
        rle.fill(owners, begins, rle.lengths(seeds), np.full(len(seeds), owner, np.int32))
    flood(zone, offsets, height, owners)
    grown, begins = rle.split(zone, owners)
    return [rle.union(core, grown[owners[begins] == n]) for n, core in enumerate(cores, 1)]


def _relabelled(scene: Scene, parts: list[Runs]) -> Change:
    smaller = sorted(parts, key=rle.area, reverse=True)[1:]
    labels = glands.new_labels(scene, len(smaller))
    return glands.painted(scene, list(zip(smaller, labels, strict=True)), _CROSS)


def split_between(scene: Scene, clicks: ArrayLike) -> Change:
    """Cut a gland so that each of two or more clicks in it lies in a part of its own."""
    points = np.unique(np.rint(strokes.points_of(clicks)), axis=0)
    under = glands.values_at(scene, scene.labels, points)
    if len(points) < 2 or not under.all() or len(glands.distinct(under)) > 1:
        raise NothingChanged("Click once in each part of the same gland.")
    gland = glands.gland_of(scene, int(under[0]))
    box = rle.bounds(gland).grown(1) & scene.box
    if box.area > glands.MAX_WINDOW:
        raise InputError("This gland is too large to split by clicks. Draw across it instead.")
    contour = scene.maps.contour(box) if scene.maps else np.zeros(box.shape, np.uint8)
    cores = _cores(gland, box, contour, points)
    if not all(map(len, cores)):
        raise NothingChanged(_NEARER)
    return _relabelled(scene, _grown_over(gland, cores, (box, contour)))


def _cores(gland: Runs, box: Box, contour: NDArray[np.uint8], clicks: Points) -> list[Runs]:
    """Return what clearly belongs to each click, found on a coarse grid for speed."""
    excess = max(rle.area(gland) / _COARSE_PIXELS, box.area / _COARSE_BOX_PIXELS)
    stride = int(excess**0.5) + 1
    seeds = ((clicks - box[:2]) // stride).astype(np.int64)
    if len(np.unique(seeds, axis=0)) < len(seeds):
        raise NothingChanged(_NEARER)
    inside = rle.to_mask(gland, box)[::stride, ::stride].copy()
    inside[tuple(seeds.T)] = True
    walls = ndimage.maximum_filter(contour, stride)[::stride, ::stride]  # so that none is skipped
    owners = partition(inside, walls / CERTAIN, seeds)
    cores = []
    for owner in range(1, len(seeds) + 1):
        others = (owners != 0) & (owners != owner)
        core = (owners == owner) & ~(ndimage.maximum_filter(others, 3) if stride > 1 else others)
        core[tuple(seeds[owner - 1])] = True
        runs = rle.of_mask(core.repeat(stride, 0).repeat(stride, 1), box.top, box.left)
        cores.append(rle.Pieces(rle.both(runs, gland)).largest())
    return cores
