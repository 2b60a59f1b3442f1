"""The labels that corrections start from, with the model's maps. A prediction never changes.

Each is saved as a *run*: a folder with its record, and TIFF files or, for a slide, an OME-Zarr.
"""

import secrets
import shutil
import threading
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import (
    CHUNK,
    ChunkedArray,
    Pixels,
    Pyramid,
    chunk_extent,
    level_shapes,
)
from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import atomic_write, link_tree, reporting_write_errors
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.label_index import LabelIndex
from napari_cmdnet.labels.plane import LabelPlane, Origin
from napari_cmdnet.labels.provenance import FORMAT_VERSION, Provenance
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_chunks import ZSTD_LEVEL
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.project.folder import Versioned, read_record, write_record

# The files in a run's folder.
RECORD = "run.json"
ZARR = "result.ome.zarr"
_LABELS = "labels.tif"


class PredictionRecord(Versioned):
    """All of a prediction but its arrays."""

    format_version: int = FORMAT_VERSION
    """The version of the provenance that it holds."""
    image_shape: tuple[int, int]
    shape: tuple[int, int]
    """The labels' shape: the image's or, on a slide, that of the model's grid."""
    is_slide: bool = False
    is_blank: bool = False
    """Whether it only stands for an image that had no labels yet. It then has no other file."""
    highest_label: int
    provenance: Provenance | None = None
    """None for labels from elsewhere, which have no maps."""
    rate_stride: int | None = None
    """Grid pixels per value of the rate map, if there is one."""
    done: tuple[tuple[int, int, int, int], ...] = ()
    """The boxes of the grid that have their maps. A slide's OME-Zarr records its own."""


