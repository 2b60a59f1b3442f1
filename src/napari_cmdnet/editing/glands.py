"""Read whole glands from a scene, and work out what painting over them changes.

A scene may be a slide, so it is read in strips of rows and only around the pixels asked for.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, Runs
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.scene import Labels, Scene, constant_runs

MAX_WINDOW = 1 << 26
"""Pixels of the largest box that a tool holds in memory at once."""
NO_GLAND = "There is no gland there."
_STRIP_ROWS = 512

_Value = TypeVar("_Value", bound=np.generic)


def label_dtype(scene: Scene) -> np.dtype[np.integer]:
    """Return the integer type of the scene's labels."""
    return scene.labels(Box(0, 0, 1, 1)).dtype


def labels_under(scene: Scene, runs: Runs) -> tuple[Runs, Labels, NDArray[np.intp]]:
    """Clip runs to the plane, and cut them wherever the label beneath them changes.

    Returns:
        The pieces, the label under each (0 included), and the index in `runs` that each came from.
    """
    pieces = [rle.EMPTY]
    piece_labels: list[Labels] = [np.empty(0, label_dtype(scene))]
    sources: list[NDArray[np.intp]] = [np.empty(0, np.intp)]
    for strip in _group_by_strip(runs[:, ROW]):
        box = rle.bbox(runs[strip]) & scene.box
        if not box.area:
            continue
        labels = scene.labels(box)
        present = constant_runs(labels)
        overlaps, own, other = rle.intersect_indexed(
            runs[strip], rle.translate(present, box.top, box.left)
        )
        pieces.append(overlaps)
        piece_labels.append(labels[present[other, ROW], present[other, START]])
        sources.append(strip[own])
    return np.concatenate(pieces), np.concatenate(piece_labels), np.concatenate(sources)


def read_gland(scene: Scene, label: int) -> Runs:
    """Return every pixel of a label."""
    if scene.pixels:
        return scene.pixels(label)
    box = scene.bounds(label)
    runs, run_labels, _ = labels_under(scene, rle.from_box(box) if box else rle.EMPTY)
    return runs[run_labels == label]


def background_in(scene: Scene, runs: Runs) -> Runs:
    """Return the part of `runs` that lies on the plane and has no label."""
    pieces, piece_labels, _ = labels_under(scene, runs)
    return pieces[piece_labels == 0]


def values_at(
    scene: Scene, read: Callable[[Box], NDArray[_Value]], points: NDArray[np.floating]
) -> NDArray[_Value]:
    """Sample one of the scene's planes at the pixels nearest to some points.

    Args:
        scene: Gives the shape of the plane.
        read: `scene.labels`, or the reader of a map.
        points: Shape (..., 2), as row and column.

    Returns:
        Shape (...), with 0 for points past the plane's edge.
    """
    pixels = np.rint(points).astype(np.int64).reshape(-1, 2)
    values = np.zeros(len(pixels), read(Box(0, 0, 1, 1)).dtype)
    (inside,) = np.nonzero(((pixels >= 0) & (pixels < scene.shape)).all(1))
    for strip in _group_by_strip(pixels[inside, 0]):
        rows, columns = pixels[inside[strip]].T
        box = Box(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        values[inside[strip]] = read(box)[rows - box.top, columns - box.left]
    return values.reshape(points.shape[:-1])


def unique_labels(labels: Labels) -> list[int]:
    """List the labels other than 0, in the order in which they first occur."""
    return list(dict.fromkeys(labels[labels != 0].tolist()))


def new_labels(scene: Scene, count: int) -> Labels:
    """Return `count` unused labels, or raise `InputError` if the labels' type cannot hold them."""
    first = scene.next_label()
    dtype = label_dtype(scene)
    highest = np.iinfo(dtype).max
    if first + count - 1 > highest:
        raise InputError(
            f"These labels are {dtype.name}, which has no room for a label above "
            f"{highest:,}. Number them from 1, or convert them to a wider type."
        )
    return np.array(range(first, first + count), dtype)


def make_change(scene: Scene, assignments: Sequence[tuple[Runs, ArrayLike]], hint: str) -> Change:
    """Return the change that paints sets of pixels with labels.

    Args:
        scene: The labels before the change.
        assignments: Sets that share no pixel, each with one label or with one for each run.
        hint: The message of the `NothingChanged` that is raised if no pixel would change.
    """
    dtype = label_dtype(scene)
    all_runs = [rle.EMPTY]
    all_labels: list[Labels] = [np.empty(0, dtype)]
    for pixels, label in assignments:
        all_runs.append(pixels)
        all_labels.append(np.full(len(pixels), label, dtype))
    runs = np.concatenate(all_runs)
    order = rle.raster_order(runs)
    pieces, before, sources = labels_under(scene, runs[order])
    after = np.concatenate(all_labels)[order][sources]
    differ = before != after
    if not differ.any():
        raise NothingChanged(hint)
    return Change(pieces[differ], before[differ], after[differ])


def _group_by_strip(rows: NDArray[np.integer]) -> Iterator[NDArray[np.intp]]:
    """Yield the indices of the rows that fall in each horizontal strip."""
    strips = rows // _STRIP_ROWS
    for strip in np.unique(strips):
        yield np.flatnonzero(strips == strip)
