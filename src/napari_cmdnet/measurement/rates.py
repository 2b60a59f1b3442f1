"""Statistics of a rate field, gathered tile by tile. Rates are tap spacings in image pixels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.tiles import TILE, Report, nearest, over_tiles, read_labels
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.measurement.region_stats import tally

if TYPE_CHECKING:
    from pandas import DataFrame

_FINE_BINS_PER_CELL, _FINE_BINS = 128, 1 << 16
"""Rates are first counted in 128ths of the rate field's own pixel."""
_BINS = 40
_TAIL = 0.001


class Unit(NamedTuple):
    name: str
    length: float = 1
    """Of an image pixel."""
    area: float = 1


PIXELS = Unit("px")


def microns(pixel_size: tuple[float, float]) -> Unit:
    return Unit("µm", sum(pixel_size) / 2, pixel_size[0] * pixel_size[1])


@dataclass(frozen=True, eq=False)
class RateStatistics:
    name: str
    edges: NDArray[np.float64]
    """Of the histogram's bins. The first and the last also hold the rare rates past them."""
    inside: NDArray[np.float64]
    """Image pixels in each bin that belong to an object."""
    outside: NDArray[np.float64]
    labels: NDArray[np.int64]
    areas: NDArray[np.float64]
    mean_rates: NDArray[np.float64]
    centres: NDArray[np.float64]
    """(row, column) in image pixels."""
    extents: NDArray[np.float64]
    """Height and width in image pixels."""
    correlation: float
    """Spearman's, of mean rate with area; NaN for under three objects or no spread."""


def rate_statistics(
    name: str, arrays: ResultArrays, grid: Grid, labels: Any, report: Report = lambda share: None
) -> RateStatistics:
    """`labels` cover the image at any resolution. Only what the network has seen is counted."""
    if not (arrays.rate and arrays.rate_stride):
        raise InputError(f"{name} has no rate field.")
    rate, stride = arrays.rate[0], arrays.rate_stride
    width = stride * float(np.mean(grid.step)) / _FINE_BINS_PER_CELL

    def count(cells: Box) -> NDArray[np.int64]:
        pixels = cells.finer(stride)
        rows, columns = (
            places[stride // 2 :: stride] for places in nearest(pixels, grid.shape, labels.shape)
        )
        box = Box(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        is_inside = read_labels(labels, box)[np.ix_(rows - box.top, columns - box.left)] > 0
        bins = (rate.read(cells) / width).clip(0, _FINE_BINS - 1).astype(np.int64)
        return np.bincount((2 * bins + is_inside).ravel())

    seen = {(box & Box.of(grid.shape)).coarser(stride) for box in arrays.done}
    tiles = [tile & box for box in seen for tile in box.tiles(TILE // stride, TILE // stride)]
    fine = np.zeros(2 * _FINE_BINS)
    for counts in over_tiles(count, tiles, lambda share: report(share / 2)):
        fine[: len(counts)] += counts
    edges, binned = _coarse_bins(fine.reshape(-1, 2) * np.prod(grid.step) * stride**2)
    found = tally(labels, arrays, report=lambda share: report(0.5 + share / 2))
    step, kept = np.divide(grid.image_shape, labels.shape), np.isfinite(found.mean_rate)
    areas, rates, boxes = found.pixels[kept] * step.prod(), found.mean_rate[kept], found.boxes[kept]
    return RateStatistics(
        name,
        edges.astype(np.float64) * width,
        binned[:, 1],
        binned[:, 0],
        found.labels[kept],
        areas,
        rates,
        (found.centres[kept] + 0.5) * step - 0.5,
        (boxes[:, 2:] - boxes[:, :2]) * step,
        _rank_correlation(areas, rates),
    )


def _coarse_bins(fine: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    running = np.cumsum(fine.sum(1))
    first, last = np.searchsorted(running, running[-1] * np.array([_TAIL, 1 - _TAIL])).tolist()
    size = (last - first) // _BINS + 1
    edges = np.arange(first, last + size + 1, size)
    return edges, np.add.reduceat(fine, [0, *edges[1:-1]])


def _rank_correlation(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    from scipy.stats import spearmanr

    return float(spearmanr(a, b)[0]) if len(a) > 2 and np.ptp(a) and np.ptp(b) else np.nan


def histogram_table(fields: list[RateStatistics], unit: Unit) -> "DataFrame":
    return _table(
        unit,
        [
            {
                "model": field.name,
                "rate_from_{}": field.edges[:-1] * unit.length,
                "rate_to_{}": field.edges[1:] * unit.length,
                "area_inside_{}2": field.inside * unit.area,
                "area_outside_{}2": field.outside * unit.area,
            }
            for field in fields
        ],
    )


def object_table(fields: list[RateStatistics], unit: Unit) -> "DataFrame":
    return _table(
        unit,
        [
            {
                "model": field.name,
                "label": field.labels,
                "x_px": field.centres[:, 1],
                "y_px": field.centres[:, 0],
                "area_{}2": field.areas * unit.area,
                "mean_rate_{}": field.mean_rates * unit.length,
            }
            for field in fields
        ],
    )


def _table(unit: Unit, parts: list[dict[str, Any]]) -> "DataFrame":
    import pandas as pd

    table = pd.concat(map(pd.DataFrame, parts), ignore_index=True)
    return table.rename(columns=lambda name: name.format(unit.name.replace("µ", "u")))
