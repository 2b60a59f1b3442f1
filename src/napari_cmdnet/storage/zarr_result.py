"""A result on disk, as OME-Zarr.

A run writes to NAME.partial and renames it when all is done, so a folder with the final name is
always whole. Only the network's maps are checkpointed: labelling them again is quick.
"""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import replacing, writing
from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.storage.chunked import CHUNK, ChunkedArray
from napari_cmdnet.storage.provenance import KEY, Provenance, parse_provenance
from napari_cmdnet.storage.pyramid import Pyramid, level_shapes
from napari_cmdnet.storage.result import Maps, ResultArrays
from napari_cmdnet.storage.zarr_chunks import ZarrChunks

SUFFIX = ".ome.zarr"
PARTIAL = ".partial"
_METADATA, _LOG, _LOCK = "zarr.json", "tiles.log", "run.lock"
# Long enough for the system to release the lock of a worker that has just been killed.
_LOCK_SECONDS = 2
_CHUNK_FOLDERS = {
    "object": "{}/c/0",
    "contour": "{}/c/1",
    "labels": "labels/objects/{}/c",
    "rate": "rate_field/{}/c",
}


class ZarrResult(ResultArrays):
    def __init__(self, path: Path) -> None:
        """Open a result, finished or not."""
        record = _record(path)
        if record is None:
            raise StorageError(f"{path} is not a napari-cmdnet result, or its record is damaged.")
        self.path = path
        self.provenance = parse_provenance(record.get("provenance"), path)
        self.count: int | None = record.get("count")
        """The number of objects; None until the run has finished."""
        self._logging = threading.Lock()
        super().__init__(self.provenance.grid_shape, record.get("rate_stride"))
        self.done = [Box(*box) for box in record.get("tiles", ())]
        with suppress(FileNotFoundError):
            for line in (path / _LOG).read_text().split("\n")[:-1]:  # the last may be torn
                with suppress(ValueError, TypeError):
                    self.done.append(Box(*map(int, line.split())))

    def _pyramid(self, name: str, shape: Shape, dtype: DTypeLike) -> Pyramid:
        def array(level: int, shape: Shape) -> ChunkedArray:
            folder = _CHUNK_FOLDERS[name].format(level)
            return ChunkedArray(shape, dtype, CHUNK, ZarrChunks(lambda: self.path / folder, dtype))

        return [array(*level) for level in enumerate(level_shapes(shape))]

    def write_maps(self, box: Box, maps: Maps) -> None:
        super().write_maps(box, maps)
        with self._logging, writing(self.path / _LOG), (self.path / _LOG).open("a") as log:
            log.write(" ".join(map(str, box)) + "\n")

    def write_record(self) -> None:
        _write_record(self.path, self.provenance, self.rate_stride, self.done, self.count)
        with writing(self.path):
            (self.path / _LOG).unlink(missing_ok=True)


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def is_result(path: Path) -> bool:
    return _record(path) is not None


def finished_result(path: Path) -> ZarrResult | None:
    result = ZarrResult(path) if is_result(path) else None
    return result if result and result.count is not None else None


@contextmanager
def producing(path: Path, provenance: Provenance, rate_stride: int | None) -> Iterator[ZarrResult]:
    """A result with empty labels and all the maps that an earlier run has left for it.

    The caller sets its `count`. It then replaces `path`, which is untouched until then.
    """
    if path.exists() and not is_result(path):
        raise StorageError(f"{path} exists and is not a napari-cmdnet result. Choose another name.")
    partial = partial_of(path)
    if any(partial.glob("*")) and not ((partial / _LOCK).exists() or is_result(partial)):
        raise StorageError(f"{partial} is in the way, and is not a napari-cmdnet result.")
    with writing(partial):
        partial.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(partial / _LOCK).acquire(_LOCK_SECONDS)
        except Timeout:
            raise StorageError(f"Another run is writing {path}. Wait for it to end.") from None
    with lock:
        with writing(partial):
            result = _prepared(partial, path, provenance, rate_stride)
        yield result
        result.write_record()
    with writing(path):
        (partial / _LOCK).unlink(missing_ok=True)
        outdated = path.with_name(f".{path.name}.{os.getpid()}.old")
        if path.exists():
            path.rename(outdated)
        result.path = partial.rename(path)
        shutil.rmtree(outdated, ignore_errors=True)


def _prepared(partial: Path, path: Path, provenance: Provenance, stride: int | None) -> ZarrResult:
    from napari_cmdnet.storage.ome_metadata import create_hierarchy

    def reusable(folder: Path) -> ZarrResult | None:
        earlier = ZarrResult(folder) if is_result(folder) else None
        return (
            earlier
            if earlier and earlier.provenance.maps_digest == provenance.maps_digest
            else None
        )

    if earlier := reusable(partial):
        _write_record(partial, provenance, stride, earlier.done, None)
        for folder in partial.glob(_CHUNK_FOLDERS["labels"].format("*")):
            shutil.rmtree(folder)
        for leftover in partial.rglob(".*.tmp"):
            leftover.unlink()
    else:
        (partial / _METADATA).unlink(missing_ok=True)  # first, so that no record outlives its maps
        for entry in partial.iterdir():
            if entry.is_dir():
                shutil.rmtree(entry)
        (partial / _LOG).unlink(missing_ok=True)
        create_hierarchy(partial, provenance, stride)
        if earlier := reusable(path):
            for name in ("object", "contour", "rate"):
                for folder in path.glob(_CHUNK_FOLDERS[name].format("*")):
                    link_tree(folder, partial / folder.relative_to(path))
        _write_record(partial, provenance, stride, earlier.done if earlier else [], None)
    (partial / _LOG).unlink(missing_ok=True)
    return ZarrResult(partial)


def link_tree(source: Path, target: Path) -> None:
    """Copy chunks as hard links where the disk can. Chunks are replaced, never changed in place."""

    def link(file: str, copy: str) -> None:
        try:
            os.link(file, copy)
        except OSError:
            shutil.copyfile(file, copy)

    shutil.copytree(source, target, copy_function=link, dirs_exist_ok=True)


def _record(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((path / _METADATA).read_bytes())["attributes"][KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write_record(
    path: Path, provenance: Provenance, stride: int | None, done: list[Box], count: int | None
) -> None:
    metadata = json.loads((path / _METADATA).read_bytes())
    metadata["attributes"][KEY] = {
        "provenance": provenance.model_dump(mode="json"),
        "rate_stride": stride,
        "count": count,
        "tiles": sorted(set(done)),
    }
    with replacing(path / _METADATA) as temporary:
        temporary.write_text(json.dumps(metadata), "utf-8")
