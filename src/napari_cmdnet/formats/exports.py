"""Write labels for other programs: one file at a time, or as the outputs of a batch."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core.arrays import ComputedArray
from napari_cmdnet.core.errors import InputError, reporting_memory
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor, Progress, ignore_progress, progress_callback
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats.registry import (
    EXPORT_FORMATS,
    OME_ZARR,
    TIFF,
    LabelFormat,
    export_format,
)
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.label_set import LabelSet
from napari_cmdnet.labels.provenance import Provenance

SMALL_SLIDE_PIXELS = 1 << 26
"""Up to this size, a slide's labels are exchanged pixel for pixel, like an image's."""


@runtime_checkable
class Exportable(Protocol):
    """What `segment` returns, or the state of some corrections."""

    def label_set(self) -> LabelSet:
        """Return the labels with all that a file should say of them."""


@reporting_memory()
def export_labels(
    source: Exportable | LabelSet | ArrayLike,
    path: str | os.PathLike[str],
    *,
    full_resolution: bool = False,
    with_names: bool = False,
    monitor: Monitor | None = None,
) -> None:
    """Write labels in the format that the name says: .tif, .ome.zarr, .geojson, or .zip for ImageJ.

    Args:
        source: What `segment` returns, corrections, a `LabelSet` or an array of labels.
        path: It is replaced only once the new file is whole.
        full_resolution: For a large slide, enlarge the labels from the model's pixels to its own.
        with_names: Record the image's name in the file. It is left out, as it may be a patient's.
        monitor: For progress and cancelling.
    """
    path = Path(path).expanduser()
    label_format = export_format(path)
    labels = replace(label_set(source), with_names=with_names)
    progress = progress_callback(monitor or Monitor())
    _write(label_format, path, labels, progress, full_resolution)


def label_set(source: Exportable | LabelSet | ArrayLike) -> LabelSet:
    """Describe a result, corrections or an array of labels for export."""
    if isinstance(source, LabelSet):
        return source
    if isinstance(source, Exportable):
        return source.label_set()
    values = np.asarray(source)
    if values.ndim < 2 or not values.size:
        raise InputError(f"Labels need rows and columns, but these have shape {values.shape}.")
    height, width = values.shape[-2:]
    rows_of_all_planes = checked_labels(values.reshape(-1, width), "The array")
    return LabelSet(rows_of_all_planes.reshape(values.shape), (height, width), corrected=True)


def _write(
    label_format: LabelFormat,
    path: Path,
    labels: LabelSet,
    progress: Progress,
    full_resolution: bool,
) -> None:
    """Write labels at the image's resolution or, by default for a large slide, at their own."""
    grid = labels.grid
    image_pixels = Box.from_shape(grid.image_shape).area
    is_small = image_pixels <= max(SMALL_SLIDE_PIXELS, Box.from_shape(grid.shape).area)
    if grid.shape != grid.image_shape and (full_resolution or is_small):
        enlarge = partial(enlarge_labels, labels.labels, grid)
        labels = replace(labels, labels=ComputedArray(grid.image_shape, np.uint32, enlarge))
    if label_format is TIFF and image_pixels <= SMALL_SLIDE_PIXELS:
        # From memory it becomes a plain TIFF. ImageJ cannot open a tiled one.
        labels = replace(labels, labels=np.asarray(labels.labels))
    label_format.write(path, labels, progress)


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

    def write(path: Path, result: Exportable, provenance: Provenance) -> None:
        is_result = label_format is TIFF  # of the exports, only these are measured later
        labels = replace(label_set(result), provenance=provenance, is_result=is_result)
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
