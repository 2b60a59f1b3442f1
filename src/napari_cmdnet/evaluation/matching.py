"""How the objects of two label images overlap, and where the prediction is wrong."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.core.tiles import TILE, check_size, read_labels

MAX_RUNS = 100_000_000
_BAND_PIXELS = 8 * TILE**2

Numbers = NDArray[np.int64]


KINDS = ("false merge", "false split", "miss", "false find")


class Side:
    """The objects of one label image, numbered from 0 in the order of their `names`."""

    def __init__(self, shape: Shape, runs: Runs, names: NDArray[np.integer]) -> None:
        self.shape, self.runs = shape, runs
        """In raster order."""
        self.owners: Numbers = np.unique(names, return_inverse=True)[1]
        self.areas: Numbers = np.bincount(self.owners, rle.lengths(runs)).astype(np.int64)

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        """Each object's number plus 1."""
        picture = np.zeros(self.shape, np.int32)
        self.paint(picture, np.arange(1, len(self.areas) + 1, dtype=np.int32))
        return picture

    def paint(self, picture: NDArray[Any], values: NDArray[Any]) -> None:
        """Give each object its value, unless that is 0."""
        of_runs = values[self.owners]
        runs = self.runs[of_runs > 0]
        places = rle.positions(runs, Box.of(self.shape))
        rle.fill(picture.ravel(), places, rle.lengths(runs), of_runs[of_runs > 0])


class Matching:
    """Separate pieces of one true label are separate objects, since some annotations are binary."""

    def __init__(self, predicted: Any, truth: Any, inside: NDArray[np.bool_] | None = None) -> None:
        """Only the pixels `inside` count. An object that this cuts in two is still one."""
        predicted, truth = (a if hasattr(a, "shape") else np.asarray(a) for a in (predicted, truth))
        shape = tuple(truth.shape)
        if tuple(predicted.shape) != shape or len(shape) != 2:
            raise InputError(
                f"Labels of shape {predicted.shape} cannot be scored against a reference of shape "
                f"{shape}: both must be one plane of the same size."
            )
        check_size(shape)
        found, true = _read(predicted, "The prediction"), _read(truth, "The reference")
        sides = []
        for runs, names in (found, (true[0], _pieces(*true))):
            if inside is not None:
                runs, sources, _ = _shared(runs, rle.of_mask(inside))
                names = names[sources]
            sides.append(Side(shape, runs, names))
        self.predicted, self.truth = sides
        runs, of_found, of_true = _shared(self.predicted.runs, self.truth.runs)
        count = len(self.truth.areas)
        codes = self.predicted.owners[of_found] * count + self.truth.owners[of_true]
        codes, pair_of_run = np.unique(codes, return_inverse=True)
        self.pairs: tuple[Numbers, Numbers] = np.divmod(codes, max(count, 1))
        """The predicted and the true object of each overlap."""
        self.overlaps: Numbers = np.bincount(pair_of_run, rle.lengths(runs)).astype(np.int64)

    def partners(self, of_truth: bool) -> tuple[Numbers, Numbers]:
        """Each object's partner and the pixels they share, which are 0 if it has none."""
        own, other = self.pairs[::-1] if of_truth else self.pairs
        order = np.lexsort((other, -self.overlaps, own))
        best = order[np.diff(own[order], prepend=-1) > 0]
        side = self.truth if of_truth else self.predicted
        partner, shared = np.zeros((2, len(side.areas)), np.int64)
        partner[own[best]], shared[own[best]] = other[best], self.overlaps[best]
        return partner, shared

    def hits(self) -> NDArray[np.bool_]:
        """Which predicted objects are hits."""
        partner, shared = self.partners(of_truth=False)
        return 2 * shared > self.truth.areas[partner] if len(self.truth.areas) else shared > 0


def pieces_of(labels: Any, name: str) -> Side:
    """Each connected piece of a label as an object, in raster order."""
    runs, names = _read(labels, name)
    return Side(labels.shape, runs, _pieces(runs, names))


