"""The pixels that are analysed, those of each named region, and how much of them is covered."""

from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.rle import ROW, Runs
from napari_cmdnet.core.tiles import nearest, read_labels
from napari_cmdnet.formats.drawings import Drawing
from napari_cmdnet.formats.region_files import Regions, read_regions
from napari_cmdnet.labels.provenance import Vertices
from napari_cmdnet.measurement.specimen import Specimen

# So that no pixel centre lies on an edge, and regions that share an edge share no pixel.
_NUDGE = np.sqrt([7, 5]) * 1e-5
# A region may be nudged after it was segmented. The tables give the area that was analysed.
LEAST_SEGMENTED_SHARE = 0.99


def regions_in(path: Path, image_shape: Shape, bounds: Box | None = None) -> Regions:
    """Of a file that the user has named, which must have some."""
    if not (regions := read_regions(path.expanduser(), image_shape, bounds)):
        raise InputError(f"{path} has no regions: only annotations with an area count.")
    return regions


class Cover(NamedTuple):
    """Of one tile."""

    counts: NDArray[np.int64]
    """Pixels of tissue and of objects, in the analysed area and then in each region."""
    reaching: NDArray[np.uint32]
    """The labels that reach into the wanted pixels."""


class Zones:
    """What is analysed, in the pixels of the labels.

    A region that was not segmented is refused, since it would pass for one without objects.
    """

    def __init__(self, specimen: Specimen) -> None:
        grid, regions = specimen.grid, specimen.regions
        ignored = [region.vertices for region in regions if region.ignore]
        pieces: dict[str, list[Vertices]] = {}
        for region in regions:
            if not region.ignore:
                pieces.setdefault(region.name, []).append(region.vertices)
        included = [piece for same_name in pieces.values() for piece in same_name]
        self.wanted = _runs(included or None, ignored, grid) if regions else None
        """What the named regions leave, if there are any."""
        segmented = [_runs(run.regions, run.ignored, grid) for run in specimen.runs]
        whole = rle.of_box(Box.of(grid.shape))
        self.analysed = rle.union(*segmented) if segmented else whole
        if self.wanted is not None:
            self.analysed = rle.both(self.analysed, self.wanted)
        self.is_whole = rle.area(self.analysed) == rle.area(whole)
        wanted = whole if self.wanted is None else self.wanted
        self.segmented_share = _share(self.analysed, wanted)
        """How much of what the regions leave, or of the whole image, was segmented."""
        self.named: dict[str, Runs] = {}
        for name, polygons in pieces.items():
            runs = _runs(polygons, (), grid)
            runs = rle.both(runs, _rows_of(wanted, _bounds(runs)))
            self.named[name] = rle.both(runs, _rows_of(self.analysed, _bounds(runs)))
            if (share := _share(self.named[name], runs)) < LEAST_SEGMENTED_SHARE:
                raise InputError(
                    f"{1 - share:.0%} of the region '{name}' in {specimen.name} has not been "
                    f"segmented, so its {specimen.objects} cannot be counted. Segment the image "
                    "again, with its present regions or as a whole."
                )
        self.all = [self.analysed, *self.named.values()]
        self._boxes = np.array([_bounds(zone) for zone in self.all])

    def members(self, points: NDArray[np.int64]) -> list[NDArray[np.intp]]:
        """For each of `all`, which of these pixels it holds."""
        order = np.argsort(points[:, 0]) if self.named else np.arange(0)
        rows, columns = points[order].T.copy()
        found = [np.flatnonzero(rle.contains(self.analysed, points.astype(float)))]
        for zone, (top, left, bottom, right) in zip(self.all[1:], self._boxes[1:], strict=True):
            band = slice(*np.searchsorted(rows, (top, bottom)))
            near = order[band][(columns[band] >= left) & (columns[band] < right)]
            found.append(np.sort(near[rle.contains(zone, points[near].astype(float))]))
        return found

    def mask(self, shape: Shape, coarse: Shape) -> NDArray[np.bool_]:
        """The analysed part of labels of `shape`, in a picture of the shape `coarse`."""
        if self.is_whole:
            return np.ones(coarse, bool)
        rows, columns = nearest(Box.of(coarse), coarse, shape)
        return rle.contains(self.analysed, np.stack(np.meshgrid(rows, columns, indexing="ij"), 2))

    def cover(self, labels: Any, tissue: NDArray[np.bool_] | None, tile: Box) -> Cover:
        """Objects are tissue too, such as a lumen that looks like glass."""
        values = read_labels(labels, tile)
        objects = covered = values > 0
        if tissue is not None:
            rows, columns = nearest(tile, labels.shape, tissue.shape)
            covered = tissue[rows[0] : rows[-1] + 1, columns][rows - rows[0]] | objects
        counts = np.zeros((len(self.all), 2), np.int64)
        is_near = ((self._boxes[:, :2] < tile[2:]) & (self._boxes[:, 2:] > tile[:2])).all(1)
        for at in np.flatnonzero(is_near):
            count = counts[at]
            if len(runs := _within(self.all[at], tile)):
                places = rle.positions(runs, tile), rle.lengths(runs)
                count[:] = [
                    np.count_nonzero(rle.take(m.ravel(), *places)) for m in (covered, objects)
                ]
                if tissue is None:
                    count[0] = rle.area(runs)
        reaching = np.empty(0, np.uint32)
        if self.wanted is not None and len(runs := _within(self.wanted, tile)):
            packed = rle.take(values.ravel(), rle.positions(runs, tile), rle.lengths(runs))
            reaching = np.unique(packed[rle.split(runs, packed)[1]])
        return Cover(counts, reaching)


def _share(part: Runs, whole: Runs) -> float:
    return rle.area(part) / rle.area(whole) if len(whole) else 1.0


def _bounds(runs: Runs) -> Box:
    return rle.bounds(runs) if len(runs) else Box(0, 0, 0, 0)


def _rows_of(runs: Runs, box: Box) -> Runs:
    rows = runs[:, ROW]  # np.searchsorted would copy this column
    return runs[bisect_left(rows, box.top) : bisect_left(rows, box.bottom)]


def _within(runs: Runs, tile: Box) -> Runs:
    return rle.both(_rows_of(runs, tile), rle.of_box(tile))


def _runs(included: Iterable[Vertices] | None, ignored: Iterable[Vertices], grid: Grid) -> Runs:
    def united(polygons: Iterable[Vertices]) -> Runs:
        rings = [[np.array(polygon)[:, ::-1] + 0.5 - _NUDGE] for polygon in polygons]
        return rle.union(Drawing(rings).runs(grid)) if rings else rle.NONE

    runs = rle.of_box(Box.of(grid.shape)) if included is None else united(included)
    return rle.without(runs, united(ignored))
