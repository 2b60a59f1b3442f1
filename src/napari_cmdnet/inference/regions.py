"""Drawn regions as an area to segment. Objects that reach into a region are kept whole."""

import threading

import numpy as np
import shapely
from numpy.typing import NDArray

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box, Grid
from napari_cmdnet.inference.job import Polygon
from napari_cmdnet.inference.tiling import CELL, Area, cells_of, dilated
from napari_cmdnet.runs import ROW, START, STOP, Runs

REACH = 1024
"""Grid pixels past a region to which an object is followed."""
_MARGIN_CELLS = 2


def area_of(regions: tuple[Polygon, ...], grid: Grid) -> Area:
    outline = shapely.union_all(
        [
            shapely.make_valid(shapely.Polygon((polygon + 0.5) / grid.step), method="structure")
            for polygon in regions
        ]
    ).intersection(shapely.box(*Box.of(grid.shape)))
    if outline.area == 0:
        raise InputError("The regions cover no part of the image.")
    shapely.prepare(outline)
    lock = threading.Lock()
    cells = cells_of([], grid.shape)
    top, left, bottom, right = (int(edge) for edge in outline.bounds)
    extent = Box(top, left, bottom + 1, right + 1).coarser(CELL) & Box.of(cells.shape)
    rows, columns = (np.ogrid[extent.slices][axis] * CELL + CELL / 2 for axis in (0, 1))
    cells[extent.slices] = shapely.intersects_xy(outline.buffer(CELL * 0.75), rows, columns)

    def touches(runs: Runs) -> NDArray[np.bool_]:
        ends = runs[:, [[ROW, START], [ROW, STOP]]] + np.array([[0.5, 0.25], [0.5, -0.25]])
        with lock:  # a prepared geometry is not safe to share between threads
            hits: NDArray[np.bool_] = shapely.intersects(outline, shapely.linestrings(ends))
        return hits

    return Area(dilated(cells, _MARGIN_CELLS), dilated(cells, REACH // CELL), touches)
