"""The labels that corrections start from, with the model's maps. A prediction never changes."""

import secrets
import shutil
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import CHUNK, ChunkedArray, Pyramid, cell_of
from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import link_tree, replacing, writing
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.label_index import LabelIndex
from napari_cmdnet.labels.provenance import FORMAT_VERSION, Provenance
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_chunks import ZSTD_LEVEL
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.project.folder import Versioned, read_record, write_record

RECORD, ZARR = "run.json", "result.ome.zarr"
IMPORTED = "imported"
"""In place of a model's name, for a slide's labels from another program."""


def write_plane(path: Path, values: NDArray[Any]) -> None:
    import tifffile

    with replacing(path) as temporary:
        tifffile.imwrite(
            temporary,
            values,
            photometric="minisblack",
            planarconfig="contig" if values.ndim == 3 and values.shape[2] > 1 else None,
            compression="zstd",
            compressionargs={"level": ZSTD_LEVEL},
            maxworkers=1,
        )


def read_plane(path: Path, shape: Shape, remedy: str = "Restore it from a backup.") -> NDArray[Any]:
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


class PredictionRecord(Versioned):
    format_version: int = FORMAT_VERSION
    """That of its provenance."""
    image_shape: tuple[int, int]
    shape: tuple[int, int]
    """Of the labels: the image's or, on a slide, the model's grid."""
    is_slide: bool = False
    highest_label: int
    provenance: Provenance | None = None
    rate_stride: int | None = None
    done: tuple[tuple[int, int, int, int], ...] = ()


