"""Shapes as a plane of labels, which is painted only where it is read."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box, Grid
from napari_cmdnet.lazy import LazyArray, box_of
from napari_cmdnet.runs import ROW, START, STOP
from napari_cmdnet.storage.drawings import Drawing
from napari_cmdnet.storage.label_set import Progress, unwatched


class DrawnLabels(LazyArray):
    """Where shapes overlap the smaller is on top, so a gland survives the region drawn round it."""

    def __init__(self, shapes: list[Drawing], grid: Grid, progress: Progress = unwatched) -> None:
        super().__init__(grid.shape, np.uint32)
        covering: dict[Drawing, rle.Runs] = {}
        for done, shape in enumerate(shapes):
            progress(done / len(shapes))
            if len(runs := shape.runs(grid)):
                covering[shape] = runs
        self.shapes = dict(zip(_numbers(list(covering)), covering, strict=True))
        """By label, those that cover a pixel."""
        order = sorted(self.shapes, key=lambda n: -rle.lengths(covering[self.shapes[n]]).sum())
        parts = [covering[self.shapes[label]] for label in order]
        runs = np.concatenate([np.empty((0, 3), np.int32), *parts])
        labels = np.repeat(np.array(order, np.uint32), [len(part) for part in parts])
        by_row = np.argsort(runs[:, ROW], kind="stable")
        self._runs, self._labels = runs[by_row], labels[by_row]
        self._rows = np.ascontiguousarray(self._runs[:, ROW])

    def have_overlaps(self) -> bool:
        begins = rle.positions(self._runs, Box.of(self.shape))
        order = np.argsort(begins)
        ends, labels = (begins + rle.lengths(self._runs))[order], self._labels[order]
        return bool(((begins[order][1:] < ends[:-1]) & (labels[1:] != labels[:-1])).any())

    def _read(self, slices: tuple[slice, ...]) -> NDArray[np.uint32]:
        box = box_of(*slices)
        rows = slice(*np.searchsorted(self._rows, np.array((box.top, box.bottom), np.int32)))
        runs, labels = self._runs[rows], self._labels[rows]
        inside = (runs[:, START] < box.right) & (runs[:, STOP] > box.left)
        runs, values = runs[inside], np.zeros(box.shape, np.uint32)
        runs[:, START:] = runs[:, START:].clip(box.left, box.right)
        rle.fill(values.ravel(), rle.positions(runs, box), rle.lengths(runs), labels[inside])
        return values


def _numbers(shapes: list[Drawing]) -> list[int]:
    """Exported objects keep their numbers. New ones, and copies, take the first that are free."""
    taken, numbers = {shape.label for shape in shapes}, []
    free = (number for number in range(1, 2 * len(shapes) + 1) if number not in taken)
    unused = taken.copy()
    for shape in shapes:
        numbers.append(shape.label if shape.label and shape.label in unused else next(free))
        unused.discard(shape.label)
    return numbers
