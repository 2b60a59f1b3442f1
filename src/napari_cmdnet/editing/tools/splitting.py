"""Split a gland along a stroke, or between clicks.

Both tools first find a core of each part, and then share out the rest of the gland among the cores.
"""

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import START, Runs
from napari_cmdnet.editing import glands, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Labels, Scene
from napari_cmdnet.editing.strokes import Points
from napari_cmdnet.editing.tools.random_walker import partition
from napari_cmdnet.inference.watershed import flood
from napari_cmdnet.labels.result import CERTAIN

_REACH_SHARE = 0.06
"""How far the cut may stray from the stroke, as a share of the root of the gland's area."""
_MAX_REACH = 40

# Costs per pixel of the cut, beside the 1 for going where the model sees no contour at all.
_STRAYING_COST = 1.0
_BENDING_COST = 0.2
_CUTTING_COST = 0.1

_SLIVER_SHARE = 0.01
"""A part below this share of the gland, and below the reach squared, is an accident."""

# A split by clicks is solved at a stride that leaves at most these areas of the gland and its box.
_COARSE_PIXELS = 4_000
_COARSE_BOX_PIXELS = 40_000

_CLICK_NEARER = "Click nearer the middle of each part."
_DRAW_ACROSS = "Draw right across a gland, from one side to the other."


def split(scene: Scene, stroke: ArrayLike) -> Change:
    """Cut the gland that a rough stroke crosses. The largest part keeps the label."""
    points = strokes.checked_points(stroke)
    if strokes.is_click(points):
        raise NothingChanged("Draw across the gland, or click once in each part.")
    path = strokes.resample_line(points)
    under = glands.values_at(scene, scene.labels, path)
    if not under.any():
        raise NothingChanged(_DRAW_ACROSS)

    gland = glands.read_gland(scene, _most_crossed(under))
    reach = int(np.clip(_REACH_SHARE * rle.area(gland) ** 0.5, 2, _MAX_REACH))
    as_drawn = _extend_across(path, gland, reach)
    snapped = _snap_to_contour(scene, as_drawn, gland, reach)
    for cut in (snapped, as_drawn):
        parts = _cut_apart(gland, rle.from_points(strokes.resample_line(cut)), reach)
        if parts:
            return _label_parts(scene, parts)
    raise NothingChanged(_DRAW_ACROSS)


def split_between(scene: Scene, clicks: ArrayLike) -> Change:
    """Cut a gland so that each of two or more clicks in it lies in a part of its own."""
    points = np.unique(np.rint(strokes.checked_points(clicks)), axis=0)
    under = glands.values_at(scene, scene.labels, points)
    if len(points) < 2 or not under.all() or len(glands.unique_labels(under)) > 1:
        raise NothingChanged("Click once in each part of the same gland.")
    gland = glands.read_gland(scene, int(under[0]))
    box = rle.bbox(gland).expanded(1) & scene.box
    if box.area > glands.MAX_WINDOW:
        raise InputError("This gland is too large to split by clicks. Draw across it instead.")
    contour = scene.maps.contour(box) if scene.maps else np.zeros(box.shape, np.uint8)
    cores = _cores_of_clicks(gland, box, contour, points)
    if not all(len(core) for core in cores):
        raise NothingChanged(_CLICK_NEARER)
    return _label_parts(scene, _grow_cores(gland, cores, (box, contour)))


def _most_crossed(under: Labels) -> int:
    """Return the label that a stroke is meant for, given the label under each of its points."""

    def weighted_length(label: int) -> float:
        # A stroke that ends in one gland after crossing another has merely overshot.
        holds_one_end = (under[0] == label) != (under[-1] == label)
        return np.count_nonzero(under == label) * (0.3 if holds_one_end else 1)

    return max(glands.unique_labels(under), key=weighted_length)


def _extend_across(path: Points, gland: Runs, reach: int) -> Points:
    """Trim a path to the gland, and extend each end that stops short to beyond the outline."""
    (inside,) = np.nonzero(rle.contains(gland, path))
    path = path[max(inside[0] - reach, 0) : inside[-1] + reach + 1]
    length = strokes.arc_lengths(path)[-1]
    distances = np.arange(0, length + 2 * reach, strokes.SPACING)[:, None]
    for _ in range(2):  # each pass extends the last end, and reverses the path
        heading = path[-1] - path[max(len(path) - 4 * reach, 0)]
        heading /= max(np.hypot(*heading), 1e-6)
        onward = path[-1] + distances * heading
        (exits,) = np.nonzero(~rle.contains(gland, onward))
        stop = exits[0] + reach if len(exits) else 0
        path = np.concatenate((path, onward[1:stop]))[::-1]
    return path


def _snap_to_contour(scene: Scene, path: Points, gland: Runs, reach: int) -> Points:
    """Find the cheapest path near this one: along contours, or without maps through the waist."""
    spine = ndimage.gaussian_filter1d(
        strokes.resample_line(path, 1), reach / 2, axis=0, mode="nearest"
    )
    spine = strokes.resample_line(np.concatenate((path[:1], spine, path[-1:])), 1)
    if len(spine) < 2:
        return path

    # A band of candidate points, with a row across the stroke at each point of its spine.
    normals = np.gradient(spine, axis=0)[:, ::-1] * (1, -1)
    normals /= np.hypot(*normals.T)[:, None].clip(1e-6)
    shifts = np.arange(-reach, reach + 1)
    band = spine[:, None] + normals[:, None] * shifts[:, None]

    inside = rle.contains(gland, band)
    cost = np.ones(inside.shape)
    if scene.maps:
        contour = glands.values_at(scene, scene.maps.contour, band) / CERTAIN
        cost -= np.sqrt(contour)  # in a false merge, a faint contour is all there is
    cost = (cost + _CUTTING_COST) * inside + _STRAYING_COST * (shifts / reach) ** 2
    cost[[0, -1]] += inside[[0, -1]] * len(spine)  # a cut that ends inside parts nothing
    return band[np.arange(len(spine)), _cheapest_path(cost, _BENDING_COST)]


