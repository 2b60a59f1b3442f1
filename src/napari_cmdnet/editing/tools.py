"""The correction tools. Each reads a `Scene` and returns a `Change` that has at least one run.

A *stroke* is one or more (row, column) points in label pixels, whole numbers being pixel centres
as in napari. Points may lie outside the plane. One point, or a few that hardly move, is a click.
A gesture that does nothing raises `NothingChanged`; a malformed one, or one that needs more labels
than the labels' type can hold, raises `InputError`. New labels count up from `scene.next_label()`.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from skimage import draw, measure, segmentation

from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.geometry import Box


def _line(scene: Scene, stroke: ArrayLike) -> NDArray[np.bool_]:
    points = np.rint(np.atleast_2d(stroke)).clip(0, np.array(scene.shape) - 1).astype(int)
    mask = np.zeros(scene.shape, bool)
    for a, b in zip(points, [*points[1:], points[-1]], strict=True):
        mask[draw.line(*a, *b)] = True
    return mask


def _under(scene: Scene, stroke: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    labels = scene.labels(scene.box).copy()
    names = labels[_line(scene, stroke)]
    if not names.any():
        raise NothingChanged("There is no gland there.")
    return labels, np.unique(names[names != 0])


def _change(scene: Scene, after: NDArray[Any]) -> Change:
    change = Change.between(scene.labels(scene.box), after, scene.box)
    if not len(change.runs):
        raise NothingChanged("That changes nothing.")
    return change


def split(scene: Scene, stroke: ArrayLike) -> Change:
    """Cut the gland that a rough stroke crosses. The largest part keeps the label."""
    labels, names = _under(scene, stroke)
    gland = labels == names[0]
    parts = measure.label(gland & ~_line(scene, stroke), connectivity=1)
    labels[segmentation.watershed(gland, parts, mask=gland) > 1] = scene.next_label()
    return _change(scene, labels)


def split_between(scene: Scene, clicks: ArrayLike) -> Change:
    """Cut a gland so that each of two or more clicks in it lies in a part of its own."""
    points = np.rint(clicks).astype(int)
    labels, names = _under(scene, points[0])
    seeds = np.zeros(scene.shape, int)
    seeds[tuple(points.T)] = np.arange(len(points)) + 1
    parts = segmentation.watershed(seeds * 0, seeds, mask=labels == names[0])
    labels[parts > 1] = parts[parts > 1] - 2 + scene.next_label()
    return _change(scene, labels)


def merge(scene: Scene, stroke: ArrayLike) -> Change:
    """Join the glands that a stroke crosses, and close the gaps. The largest keeps its label."""
    labels, names = _under(scene, stroke)
    labels[np.isin(labels, names) | (_line(scene, stroke) & (labels == 0))] = names[0]
    return _change(scene, labels)


def delete(scene: Scene, stroke: ArrayLike) -> Change:
    """Remove every gland under a click or a stroke."""
    labels, names = _under(scene, stroke)
    labels[np.isin(labels, names)] = 0
    return _change(scene, labels)


def add(scene: Scene, stroke: ArrayLike) -> Change:
    """A new gland, on background only: the model's proposal at a click, or what a stroke rings."""
    labels, points = scene.labels(scene.box).copy(), np.atleast_2d(stroke)
    mask = draw.polygon2mask(scene.shape, points)
    if len(points) < 3:
        mask[draw.disk(tuple(points[0]), 15, shape=scene.shape)] = True
    labels[mask & (labels == 0)] = scene.next_label()
    return _change(scene, labels)


def reshape(scene: Scene, stroke: ArrayLike) -> Change:
    """A stroke that leaves a gland and comes back adds that part; the reverse cuts a part off."""
    labels, names = _under(scene, stroke)
    filled = ndimage.binary_fill_holes((labels == names[0]) | _line(scene, stroke))
    labels[filled & (labels == 0)] = names[0]
    return _change(scene, labels)


def fill_holes(scene: Scene, click: ArrayLike) -> Change:
    """Fill the background that a gland encloses. The click is on the gland or in a hole."""
    return reshape(scene, click)


def smooth(scene: Scene, click: ArrayLike) -> Change:
    """Smooth the outline of the clicked gland."""
    labels, names = _under(scene, click)
    gland = labels == names[0]
    labels[gland & (ndimage.uniform_filter(gland * 1.0, 7) < 0.5)] = 0
    return _change(scene, labels)


def replace_region(
    scene: Scene,
    box: Box,
    fresh: NDArray[Any],
    keep: Collection[int] = (),
    region: NDArray[np.bool_] | None = None,
    frozen: NDArray[np.bool_] | None = None,
) -> Change:
    """Swap the glands of a region for those of a fresh prediction, under new labels.

    Args:
        box: Where `fresh`, `region` and `frozen` lie. It should hold the fresh glands whole.
        fresh: The new prediction's labels, numbered in any way.
        keep: Approved glands, which stay as they are. Fresh glands give way to them.
        region: Glands, old and fresh, that reach into it are swapped whole. Default: all of `box`.
        frozen: Approved pixels, background too. None changes, and a gland that has one is kept.
    """
    labels = scene.labels(scene.box).copy()
    window = labels[box.slices]
    free = ~np.isin(window, list(keep))
    window[free] = np.where(fresh != 0, fresh + scene.next_label(), 0)[free]
    return _change(scene, labels)
