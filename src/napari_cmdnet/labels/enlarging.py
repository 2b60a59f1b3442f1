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
    width = labels.shape[1]
    first = columns[:, 0].astype(np.uint64)
    last = columns[:, 3].astype(np.uint64)
    # Running counts of where the four rows disagree, and of where the top one changes. They show
    # at once whether all 16 taps have one label, as most do.
    mixed = np.zeros(width + 1, np.int32)
    changes = np.zeros(width, np.int32)
    candidates = np.empty(16, np.uint32)
    votes = np.empty(16, np.float32)
    for y in range(len(rows)):
        a, b, c, d = labels[rows[y, 0]], labels[rows[y, 1]], labels[rows[y, 2]], labels[rows[y, 3]]
        if y == 0 or rows[y, 0] != rows[y - 1, 0] or rows[y, 3] != rows[y - 1, 3]:
            for i in range(width):
                mixed[i + 1] = mixed[i] + ((a[i] != b[i]) | (a[i] != c[i]) | (a[i] != d[i]))
            for i in range(1, width):
                changes[i] = changes[i - 1] + (a[i] != a[i - 1])
        for x in range(len(columns)):
            left, right = first[x], last[x]
            if mixed[right + np.uint64(1)] == mixed[left] and changes[right] == changes[left]:
                result[y, x] = a[left]
                continue
            count = 0
            for i in range(4):
                for j in range(4):
                    label = labels[rows[y, i], columns[x, j]]
                    k = 0
                    while k < count and candidates[k] != label:
                        k += 1
                    if k == count:
                        candidates[k] = label
                        votes[k] = 0
                        count += 1
                    votes[k] += row_weights[y, i] * column_weights[x, j]
            best = 0
            for k in range(1, count):
                if votes[k] > votes[best]:
                    best = k
            result[y, x] = candidates[best]