def _read(labels: Any, name: str) -> tuple[Runs, NDArray[np.uint32]]:
    height, width = labels.shape
    step, count = max(_BAND_PIXELS // max(width, 1), 1), 0
    runs, names = [np.empty((0, 3), np.int32)], [np.empty(0, np.uint32)]
    for top in range(0, height, step):
        band = Box(top, 0, min(top + step, height), width)
        own, values = label_runs(read_labels(labels, band, name), band)
        if (count := count + len(own)) > MAX_RUNS:
            raise InputError(
                f"{name} changes its value over {MAX_RUNS:,} times along its rows, which is past "
                "the limit. Is it a picture, and not labels?"
            )
        runs.append(own)
        names.append(values)
    return np.concatenate(runs), np.concatenate(names)


def _pieces(runs: Runs, names: NDArray[np.uint32]) -> Numbers:
    """For each run, the first run of its 8-connected piece of one name."""
    order = np.argsort(names, kind="stable")
    apart = runs[order]
    steps = np.diff(apart[:, ROW], prepend=0).clip(0, 2)
    # Each name gets rows of its own, and a pixel more makes runs that meet at a corner overlap.
    apart[:, ROW] = np.cumsum(np.where(np.diff(names[order], prepend=0) > 0, 2, steps))
    apart[:, STOP] += 1
    numbers = rle.components(apart)[0]
    pieces = np.empty(len(runs), np.int64)
    pieces[order] = order[np.unique(numbers, return_index=True)[1]][numbers]
    return pieces


@njit(nogil=True, cache=True)
def _shared(ours: Runs, theirs: Runs) -> tuple[Runs, Numbers, Numbers]:
    """The stretches that are in both, and for each the run of either side that holds it."""
    most = len(ours) + len(theirs)
    runs, sources = np.empty((most, 3), np.int32), np.empty((2, most), np.int64)
    count = a = b = 0
    while a < len(ours) and b < len(theirs):
        start, stop = max(ours[a, START], theirs[b, START]), min(ours[a, STOP], theirs[b, STOP])
        if ours[a, ROW] == theirs[b, ROW] and start < stop:
            runs[count, ROW], runs[count, START], runs[count, STOP] = ours[a, ROW], start, stop
            sources[0, count], sources[1, count] = a, b
            count += 1
        if (ours[a, ROW], ours[a, STOP]) < (theirs[b, ROW], theirs[b, STOP]):
            a += 1
        else:
            b += 1
    return runs[:count], sources[0, :count], sources[1, :count]


@dataclass(frozen=True, eq=False)
class Mistakes:
    picture: NDArray[np.uint8]
    """0, or 1 + the mistake's place in `KINDS`."""
    counts: dict[str, int]


def mistakes(matching: Matching) -> Mistakes:
    """A merge holds most of two true objects, and a split true object holds most of two found ones.

    Of the rest, a true object that nothing hits is a miss, and a find that hits nothing is false.
    """
    found, truth, (of_found, of_true) = matching.predicted, matching.truth, matching.pairs
    holds_true = 2 * matching.overlaps > truth.areas[of_true]
    is_within = 2 * matching.overlaps > found.areas[of_found]
    held = np.bincount(of_found[holds_true], minlength=len(found.areas))
    split = np.bincount(of_true[is_within], minlength=len(truth.areas)) > 1
    missed = ~split & (np.bincount(of_true[holds_true], minlength=len(truth.areas)) == 0)
    false = held == 0
    false[of_found[is_within & split[of_true]]] = False
    marked = ((found, held > 1), (truth, split), (truth, missed), (found, false))
    picture = np.zeros(found.shape, np.uint8)
    for value, (side, which) in enumerate(marked, 1):
        side.paint(picture, which * np.uint8(value))
    counts = [int(which.sum()) for _, which in marked]
    return Mistakes(picture, dict(zip(KINDS, counts, strict=True)))
