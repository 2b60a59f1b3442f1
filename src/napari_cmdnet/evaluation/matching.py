"""Find how the objects of two label images overlap, and where the prediction is wrong."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.core.tiles import TILE, check_size, read_labels

MAX_RUNS = 100_000_000
MISTAKE_KINDS = ("false merge", "false split", "miss", "false find")
# Labels are read in bands of rows, of about this many pixels.
_BAND_PIXELS = 8 * TILE**2

Integers = NDArray[np.int64]
_Value = TypeVar("_Value", bound=np.integer)


class LabelRuns:
    """The objects of one label image as runs, numbered from 0 in the order of their labels.

    Attributes:
        shape: The image's.
        runs: The pixels of all objects, in raster order.
        owners: The number of each run's object.
        areas: Each object's number of pixels.
    """

    def __init__(self, shape: Shape, runs: Runs, labels: NDArray[np.integer]) -> None:
        self.shape = shape
        self.runs = runs
        self.owners: Integers = np.unique(labels, return_inverse=True)[1]
        self.areas: Integers = np.bincount(self.owners, rle.lengths(runs)).astype(np.int64)

    @property
    def count(self) -> int:
        """The number of objects."""
        return len(self.areas)

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        """A label image in which each object has its number plus 1."""
        picture = np.zeros(self.shape, np.int32)
        self.paint(picture, np.arange(1, self.count + 1, dtype=np.int32))
        return picture

    def paint(self, picture: NDArray[_Value], values: NDArray[_Value]) -> None:
        """Paint each object into `picture` with its value, unless that is 0."""
        run_values = values[self.owners]
        is_painted = run_values > 0
        runs = self.runs[is_painted]
        begins = rle.positions(runs, Box.from_shape(self.shape))
        rle.fill(picture.ravel(), begins, rle.lengths(runs), run_values[is_painted])


class Matching:
    """The overlaps between predicted and true objects.

    Separate pieces of one true label are separate objects, since some annotations are binary.

    Attributes:
        predicted: The predicted objects.
        truth: The true objects.
        pairs: The numbers of the predicted and of the true object in each overlap.
        overlaps: The number of pixels in each overlap.
    """

    def __init__(
        self,
        predicted: ArrayLike | Sliceable,
        truth: ArrayLike | Sliceable,
        inside: NDArray[np.bool_] | None = None,
    ) -> None:
        """Match two planes of labels, either of which may be lazy.

        If a mask `inside` is given, only its pixels count. An object that it cuts is still one.
        """
        predicted_plane = _as_sliceable(predicted)
        true_plane = _as_sliceable(truth)
        shape = _common_shape(predicted_plane, true_plane)
        predicted_runs, predicted_labels = _read_runs(predicted_plane, "The prediction")
        true_runs, true_labels = _read_runs(true_plane, "The reference")
        true_pieces = _label_pieces(true_runs, true_labels)
        self.predicted = _objects_inside(shape, predicted_runs, predicted_labels, inside)
        self.truth = _objects_inside(shape, true_runs, true_pieces, inside)

        runs, in_predicted, in_truth = _intersect(self.predicted.runs, self.truth.runs)
        true_count = self.truth.count
        codes = self.predicted.owners[in_predicted] * true_count + self.truth.owners[in_truth]
        codes, pair_of_run = np.unique(codes, return_inverse=True)
        self.pairs: tuple[Integers, Integers] = np.divmod(codes, max(true_count, 1))
        self.overlaps: Integers = np.bincount(pair_of_run, rle.lengths(runs)).astype(np.int64)

    def partners(self, of_truth: bool) -> tuple[Integers, Integers]:
        """Return each predicted or each true object's partner, and the pixels that they share.

        The partner is the object on the other side that overlaps it most. Without one, both are 0.
        """
        own, other = self.pairs[::-1] if of_truth else self.pairs
        order = np.lexsort((other, -self.overlaps, own))
        best = order[np.diff(own[order], prepend=-1) > 0]
        side = self.truth if of_truth else self.predicted
        partners = np.zeros(side.count, np.int64)
        partners[own[best]] = other[best]
        overlaps = np.zeros(side.count, np.int64)
        overlaps[own[best]] = self.overlaps[best]
        return partners, overlaps

    def hits(self) -> NDArray[np.bool_]:
        """Return which predicted objects cover more than half of their partner."""
        if not self.truth.count:
            return np.zeros(self.predicted.count, bool)
        partners, overlaps = self.partners(of_truth=False)
        return 2 * overlaps > self.truth.areas[partners]


@dataclass(frozen=True, eq=False)
class Mistakes:
    """Where a prediction is wrong, and in which way."""

    picture: NDArray[np.uint8]
    """For each pixel, 0 or else 1 + its mistake's place in `MISTAKE_KINDS`."""
    counts: dict[str, int]
    """The number of mistakes of each kind."""


