"""Merge and delete: the tools that take every gland under a stroke."""

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core import rle
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing import distance, glands, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.editing.strokes import Points

_ROUNDING = 0.25
"""The radius of the disk that closes a seam, as a share of the root of the smaller piece's area."""
_MAX_RADIUS = 64
_SEAM = 256
"""How far from the stroke a seam is closed."""


def delete(scene: Scene, stroke: ArrayLike) -> Change:
    """Remove every gland under a click or a stroke."""
    under = glands.values_at(scene, scene.labels, strokes.dense(strokes.points_of(stroke)))
    layers = [(glands.gland_of(scene, label), 0) for label in glands.distinct(under)]
    return glands.painted(scene, [*layers], glands.NO_GLAND)


def merge(scene: Scene, stroke: ArrayLike) -> Change:
    """Join the glands that a stroke crosses, and close the gaps. The largest keeps its label."""
    path = strokes.dense(strokes.points_of(stroke))
    under = glands.values_at(scene, scene.labels, path)
    pieces = {label: glands.gland_of(scene, label) for label in glands.distinct(under)}
    hint = "Drag from one gland into another to merge them."
    if len(pieces) < 2:
        raise NothingChanged(hint)
    (inside,) = np.nonzero(under)
    changes = np.flatnonzero(under[inside[1:]] != under[inside[:-1]])
    crossings = {
        tuple(sorted(under[[leave, enter]].tolist())): path[leave : enter + 1]
        for leave, enter in zip(inside[changes], inside[changes + 1], strict=True)
    }
    seams = [_seam(scene, pieces[a], pieces[b], way) for (a, b), way in crossings.items()]
    whole = rle.union(*pieces.values())
    old_holes = rle.union(*map(rle.holes, pieces.values()))
    enclosed = rle.without(rle.holes(rle.union(whole, *seams)), old_holes)
    gaps = glands.background_in(scene, rle.union(enclosed, *seams))
    merged = rle.Pieces(rle.union(whole, gaps))
    label = max(pieces, key=lambda label: rle.area(pieces[label]))
    return glands.painted(scene, [(merged.chosen(merged.meeting(whole)), label)], hint)


def _seam(scene: Scene, first: Runs, second: Runs, crossing: Points) -> Runs:
    """What lies between two pieces, which the stroke leaves and enters at the crossing's ends."""
    line = rle.of_points(crossing)
    bridge = rle.grown(line)
    size = min(rle.area(first), rle.area(second)) ** 0.5
    gap = strokes.travelled(crossing)[-1]
    if gap > _SEAM:
        return bridge
    radius = int(min(_ROUNDING * size + gap, _MAX_RADIUS)) + 1
    near = rle.bounds(first).grown(2 * radius) & rle.bounds(second).grown(2 * radius)
    box = near.grown(radius) & rle.bounds(line).grown(_SEAM) & scene.box
    if not box.area:
        return bridge
    both = rle.mask_of(rle.union(first, second), box)
    fills = rle.Pieces(rle.of_mask(distance.closed(both, radius) & ~both, box.top, box.left))
    seam = fills.chosen(fills.meeting(rle.beside(first)) & fills.meeting(rle.beside(second)))
    joined = rle.Pieces(rle.union(first, second, seam))
    is_joined = (joined.meeting(first) & joined.meeting(second)).any()
    return seam if is_joined else rle.union(seam, bridge)
