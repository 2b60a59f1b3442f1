"""Add a gland: the model's proposal at a click, or what a stroke rings."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from napari_cmdnet import runs as rle
from napari_cmdnet.editing import glands, masks, pixels, strokes
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import ModelMaps, Scene
from napari_cmdnet.editing.strokes import Points
from napari_cmdnet.geometry import Box
from napari_cmdnet.runs import Runs

_LEVELS = (192, 128, 80, 48, 28, 16, 8, 4, 2)
"""Object probabilities, of 255, at which outlines are tried."""
_WINDOWS = (96, 256, 768)
"""How far from the click a gland is sought, in the model's pixels."""
_SLACK = 4
"""How far a click may miss, in the model's pixels."""
_MIN_AREA = 12
_NECK = 1.5
_LOW_LEVEL = 0.0


def add(scene: Scene, stroke: ArrayLike) -> Change:
    """A new gland, on background only: the model's proposal at a click, or what a stroke rings."""
    points = strokes.points_of(stroke)
    shape = _proposed(scene, points[0]) if strokes.is_click(points) else _ringed(points)
    gland = pixels.Pieces(glands.background_in(scene, shape)).largest()
    hint = "That rings no free space. Draw round a gland that has no outline yet."
    if not len(gland):
        raise NothingChanged(hint)
    return glands.painted(scene, [(gland, glands.new_labels(scene, 1))], hint)


def _ringed(points: Points) -> Runs:
    line = pixels.of_points(strokes.curved(points, closed=True))
    inside = pixels.holes(line)
    return pixels.union(inside, pixels.both(line, pixels.grown(inside)))


def _proposed(scene: Scene, click: Points) -> Runs:
    row, column = np.rint(click).astype(int).tolist()
    spot = Box(row, column, row + 1, column + 1)
    if not (spot & scene.box).area:
        raise NothingChanged("That is outside the image.")
    if scene.labels(spot).any():
        raise NothingChanged("There is a gland there already.")
    if scene.maps is None:
        raise NothingChanged("No model made these labels, so draw round the gland.")
    for reach in _WINDOWS:
        box = spot.grown(int(reach * scene.maps.step)) & scene.box
        outline = _best_outline(scene, scene.maps, box, spot)
        if not len(outline):
            break
        if rle.bounds(outline).grown(1) & scene.box == rle.bounds(outline).grown(1) & box:
            return outline
    raise NothingChanged("The model sees no outline here, so draw round the gland.")


def _best_outline(scene: Scene, maps: ModelMaps, box: Box, spot: Box) -> Runs:
    """Of the outlines round the click at each level, the one where probability falls fastest."""
    stride = max(int(maps.step), 1)
    objects, contour = maps.object(box), maps.contour(box)
    free = scene.labels(box) == 0
    coarse, walls = (plane[::stride, ::stride] for plane in (objects, contour))
    clear = masks.depth(free[::stride, ::stride]) > 1
    slope = np.hypot(*_gradient(np.log((coarse + 1.0) / (256.0 - coarse))))
    near = spot.moved(-box.top, -box.left).coarser(stride).grown(_SLACK) & Box.of(coarse.shape)
    best, best_merit = None, 0.0
    for level in _LEVELS:
        likely = clear & (coarse >= level)
        # Contours part the gland from other missed ones, unless they are all that the model sees.
        for mask in (likely & (walls < np.maximum(coarse * 0.75, 96)), likely):
            if (found := _piece_at(masks.opened(mask, _NECK), near)) is not None:
                rim = found & ~ndimage.binary_erosion(found, border_value=1)
                roundness = min(found.sum() ** 0.5 / max(rim.sum(), 1) * 3.2, 1)
                merit = slope[rim].sum() / max(rim.sum(), 1) * roundness * found.sum() ** 0.25
                if merit > best_merit:
                    best, best_merit = (found, level), merit
    if best is None:
        return pixels.NONE
    core = best[0].repeat(stride, 0).repeat(stride, 1)[: box.shape[0], : box.shape[1]]
    mask = core | ((masks.depth(~core) <= 3 * maps.step) & (objects >= best[1]))
    mask = ndimage.uniform_filter(mask.astype(np.float32), 4 * stride + 1, mode="nearest") > 0.5
    return rle.of_mask(mask, box.top, box.left)


def _gradient(plane: NDArray[np.floating]) -> list[NDArray[np.floating]]:
    return [ndimage.sobel(plane, axis, mode="nearest") for axis in (0, 1)]


def _piece_at(mask: NDArray[np.bool_], near: Box) -> NDArray[np.bool_] | None:
    """The piece, with its holes filled, that has most of the pixels near the click."""
    runs = rle.of_mask(mask)
    if not len(runs):
        return None
    pieces = pixels.Pieces(pixels.union(runs, pixels.holes(runs)))
    there, source, _ = pixels.shared(pieces.runs, pixels.of_box(near))
    votes = np.bincount(pieces.names[source], rle.lengths(there), pieces.count)
    votes[pieces.areas < _MIN_AREA] = 0
    if not votes.any():
        return None
    return rle.to_mask(pieces.runs[pieces.names == votes.argmax()], Box.of(mask.shape))
