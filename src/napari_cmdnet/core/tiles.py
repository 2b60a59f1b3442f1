"""Read labels of any size, a tile at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import ChunkedArray
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import core_count

TILE = 2048
MAX_SIDE = 1 << 20
_MOST_THREADS = 8

T = TypeVar("T")
Tile = TypeVar("Tile")
Report = Callable[[float], object]
"""Told the share of the work that is done. It stops the work by raising."""


def check_size(shape: Shape) -> None:
    if max(shape) > MAX_SIDE:
        raise InputError(
            f"Labels of {shape[1]:,} × {shape[0]:,} pixels are past the limit of "
            f"{MAX_SIDE:,} a side."
        )


def over_tiles(work: Callable[[Tile], T], tiles: Sequence[Tile], report: Report) -> list[T]:
    pool = ThreadPoolExecutor(min(core_count(), _MOST_THREADS), "cmdnet-measure")
    results = []
    try:
        for result in (pool.map if len(tiles) > 1 else map)(work, tiles):
            results.append(result)
            report(len(results) / len(tiles))
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def read_labels(labels: Any, box: Box, name: str = "The array") -> NDArray[np.uint32]:
    """With zeros past the edge."""
    if isinstance(labels, ChunkedArray):
        return labels.read(box)
    inside = box & Box.of(labels.shape)
    values = checked_labels(np.asarray(labels[inside.slices]), name)
    if inside == box:
        return np.ascontiguousarray(values)
    window = np.zeros(box.shape, np.uint32)
    window[inside.within(box)] = values
    return window


def nearest(
    box: Box, shape: Shape, other: Shape, stride: int = 1
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Under each row and column of a box of `shape`, those of `other` (in steps of `stride`)."""
    rows, columns = (
        ((2 * np.arange(span.start, span.stop) + 1) * length // (2 * side)).clip(0, length - 1)
        for span, side, length in zip(box.slices, shape, other, strict=True)
    )
    return rows // stride, columns // stride


def checked_labels(values: NDArray[Any], name: str) -> NDArray[np.uint32]:
    if values.ndim != 2:
        raise InputError(f"{name} must be one plane of labels, but has shape {values.shape}.")
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.uint32)
    if not np.can_cast(values.dtype, np.uint32) and (labels != values).any():
        raise InputError(
            f"{name} holds negative or fractional values, or values past 32 bits, "
            "so it is not a label image."
        )
    return labels
