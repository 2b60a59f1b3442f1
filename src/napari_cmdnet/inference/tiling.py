"""Choose the area of the grid to segment, and cut it into tiles.

Both are done in *cells*: squares of `CELL` grid pixels, counted from the image's origin. Tiles lie
on cells because shifting an image by a few pixels changes the network's answer.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import CHUNK
from napari_cmdnet.core.geometry import Box, Shape, round_up
from napari_cmdnet.core.rle import Runs

CELL = 32
"""The side of a cell, in grid pixels."""
Cells = NDArray[np.bool_]
"""A mask with one value for each cell of a grid."""

# What one more call of the network costs, in cells.
_CALL_COST = 48
_SMALL_TILE_SIZE = 1024

_Length = TypeVar("_Length", int, NDArray[np.intp])


@dataclass(frozen=True)
class Area:
    """The part of a grid to segment."""

    wanted: Cells
    """The cells that are segmented in any case."""
    allowed: Cells
    """Where an object that leaves the wanted cells is followed. It includes them."""
    touches: Callable[[Runs], NDArray[np.bool_]] | None = None
    """If given, only objects with a run for which this holds are kept."""

    @classmethod
    def whole(cls, shape: Shape) -> "Area":
        """Return the area that covers a grid of this shape."""
        cells = cell_mask([Box.from_shape(shape)], shape)
        return cls(wanted=cells, allowed=cells)


def cell_mask(boxes: Iterable[Box], shape: Shape) -> Cells:
    """Mark the cells that these boxes touch, on a grid of this shape."""
    cells = np.zeros(Box.from_shape(shape).coarser(CELL).shape, bool)
    for box in boxes:
        cells[box.coarser(CELL).slices] = True
    return cells


def dilate_cells(cells: Cells, steps: int) -> Cells:
    """Return a mask dilated by a square, `steps` cells in each direction."""
    cells = cells.copy()
    for view in (cells, cells.T):
        for _ in range(steps):
            view[1:] |= view[:-1].copy()
            view[:-1] |= view[1:].copy()
    return cells


def halo_for(tile_size: int, halo: int) -> int:
    """Return how many grid pixels around a tile the network reads.

    Small tiles have more seams, so they read further than the model's `halo`.
    """
    return halo + 2 * CELL if tile_size < _SMALL_TILE_SIZE else halo


def plan_tiles(wanted: Cells, forbidden: Cells, tile_size: int, halo: int) -> list[Box]:
    """Return disjoint tiles that hold every wanted cell and no forbidden one.

    Args:
        wanted: The cells to cover, unless they are forbidden.
        forbidden: The cells to stay out of.
        tile_size: The longest side of a tile, in grid pixels.
        halo: How many grid pixels are read around each tile, which is what a cut costs.

    Returns:
        Boxes of whole cells, in grid pixels. The last ones may pass the grid's edge.
    """
    wanted = wanted & ~forbidden
    if not wanted.any():
        return []
    extent = _bbox(wanted, Box.from_shape(wanted.shape))
    max_side = max(tile_size // CELL, 1)
    if max(extent.shape) <= max_side:
        blocks: Iterable[Box] = [extent]
    else:
        blocks = extent.tiles(*(_even_step(side, max_side) for side in wanted.shape))
    margin = 2 * halo // CELL
    return [
        tile.finer(CELL)
        for block in blocks
        for tile in _cheapest_tiles(wanted, forbidden, block & extent, margin)
    ]


def _even_step(side: int, max_step: int) -> int:
    """Return the step that cuts `side` into the fewest, most equal parts; in chunks if it can."""
    chunk_cells = CHUNK[0] // CELL
    part_count = -(-side // max_step)
    step = -(-side // part_count)
    if max_step % chunk_cells or side < 4 * max_step:
        return step
    return round_up(step, chunk_cells)


def _bbox(cells: Cells, box: Box) -> Box:
    """Return the bounding box of the marked cells in `box`, of which there must be one."""
    part = cells[box.slices]
    rows = np.flatnonzero(part.any(1))
    columns = np.flatnonzero(part.any(0))
    local = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
    return local.moved(box.top, box.left)


def _cheapest_tiles(wanted: Cells, forbidden: Cells, box: Box, margin: int) -> Iterator[Box]:
    """Cut `box` in two, again and again, while it must be or while that saves the network work."""
    if not wanted[box.slices].any():
        return
    box = _bbox(wanted, box)
    wanted_here = wanted[box.slices]
    forbidden_here = forbidden[box.slices]
    uncut_cost = np.inf if forbidden_here.any() else _cost(box.shape[0], box.shape[1], margin)
    row_cost, rows_above = _best_cut(wanted_here, forbidden_here, margin)
    column_cost, columns_left = _best_cut(wanted_here.T, forbidden_here.T, margin)
    if uncut_cost <= min(row_cost, column_cost):
        yield box
        return
    if row_cost <= column_cost:
        cut = box.top + rows_above
        halves = box._replace(bottom=cut), box._replace(top=cut)
    else:
        cut = box.left + columns_left
        halves = box._replace(right=cut), box._replace(left=cut)
    for half in halves:
        yield from _cheapest_tiles(wanted, forbidden, half, margin)


def _best_cut(wanted: Cells, forbidden: Cells, margin: int) -> tuple[float, int]:
    """Return the cost of the cheapest cut between two rows, and the number of rows above it.

    The cost is infinite if no such cut can help.
    """
    if len(wanted) == 1 or wanted.all():
        return np.inf, 0
    costs = _leading_costs(wanted, margin) + _leading_costs(wanted[::-1], margin)[::-1]
    if forbidden.any():
        is_along_forbidden = (forbidden[1:] != forbidden[:-1]).any(1)
        costs = np.where(is_along_forbidden, costs, np.inf)
    return costs.min(), int(costs.argmin()) + 1


def _leading_costs(cells: Cells, margin: int) -> NDArray[np.float64]:
    """Return the cost of a tile around the first row, the first two, and so on to all but one."""
    height, width = cells.shape
    is_used = cells.any(1)
    bottom = np.maximum.accumulate(np.where(is_used, np.arange(1, height + 1), 0))
    left = np.minimum.accumulate(np.where(is_used, cells.argmax(1), width))
    right = np.maximum.accumulate(np.where(is_used, width - cells[:, ::-1].argmax(1), 0))
    return np.asarray(_cost(bottom, right - left, margin), float)[:-1]


def _cost(height: _Length, width: _Length, margin: int) -> _Length:
    """Return the network's work for a tile, in cells. `margin` is the halo of both sides."""
    return (height + margin) * (width + margin) + _CALL_COST
