"""Where each label lies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, STOP, Runs


def label_runs(labels: NDArray[Any], box: Box) -> tuple[Runs, NDArray[np.uint32]]:
    """The runs of the labels that fill `box`, in raster order, and the label of each."""
    values = np.require(labels, np.uint32, ["C", "W"]).ravel()
    rows = np.full((box.shape[0] * bool(values.any()), 3), (0, box.left, box.right), np.int32)
    rows[:, ROW] = np.arange(len(rows)) + box.top
    runs, begins = rle.split(rows, values if len(rows) else values[:0])
    return runs, values[begins]


def note_boxes(boxes: dict[int, Box], runs: Runs, labels: NDArray[Any]) -> None:
    """Widen each label's box to hold its runs."""
    names, edges = _edges(runs, labels)
    for label, box in zip(names.tolist(), map(Box._make, edges.tolist()), strict=True):
        boxes[label] = boxes[label] | box if label in boxes else box


def _edges(runs: Runs, labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """The labels, sorted, and the box of each."""
    if not (labels != 0).all():
        runs, labels = runs[labels != 0], labels[labels != 0]
    if not len(labels):
        return labels, np.empty((0, 4), np.int32)
    order = np.argsort(labels, kind="stable")
    runs, labels = runs[order], labels[order]
    firsts = np.flatnonzero(np.concatenate(([True], labels[1:] != labels[:-1])))
    low, high = np.minimum.reduceat(runs, firsts), np.maximum.reduceat(runs, firsts)
    edges = (low[:, ROW], low[:, START], high[:, ROW] + 1, high[:, STOP])
    return labels[firsts], np.column_stack(edges)


class _Boxes:
    """In one array: so many `Box` objects would make the garbage collector stop the window."""

    def __init__(self) -> None:
        self._rows: dict[int, int] = {}
        self._edges = np.empty((0, 4), np.int32)

    def __contains__(self, label: int) -> bool:
        return label in self._rows

    def get(self, label: int) -> Box | None:
        row = self._rows.get(label)
        return None if row is None else Box._make(self._edges[row].tolist())

    def widen(self, labels: NDArray[Any], edges: NDArray[np.int32]) -> None:
        """A reader on another thread finds a label only once its box is in place."""
        rows = np.array([self._rows.get(label, -1) for label in labels.tolist()], np.intp)
        is_new, first = rows < 0, len(self._rows)
        known, end = rows[~is_new], first + int(is_new.sum())
        if end > len(self._edges):
            self._edges = np.concatenate((self._edges, np.empty((end, 4), np.int32)))
        self._edges[known, :2] = np.minimum(self._edges[known, :2], edges[~is_new, :2])
        self._edges[known, 2:] = np.maximum(self._edges[known, 2:], edges[~is_new, 2:])
        self._edges[first:end] = edges[is_new]
        self._rows.update(zip(labels[is_new].tolist(), range(first, end), strict=True))


class LabelIndex:
    """What has been seen of a plane, chunk by chunk."""

    def __init__(self) -> None:
        self.boxes = _Boxes()
        self._labels: dict[tuple[int, int], NDArray[np.uint32]] = {}

    def __contains__(self, key: tuple[int, int]) -> bool:
        return key in self._labels

    def note(self, key: tuple[int, int], labels: NDArray[np.uint32], cell: Box) -> None:
        if key not in self._labels:
            names, edges = _edges(*label_runs(labels, cell))
            self.boxes.widen(names, edges)
            self._labels[key] = names

    def may_hold(self, key: tuple[int, int], label: int) -> bool:
        return label > 0 and (key not in self._labels or label in self._labels[key])
