"""Find the cells of a brightfield slide that are bare glass, where the network need not run.

Glass is told by being flat, not by being bright: the palest tissue still has texture. Objects are
followed into skipped glass, so that it cannot cut one.
"""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.rle import ROW, START, STOP
from napari_cmdnet.images.pixel_values import read_brightfield
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.predictor import Predictor, Window
from napari_cmdnet.inference.tiling import CELL, Area, Cells, dilate_cells
from napari_cmdnet.labels.result import CERTAIN

_SAMPLES_PER_CELL = 4
# The side of a block that is searched for tissue at once, in the image's pixels and in cells.
_MAX_BLOCK_PIXELS = 8192
_MAX_BLOCK_CELLS = 256

# Contrasts within a cell, of 255. A scanner's noise and JPEG's steps stay below the first. Its
# stripes and the edges of mounting medium stay below the second, which normal tissue is far above.
_FLAT = 3.5
_FAINT = 12
# On a pale slide, only this share of the contrast of its stronger cells is still faint.
_FAINT_SHARE = 1 / 6
_STRONGER_QUANTILE = 0.9

# Glass that tissue encloses is segmented too, up to this area: it may be a lumen.
_LARGEST_LUMEN_CELLS = 64 * 64
_LARGEST_SPECK_CELLS = 3
"""A patch of up to this many cells a side is mostly dust."""
_SPECKS_AT_ONCE = 64
_SUSPECTED_SHARE = 0.2
"""A speck is segmented if a glance at it gives this share of the object threshold."""


def tissue_cells(job: Job, monitor: Monitor) -> Cells:
    """Mark the cells that are not bare glass. In fluorescence, that is all of them."""
    if not job.is_brightfield:
        return Area.whole(job.grid.shape).wanted
    contrast = _contrast_per_cell(job, monitor)
    textured = contrast > _FLAT
    if not textured.any():
        return textured
    stronger = float(np.quantile(contrast[textured], _STRONGER_QUANTILE))
    faint = min(_FAINT_SHARE * stronger, _FAINT)
    # Faint marks on the glass are thin, and faint tissue is not.
    is_broad = dilate_cells(~dilate_cells(~textured, 1), 1)
    return is_broad | (textured & (contrast > faint))


def tissue_area(job: Job, predictor: Predictor, monitor: Monitor) -> Area:
    """Return the area to segment on a slide: its tissue, and the specks that may be objects.

    A tile with its halo would cost a hundred times as much as a glance at a speck does.
    """
    tissue = tissue_cells(job, monitor)
    specks = _specks(tissue) if job.is_brightfield else []
    threshold = _SUSPECTED_SHARE * job.labelling.object_threshold * CERTAIN
    for first in range(0, len(specks), _SPECKS_AT_ONCE):
        some = specks[first : first + _SPECKS_AT_ONCE]
        extents = [speck.finer(CELL).expanded(CELL // 2) for speck in some]
        windows = [Window(extent, extent, job.read(extent)) for extent in extents]
        for speck, maps in zip(some, predictor.predict(windows, False, monitor.check), strict=True):
            if maps.object.max() <= threshold:
                tissue[speck.slices] = False
    wanted = _fill_lumens(dilate_cells(tissue, 1))
    return Area(wanted=wanted, allowed=np.ones_like(wanted))


def _contrast_per_cell(job: Job, monitor: Monitor) -> NDArray[np.float32]:
    """Return each cell's range of colour, judged by a few samples of a coarse level."""
    source = job.source
    all_cells = Box.from_shape(job.grid.shape).coarser(CELL)
    sample_side = CELL // _SAMPLES_PER_CELL
    sample_shape = Box.from_shape(job.grid.shape).coarser(sample_side).shape
    level = source.level_for(sample_shape)
    # The level's pixels per sample, along each axis.
    steps = [level.shape[axis] * sample_side / job.grid.shape[axis] for axis in (0, 1)]

    def read_samples(cells: Box) -> NDArray[np.float32]:
        taps = []
        for axis, span in enumerate(cells.finer(_SAMPLES_PER_CELL).slices):
            positions = np.arange(span.start, span.stop).clip(max=sample_shape[axis] - 1)
            taps.append(triangle_taps(positions, steps[axis], level.shape[axis]))
        rows, columns = taps
        return resample(
            lambda part: read_brightfield(source, level, part), rows, columns, (1,) * 3, (0,) * 3
        )

    block_side = int(_MAX_BLOCK_PIXELS / max(steps) / _SAMPLES_PER_CELL)
    block_side = max(min(block_side, _MAX_BLOCK_CELLS), 1)
    contrast = np.zeros(all_cells.shape, np.float32)
    for block in all_cells.tiles(block_side, block_side):
        monitor.check()
        cells = block & all_cells
        contrast[cells.slices] = _range_per_cell(read_samples(cells)).max(2)
    return contrast


def _range_per_cell(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the highest less the lowest sample of each cell, for each channel."""
    low = high = samples[::_SAMPLES_PER_CELL, ::_SAMPLES_PER_CELL]
    for y, x in np.ndindex(_SAMPLES_PER_CELL, _SAMPLES_PER_CELL):
        values = samples[y::_SAMPLES_PER_CELL, x::_SAMPLES_PER_CELL]
        low = np.minimum(low, values)
        high = np.maximum(high, values)
    return high - low


def _fill_lumens(tissue: Cells) -> Cells:
    """Add the holes in the tissue that are small enough to be lumens."""
    glass = rle.from_mask(~tissue)
    labels, count = rle.components(glass)
    height, width = tissue.shape
    at_edge = (glass[:, ROW] == 0) | (glass[:, ROW] == height - 1)
    at_edge |= (glass[:, START] == 0) | (glass[:, STOP] == width)
    is_enclosed = np.bincount(labels, at_edge, count) == 0
    is_small = np.bincount(labels, rle.lengths(glass), count) <= _LARGEST_LUMEN_CELLS
    lumens = glass[(is_enclosed & is_small)[labels]]
    return tissue | rle.to_mask(lumens, Box.from_shape(tissue.shape))


def _specks(tissue: Cells) -> list[Box]:
    """Return the bounding boxes of the small patches of tissue, in cells."""
    runs = rle.from_mask(tissue)
    if not len(runs):
        return []
    labels, _ = rle.components(runs)
    order = np.argsort(labels, kind="stable")
    patches = np.split(runs[order], np.flatnonzero(np.diff(labels[order])) + 1)
    return [box for box in map(rle.bbox, patches) if max(box.shape) <= _LARGEST_SPECK_CELLS]
