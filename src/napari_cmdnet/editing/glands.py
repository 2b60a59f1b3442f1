"""Read whole glands from a scene, strip by strip, and say what painting over them changes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, Runs
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Scene, runs_between

MAX_WINDOW = 1 << 26
"""Pixels of the largest box that a tool holds in memory at once."""
NO_GLAND = "There is no gland there."
_STRIP = 512


def _strips(rows: NDArray[np.integer]) -> Iterator[NDArray[np.intp]]:
    strip = rows // _STRIP
    return (np.flatnonzero(strip == index) for index in np.unique(strip))


def label_type(scene: Scene) -> np.dtype[Any]:
    return scene.labels(Box(0, 0, 1, 1)).dtype


def labels_under(scene: Scene, runs: Runs) -> tuple[Runs, NDArray[Any], NDArray[np.intp]]:
    """The part of `runs` inside the plane, cut wherever the label changes.

    Also each piece's label, and the run that it comes from.
    """
    found = [(rle.NONE, np.empty(0, label_type(scene)), np.empty(0, np.intp))]
    for strip in _strips(runs[:, ROW]):
        box = rle.bounds(runs[strip]) & scene.box
        if box.area:
            labels = scene.labels(box)
            begins = np.ones(box.shape, bool)
            np.not_equal(labels[:, 1:], labels[:, :-1], out=begins[:, 1:])
            present = runs_between(begins)
            pieces, own, other = rle.shared(runs[strip], rle.moved(present, box.top, box.left))
            found.append((pieces, labels[present[other, ROW], present[other, START]], strip[own]))
    pieces, names, sources = (np.concatenate(part) for part in zip(*found, strict=True))
    return pieces, names, sources


def gland_of(scene: Scene, label: int) -> Runs:
    """Every pixel of a label."""
    if scene.pixels:
        return scene.pixels(label)
    box = scene.bounds(label)
    runs, names, _ = labels_under(scene, rle.of_box(box) if box else rle.NONE)
    return runs[names == label]


def background_in(scene: Scene, runs: Runs) -> Runs:
    pieces, names, _ = labels_under(scene, runs)
    return pieces[names == 0]


def values_at(
    scene: Scene, read: Callable[[Box], NDArray[Any]], points: NDArray[np.floating]
) -> NDArray[Any]:
    """A plane's values at points, with row and column along the last axis; 0 past its edge."""
    whole = np.rint(points).astype(np.int64).reshape(-1, 2)
    values = np.zeros(len(whole), read(Box(0, 0, 1, 1)).dtype)
    (inside,) = np.nonzero(((whole >= 0) & (whole < scene.shape)).all(1))
    for strip in _strips(whole[inside, 0]):
        rows, columns = whole[inside[strip]].T
        box = Box(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        values[inside[strip]] = read(box)[rows - box.top, columns - box.left]
    return values.reshape(points.shape[:-1])


def distinct(labels: NDArray[Any]) -> list[int]:
    """Without background, in the order in which they first come."""
    return list(dict.fromkeys(labels[labels != 0].tolist()))


def new_labels(scene: Scene, count: int) -> NDArray[Any]:
    first, kind = scene.next_label(), label_type(scene)
    if first + count - 1 > np.iinfo(kind).max:
        raise InputError(
            f"These labels are {kind.name}, which has no room for a label above "
            f"{np.iinfo(kind).max:,}. Number them from 1, or convert them to a wider type."
        )
    return np.array(range(first, first + count), kind)


def painted(scene: Scene, layers: list[tuple[Runs, ArrayLike]], nothing: str) -> Change:
    """Give sets that share no pixel a label each, or one for each run.

    `nothing` is what the user is told if no pixel changes.
    """
    kind = label_type(scene)
    runs = np.concatenate([rle.NONE, *(runs for runs, _ in layers)])
    labels = np.concatenate(
        [np.empty(0, kind), *(np.full(len(runs), label, kind) for runs, label in layers)]
    )
    order = rle.raster_order(runs)
    pieces, before, sources = labels_under(scene, runs[order])
    after = labels[order][sources]
    differ = before != after
    if not differ.any():
        raise NothingChanged(nothing)
    return Change(pieces[differ], before[differ], after[differ])
