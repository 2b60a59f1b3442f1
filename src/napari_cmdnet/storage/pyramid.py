"""Pyramids whose level k holds the middle pixel of each 2^k square, for labels and maps alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.runs import ROW, START, STOP, Runs
from napari_cmdnet.storage.chunked import CHUNK, ChunkedArray

Pyramid = list[ChunkedArray]


def level_shapes(shape: Shape) -> list[Shape]:
    """Halve until the whole plane is at most two chunks a side."""
    shapes = [shape]
    while max(shapes[-1]) > 2 * max(CHUNK):
        shapes.append(Box.of(shapes[-1]).coarser(2).shape)
    return shapes


def _first_at(position: Any, level: int) -> Any:
    """The first pixel of a level whose sample lies at or past `position`."""
    factor = 1 << level
    return (position - factor // 2 + factor - 1) // factor


def sampled(box: Box, values: NDArray[Any], level: int) -> tuple[Box, NDArray[Any]]:
    """The pixels of `level` that come from `values`, which fill `box` at level 0."""
    factor = 1 << level
    coarse = Box(*(_first_at(edge, level) for edge in box))
    top, left = (n * factor + factor // 2 - edge for n, edge in zip(coarse[:2], box, strict=False))
    return coarse, values[top::factor, left::factor]


def write(pyramid: Pyramid, box: Box, values: NDArray[Any]) -> None:
    for level, array in enumerate(pyramid):
        array.write(*sampled(box, values, level))


def runs_at(runs: Runs, level: int) -> tuple[Runs, NDArray[np.intp]]:
    """The runs as they appear at `level`, and the index of the run that each came from."""
    factor = 1 << level
    coarse = _first_at(runs, level)
    (kept,) = np.nonzero(
        (runs[:, ROW] % factor == factor // 2) & (coarse[:, START] < coarse[:, STOP])
    )
    return coarse[kept], kept
