"""Merge and delete: the tools that take every gland under a stroke."""

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core import rle
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import distance, glands, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Labels, Scene
from napari_cmdnet.editing.strokes import Points

_RADIUS_SHARE = 0.25
"""The radius of the disk that closes a seam, as a share of the root of the smaller gland's area."""
_MAX_RADIUS = 64
_SEAM_REACH = 256
"""How many pixels from the stroke a seam is closed."""
_HINT = "Drag from one gland into another to merge them."


def delete(scene: Scene, stroke: ArrayLike) -> Change:
    """Remove every gland under a click or a stroke."""
    path = strokes.resample_line(strokes.checked_points(stroke))
    under = glands.values_at(scene, scene.labels, path)
    erased = [(glands.read_gland(scene, label), 0) for label in glands.unique_labels(under)]
    return glands.make_change(scene, erased, glands.NO_GLAND)


def merge(scene: Scene, stroke: ArrayLike) -> Change:
    """Join the glands that a stroke crosses, and close the gaps. The largest keeps its label."""
    path = strokes.resample_line(strokes.checked_points(stroke))
    under = glands.values_at(scene, scene.labels, path)
    crossed = {label: glands.read_gland(scene, label) for label in glands.unique_labels(under)}
    if len(crossed) < 2:
        raise NothingChanged(_HINT)
    seams = [
        _seam(scene, crossed[first], crossed[second], crossing)
        for (first, second), crossing in _crossings(path, under).items()
    ]

    # A lumen that the glands enclose only together is filled. Holes that they had before stay.
    all_glands = rle.union(*crossed.values())
    old_holes = rle.union(*map(rle.holes, crossed.values()))
    new_holes = rle.subtract(rle.holes(rle.union(all_glands, *seams)), old_holes)
    gaps = glands.background_in(scene, rle.union(new_holes, *seams))

    # A third gland may cut a part of a gap off, and that part is left out.
    pieces = rle.Components(rle.union(all_glands, gaps))
    merged = pieces.select(pieces.overlapping(all_glands))
    largest = max(crossed, key=lambda label: rle.area(crossed[label]))
    return glands.make_change(scene, [(merged, largest)], _HINT)


def _crossings(path: Points, under: Labels) -> dict[tuple[int, int], Points]:
    """Find the last stretch of a path that leads from one gland to another, for each such pair."""
    (on_gland,) = np.nonzero(under)
    switches = np.flatnonzero(under[on_gland[1:]] != under[on_gland[:-1]])
    crossings = {}
    for leave, enter in zip(on_gland[switches], on_gland[switches + 1], strict=True):
        lower, higher = sorted(under[[leave, enter]].tolist())
        crossings[lower, higher] = path[leave : enter + 1]
    return crossings


def _seam(scene: Scene, first: Runs, second: Runs, crossing: Points) -> Runs:
    """Return the pixels that join two glands, which lie at the two ends of `crossing`.

    That is the gap that a morphological closing fills or, failing that, a bridge along the stroke.
    """
    line = rle.from_points(crossing)
    bridge = rle.dilate_square(line)
    gap = strokes.arc_lengths(crossing)[-1]
    if gap > _SEAM_REACH:
        return bridge
    size = min(rle.area(first), rle.area(second)) ** 0.5
    radius = int(min(_RADIUS_SHARE * size + gap, _MAX_RADIUS)) + 1
    near_both = rle.bbox(first).expanded(2 * radius) & rle.bbox(second).expanded(2 * radius)
    box = near_both.expanded(radius) & rle.bbox(line).expanded(_SEAM_REACH) & scene.box
    if not box.area:
        return bridge

    mask = rle.to_mask(rle.union(first, second), box)
    filled = distance.binary_closing(mask, radius) & ~mask
    fills = rle.Components(rle.from_mask(filled, box.top, box.left))
    touches_both = fills.overlapping(rle.dilate_disk(first)) & fills.overlapping(
        rle.dilate_disk(second)
    )
    seam = fills.select(touches_both)

    result = rle.Components(rle.union(first, second, seam))
    is_joined = (result.overlapping(first) & result.overlapping(second)).any()
    return seam if is_joined else rle.union(seam, bridge)