@njit(nogil=True, cache=True)
def _cheapest_path(cost: NDArray[np.float64], bending: float) -> NDArray[np.int64]:
    """Choose one column in each row, at most two from the last, by dynamic programming."""
    rows, columns = cost.shape
    total = cost.copy()
    came_from = np.zeros((rows, columns), np.int64)
    for row in range(1, rows):
        for column in range(columns):
            best = np.inf
            for other in range(max(column - 2, 0), min(column + 3, columns)):
                extra_length = (1 + (other - column) ** 2) ** 0.5 - 1
                price = total[row - 1, other] + extra_length * (cost[row, column] + bending)
                if price < best:
                    best = price
                    came_from[row, column] = other
            total[row, column] += best
    path = np.full(rows, total[-1].argmin())
    for row in range(rows - 1, 0, -1):
        path[row - 1] = came_from[row, path[row]]
    return path


def _cut_apart(gland: Runs, cut: Runs, reach: int) -> list[Runs]:
    """Return the parts that a cut leaves, or an empty list if it parts nothing.

    The cut's own pixels and any slivers are shared out among the parts.
    """
    old_pieces = rle.Components(gland)
    is_crossed = old_pieces.overlapping(cut)
    crossed = old_pieces.select(is_crossed)
    pieces = rle.Components(rle.subtract(crossed, cut))
    min_area = max(min(_SLIVER_SHARE * rle.area(crossed), reach**2), 2)
    is_large = pieces.areas >= min_area
    if is_large.sum() <= is_crossed.sum():
        return []
    cores = [pieces.runs[pieces.labels == number] for number in np.flatnonzero(is_large)]
    return _grow_cores(crossed, cores)


def _cores_of_clicks(
    gland: Runs, box: Box, contour: NDArray[np.uint8], clicks: Points
) -> list[Runs]:
    """Return what clearly belongs to each click, found on a coarse grid for speed."""
    excess = max(rle.area(gland) / _COARSE_PIXELS, box.area / _COARSE_BOX_PIXELS)
    stride = int(excess**0.5) + 1
    seeds = ((clicks - (box.top, box.left)) // stride).astype(np.int64)
    if len(np.unique(seeds, axis=0)) < len(seeds):
        raise NothingChanged(_CLICK_NEARER)
    inside = rle.to_mask(gland, box)[::stride, ::stride].copy()
    inside[tuple(seeds.T)] = True
    walls = ndimage.maximum_filter(contour, stride)[::stride, ::stride]  # so that none is skipped
    owners = partition(inside, walls / CERTAIN, seeds)

    cores = []
    for owner, seed in enumerate(seeds, 1):
        others = (owners != 0) & (owners != owner)
        if stride > 1:  # the border between the parts is left to the full resolution
            others = ndimage.maximum_filter(others, 3)
        core = (owners == owner) & ~others
        core[tuple(seed)] = True
        runs = rle.from_mask(core.repeat(stride, 0).repeat(stride, 1), box.top, box.left)
        cores.append(rle.Components(rle.intersect(runs, gland)).largest())
    return cores


def _grow_cores(
    gland: Runs, cores: list[Runs], contour: tuple[Box, NDArray[np.uint8]] | None = None
) -> list[Runs]:
    """Share out the rest of a gland among its cores, by a watershed.

    Args:
        gland: All the pixels to share out.
        cores: What each part has so far.
        contour: A box that holds the gland, and the contour map in it, on which the parts meet.
    """
    unassigned = rle.subtract(gland, np.concatenate(cores))
    zone = rle.intersect(
        gland, rle.dilate_square(unassigned)
    )  # with the rims of the cores, as seeds
    run_offsets = rle.offsets(zone)
    if contour:
        box, values = contour
        height = rle.take(values.flatten(), rle.positions(zone, box), rle.lengths(zone))
    else:
        height = np.zeros(run_offsets[-1], np.uint8)

    owners = np.zeros(run_offsets[-1], np.int32)
    for owner, core in enumerate(cores, 1):
        seeds, _, zone_run = rle.intersect_indexed(core, zone)
        begins = run_offsets[zone_run] + seeds[:, START] - zone[zone_run, START]
        rle.fill(owners, begins, rle.lengths(seeds), np.full(len(seeds), owner, np.int32))
    flood(zone, run_offsets, height, owners)

    flooded, begins = rle.split(zone, owners)
    run_owners = owners[begins]
    return [rle.union(core, flooded[run_owners == owner]) for owner, core in enumerate(cores, 1)]


def _label_parts(scene: Scene, parts: list[Runs]) -> Change:
    """Give each part but the largest a new label."""
    smaller = sorted(parts, key=rle.area, reverse=True)[1:]
    labels = glands.new_labels(scene, len(smaller))
    return glands.make_change(scene, list(zip(smaller, labels, strict=True)), _DRAW_ACROSS)
