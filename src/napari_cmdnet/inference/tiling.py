"""Choose the tiles to compute, leaving out the bare glass of a slide.

Glass is told by being flat, not by being bright: the palest tissue still has texture.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import CHUNK
from napari_cmdnet.core.geometry import Box, Shape, round_up
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.images.bit_depth import read_brightfield
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.inference.job import Job

CELL = 32
Cells = NDArray[np.bool_]
# What one more call of the network costs, in cells.
_CALL_COST = 48

_SAMPLES_PER_CELL = 4
# Of 255. Averaged over a sample's area, a scanner's noise and JPEG's steps stay below it.
_FLAT_RANGE = 3.5
_MARGIN_CELLS = 2
# Glass that tissue encloses is segmented too, up to this area: it may be a lumen.
_LARGEST_LUMEN_CELLS = 64 * 64
_SOURCE_PIXELS_AT_ONCE = 8192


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


def tissue_area(job: Job, monitor: Monitor) -> Area:
    """Objects are still followed into glass, so what is skipped cannot cut one."""
    whole = Area.whole(job.grid.shape)
    if not job.is_brightfield:
        return whole
    textured = _textured(job, monitor)
    return Area(_with_lumens(dilated(textured, _MARGIN_CELLS)), whole.allowed)


def _textured(job: Job, monitor: Monitor) -> Cells:
    source, cells = job.source, Box.of(job.grid.shape).coarser(CELL)
    sample = CELL // _SAMPLES_PER_CELL
    shape = Box.of(job.grid.shape).coarser(sample).shape
    level = source.level_for(shape)
    steps = [n * sample / side for n, side in zip(level.shape, job.grid.shape, strict=True)]
    block = max(min(int(_SOURCE_PIXELS_AT_ONCE / max(steps) / _SAMPLES_PER_CELL), 256), 1)
    textured = np.zeros(cells.shape, bool)
    for tile in cells.tiles(block, block):
        monitor.check()
        box = tile & cells
        rows, columns = (
            triangle_taps(np.arange(span.start, span.stop).clip(max=last - 1), step, length)
            for span, last, step, length in zip(
                box.finer(_SAMPLES_PER_CELL).slices, shape, steps, level.shape, strict=True
            )
        )
        pixels = resample(
            lambda part: read_brightfield(source, level, part), rows, columns, (1,) * 3, (0,) * 3
        )
        low = high = pixels[::_SAMPLES_PER_CELL, ::_SAMPLES_PER_CELL]
        for y, x in np.ndindex(_SAMPLES_PER_CELL, _SAMPLES_PER_CELL):
            values = pixels[y::_SAMPLES_PER_CELL, x::_SAMPLES_PER_CELL]
            low, high = np.minimum(low, values), np.maximum(high, values)
        textured[box.slices] = ((high - low) > _FLAT_RANGE).any(2)
    return textured


def _with_lumens(tissue: Cells) -> Cells:
    glass = rle.of_mask(~tissue)
    names, count = rle.components(glass)
    height, width = tissue.shape
    at_edge = (glass[:, :2] == 0).any(1) | (glass[:, 0] == height - 1) | (glass[:, 2] == width)
    is_lumen = (np.bincount(names, rle.lengths(glass), count) <= _LARGEST_LUMEN_CELLS) & (
        np.bincount(names, at_edge, count) == 0
    )
    return tissue | rle.to_mask(glass[is_lumen[names]], Box.of(tissue.shape))