class Prediction:
    """Labels and maps that never change, loaded when they are first read.

    They are read from where they were made until they are saved, and from the project afterwards.
    Any thread may read them.
    """

    def __init__(
        self,
        record: PredictionRecord,
        labels: Pyramid | None = None,
        arrays: ResultArrays | None = None,
        folder: Path | None = None,
        id: str | None = None,
    ) -> None:
        """Take either `labels` with any `arrays`, or the `folder` to load them from."""
        self.record = record
        self.folder = folder
        """Where it is saved, or None if it is not yet."""
        self.id = id or new_run_id()
        self.index = LabelIndex()
        """Where each label lies, as far as the chunks have been read."""
        self._planes = (labels, arrays) if labels else None
        self._is_fully_indexed = False
        self._lock = threading.RLock()

    @classmethod
    def of_labels(
        cls,
        labels: NDArray[np.uint32],
        provenance: Provenance | None = None,
        arrays: ResultArrays | None = None,
    ) -> "Prediction":
        """Wrap labels of the image's size, which must not be changed afterwards."""
        record = PredictionRecord(
            image_shape=labels.shape,
            shape=labels.shape,
            highest_label=int(labels.max(initial=0)),
            provenance=provenance,
            rate_stride=arrays.rate_stride if arrays else None,
            done=tuple(arrays.done) if arrays else (),
        )
        return cls(record, [_as_one_chunk(labels)], arrays)

    @classmethod
    def of_slide(cls, result: ZarrResult, id: str | None = None) -> "Prediction":
        """Wrap a result on disk, whose labels stay on the model's grid."""
        record = PredictionRecord(
            image_shape=result.provenance.image_shape,
            shape=result.provenance.grid_shape,
            is_slide=True,
            highest_label=result.count or 0,
            provenance=result.provenance,
            rate_stride=result.rate_stride,
        )
        return cls(record, result.labels, result, id=id)

    @classmethod
    def blank(cls, grid: Grid, is_slide: bool = False) -> "Prediction":
        """Make labels without any object, for an image that is outlined before it is segmented."""
        record = PredictionRecord(
            image_shape=grid.image_shape,
            shape=grid.shape,
            is_slide=is_slide,
            is_blank=True,
            highest_label=0,
        )
        return cls(record, _blank_labels(record))

    @classmethod
    def from_plane(cls, plane: LabelPlane) -> "Prediction":
        """Wrap a result's plane, or any other whose labels are uint32 and of the image's size."""
        if isinstance(plane.maps, ZarrResult):
            return cls.of_slide(plane.maps)
        return cls.of_labels(np.asarray(plane.labels), plane.provenance, plane.maps)

    @classmethod
    def stored(cls, folder: Path) -> "Prediction":
        """Open the prediction that was saved in a run's folder. Only its record is read now."""
        return cls(read_record(PredictionRecord, folder / RECORD), folder=folder, id=folder.name)

    @property
    def grid(self) -> Grid:
        """The grid of the labels, over the image."""
        return Grid(self.record.image_shape, self.record.shape)

    @property
    def labels(self) -> Pyramid:
        """The predicted labels, finest level first."""
        labels, _ = self._load()
        return labels

    @property
    def arrays(self) -> ResultArrays | None:
        """The maps, on the model's grid, or None for labels from elsewhere."""
        _, arrays = self._load()
        return arrays

    @property
    def has_whole_objects(self) -> bool:
        """Whether each label is in one piece, as the engine makes them on a slide."""
        return self.record.is_slide and Origin.from_record(self.record.provenance) is Origin.MODEL

    def label_plane(self) -> LabelPlane:
        """Return the predicted labels with their maps and record."""
        labels, arrays = self._load()
        provenance = self.record.provenance
        if provenance is None:
            plane = LabelPlane.from_array(labels[0], self.record.image_shape)
        else:
            plane = LabelPlane.from_run(provenance, labels, maps=arrays)
        return replace(plane, is_slide=self.record.is_slide)

    def chunk(self, level: int, key: tuple[int, int]) -> NDArray[np.uint32]:
        """Return a copy of one chunk of labels, and index it if `find_box` can use that."""
        labels = self.labels[level].read(chunk_extent(key))
        if level == 0 and self.has_whole_objects:
            with self._lock:
                self.index.note(key, labels, chunk_extent(key))
        return labels

    def find_box(self, label: int) -> Box | None:
        """Return the bounding box of a label, or None if it has no pixel.

        A whole object is followed from chunk to chunk, from where it was first seen. Any other
        needs one pass over the whole plane.
        """
        boxes = self.index.boxes
        while not self._is_fully_indexed and 0 < label <= self.record.highest_label:
            plane = Box.from_shape(self.record.shape)
            seen = boxes.get(label) if self.has_whole_objects else None
            unread = self._unindexed_chunks(seen.expanded(1) & plane if seen else plane)
            if not unread:
                self._is_fully_indexed = seen is None
                break
            for key in unread:
                with self._lock:
                    self.index.note(key, self.labels[0].read(chunk_extent(key)), chunk_extent(key))
                if self.has_whole_objects and label in boxes:
                    break
        return boxes.get(label)

    def save(self, folder: Path, is_needed: bool = True) -> None:
        """Save it as a run. The record is written last, so a run that has one is whole.

        Args:
            folder: The run's folder.
            is_needed: False if no undo or redo can reach it. The journal then needs only the
                record.
        """
        if folder == self.folder:
            return
        if is_needed and not self.record.is_blank:
            self._save_planes(folder)
        write_record(self.record.changed(format_version=FORMAT_VERSION), folder / RECORD)
        self.folder = folder
        if self.record.is_slide:
            self.release()  # so that it is read from the project's own copy

    def release(self) -> None:
        """Free the memory of planes that can be read again."""
        with self._lock:
            if self.folder:
                self._planes = None

    def _unindexed_chunks(self, box: Box) -> list[tuple[int, int]]:
        keys = ((cell.top // CHUNK[0], cell.left // CHUNK[1]) for cell in box.tiles(*CHUNK))
        return [key for key in keys if key not in self.index]

    def _save_planes(self, folder: Path) -> None:
        labels, arrays = self._load()
        if isinstance(arrays, ZarrResult) and self.record.is_slide:
            _link_result(arrays, folder)
            return
        write_plane(folder / _LABELS, labels[0][...])
        for name, plane in _maps_by_name(arrays).items():
            write_plane(folder / f"{name}.tif", plane[...])

    def _load(self) -> tuple[Pyramid, ResultArrays | None]:
        with self._lock:
            if self._planes is None:
                assert self.folder is not None
                self._planes = self._read_planes(self.folder)
            return self._planes

    def _read_planes(self, folder: Path) -> tuple[Pyramid, ResultArrays | None]:
        record = self.record
        if record.is_blank:
            return _blank_labels(record), None
        if record.is_slide:
            result = ZarrResult(folder / ZARR)
            return result.labels, result
        arrays = None
        if record.provenance and record.done:  # a batch's TIFF has a record, but no maps
            arrays = ResultArrays(record.provenance.grid_shape, record.rate_stride)
            arrays.done = [Box(*box) for box in record.done]
            for name, plane in _maps_by_name(arrays).items():
                plane.chunks = _LazyTiffChunk(folder / f"{name}.tif", plane.box.shape)
        labels = read_plane(folder / _LABELS, record.shape)
        return [_as_one_chunk(labels)], arrays


class _LazyTiffChunk:
    """The one chunk of a map, read on first use, since most readers of a project never need it."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self._path = path
        self._shape = shape

    @cached_property
    def _values(self) -> Pixels:
        return read_plane(self._path, self._shape)

    def get(self, key: tuple[int, int], /) -> Pixels:
        return self._values

    def __setitem__(self, key: tuple[int, int], chunk: Pixels, /) -> None:
        raise TypeError("A prediction's maps never change.")


def run_folder(corrections_folder: Path, id: str = "") -> Path:
    """Return the folder of one run of a set of corrections, or without `id` that of all runs."""
    return corrections_folder / "runs" / id


def new_run_id() -> str:
    """Return a random id for a prediction."""
    return secrets.token_hex(8)


def write_plane(path: Path, values: Pixels) -> None:
    """Write rows, columns and any channels as a compressed TIFF, atomically."""
    import tifffile

    has_channels = values.ndim == 3 and values.shape[2] > 1
    with atomic_write(path) as temporary:
        tifffile.imwrite(
            temporary,
            values,
            photometric="minisblack",
            planarconfig="contig" if has_channels else None,
            compression="zstd",
            compressionargs={"level": ZSTD_LEVEL},
            maxworkers=1,
        )


def read_plane(path: Path, shape: Shape, remedy: str = "Restore it from a backup.") -> Pixels:
    """Read what `write_plane` wrote.

    Raises:
        StorageError: If it is missing, damaged or not of `shape`. The message ends in `remedy`.
    """
    import tifffile

    try:
        values = tifffile.imread(path)
        if values.shape[:2] != shape:
            raise ValueError("it has the wrong size")
    except MemoryError:
        raise
    except Exception as error:  # the codec and the parser each have their own errors
        reason = getattr(error, "strerror", None) or error
        raise StorageError(f"{path} is missing or damaged: {reason}. {remedy}") from error
    return values


def _link_result(result: ZarrResult, folder: Path) -> None:
    """Link or copy a slide's result into a run's folder, and check that it is still the same."""
    target = folder / ZARR
    if result.path == target:
        return
    with reporting_write_errors(folder):
        link_tree(result.path, target)
    if ZarrResult(target).provenance.digest != result.provenance.digest:
        shutil.rmtree(target, ignore_errors=True)
        raise StorageError(
            f"{result.path} was replaced while it was being corrected. "
            "Segment the slide as before, and saving will go on."
        )


def _blank_labels(record: PredictionRecord) -> Pyramid:
    shapes = level_shapes(record.shape) if record.is_slide else [record.shape]
    return [ChunkedArray(shape, np.uint32) for shape in shapes]


def _as_one_chunk(labels: NDArray[np.uint32]) -> ChunkedArray:
    return ChunkedArray(labels.shape, labels.dtype, labels.shape, {(0, 0): labels})


def _maps_by_name(arrays: ResultArrays | None) -> dict[str, ChunkedArray]:
    """Return the finest level of each map that there is, under the name of its file."""
    if arrays is None:
        return {}
    pyramids = {"object": arrays.object, "contour": arrays.contour, "rate": arrays.rate}
    return {name: pyramid[0] for name, pyramid in pyramids.items() if pyramid}