class Prediction:
    """Read from where it was made until it is saved, and from the project afterwards."""

    def __init__(
        self,
        record: PredictionRecord,
        labels: Pyramid | None = None,
        arrays: ResultArrays | None = None,
        folder: Path | None = None,
        id: str | None = None,
    ) -> None:
        self.record, self.folder = record, folder
        self.id = id or new_id()
        self.index = LabelIndex()
        self._planes = (labels, arrays) if labels else None
        self._is_indexed = False
        self._lock = threading.RLock()

    @classmethod
    def of_labels(
        cls,
        labels: NDArray[np.uint32],
        provenance: Provenance | None = None,
        arrays: ResultArrays | None = None,
    ) -> "Prediction":
        """`labels` has the image's size, and must not be changed afterwards."""
        record = PredictionRecord(
            image_shape=labels.shape,
            shape=labels.shape,
            highest_label=int(labels.max(initial=0)),
            provenance=provenance,
            rate_stride=arrays.rate_stride if arrays else None,
            done=tuple(arrays.done) if arrays else (),
        )
        return cls(record, [_whole(labels)], arrays)

    @classmethod
    def of_slide(cls, result: ZarrResult, id: str | None = None) -> "Prediction":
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
    def stored(cls, folder: Path) -> "Prediction":
        return cls(read_record(PredictionRecord, folder / RECORD), folder=folder, id=folder.name)

    @property
    def grid(self) -> Grid:
        return Grid(self.record.image_shape, self.record.shape)

    @property
    def labels(self) -> Pyramid:
        return self._loaded()[0]

    @property
    def arrays(self) -> ResultArrays | None:
        """The maps, on the model's grid."""
        return self._loaded()[1]

    @property
    def has_whole_objects(self) -> bool:
        """Whether each label is in one piece, as the engine makes them on a slide."""
        provenance = self.record.provenance
        return self.record.is_slide and provenance is not None and provenance.model != IMPORTED

    def chunk(self, level: int, key: tuple[int, int]) -> NDArray[np.uint32]:
        """A copy of one chunk of labels."""
        labels = self.labels[level].read(cell_of(key))
        if level == 0 and self.has_whole_objects:
            with self._lock:
                self.index.note(key, labels, cell_of(key))
        return labels

    def box_of(self, label: int) -> Box | None:
        """A whole object is followed from where it was seen; others need one pass over all."""
        boxes = self.index.boxes
        while not self._is_indexed and 0 < label <= self.record.highest_label:
            whole = Box.of(self.record.shape)
            seen = boxes.get(label) if self.has_whole_objects else None
            cells = (seen.grown(1) & whole if seen else whole).tiles(*CHUNK)
            keys = ((cell.top // CHUNK[0], cell.left // CHUNK[1]) for cell in cells)
            if not (unread := [key for key in keys if key not in self.index]):
                self._is_indexed = seen is None
                break
            for key in unread:
                with self._lock:
                    self.index.note(key, self.labels[0].read(cell_of(key)), cell_of(key))
                if self.has_whole_objects and label in boxes:
                    break
        return boxes.get(label)

    def save(self, folder: Path, is_needed: bool = True) -> None:
        """The record is written last, so a prediction that has one is whole.

        Of one that no undo or redo can reach, the journal needs only the record.
        """
        if folder == self.folder:
            return
        if is_needed:
            self._save_planes(folder)
        write_record(self.record.changed(format_version=FORMAT_VERSION), folder / RECORD)
        self.folder = folder
        if self.record.is_slide:
            self.release()

    def _save_planes(self, folder: Path) -> None:
        labels, arrays = self._loaded()
        if not (isinstance(arrays, ZarrResult) and self.record.is_slide):
            write_plane(folder / "labels.tif", labels[0][...])
            for name, plane in _maps(arrays).items():
                write_plane(folder / f"{name}.tif", plane[...])
        elif arrays.path != folder / ZARR:
            with writing(folder):
                link_tree(arrays.path, folder / ZARR)
            if ZarrResult(folder / ZARR).provenance.digest != arrays.provenance.digest:
                shutil.rmtree(folder / ZARR, ignore_errors=True)
                raise StorageError(
                    f"{arrays.path} was replaced while it was being corrected. "
                    "Segment the slide as before, and saving will go on."
                )

    def release(self) -> None:
        """Free the memory of planes that can be read again."""
        with self._lock:
            if self.folder:
                self._planes = None

    def _loaded(self) -> tuple[Pyramid, ResultArrays | None]:
        with self._lock:
            if self._planes is None:
                assert self.folder is not None
                self._planes = self._read(self.folder)
            return self._planes

    def _read(self, folder: Path) -> tuple[Pyramid, ResultArrays | None]:
        record = self.record
        if record.is_slide:
            result = ZarrResult(folder / ZARR)
            return result.labels, result
        arrays = None
        if record.provenance:
            arrays = ResultArrays(record.provenance.grid_shape, record.rate_stride)
            arrays.done = [Box(*box) for box in record.done]
            for name, plane in _maps(arrays).items():
                plane.chunks = _OnDemand(folder / f"{name}.tif", plane.box)
        return [_whole(read_plane(folder / "labels.tif", record.shape))], arrays


class _OnDemand:
    """The one chunk of a map, which most readers of a project never ask for."""

    def __init__(self, path: Path, box: Box) -> None:
        self._path, self._box = path, box

    @cached_property
    def _values(self) -> NDArray[Any]:
        return read_plane(self._path, self._box.shape)

    def get(self, key: tuple[int, int], /) -> NDArray[Any]:
        return self._values

    def __setitem__(self, key: tuple[int, int], chunk: NDArray[Any], /) -> None:
        raise TypeError("A prediction's maps never change.")


def run_folder(corrections_folder: Path, id: str = "") -> Path:
    return corrections_folder / "runs" / id


def new_id() -> str:
    return secrets.token_hex(8)


def _whole(values: NDArray[Any]) -> ChunkedArray:
    return ChunkedArray(values.shape, values.dtype, values.shape, {(0, 0): values})


def _maps(arrays: ResultArrays | None) -> dict[str, ChunkedArray]:
    names = ("object", "contour", "rate")
    return {name: pyramid[0] for name in names if (pyramid := getattr(arrays, name, None))}