def mistakes(matching: Matching) -> Mistakes:
    """Find the false merges, false splits, misses and false finds.

    A merge holds most of two true objects, and a split true object holds most of two found ones.
    Of the rest, a true object that nothing hits is a miss, and a find that hits nothing is false.
    """
    predicted = matching.predicted
    truth = matching.truth
    pair_predicted, pair_true = matching.pairs
    holds_true = 2 * matching.overlaps > truth.areas[pair_true]
    is_within_true = 2 * matching.overlaps > predicted.areas[pair_predicted]

    true_objects_held = np.bincount(pair_predicted[holds_true], minlength=predicted.count)
    is_merge = true_objects_held > 1
    is_split = np.bincount(pair_true[is_within_true], minlength=truth.count) > 1
    is_hit = np.bincount(pair_true[holds_true], minlength=truth.count) > 0
    is_miss = ~is_split & ~is_hit
    is_false = true_objects_held == 0
    is_false[pair_predicted[is_within_true & is_split[pair_true]]] = False

    # In the order of MISTAKE_KINDS.
    marked = ((predicted, is_merge), (truth, is_split), (truth, is_miss), (predicted, is_false))
    picture = np.zeros(predicted.shape, np.uint8)
    counts = {}
    for index, (side, is_marked) in enumerate(marked):
        side.paint(picture, is_marked * np.uint8(index + 1))
        counts[MISTAKE_KINDS[index]] = int(is_marked.sum())
    return Mistakes(picture, counts)


def connected_pieces(labels: Sliceable, name: str) -> LabelRuns:
    """Return each 8-connected piece of a label as an object, in raster order.

    `name` is what an error calls the labels.
    """
    runs, run_labels = _read_runs(labels, name)
    height, width = labels.shape
    return LabelRuns((height, width), runs, _label_pieces(runs, run_labels))


def _as_sliceable(labels: ArrayLike | Sliceable) -> Sliceable:
    """Make an array of nested lists, but leave a lazy array unread."""
    return cast(Sliceable, labels) if hasattr(labels, "shape") else np.asarray(labels)


def _common_shape(predicted: Sliceable, truth: Sliceable) -> Shape:
    shape = tuple(truth.shape)
    if tuple(predicted.shape) != shape or len(shape) != 2:
        raise InputError(
            f"Labels of shape {predicted.shape} cannot be scored against a reference of shape "
            f"{shape}: both must be one plane of the same size."
        )
    check_size(shape)
    return shape


def _read_runs(labels: Sliceable, name: str) -> tuple[Runs, NDArray[np.uint32]]:
    """Return the runs of a label image in raster order, and the label of each."""
    height, width = labels.shape
    band_height = max(_BAND_PIXELS // max(width, 1), 1)
    all_runs = [np.empty((0, 3), np.int32)]
    all_labels = [np.empty(0, np.uint32)]
    count = 0
    for top in range(0, height, band_height):
        band = Box(top, 0, min(top + band_height, height), width)
        runs, run_labels = label_runs(read_labels(labels, band, name), band)
        count += len(runs)
        if count > MAX_RUNS:
            raise InputError(
                f"{name} changes its value over {MAX_RUNS:,} times along its rows, which is past "
                "the limit. Is it a picture, and not labels?"
            )
        all_runs.append(runs)
        all_labels.append(run_labels)
    return np.concatenate(all_runs), np.concatenate(all_labels)


def _label_pieces(runs: Runs, labels: NDArray[np.uint32]) -> Integers:
    """Return for each run the index of the first run in its 8-connected piece of one label."""
    order = np.argsort(labels, kind="stable")
    apart = runs[order]
    # Each label gets rows of its own, and a pixel more makes runs that meet at a corner overlap.
    row_steps = np.diff(apart[:, ROW], prepend=0).clip(0, 2)
    is_new_label = np.diff(labels[order], prepend=0) > 0
    apart[:, ROW] = np.cumsum(np.where(is_new_label, 2, row_steps))
    apart[:, STOP] += 1
    piece_numbers = rle.components(apart)[0]
    first_runs = order[np.unique(piece_numbers, return_index=True)[1]]
    pieces = np.empty(len(runs), np.int64)
    pieces[order] = first_runs[piece_numbers]
    return pieces


def _objects_inside(
    shape: Shape, runs: Runs, labels: NDArray[np.integer], inside: NDArray[np.bool_] | None
) -> LabelRuns:
    """Group runs by their labels, cut to the mask `inside` if there is one."""
    if inside is not None:
        runs, sources, _ = _intersect(runs, rle.from_mask(inside))
        labels = labels[sources]
    return LabelRuns(shape, runs, labels)


@njit(nogil=True, cache=True)
def _intersect(first: Runs, second: Runs) -> tuple[Runs, Integers, Integers]:
    """Return the runs that are in both sets, and for each the run of either set that holds it.

    It takes one pass and no temporary arrays, since a slide's labels have millions of runs.
    """
    capacity = len(first) + len(second)
    runs = np.empty((capacity, 3), np.int32)
    sources = np.empty((2, capacity), np.int64)
    count = a = b = 0
    while a < len(first) and b < len(second):
        start = max(first[a, START], second[b, START])
        stop = min(first[a, STOP], second[b, STOP])
        if first[a, ROW] == second[b, ROW] and start < stop:
            runs[count, ROW] = first[a, ROW]
            runs[count, START] = start
            runs[count, STOP] = stop
            sources[0, count] = a
            sources[1, count] = b
            count += 1
        if (first[a, ROW], first[a, STOP]) < (second[b, ROW], second[b, STOP]):
            a += 1
        else:
            b += 1
    return runs[:count], sources[0, :count], sources[1, :count]
