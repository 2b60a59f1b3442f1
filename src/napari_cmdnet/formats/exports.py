"""The formats in which labels are written: by a batch, or one file at a time."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from napari_cmdnet.core.arrays import Computed
from napari_cmdnet.core.errors import InputError, reporting_memory
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor, Progress, progress_of, unwatched
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats.datasets import OUTPUT_ENDING
from napari_cmdnet.formats.geojson import geojson_provenance, write_geojson
from napari_cmdnet.formats.imagej import rois_provenance, write_rois
from napari_cmdnet.formats.ome_zarr import write_label_zarr
from napari_cmdnet.formats.tiff import label_tiff_provenance, write_label_tiff
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.label_set import LabelSet
from napari_cmdnet.labels.provenance import Provenance

SMALL_SLIDE_PIXELS = 1 << 26
"""Up to this size, a slide's labels are exchanged pixel for pixel, like an image's."""

Writer = Callable[[Path, LabelSet, Progress], None]


@runtime_checkable
class Exportable(Protocol):
    """What `segment` returns, or the state of some corrections."""

    def label_set(self) -> LabelSet:
        """Return the labels with all that a file should say of them."""


def label_set(source: Exportable | LabelSet | ArrayLike) -> LabelSet:
    """Describe a result, corrections or an array of labels for export."""
    if isinstance(source, LabelSet):
        return source
    if isinstance(source, Exportable):
        return source.label_set()
    values = np.asarray(source)
    if values.ndim < 2 or not values.size:
        raise InputError(f"Labels need rows and columns, but these have shape {values.shape}.")
    labels = checked_labels(values.reshape(-1, values.shape[-1]), "The array")
    return LabelSet(labels.reshape(values.shape), values.shape[-2:], corrected=True)


def _write(writer: Writer, path: Path, labels: LabelSet, progress: Progress, full: bool) -> None:
    grid, coarse = labels.grid, labels.labels
    pixels = Box.of(grid.image_shape).area
    is_small = pixels <= max(SMALL_SLIDE_PIXELS, Box.of(grid.shape).area)
    if grid.shape != grid.image_shape and (full or is_small):
        enlarged = Computed(grid.image_shape, np.uint32, partial(enlarge_labels, coarse, grid))
        labels = replace(labels, labels=enlarged)
    if writer is write_label_tiff and pixels <= SMALL_SLIDE_PIXELS:
        # From memory it becomes a plain TIFF. ImageJ cannot open a tiled one.
        labels = replace(labels, labels=np.asarray(labels.labels))
    writer(path, labels, progress)


_WRITERS: dict[str, Writer] = {
    ".tif": write_label_tiff,
    ".tiff": write_label_tiff,
    ".zarr": write_label_zarr,
    ".geojson": write_geojson,
    ".json": write_geojson,
    ".zip": write_rois,
}


@reporting_memory()
def export_labels(
    source: Any,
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
    path, monitor = Path(path).expanduser(), monitor or Monitor()
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise InputError(f"Cannot tell a format from {path.name}. End it in {', '.join(_WRITERS)}.")
    labels = replace(label_set(source), with_names=with_names)
    _write(writer, path, labels, progress_of(monitor), full_resolution)


@dataclass(frozen=True)
class Format:
    ending: str
    """What follows the image's stem in the output's name."""
    write: Callable[[Path, Any, Provenance], None] | None
    """None for the format into which the engine itself writes."""
    provenance: Callable[[Path], Provenance | None]
    """What an existing output was made from; None if it is not ours, or holds a user's work."""


def _in_batch(writer: Writer, full: bool = False) -> Callable[[Path, Exportable, Provenance], None]:
    def write(path: Path, result: Exportable, provenance: Provenance) -> None:
        is_result = writer is write_label_tiff
        labels = replace(label_set(result), provenance=provenance, is_result=is_result)
        _write(writer, path, labels, unwatched, full)

    return write


def _zarr_provenance(path: Path) -> Provenance | None:
    """One that has lost files is still its image's, but equals no run, and so is made again."""
    result = zarr_store.ZarrResult(path) if zarr_store.is_result(path) else None
    if result is None or result.count is None:
        return None
    return result.provenance if result.is_whole else result.provenance.changed(model_sha256="")


FORMATS = {
    "tiff": Format(f"{OUTPUT_ENDING}.tif", _in_batch(write_label_tiff), label_tiff_provenance),
    "tiff-full": Format(
        f"_full{OUTPUT_ENDING}.tif", _in_batch(write_label_tiff, full=True), label_tiff_provenance
    ),
    "zarr": Format(zarr_store.SUFFIX, None, _zarr_provenance),
    "geojson": Format(".geojson", _in_batch(write_geojson), geojson_provenance),
    "roi": Format("_rois.zip", _in_batch(write_rois), rois_provenance),
}
