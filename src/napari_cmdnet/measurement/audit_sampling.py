"""Draw a random sample of places from the images of a study.

Each image is cut into *cells* that hold a few objects. An object belongs to the cell of its centre,
so it has one chance of being drawn whatever its size. Cells are drawn by priority sampling: each
gets a random number divided by its `size`, and the lowest come first. The first n of that order are
a sample with known probabilities for any n, so an audit can be extended, and in a small study it
ends as a full count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.tissue import USUAL_PIXEL_SIZE
from napari_cmdnet.labels.provenance import PackedMask
from napari_cmdnet.measurement.measurement import Tissue
from napari_cmdnet.measurement.region_stats import compute_region_stats
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.zones import Zones

_CELL_AREA = 8
"""In mean areas of an object. Where objects take half of the tissue, a cell then holds four."""
_SIDE_WITHOUT_OBJECTS = 300
"""In µm."""
_MIN_SIDE = 16
"""In pixels of the labels."""
_BARE_TISSUE = 0.5
"""What a square of tissue adds to a cell's size, in objects: one may have been missed there."""
_MIN_TISSUE_SHARE = 0.1
"""A sliver of tissue counts for this much of a square, which bounds its weight if it is drawn."""
_BLOCK = 3
"""A block of this many squares each way is one cell if it has no object, as it is seen at once."""
_MASK_SHAPE = (512, 512)
"""Of the mask of an image that is all tissue."""


@dataclass(frozen=True, eq=False)
class Survey:
    """All that sampling needs of one plane, in the pixels of its labels. It holds no pixels."""

    grid: Grid
    spacing: tuple[float, float]
    """The height and width of a pixel of the labels, in µm."""
    labels: NDArray[np.int64]
    """Of the objects whose centres lie in the analysed area."""
    centres: NDArray[np.int32]
    boxes: NDArray[np.int32]
    object_area: float
    """Of all those objects together, in µm²."""
    tissue: PackedMask
    """A coarse mask of the analysed tissue."""

    @classmethod
    def from_specimen(cls, specimen: Specimen, monitor: Monitor | None = None) -> "Survey":
        """Read all of a specimen's labels, a tile at a time."""
        monitor = monitor or Monitor()
        grid = specimen.grid
        zones = Zones(specimen)
        stats = compute_region_stats(specimen.labels, progress=monitor.update)
        stats = stats.select(rle.contains(zones.analysed, np.rint(stats.centres)))
        tissue = Tissue.from_specimen(specimen).mask
        if tissue is None:
            tissue = np.ones(np.minimum(_MASK_SHAPE, grid.shape), bool)
        is_analysed = zones.analysed_mask(grid.shape, Box.from_shape(tissue.shape).shape)
        height, width = np.multiply(grid.step, specimen.pixel_size or USUAL_PIXEL_SIZE).tolist()
        return cls(
            grid=grid,
            spacing=(height, width),
            labels=stats.labels.copy(),
            centres=np.rint(stats.centres).astype(np.int32),
            boxes=stats.boxes.astype(np.int32),
            object_area=float(stats.pixels.sum()) * height * width,
            tissue=PackedMask.of(tissue & is_analysed),
        )

    def objects_in(self, box: Box) -> NDArray[np.bool_]:
        """Return which of the objects belong to a cell."""
        return np.asarray(((self.centres >= box[:2]) & (self.centres < box[2:])).all(1))


class Cells(NamedTuple):
    """Cells of several planes, as arrays with one value or row for each."""

    planes: NDArray[np.intp]
    """Which survey it is of."""
    boxes: NDArray[np.int64]
    sizes: NDArray[np.float64]
    """What its probability of being drawn is proportional to."""
    ranks: NDArray[np.float64]
    """A random number from 0 to 1, divided by the size."""

    @classmethod
    def in_random_order(
        cls,
        planes: NDArray[np.intp],
        boxes: NDArray[np.int64],
        sizes: NDArray[np.float64],
        random: np.random.Generator,
    ) -> "Cells":
        """Give each cell a rank."""
        return cls(planes, boxes, sizes, ranks=random.random(len(sizes)) / sizes)

    def lowest(self, count: int) -> "Cells":
        """Return at most `count` cells of the lowest ranks, the lowest first."""
        order = np.argsort(self.ranks)[:count]
        return Cells(self.planes[order], self.boxes[order], self.sizes[order], self.ranks[order])


