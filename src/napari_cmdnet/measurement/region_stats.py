"""Sums over the pixels of each object, gathered tile by tile, so that memory follows the objects.

found = tally(result.arrays.labels[0], result.arrays)
found.labels, found.pixels, found.centres, found.mean_rate
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import ChunkedArray
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.core.rle import ROW, START, STOP
from napari_cmdnet.core.tiles import TILE, Report, check_size, nearest, over_tiles, read_labels
from napari_cmdnet.labels.result import CERTAIN, ResultArrays
from napari_cmdnet.measurement import kernels as k

MAX_OBJECTS = 10_000_000
_NO_MAPS = -1


@dataclass(frozen=True, eq=False)
class Tally:
    """A row for each object, by label. Places are in the pixels of the labels."""

    sums: k.Sums

    def __len__(self) -> int:
        return len(self.sums)

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.sums[:, k.LABEL]

    @property
    def pixels(self) -> NDArray[np.int64]:
        return self.sums[:, k.AREA]

    @property
    def boxes(self) -> NDArray[np.int64]:
        """Top, left, bottom and right, as in a `Box`."""
        return self.sums[:, k.TOP : k.RIGHT + 1]

    @property
    def centres(self) -> NDArray[np.float64]:
        """Row and column of each centroid, with pixel centres at whole numbers."""
        return self.sums[:, [k.Y, k.X]] / self.pixels[:, None]

    @property
    def confidence(self) -> NDArray[np.float64]:
        """Mean object probability; NaN without maps."""
        total = self.sums[:, k.PROBABILITY]
        return np.where(total == _NO_MAPS, np.nan, total / (CERTAIN * self.pixels))

    @property
    def mean_rate(self) -> NDArray[np.float64]:
        """Mean tap spacing in *image* pixels; NaN without a rate field."""
        rated = self.sums[:, k.RATED]
        return self.sums[:, k.RATE] / np.where(rated, rated * k.RATE_UNIT, np.nan)

    def chosen(self, which: NDArray[np.bool_]) -> "Tally":
        return self if which.all() else Tally(self.sums[which])

    def updated(
        self, labels: Any, maps: ResultArrays | None, changed: Iterable[int], box: Box
    ) -> "Tally":
        """After an edit inside `box` that touched only the `changed` labels."""
        names = np.fromiter(changed, np.int64)
        stale = np.isin(self.labels, names)
        for earlier in self.boxes[stale].tolist():
            box = box | Box(*earlier) if box.area else Box(*earlier)
        fresh = tally(labels, maps, box)
        pool = np.concatenate((self.labels, fresh.labels))
        rows = np.flatnonzero(np.concatenate((~stale, np.isin(fresh.labels, names))))
        rows = rows[np.argsort(pool[rows], kind="stable")]
        return Tally(np.concatenate((self.sums, fresh.sums))[rows])


class _Part(NamedTuple):
    sums: k.Sums
    corners: k.Points
    """Of the hulls, object after object."""
    corner_counts: k.Sums


def tally(
    labels: Any,
    maps: ResultArrays | None = None,
    box: Box | None = None,
    report: Report = lambda share: None,
) -> Tally:
    """Of any plane that can be sliced, or of a `box` of it. A label may be in several pieces.

    `maps` cover the same image as the labels, at any resolution.
    """
    check_size(labels.shape)
    box = Box.of(labels.shape) if box is None else box & Box.of(labels.shape)
    tiles = [tile & box for tile in box.tiles(TILE, TILE)]
    total, lock = 0, Lock()

    def count(objects: int) -> None:
        nonlocal total
        with lock:
            total += objects
        if total > MAX_OBJECTS:
            raise InputError(
                f"There are over {MAX_OBJECTS:,} objects, which is past the limit for one image. "
                "Is it a picture, and not labels?"
            )

    parts = [p for p in over_tiles(lambda t: _part(labels, maps, t, count), tiles, report) if p]
    if len(parts) < 2:
        return Tally(parts[0].sums if parts else np.zeros((0, k.COLUMNS), np.int64))
    return Tally(_merged(_Part(*map(np.concatenate, zip(*parts, strict=True)))))


def _part(
    labels: Any, maps: ResultArrays | None, tile: Box, count: Callable[[int], None]
) -> _Part | None:
    extent = tile.grown(k.HALO)
    window = read_labels(labels, extent)
    runs, names = label_runs(window, Box.of(window.shape))
    runs[:, START:] = runs[:, START:].clip(k.HALO, window.shape[1] - k.HALO)
    rows = runs[:, ROW]
    own = (rows >= k.HALO) & (rows < len(window) - k.HALO) & (rle.lengths(runs) > 0)
    if not len(names := names[own]):
        return None
    order = np.argsort(names, kind="stable")
    runs, firsts = runs[own][order], _firsts(names[order])
    count(len(firsts) - 1)
    sums = k.sum_shapes(window, extent.top, extent.left, runs, firsts)
    ends = rle.moved(runs, extent.top, extent.left)[:, [ROW, START, ROW, STOP]]
    ends[:, 3] -= 1
    corners, counts, sums[:, k.HULL] = k.hulls(
        np.ascontiguousarray(ends).reshape(-1, 2), 2 * firsts
    )

    def under(plane: ChunkedArray, stride: int, unit: int = 0) -> k.Sums:
        assert maps is not None
        rows, columns = nearest(extent, labels.shape, maps.shape, stride)
        box = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        values = (plane.read(box) * unit).astype(np.int64) if unit else plane.read(box)
        return k.sum_values(values, rows - box.top, columns - box.left, runs, firsts)

    sums[:, k.PROBABILITY] = under(maps.object[0], 1)[:, 0] if maps else _NO_MAPS
    if maps and maps.rate and maps.rate_stride:
        sums[:, [k.RATE, k.RATED]] = under(maps.rate[0], maps.rate_stride, k.RATE_UNIT)
    return _Part(sums, corners, counts)


def _firsts(names: NDArray[Any]) -> NDArray[np.int64]:
    """Where each stretch of one name begins, and last their end."""
    return np.concatenate(([0], np.flatnonzero(names[1:] != names[:-1]) + 1, [len(names)]))


def _merged(parts: _Part) -> k.Sums:
    """Most objects lie in one tile, and only need putting in order."""
    order = np.argsort(parts.sums[:, k.LABEL], kind="stable")
    firsts = _firsts(parts.sums[order, k.LABEL])
    merged, pieces = parts.sums[order[firsts[:-1]]], np.diff(firsts)
    if (is_split := pieces > 1).any():
        was_split = np.zeros(len(order), bool)
        was_split[order] = np.repeat(is_split, pieces)
        corners = parts.corners[np.repeat(was_split, parts.corner_counts)]
        merged[is_split] = _joined(
            _Part(parts.sums[was_split], corners, parts.corner_counts[was_split])
        )
    return merged


def _joined(parts: _Part) -> k.Sums:
    sums = parts.sums[np.lexsort(parts.sums[:, [k.TOP_START, k.TOP, k.LABEL]].T)]
    firsts = _firsts(sums[:, k.LABEL])
    begins, pieces = firsts[:-1], np.diff(firsts)
    merged = sums[begins]
    merged[:, k.AREA :] = np.add.reduceat(sums[:, k.AREA :], begins)
    merged[:, k.PROBABILITY] = merged[:, k.PROBABILITY].clip(_NO_MAPS)
    merged[:, k.LEFT] = np.minimum.reduceat(sums[:, k.LEFT], begins)
    sums[sums[:, k.TOP] != np.repeat(merged[:, k.TOP], pieces), k.TOP_STOP] = 0
    far = [k.BOTTOM, k.RIGHT, k.TOP_STOP]
    merged[:, far] = np.maximum.reduceat(sums[:, far], begins)
    owners = np.repeat(parts.sums[:, k.LABEL], parts.corner_counts)
    order = np.lexsort((parts.corners[:, 1], parts.corners[:, 0], owners))
    merged[:, k.HULL] = k.hulls(parts.corners[order], _firsts(owners[order]))[2]
    return merged
