"""Turn drawn regions into an area to segment. Objects that reach into a region are kept whole."""

import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.polygons import union_outline
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.formats.region_files import Regions, find_regions
from napari_cmdnet.inference.job import Job, Polygon
from napari_cmdnet.inference.tiling import CELL, Area, Cells, cell_mask, dilate_cells

if TYPE_CHECKING:
    from shapely import Geometry

# How many grid pixels past a region an object is followed.
_FOLLOW_PIXELS = 1024
# Most objects end within this, and following one further costs a tile with all its halo.
_MARGIN_CELLS = 4
# From the centre of a cell, this reaches just past its corners.
_PAST_CELL_CORNER = CELL * 0.75
# From the corners of a run to a line along its middle that stays clear of its neighbours.
_INTO_RUN = np.array([[0.5, 0.25], [0.5, -0.25]])


def with_image_file(job: Job, path: Path, read_regions: bool = True) -> Job:
    """Return the job with a note of its image's file, and with the regions that lie beside that."""
    path = path.expanduser().absolute()
    source = job.source
    named: Regions = ()
    if read_regions:
        named = find_regions(path, source.shape, bounds=source.bounds, scene=source.scene)[0]
    if named:
        included = tuple(np.array(region.vertices) for region in named if not region.ignore)
        ignored = tuple(np.array(region.vertices) for region in named if region.ignore)
        job = replace(job, regions=included or None, ignored=ignored)
    is_text = str(path).isprintable()  # JSON cannot hold a name whose bytes are not UTF-8
    notes = job.notes.changed(image_path=str(path) if is_text else None, regions=named)
    return replace(job, notes=notes)


def region_area(
    regions: tuple[Polygon, ...] | None, grid: Grid, ignored: tuple[Polygon, ...] = ()
) -> Area:
    """Return the area to segment for some regions, less the ignored ones.

    If `regions` is None, the ignored ones are taken from the whole image.
    """
    import shapely

    outline = _outline(regions, grid, ignored)
    shapely.prepare(outline)
    touched_cells = _cells_centred_in(outline, _PAST_CELL_CORNER, grid)
    inner_cells = _cells_centred_in(outline, -_PAST_CELL_CORNER, grid)
    lock = threading.Lock()

    def touches(runs: Runs) -> NDArray[np.bool_]:
        # Only the runs that do not start well inside need the exact test.
        hits: NDArray[np.bool_] = inner_cells[runs[:, ROW] // CELL, runs[:, START] // CELL]
        ends = runs[~hits][:, [[ROW, START], [ROW, STOP]]] + _INTO_RUN
        with lock:  # a prepared geometry is not safe to share between threads
            hits[~hits] = shapely.intersects(outline, shapely.linestrings(ends))
        return hits

    return Area(
        wanted=dilate_cells(touched_cells, _MARGIN_CELLS),
        allowed=dilate_cells(touched_cells, _FOLLOW_PIXELS // CELL),
        touches=touches,
    )


def _outline(
    regions: tuple[Polygon, ...] | None, grid: Grid, ignored: tuple[Polygon, ...]
) -> "Geometry":
    """Return what is to be segmented as one shape, in (row, column) on the grid."""
    import shapely

    outline = shapely.box(*Box.from_shape(grid.shape))
    if regions is not None:
        outline = union_outline(regions, grid)
    if outline.area == 0:
        raise InputError("The regions cover no part of the image.")
    if ignored:
        outline = outline.difference(union_outline(ignored, grid))
        if outline.area == 0:
            raise InputError("The regions to ignore leave nothing to segment.")
    return outline


def _cells_centred_in(outline: "Geometry", margin: float, grid: Grid) -> Cells:
    """Mark the cells in the outline's bounding box whose centres it holds, once grown by `margin`.

    A negative margin shrinks it.
    """
    import shapely

    cells = cell_mask([], grid.shape)
    top, left, bottom, right = (int(edge) for edge in outline.bounds)
    extent = Box(top, left, bottom + 1, right + 1).coarser(CELL) & Box.from_shape(cells.shape)
    rows, columns = (index * CELL + CELL / 2 for index in np.ogrid[extent.slices])
    buffered = outline.buffer(margin)
    shapely.prepare(buffered)
    cells[extent.slices] = shapely.intersects_xy(buffered, rows, columns)
    return cells