def cell_side(surveys: Sequence[Survey]) -> float:
    """Return the side in µm of the squares that cells are made of, all over a study."""
    count = sum(len(survey.labels) for survey in surveys)
    if not count:
        return _SIDE_WITHOUT_OBJECTS
    mean_area = sum(survey.object_area for survey in surveys) / count
    return float(np.sqrt(_CELL_AREA * mean_area))


def list_cells(survey: Survey, side: float) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the boxes and sizes of a plane's cells that hold tissue or an object.

    A size is the root of the number of objects. That is how the spread of a count of errors grows,
    and drawing in proportion to the spread gives the least variance.
    """
    tissue = survey.tissue.to_dense().astype(np.float32)
    edges = []
    indices = []
    for axis, (length, spacing) in enumerate(zip(survey.grid.shape, survey.spacing, strict=True)):
        count = max(round(length / max(side / spacing, _MIN_SIDE)), 1)
        axis_edges = np.arange(count + 1) * length // count
        edges.append(axis_edges)
        indices.append(np.searchsorted(axis_edges, survey.centres[:, axis], "right") - 1)
        edges_in_mask = axis_edges * tissue.shape[axis] // length
        widths = np.expand_dims(np.diff(edges_in_mask).clip(1), 1 - axis)
        tissue = np.add.reduceat(tissue, edges_in_mask[:-1], axis) / widths
    counts = np.zeros(tissue.shape, np.int64)
    np.add.at(counts, tuple(indices), 1)
    tissue_shares = np.where(tissue > 0, tissue.clip(_MIN_TISSUE_SHARE), 0)
    amounts = counts + _BARE_TISSUE * tissue_shares

    is_bare_block = _sum_blocks(counts) == 0
    height, width = Box.from_shape(counts.shape).shape
    in_bare_block = is_bare_block.repeat(_BLOCK, 0).repeat(_BLOCK, 1)[:height, :width]
    block_edges = [np.append(axis_edges[:-1:_BLOCK], axis_edges[-1]) for axis_edges in edges]
    all_boxes = []
    all_amounts = []
    for (down, across), own in (
        (edges, amounts * ~in_bare_block),
        (block_edges, _sum_blocks(amounts) * is_bare_block),
    ):
        rows, columns = np.nonzero(own)
        corners = down[rows], across[columns], down[rows + 1], across[columns + 1]
        all_boxes.append(np.column_stack(corners))
        all_amounts.append(own[rows, columns])
    return np.concatenate(all_boxes), np.sqrt(np.concatenate(all_amounts))


def _sum_blocks(values: NDArray[np.number]) -> NDArray[np.float64]:
    down, across = (np.arange(0, length, _BLOCK) for length in values.shape)
    return np.asarray(np.add.reduceat(np.add.reduceat(values, down, 0), across, 1), float)


def draw_cells(surveys: Sequence[Survey], count: int, random: np.random.Generator) -> Cells:
    """Return the first `count` cells of a random order, or all if the study has no more."""
    side = cell_side(surveys)
    candidates = []
    for number, survey in enumerate(surveys):
        boxes, sizes = list_cells(survey, side)
        cells = Cells.in_random_order(np.full(len(sizes), number), boxes, sizes, random)
        candidates.append(cells.lowest(count))
    return Cells(*map(np.concatenate, zip(*candidates, strict=True))).lowest(count)


def inclusion_probabilities(sizes: NDArray[np.float64], next_rank: float) -> NDArray[np.float64]:
    """Return the probability that each of the first cells of an order had of being among them.

    Args:
        sizes: Those of the first cells.
        next_rank: The rank of the cell that follows them, or infinity if there is none.
    """
    return np.minimum(sizes * next_rank, 1)
