"""Add a gland: the model's proposal at a click, or what a stroke rings."""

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

_LEVELS = (192, 128, 80, 48, 28, 16, 8, 4, 2)
"""Object probabilities, of 255, at which outlines are tried."""
_WINDOWS = ((96, 1), (256, 2), (768, 4))
"""How far from the click a gland is sought, and on what lattice, in the model's pixels."""
_SLACK = 4
"""How far a click may miss, in the model's pixels."""
_MIN_AREA = 12
_NECK = 1.5
_WITHOUT_WALLS = 0.6
_UNSEEN = "The model sees no outline here, so draw round the gland."
_HALO = 2.5
"""Probability this close to another gland, in the model's pixels, is that gland's."""
_SIZE, _RIM = 0.1, 0.4
"""How much area counts for an outline, and its level as a share of the probability inside it."""


def add(scene: Scene, stroke: ArrayLike) -> Change:
    """A new gland, on background only: the model's proposal at a click, or what a stroke rings."""
    points = strokes.points_of(stroke)
    shape = _proposed(scene, points[0]) if strokes.is_click(points) else _ringed(points)
    gland = rle.Pieces(glands.background_in(scene, shape)).largest()
    hint = "That rings no free space. Draw round a gland that has no outline yet."
    if not len(gland):
        raise NothingChanged(hint)
    return glands.painted(scene, [(gland, glands.new_labels(scene, 1))], hint)


def _ringed(points: Points) -> Runs:
    line = rle.of_points(strokes.curved(points, closed=True))
    inside = rle.holes(line)
    return rle.union(inside, rle.both(line, rle.grown(inside)))


def _proposed(scene: Scene, click: Points) -> Runs:
    row, column = np.rint(click).clip(0, np.subtract(scene.shape, 1)).astype(int).tolist()
    spot = Box(row, column, row + 1, column + 1)
    if np.abs(click - spot[:2]).max() > _SLACK * (scene.maps.step if scene.maps else 1):
        raise NothingChanged("That is outside the image.")
    if scene.labels(spot).any():
        raise NothingChanged("There is a gland there already.")
    if scene.maps is None:
        raise NothingChanged("No model made these labels, so draw round the gland.")
    for reach, coarser in _WINDOWS:
        box = spot.grown(int(reach * scene.maps.step)) & scene.box
        core = _best_core(scene, scene.maps, box, spot, max(int(coarser * scene.maps.step), 1))
        if not len(core):
            break
        extent = rle.bounds(core).grown(1)
        if extent & scene.box == extent & box:
            return _outline(scene, scene.maps, core)
    raise NothingChanged(_UNSEEN)


def _best_core(scene: Scene, maps: ModelMaps, box: Box, spot: Box, stride: int) -> Runs:
    """Of the shapes round the click at each level, the one at whose rim the maps change fastest."""
    objects, contour, labels = (
        read(box)[::stride, ::stride] for read in (maps.object, maps.contour, scene.labels)
    )
    clear = distance.depth(labels == 0) > _HALO * maps.step / stride
    inner = objects * (1 - contour / np.float32(2 * CERTAIN))
    odds = np.log((inner + 1) / (CERTAIN + 1 - inner))
    slope = np.hypot(*(ndimage.sobel(odds, axis, mode="nearest") for axis in (0, 1)))
    walls = contour >= np.maximum(objects * 0.6, 80)
    near = spot.moved(-box.top, -box.left).coarser(stride).grown(_SLACK) & Box.of(clear.shape)
    best, best_merit = None, 0.0
    for level in _LEVELS:
        likely = clear & (objects >= level)
        # Contours part the gland from other missed ones, unless they are all that the model sees.
        for mask, trust in ((likely & ~walls, 1), (likely, _WITHOUT_WALLS)):
            if (found := _piece_at(distance.opened(mask, _NECK), near)) is not None:
                rim = found & ~ndimage.binary_erosion(found, border_value=1)
                area, length = int(found.sum()), max(int(rim.sum()), 1)
                roundness = min(3.2 * area**0.5 / length, 1)
                merit = trust * slope[rim].sum() / length * roundness * area**_SIZE
                if merit > best_merit:
                    best, best_merit = found, merit
    if best is None:
        return rle.NONE
    core = best.repeat(stride, 0).repeat(stride, 1)[: box.shape[0], : box.shape[1]]
    return rle.of_mask(core, box.top, box.left)


def _outline(scene: Scene, maps: ModelMaps, core: Runs) -> Runs:
    """Move the rim to where the probability has fallen to a share of what it is inside."""
    reach, side = (_HALO + 1) * maps.step, 4 * max(int(maps.step), 1) + 1
    box = rle.bounds(core).grown(int(reach) + side) & scene.box
    inside, objects = rle.to_mask(core, box), maps.object(box)
    level = max(_RIM * np.median(objects[inside]), _LEVELS[-1])
    mask = (distance.depth(~inside) <= reach) & (objects >= level)
    mask |= distance.depth(inside) > 2 * _HALO * maps.step
    mask = ndimage.uniform_filter(mask.astype(np.float32), side, mode="nearest") > 0.5
    outline = rle.Pieces(rle.of_mask(mask, box.top, box.left)).largest()
    if not len(outline):
        raise NothingChanged(_UNSEEN)
    return rle.union(outline, rle.holes(outline))


def _piece_at(mask: NDArray[np.bool_], near: Box) -> NDArray[np.bool_] | None:
    """The piece, with its holes filled, that has most of the pixels near the click."""
    runs = rle.of_mask(mask)
    if not len(runs):
        return None
    pieces = rle.Pieces(rle.union(runs, rle.holes(runs)))
    there, source, _ = rle.shared(pieces.runs, rle.of_box(near))
    votes = np.bincount(pieces.names[source], rle.lengths(there), pieces.count)
    votes[pieces.areas < _MIN_AREA] = 0
    if not votes.any():
        return None
    return rle.to_mask(pieces.runs[pieces.names == votes.argmax()], Box.of(mask.shape))
