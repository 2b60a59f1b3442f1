"""Write labels for other programs: one file at a time, or as the outputs of a batch."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core.arrays import ComputedArray, Sliceable
from napari_cmdnet.core.errors import InputError, reporting_memory
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor, Progress, ignore_progress, progress_callback
from napari_cmdnet.core.tiles import checked_labels, read_labels
from napari_cmdnet.formats.registry import (
    EXPORT_FORMATS,
    OME_ZARR,
    TIFF,
    LabelFormat,
    export_format,
)
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.export_record import LabelExport
from napari_cmdnet.labels.plane import HasLabelPlanes, LabelPlane
from napari_cmdnet.labels.provenance import Provenance

SMALL_SLIDE_PIXELS = 1 << 26
"""Up to this size, a slide's labels are exchanged pixel for pixel, like an image's."""


@reporting_memory()
def export_labels(
    source: HasLabelPlanes | LabelExport | ArrayLike,
    path: str | os.PathLike[str],
    *,
    full_resolution: bool = False,
    with_names: bool = False,
    monitor: Monitor | None = None,
) -> None:
    """Write labels in the format that the name says: .tif, .ome.zarr, .geojson, or .zip for ImageJ.

    Args:
        source: What `segment` returns, corrections, a `LabelPlane` or an array of labels.
        path: It is replaced only once the new file is whole.
        full_resolution: For a large slide, enlarge the labels from the model's pixels to its own.
        with_names: Record the image's name in the file. It is left out, as it may be a patient's.
        monitor: For progress and cancelling.
    """
    path = Path(path).expanduser()
    label_format = export_format(path)
    labels = source if isinstance(source, LabelExport) else as_export(source)
    labels = replace(labels, with_names=with_names)
    progress = progress_callback(monitor or Monitor())
    _write(label_format, path, labels, progress, full_resolution)


def as_export(source: HasLabelPlanes | ArrayLike) -> LabelExport:
    """Gather the planes of a result, corrections or an array of labels for one file."""
    if not isinstance(source, HasLabelPlanes):
        return _array_export(source)
    planes = source.label_planes()
    stack_shape: tuple[int, ...] = getattr(source, "stack_shape", ())
    if len(planes) != math.prod(stack_shape):
        raise InputError("This result has several scenes. Export each of its `scenes`.")
    if stack_shape and planes[0].is_slide:
        raise InputError("This result has several planes on disk. Export each of its `planes`.")
    return LabelExport([for_writing(plane) for plane in planes], stack_shape)


def for_writing(plane: LabelPlane) -> LabelPlane:
    """Return a plane with its finest level as uint32, in memory unless it is a slide's."""
    labels = plane.labels
    if not plane.is_slide:
        labels = np.asarray(labels)
        if labels.dtype != np.uint32:
            labels = checked_labels(labels, "The array")
    elif labels.dtype != np.uint32:
        read = partial(read_labels, labels, name="The layer")
        labels = ComputedArray(plane.grid.shape, np.uint32, read)
    return replace(plane, levels=[labels])


def _array_export(array: ArrayLike) -> LabelExport:
    values = np.asarray(array)
    if values.ndim < 2 or not values.size:
        raise InputError(f"Labels need rows and columns, but these have shape {values.shape}.")
    stack_shape = values.shape[:-2]
    planes = [LabelPlane.from_array(values[index]) for index in np.ndindex(stack_shape)]
    return LabelExport([for_writing(plane) for plane in planes], stack_shape)


def _write(
    label_format: LabelFormat,
    path: Path,
    labels: LabelExport,
    progress: Progress,
    full_resolution: bool,
) -> None:
    """Write labels at the image's resolution or, by default for a large slide, at their own."""
    grid = labels.grid
    image_pixels = Box.from_shape(grid.image_shape).area
    is_small = image_pixels <= max(SMALL_SLIDE_PIXELS, Box.from_shape(grid.shape).area)
    must_enlarge = grid.shape != grid.image_shape and (full_resolution or is_small)
    # From memory it becomes a plain TIFF. ImageJ cannot open a tiled one.
    must_load = label_format is TIFF and image_pixels <= SMALL_SLIDE_PIXELS
    planes = []
    for plane in labels.planes:
        values: Sliceable = plane.labels
        if must_enlarge:
            enlarge = partial(enlarge_labels, values, grid)
            values = ComputedArray(grid.image_shape, np.uint32, enlarge)
        planes.append(replace(plane, levels=[np.asarray(values) if must_load else values]))
    label_format.write(path, replace(labels, planes=planes), progress)


@dataclass(frozen=True)
class BatchFormat:
    """One kind of output that a batch can write for each image."""

    ending: str
    """What follows the image's stem in the output's name."""
    write: Callable[[Path, Any, Provenance], None] | None
    """Writes what `segment` returned. None for the format into which the engine itself writes."""
    provenance: Callable[[Path], Provenance | None]
    """What an existing output was made from; None if it is not ours, or holds a user's work."""


def _batch_format(label_format: LabelFormat, full_resolution: bool = False) -> BatchFormat:
    """Describe the output of a batch that exports in this format."""

    def write(path: Path, result: HasLabelPlanes, provenance: Provenance) -> None:
        is_result = label_format is TIFF  # of the exports, only these are measured later
        labels = replace(as_export(result).with_provenance(provenance), is_result=is_result)
        _write(label_format, path, labels, ignore_progress, full_resolution)

    ending = f"_full{label_format.ending}" if full_resolution else label_format.ending
    return BatchFormat(ending=ending, write=write, provenance=label_format.provenance)


def _result_provenance(path: Path) -> Provenance | None:
    """Return what a finished Zarr result was made from.

    One that has lost files is still its image's, but equals no run, and so is made again.
    """
    result = zarr_store.ZarrResult(path) if zarr_store.is_result(path) else None
    if result is None or result.count is None:
        return None
    return result.provenance if result.is_whole else result.provenance.changed(model_sha256="")


FORMATS = {
    TIFF.name: _batch_format(TIFF),
    f"{TIFF.name}-full": _batch_format(TIFF, full_resolution=True),
    # A batch's Zarr is the whole result, with its maps, and not an export of its labels.
    OME_ZARR.name: BatchFormat(ending=zarr_store.SUFFIX, write=None, provenance=_result_provenance),
    **{entry.name: _batch_format(entry) for entry in EXPORT_FORMATS if entry.has_outlines},
}
"""The label outputs of a batch, by the name that `--format` takes."""
