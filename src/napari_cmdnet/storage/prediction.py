"""The labels that corrections start from, with the model's maps. A prediction never changes."""

import secrets
import threading
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import writing
from napari_cmdnet.geometry import Box, Grid
from napari_cmdnet.storage.chunked import CHUNK, ChunkedArray
from napari_cmdnet.storage.planes import read_plane, write_plane
from napari_cmdnet.storage.project import Versioned, read_record, write_record
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.pyramid import Pyramid
from napari_cmdnet.storage.result import ResultArrays
from napari_cmdnet.storage.zarr_result import ZarrResult, link_tree

_RECORD, _ZARR = "run.json", "result.ome.zarr"


class PredictionRecord(Versioned):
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
    ) -> None:
        self.record, self.folder = record, folder
        self.id = folder.name if folder else secrets.token_hex(8)
        self._planes = (labels, arrays) if labels else None
        self._boxes: dict[int, Box] = {}
        self._indexed: set[tuple[int, int]] = set()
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
    def of_slide(cls, result: ZarrResult) -> "Prediction":
        record = PredictionRecord(
            image_shape=result.provenance.image_shape,
            shape=result.provenance.grid_shape,
            is_slide=True,
            highest_label=result.count or 0,
            provenance=result.provenance,
            rate_stride=result.rate_stride,
        )
        return cls(record, result.labels, result)

    @classmethod
    def stored(cls, folder: Path) -> "Prediction":
        return cls(read_record(PredictionRecord, folder / _RECORD), folder=folder)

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

    def chunk(self, level: int, key: tuple[int, int]) -> NDArray[np.uint32]:
        """A copy of one chunk of labels. Reading it also notes where its labels lie."""
        cell = Box(*key, key[0] + 1, key[1] + 1).finer(CHUNK[0])
        labels = self.labels[level].read(cell)
        with self._lock:
            if level == 0 and key not in self._indexed:
                runs, begins = rle.split(rle.of_mask(labels > 0), values := labels[labels > 0])
                note_boxes(self._boxes, rle.moved(runs, cell.top, cell.left), values[begins])
                self._indexed.add(key)
        return labels

    def box_of(self, label: int) -> Box | None:
        """Quick for a label that has been read. On a slide, each label is in one piece."""
        whole = Box.of(self.record.shape)
        while 0 < label <= self.record.highest_label:
            known = self._boxes.get(label) if self.record.is_slide else None
            cells = (known.grown(1) & whole if known else whole).tiles(*CHUNK)
            keys = ((cell.top // CHUNK[0], cell.left // CHUNK[1]) for cell in cells)
            unread = [key for key in keys if key not in self._indexed]
            if not unread:
                break
            for key in unread:
                self.chunk(0, key)
                if self.record.is_slide and label in self._boxes:
                    break
        return self._boxes.get(label)

    def save(self, folder: Path) -> None:
        """The record is written last, so a prediction that has one is whole."""
        if folder == self.folder:
            return
        labels, arrays = self._loaded()
        if isinstance(arrays, ZarrResult) and self.record.is_slide:
            with writing(folder):
                link_tree(arrays.path, folder / _ZARR)
            if ZarrResult(arrays.path).provenance.digest != arrays.provenance.digest:
                raise StorageError(f"{arrays.path} was replaced while it was being corrected.")
        else:
            write_plane(folder / "labels.tif", labels[0][...])
            for name, plane in _maps(arrays).items():
                write_plane(folder / f"{name}.tif", plane[...])
        write_record(self.record, folder / _RECORD)
        self.folder = folder
        if self.record.is_slide:
            self.release()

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
            result = ZarrResult(folder / _ZARR)
            return result.labels, result
        arrays = None
        if record.provenance:
            arrays = ResultArrays(record.provenance.grid_shape, record.rate_stride)
            arrays.done = [Box(*box) for box in record.done]
            for name, plane in _maps(arrays).items():
                plane.chunks[0, 0] = read_plane(folder / f"{name}.tif")
        return [_whole(read_plane(folder / "labels.tif"))], arrays


def note_boxes(boxes: dict[int, Box], runs: rle.Runs, labels: NDArray[Any]) -> None:
    """Widen each label's box to hold its runs."""
    order = np.argsort(labels, kind="stable")
    names, firsts = np.unique(labels[order], return_index=True)
    if len(names):
        lows = np.minimum.reduceat(runs[order], firsts).tolist()
        highs = np.maximum.reduceat(runs[order], firsts).tolist()
        for name, low, high in zip(names.tolist(), lows, highs, strict=True):
            if name:
                box = Box(low[rle.ROW], low[rle.START], high[rle.ROW] + 1, high[rle.STOP])
                boxes[name] = boxes.get(name, box) | box


def _whole(values: NDArray[Any]) -> ChunkedArray:
    return ChunkedArray(values.shape, values.dtype, values.shape, {(0, 0): values})


def _maps(arrays: ResultArrays | None) -> dict[str, ChunkedArray]:
    names = ("object", "contour", "rate")
    return {name: pyramid[0] for name in names if (pyramid := getattr(arrays, name, None))}
