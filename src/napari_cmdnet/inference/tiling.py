"""Which tiles to compute. Tiles are made of cells, so that all keep the network's alignment."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.geometry import Box, Shape, round_up
from napari_cmdnet.runs import Runs
from napari_cmdnet.storage.chunked import CHUNK

CELL = 32
Cells = NDArray[np.bool_]
# What one more call of the network costs, in cells.
_CALL_COST = 48


@dataclass(frozen=True)
class Area:
    """The part of a grid to segment."""

    wanted: Cells
    allowed: Cells
    """Where an object that leaves the wanted cells is followed. It includes them."""
    touches: Callable[[Runs], NDArray[np.bool_]] | None = None
    """If given, only objects with a run for which this holds are kept."""

    @classmethod
    def whole(cls, shape: Shape) -> "Area":
        cells = cells_of([Box.of(shape)], shape)
        return cls(cells, cells)


def cells_of(boxes: Iterable[Box], shape: Shape) -> Cells:
    cells = np.zeros(Box.of(shape).coarser(CELL).shape, bool)
    for box in boxes:
        cells[box.coarser(CELL).slices] = True
    return cells


def dilated(cells: Cells, steps: int) -> Cells:
    cells = cells.copy()
    for view in (cells, cells.T):
        for _ in range(steps):
            view[1:] |= view[:-1].copy()
            view[:-1] |= view[1:].copy()
    return cells


def halo_for(tile_size: int, halo: int) -> int:
    """Small tiles have more seams, so they read further than the model's `halo`."""
    return halo + 2 * CELL * (tile_size < 1024)


def cover(wanted: Cells, forbidden: Cells, tile_size: int, halo: int) -> list[Box]:
    """Disjoint boxes of at most `tile_size` that hold every wanted cell and no forbidden one."""
    wanted = wanted & ~forbidden
    if not wanted.any():
        return []
    extent = _bounds(wanted, Box.of(wanted.shape))
    most = max(tile_size // CELL, 1)
    if max(extent.shape) <= most:
        blocks: Iterable[Box] = [extent]
    else:
        blocks = extent.tiles(*(_even_step(side, most) for side in wanted.shape))
    boxes = (
        box
        for block in blocks
        for box in _cheapest(wanted, forbidden, block & extent, 2 * halo // CELL)
    )
    return [box.finer(CELL) for box in boxes]


def _even_step(side: int, most: int) -> int:
    """The step that cuts `side` into the fewest, most equal parts; whole chunks where it can."""
    chunk = CHUNK[0] // CELL
    step = -(-side // -(-side // most))
    return step if most % chunk or side < 4 * most else round_up(step, chunk)


def _bounds(wanted: Cells, box: Box) -> Box:
    part = wanted[box.slices]
    rows, columns = np.flatnonzero(part.any(1)), np.flatnonzero(part.any(0))
    bounds = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
    return bounds.moved(box.top, box.left)


def _cheapest(wanted: Cells, forbidden: Cells, box: Box, margin: int) -> Iterator[Box]:
    """Cut `box` in two, again and again, while it must be or while that saves the network work."""
    if not wanted[box.slices].any():
        return
    box = _bounds(wanted, box)
    part, barred = wanted[box.slices], forbidden[box.slices]
    best, halves = np.inf if barred.any() else _cost(*box.shape, margin), None
    for across, (cells, bars) in enumerate(((part, barred), (part.T, barred.T))):
        if len(cells) > 1 and not cells.all():
            costs = _leading_costs(cells, margin) + _leading_costs(cells[::-1], margin)[::-1]
            if barred.any():
                costs = np.where((bars[1:] != bars[:-1]).any(1), costs, np.inf)
            if costs.min() < best:
                best, cut = costs.min(), box[across] + int(costs.argmin()) + 1
                near, far = (("bottom", "top"), ("right", "left"))[across]
                halves = box._replace(**{near: cut}), box._replace(**{far: cut})
    if halves is None:
        yield box
    else:
        for half in halves:
            yield from _cheapest(wanted, forbidden, half, margin)


def _cost(height: NDArray[np.intp] | int, width: NDArray[np.intp] | int, margin: int) -> float:
    return (height + margin) * (width + margin) + _CALL_COST  # type: ignore[return-value]


def _leading_costs(cells: Cells, margin: int) -> NDArray[np.float64]:
    """The cost of the bounds of the first row, the first two, and so on up to all but the last."""
    used, width = cells.any(1), cells.shape[1]
    bottom = np.maximum.accumulate(np.where(used, np.arange(1, len(cells) + 1), 0))
    left = np.minimum.accumulate(np.where(used, cells.argmax(1), width))
    right = np.maximum.accumulate(np.where(used, width - cells[:, ::-1].argmax(1), 0))
    return np.asarray(_cost(bottom, right - left, margin), float)[:-1]
