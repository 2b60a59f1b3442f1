"""Shapes, or the pieces of a mask, as a plane of labels that is painted only where it is read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box, Grid, Shape
from napari_cmdnet.lazy import LazyArray, box_of
from napari_cmdnet.runs import ROW, START, STOP, Runs
from napari_cmdnet.storage.drawings import Drawing
from napari_cmdnet.storage.label_index import label_runs
from napari_cmdnet.storage.label_set import Progress, unwatched
from napari_cmdnet.storage.scanning import scan

_BAND = 512


class RunLabels(LazyArray):
    def __init__(self, shape: Shape, runs: Runs, labels: NDArray[np.uint32]) -> None:
        """The runs are in the order of their rows. Where they overlap, the later is on top."""
        super().__init__(shape, np.uint32)
        self._runs, self._labels = runs, labels
        self._rows = np.ascontiguousarray(runs[:, ROW])

    def has_overlaps(self) -> bool:
        begins = rle.positions(self._runs, Box.of(self.shape))
        ends = begins + rle.lengths(self._runs)
        begins.sort()
        ends.sort()
        return bool((begins[1:] < ends[:-1]).any())

    def _read(self, slices: tuple[slice, ...]) -> NDArray[np.uint32]:
        box = box_of(*slices)
        rows = slice(*np.searchsorted(self._rows, np.array((box.top, box.bottom), np.int32)))
        runs, labels = self._runs[rows], self._labels[rows]
        (inside,) = np.nonzero((runs[:, START] < box.right) & (runs[:, STOP] > box.left))
        runs, values = runs.take(inside, 0), np.zeros(box.shape, np.uint32)
        runs[:, START:] = runs[:, START:].clip(box.left, box.right)
        rle.fill(values.ravel(), rle.positions(runs, box), rle.lengths(runs), labels[inside])
        return values


class DrawnLabels(RunLabels):
    """Where shapes overlap the smaller is on top, so a gland survives the region drawn round it."""

    def __init__(
        self,
        shapes: list[Drawing],
        grid: Grid,
        even_odd: bool = False,
        progress: Progress = unwatched,
    ) -> None:
        runs, counts = scan([p for s in shapes for p in s.polygons], grid, even_odd, progress)
        parts = [len(shape.polygons) for shape in shapes]
        owners = np.arange(len(shapes), dtype=np.int32).repeat(parts).repeat(counts)
        areas = np.bincount(owners, rle.lengths(runs), len(shapes))
        covering = [shapes[at] for at in np.flatnonzero(areas).tolist()]
        self.shapes = dict(zip(_numbers(covering), covering, strict=True))
        """By label, those that cover a pixel."""
        labels = np.zeros(len(shapes), np.uint32)
        labels[areas > 0] = list(self.shapes)
        order = _by_row(runs, owners, np.argsort(-areas, kind="stable"))
        super().__init__(grid.shape, runs.take(order, 0), labels[owners[order]])


def _by_row(runs: Runs, owners: NDArray[np.int32], ranking: NDArray[np.intp]) -> NDArray[np.int64]:
    """The order of runs by row, and then as their owners are ranked. `owners` ascends."""
    counts = np.bincount(owners, minlength=len(ranking))
    shifts = np.cumsum(counts)[ranking] - np.cumsum(counts[ranking])
    ranked = np.arange(len(runs)) + shifts.repeat(counts[ranking])
    keys = runs[ranked, ROW].astype(np.int64) << 32 | np.arange(len(runs))
    keys.sort()  # several times as fast as a stable argsort
    return ranked[keys & 0xFFFFFFFF]


def _numbers(shapes: list[Drawing]) -> list[int]:
    """Exported objects keep their numbers. New ones, and copies, take the first that are free."""
    taken, numbers = {shape.label for shape in shapes}, []
    free = (number for number in range(1, 2 * len(shapes) + 1) if number not in taken)
    unused = taken.copy()
    for shape in shapes:
        numbers.append(shape.label if shape.label and shape.label in unused else next(free))
        unused.discard(shape.label)
    return numbers


def pieces_of_mask(plane: Any, progress: Progress = unwatched) -> tuple[RunLabels, int] | None:
    """If a plane has one value besides 0: its connected pieces as objects, and their number."""
    whole, found, values = Box.of(plane.shape), [], set()
    for band in (cell & whole for cell in whole.tiles(_BAND, whole.right)):
        progress(band.top / whole.bottom)
        runs, labels = label_runs(plane[band.slices], band)
        values |= {int(labels.min()), int(labels.max())} if len(labels) else set()
        if len(values) > 1:
            return None
        found.append(runs)
    names, count = rle.components(runs := np.concatenate(found))
    return RunLabels(whole.shape, runs, (names + 1).astype(np.uint32)), count
