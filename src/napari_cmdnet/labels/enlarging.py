"""Upsample labels and maps from the model's grid to the image's pixels."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Pixels, Sliceable
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import parallel_bands
from napari_cmdnet.images.resampling import Taps, resample, source_box, triangle_taps

_PIXELS_PER_THREAD = 1 << 20


def enlarge_map(
    values: Sliceable, grid: Grid, box: Box, stride: int, scale: float
) -> NDArray[np.float32]:
    """Interpolate a map bilinearly at the image pixels of `box`.

    Args:
        values: A plane that covers the image.
        grid: Relates the model's pixels to the image's.
        box: In image pixels.
        stride: Grid pixels per value of the map.
        scale: The factor by which the values are multiplied.
    """
    rows, columns = (
        triangle_taps(np.arange(span.start, span.stop), 1 / (step * stride), length)
        for span, step, length in zip(box.slices, grid.step, values.shape, strict=True)
    )

    def read_as_one_channel(part: Box) -> Pixels:
        return values[part.slices][..., None]

    return resample(read_as_one_channel, rows, columns, (scale,))[..., 0]


def enlarge_labels(labels: Sliceable, grid: Grid, box: Box) -> NDArray[np.uint32]:
    """Return the labels at the image pixels of `box`, with smooth outlines.

    The 4 × 4 labels nearest to each pixel vote with cubic B-spline weights.

    Args:
        labels: A plane of the grid's shape.
        grid: Relates the labels' pixels to the image's.
        box: In image pixels.
    """
    if grid.shape == grid.image_shape:
        return np.array(labels[box.slices])
    rows, columns = (
        _spline_taps(np.arange(span.start, span.stop), step, length)
        for span, step, length in zip(box.slices, grid.step, grid.shape, strict=True)
    )
    result = np.empty(box.shape, np.uint32)

    def enlarge_band(start: int, stop: int) -> None:
        band = rows.part(start, stop)
        source = source_box(band, columns)
        window = np.ascontiguousarray(labels[source.slices])
        window_rows = band.indices - source.top
        window_columns = columns.indices - source.left
        _vote(window, window_rows, band.weights, window_columns, columns.weights, result[start:])

    threads = None if box.area > _PIXELS_PER_THREAD else 1
    parallel_bands(enlarge_band, len(result), threads)
    return result


def _spline_taps(positions: NDArray[np.integer], step: float, length: int) -> Taps:
    """Return the four grid indices and their weights for each image position along one axis."""
    centres = (positions[:, None] + 0.5) / step - 0.5
    indices = np.floor(centres).astype(np.int64) + np.arange(-1, 3)
    distance = np.abs(indices - centres)
    weights = (2 - distance) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3
    return Taps(indices.clip(0, length - 1), weights.astype(np.float32))


@njit(nogil=True, cache=True)
def _vote(
    labels: NDArray[np.uint32],
    rows: NDArray[np.int64],
    row_weights: NDArray[np.float32],
    columns: NDArray[np.int64],
    column_weights: NDArray[np.float32],
    result: NDArray[np.uint32],
) -> None:
    """Set each pixel of `result` to the label with the most weight among its 4 × 4 taps."""
    plain = np.empty(len(columns), np.uint32)
    disputed = np.empty(0, np.int64)
    nearby = np.empty((4, 4), np.uint32)
    for y in range(len(rows)):
        if y == 0 or rows[y, 0] != rows[y - 1, 0] or rows[y, 3] != rows[y - 1, 3]:
            disputed = _fill_undisputed(labels, rows[y], columns, plain)
        target = result[y]
        for x in range(len(plain)):
            target[x] = plain[x]
        for place in disputed:
            for i in range(4):
                for j in range(4):
                    nearby[i, j] = labels[np.uint64(rows[y, i]), np.uint64(columns[place, j])]
            target[place] = _winner(nearby, row_weights[y], column_weights[place])


@njit(nogil=True, cache=True)
def _fill_undisputed(
    labels: NDArray[np.uint32],
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    line: NDArray[np.uint32],
) -> NDArray[np.int64]:
    """Fill `line` where all 16 taps have one label, as most do. Return the other places."""
    a, b, c, d = labels[rows[0]], labels[rows[1]], labels[rows[2]], labels[rows[3]]
    # For each column, the first from which all four rows hold one label up to it.
    uniform_from = np.empty(len(a), np.int64)
    start = 0
    for i in range(len(a)):
        if (a[i] != b[i]) | (a[i] != c[i]) | (a[i] != d[i]):
            start = i + 1
        elif i and a[i] != a[i - 1]:
            start = i
        uniform_from[i] = start
    disputed = np.empty(len(line), np.int64)
    count = 0
    for x in range(len(line)):
        last = np.uint64(columns[x, 3])
        line[x] = a[last]
        disputed[count] = x
        count += uniform_from[last] > columns[x, 0]
    return disputed[:count]


@njit(nogil=True, cache=True, inline="always")
def _winner(
    nearby: NDArray[np.uint32],
    row_weights: NDArray[np.float32],
    column_weights: NDArray[np.float32],
) -> np.uint32:
    """Return the label with the most weight among 4 × 4. Of equals, the first wins."""
    best = nearby[0, 0]
    best_votes = np.float32(-1)
    previous = best
    for index in range(16):
        label = nearby[index // 4, index % 4]
        if index and label in (best, previous):
            continue
        previous = label
        votes = np.float32(0)
        for i in range(4):
            for j in range(4):
                votes += row_weights[i] * column_weights[j] * np.float32(nearby[i, j] == label)
        if votes > best_votes:
            best, best_votes = label, votes
    return best
