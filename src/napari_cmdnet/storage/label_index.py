"""Where each label lies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box
from napari_cmdnet.runs import ROW, START, STOP, Runs


def label_runs(labels: NDArray[Any], box: Box) -> tuple[Runs, NDArray[np.uint32]]:
    """The runs of the labels that fill `box`, in raster order, and the label of each."""
    values = np.require(labels, np.uint32, ["C", "W"]).ravel()
    rows = np.full((box.shape[0] * bool(values.any()), 3), (0, box.left, box.right), np.int32)
    rows[:, ROW] = np.arange(len(rows)) + box.top
    runs, begins = rle.split(rows, values if len(rows) else values[:0])
    return runs, values[begins]


def note_boxes(boxes: dict[int, Box], runs: Runs, labels: NDArray[Any]) -> NDArray[Any]:
    """Widen each label's box to hold its runs. Returns those labels, sorted."""
    if not (labels != 0).all():
        runs, labels = runs[labels != 0], labels[labels != 0]
    if not len(labels):
        return labels
    order = np.argsort(labels, kind="stable")
    runs, labels = runs[order], labels[order]
    firsts = np.flatnonzero(np.concatenate(([True], labels[1:] != labels[:-1])))
    low, high = np.minimum.reduceat(runs, firsts), np.maximum.reduceat(runs, firsts)
    edges = (low[:, ROW], low[:, START], high[:, ROW] + 1, high[:, STOP])
    found = map(Box, *(edge.tolist() for edge in edges))
    for label, box in zip(labels[firsts].tolist(), found, strict=True):
        boxes[label] = boxes[label] | box if label in boxes else box
    return labels[firsts]


class LabelIndex:
    """What has been seen of a plane, chunk by chunk."""

    def __init__(self) -> None:
        self.boxes: dict[int, Box] = {}
        self._labels: dict[tuple[int, int], NDArray[np.uint32]] = {}

    def __contains__(self, key: tuple[int, int]) -> bool:
        return key in self._labels

    def note(self, key: tuple[int, int], labels: NDArray[np.uint32], cell: Box) -> None:
        if key not in self._labels:
            self._labels[key] = note_boxes(self.boxes, *label_runs(labels, cell))

    def may_hold(self, key: tuple[int, int], label: int) -> bool:
        return label > 0 and (key not in self._labels or label in self._labels[key])
