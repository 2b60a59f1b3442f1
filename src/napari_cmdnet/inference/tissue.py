"""Find the bare glass of a slide, which need not be segmented.

Glass is told by being flat, not by being bright: the palest tissue still has texture.
"""

import numpy as np

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.images.tones import read_brightfield
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.inference.tiling import CELL, Area, Cells, dilated

_SAMPLES_PER_CELL = 4
# Of 255. Averaged over a sample's area, a scanner's noise and JPEG's steps stay below it.
_FLAT_RANGE = 3.5
_MARGIN_CELLS = 2
# Glass that tissue encloses is segmented too, up to this area: it may be a lumen.
_LARGEST_LUMEN_CELLS = 64 * 64
_SOURCE_PIXELS_AT_ONCE = 8192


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
