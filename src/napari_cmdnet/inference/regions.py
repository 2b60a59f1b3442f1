"""Drawn regions as an area to segment. Objects that reach into a region are kept whole."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.formats.region_files import Regions, regions_of
from napari_cmdnet.inference.job import Job, Polygon
from napari_cmdnet.inference.tiling import CELL, Area, Cells, cells_of, dilated

REACH = 1024
"""Grid pixels past a region to which an object is followed."""
_MARGIN_CELLS = 2
_PAST_CELL_CORNER = CELL * 0.75


def checked_polygon(vertices: Any) -> Polygon:
    try:
        polygon = np.asarray(vertices, np.float64)
    except (TypeError, ValueError):
        polygon = np.empty(0)
    if polygon.ndim != 2 or polygon.shape[1] != 2 or len(polygon) < 3:
        raise InputError("Each region must be three or more (row, column) vertices.")
    if not np.isfinite(polygon).all():
        raise InputError("A region has a vertex that is NaN or infinite.")
    return polygon


def of_file(job: Job, path: Path, read_regions: bool = True) -> Job:
    """The job with a note of its image's file, and within the regions that lie beside that."""
    path = path.expanduser().absolute()
    source = job.source
    named: Regions = ()
    if read_regions:
        named = regions_of(path, source.shape, bounds=source.bounds, scene=source.scene)[0]
    if named:
        included = tuple(np.array(region.vertices) for region in named if not region.ignore)
        ignored = tuple(np.array(region.vertices) for region in named if region.ignore)
        job = replace(job, regions=included or None, ignored=ignored)
    is_text = str(path).isprintable()  # JSON cannot hold a name whose bytes are not UTF-8
    notes = job.notes.changed(image_path=str(path) if is_text else None, regions=named)
    return replace(job, notes=notes)


def area_of(
    regions: tuple[Polygon, ...] | None, grid: Grid, ignored: tuple[Polygon, ...] = ()
) -> Area:
    """No regions means the whole image."""
    import shapely

    def united(polygons: Iterable[Polygon]) -> Any:
        parts = (shapely.Polygon((polygon + 0.5) / grid.step) for polygon in polygons)
        return shapely.union_all([shapely.make_valid(part, method="structure") for part in parts])

    def cells_in(geometry: Any) -> Cells:
        cells = cells_of([], grid.shape)
        top, left, bottom, right = (int(edge) for edge in outline.bounds)
        extent = Box(top, left, bottom + 1, right + 1).coarser(CELL) & Box.of(cells.shape)
        rows, columns = (np.ogrid[extent.slices][axis] * CELL + CELL / 2 for axis in (0, 1))
        shapely.prepare(geometry)
        cells[extent.slices] = shapely.intersects_xy(geometry, rows, columns)
        return cells

    outline = shapely.box(*Box.of(grid.shape))
    if regions is not None:
        outline = united(regions).intersection(outline)
    if outline.area == 0:
        raise InputError("The regions cover no part of the image.")
    if ignored and (outline := outline.difference(united(ignored))).area == 0:
        raise InputError("The regions to ignore leave nothing to segment.")
    shapely.prepare(outline)
    lock = threading.Lock()
    cells, inner = (cells_in(outline.buffer(side * _PAST_CELL_CORNER)) for side in (1, -1))

    def touches(runs: Runs) -> NDArray[np.bool_]:
        hits: NDArray[np.bool_] = inner[runs[:, ROW] // CELL, runs[:, START] // CELL]
        ends = runs[~hits][:, [[ROW, START], [ROW, STOP]]] + np.array([[0.5, 0.25], [0.5, -0.25]])
        with lock:  # a prepared geometry is not safe to share between threads
            hits[~hits] = shapely.intersects(outline, shapely.linestrings(ends))
        return hits

    return Area(dilated(cells, _MARGIN_CELLS), dilated(cells, REACH // CELL), touches)
