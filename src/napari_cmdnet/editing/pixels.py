"""Set operations on runs in raster order, which cost as much as a gland's outline, not its area."""

from math import isqrt

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box
from napari_cmdnet.runs import ROW, START, STOP, Runs

Keys = NDArray[np.int64]
NONE: Runs = np.empty((0, 3), np.int32)
_FAR = 2**62
COMPACT = 1 << 22
"""Pixels of a box that is cheap to read whole."""
_CLUSTER = 1024


def area(runs: Runs) -> int:
    return int(rle.lengths(runs).sum(dtype=np.int64))


def of_box(box: Box) -> Runs:
    runs = np.empty((box.shape[0] if box.area else 0, 3), np.int32)
    runs[:, ROW], runs[:, START], runs[:, STOP] = (
        np.arange(len(runs)) + box.top,
        box.left,
        box.right,
    )
    return runs


def of_points(points: NDArray[np.floating]) -> Runs:
    rows, columns = np.rint(points).astype(np.int32).T
    return union(np.stack((rows, columns, columns + 1), 1))


def clusters(runs: Runs) -> list[Runs]:
    """A set in parts whose boxes are compact, for an object's pieces may lie a slide apart."""
    if not len(runs) or rle.bounds(runs).area <= COMPACT:
        return [runs] if len(runs) else []
    first = runs[:, START] // _CLUSTER
    counts = (runs[:, STOP] - 1) // _CLUSTER - first + 1
    pieces = runs.repeat(counts, 0)
    columns = np.arange(len(pieces)) + (first - np.cumsum(counts) + counts).repeat(counts)
    left = (columns * _CLUSTER)[:, None]
    pieces[:, START:] = pieces[:, START:].clip(left, left + _CLUSTER)
    cells = (pieces[:, ROW].astype(np.int64) // _CLUSTER << 32) + columns
    order = np.argsort(cells, kind="stable")
    return np.split(pieces[order], np.flatnonzero(np.diff(cells[order])) + 1)


def _keys(runs: Runs) -> tuple[Keys, Keys]:
    """Starts and stops along one line that holds all rows end to end."""
    rows = runs[:, ROW].astype(np.int64) << 32
    return rows + runs[:, START], rows + runs[:, STOP]


def raster_order(runs: Runs) -> NDArray[np.intp]:
    return np.argsort(_keys(runs)[0], kind="stable")


def union(*sets: Runs) -> Runs:
    """The runs may overlap and come in any order."""
    runs = np.concatenate(sets)
    if not len(runs):
        return runs
    runs = runs[raster_order(runs)]
    starts, stops = _keys(runs)
    reached = np.maximum.accumulate(stops)
    runs[:, STOP] += (reached - stops).astype(np.int32)
    return rle.joined(runs, starts[1:] <= reached[:-1])[0]


def _clipped(runs: Runs, starts: Keys, stops: Keys) -> tuple[Runs, Keys, Keys]:
    own_starts, own_stops = _keys(runs)
    first = np.searchsorted(stops, own_starts, "right")
    counts = np.searchsorted(starts, own_stops) - first
    own = np.repeat(np.arange(len(runs)), counts)
    other = np.arange(len(own)) + (first - np.cumsum(counts) + counts)[own]
    pieces = runs[own]
    pieces[:, START] += np.maximum(starts[other] - own_starts[own], 0).astype(np.int32)
    pieces[:, STOP] -= np.maximum(own_stops[own] - stops[other], 0).astype(np.int32)
    return pieces, own, other


def shared(first: Runs, second: Runs) -> tuple[Runs, Keys, Keys]:
    """The intersection, and the run of each set from which each of its runs comes."""
    return _clipped(first, *_keys(second))


def outside(first: Runs, second: Runs) -> tuple[Runs, Keys]:
    """The difference, and the run of `first` from which each of its runs comes."""
    starts, stops = _keys(union(second))
    return _clipped(first, np.append(-_FAR, stops), np.append(starts, _FAR))[:2]


def both(first: Runs, second: Runs) -> Runs:
    return shared(first, second)[0]


def without(first: Runs, second: Runs) -> Runs:
    return outside(first, second)[0]


def grown(runs: Runs, margin: int = 1) -> Runs:
    """Dilated by a square."""
    wide = runs + np.array([0, -margin, margin], np.int32)
    return union(*(rle.moved(wide, rows, 0) for rows in range(-margin, margin + 1)))


def grown_round(runs: Runs, radius: int) -> Runs:
    """Dilated by a disk."""
    reaches = ((rows, isqrt(radius**2 - rows**2)) for rows in range(-radius, radius + 1))
    return union(*(runs + np.array([rows, -far, far], np.int32) for rows, far in reaches))


def beside(runs: Runs) -> Runs:
    """The set and its 4-connected neighbours."""
    steps = (-1, 0), (0, -1), (0, 1), (1, 0)
    return union(runs, *(rle.moved(runs, *step) for step in steps))


def contains(runs: Runs, points: NDArray[np.floating]) -> NDArray[np.bool_]:
    """`points` is any array with row and column along its last axis."""
    whole = np.rint(points).astype(np.int64)
    keys = (whole[..., 0] << 32) + whole[..., 1]
    starts, stops = _keys(runs)
    return np.searchsorted(starts, keys, "right") > np.searchsorted(stops, keys, "right")


def mask_of(runs: Runs, box: Box) -> NDArray[np.bool_]:
    return rle.to_mask(both(runs, of_box(box)), box)


class Pieces:
    """The 4-connected pieces of a set."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.names, self.count = rle.components(runs)
        self.areas = np.bincount(self.names, rle.lengths(runs), self.count)

    def meeting(self, other: Runs) -> NDArray[np.bool_]:
        """Which pieces share a pixel with `other`."""
        return np.bincount(self.names[shared(self.runs, other)[1]], minlength=self.count) > 0

    def chosen(self, which: NDArray[np.bool_]) -> Runs:
        return self.runs[which[self.names]]

    def largest(self) -> Runs:
        return self.runs[self.names == self.areas.argmax()] if self.count else NONE


def surroundings(runs: Runs) -> Pieces:
    """The pieces of all that is not in the set. Piece 0 is the outside; the others are holes."""
    return Pieces(without(of_box(rle.bounds(runs).grown(1)), runs))


def holes(runs: Runs) -> Runs:
    around = surroundings(runs)
    return around.runs[around.names > 0]
