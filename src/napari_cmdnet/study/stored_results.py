"""Move an ordinary image's result between memory, where it is corrected, and a study's folder."""

from pathlib import Path

from napari_cmdnet.core.arrays import Pyramid, write
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_store import writing_result


def copy_into_memory(stored: ResultArrays) -> ResultArrays:
    """Return the labels and maps of a result on disk as arrays in memory."""
    arrays = ResultArrays(stored.shape, stored.rate_stride)
    _copy(stored, arrays)
    return arrays


def save_result(result: Segmentation, path: Path) -> None:
    """Write a result that is in memory as OME-Zarr, as if it had been segmented to `path`."""
    with writing_result(path, result.provenance, result.arrays.rate_stride) as stored:
        _copy(result.arrays, stored)
        stored.count = result.count


def _copy(source: ResultArrays, target: ResultArrays) -> None:
    pairs: list[tuple[Pyramid | None, Pyramid | None]] = [
        (source.labels, target.labels),
        (source.object, target.object),
        (source.contour, target.contour),
        (source.rate, target.rate),
    ]
    for origin, destination in pairs:
        if origin and destination:
            whole = Box.from_shape(origin[0].shape)
            write(destination, whole, origin[0].read(whole))
    target.done = list(source.done)
