"""A result on disk, as OME-Zarr.

A run writes to NAME.partial and renames it when all is done, so a folder with the final name is
always whole. Only the network's maps are checkpointed: labelling them again is quick.
"""

import itertools
import json
import logging
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike, NDArray
from pydantic import NonNegativeInt, PositiveInt, ValidationError

from napari_cmdnet.core.arrays import CHUNK, ChunkedArray, Pyramid, level_shapes
from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.files import link_tree, replacing, sync_folder, writing
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.labels.provenance import KEY, PackedMask, Provenance, parse_provenance
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.labels.zarr_chunks import Key, ZarrChunks, stored_keys
from napari_cmdnet.models.card import Record, first_fault

SUFFIX = ".ome.zarr"
PARTIAL = ".partial"
_METADATA, _LOG = "zarr.json", "tiles.log"
_CLAIM = "run.lock"
"""Marks an unfinished result as ours before it has a record."""
# Long enough for the system to release the lock of a worker that has just been killed.
_LOCK_SECONDS = 2
_CHUNK_FOLDERS = {
    "object": "{}/c/0",
    "contour": "{}/c/1",
    "labels": "labels/objects/{}/c",
    "rate": "rate_field/{}/c",
}


class _Contents(Record):
    """The record, but for its provenance."""

    rate_stride: PositiveInt | None = None
    count: NonNegativeInt | None = None
    tiles: tuple[tuple[int, int, int, int], ...] = ()
    chunks: dict[str, PackedMask] = {}  # noqa: RUF012
    """Which chunks of each folder have a file, once the run has finished."""


class ZarrResult(ResultArrays):
    def __init__(self, path: Path) -> None:
        """Open a result, finished or not."""
        if (record := _record(path)) is None:
            if not path.exists():
                raise StorageError(f"There is no result {path}.")
            raise StorageError(f"{path} is not a napari-cmdnet result, or its record is damaged.")
        self.path = path
        self.provenance = parse_provenance(record.pop("provenance", None), path)
        try:
            contents = _Contents.model_validate(record)
        except ValidationError as error:
            raise StorageError(f"The record in {path} is damaged: {first_fault(error)}.") from None
        self.count = contents.count
        """The number of objects; None until the run has finished."""
        self._written = {folder: mask.unpacked() for folder, mask in contents.chunks.items()}
        self._chunk_grids: dict[str, Shape] = {}
        self._logging = threading.Lock()
        super().__init__(self.provenance.grid_shape, contents.rate_stride)
        self.done = [Box(*box) for box in contents.tiles]
        with suppress(FileNotFoundError):
            for line in (path / _LOG).read_bytes().split(b"\n")[:-1]:  # the last may be torn
                with suppress(ValueError, TypeError):
                    self.done.append(Box(*map(int, line.split())))

    @property
    def is_whole(self) -> bool:
        """Whether no chunk has gone missing, as in a copy that was interrupted."""
        return all((self._present(folder) >= mask).all() for folder, mask in self._written.items())

    def _pyramid(self, name: str, shape: Shape, dtype: DTypeLike) -> Pyramid:
        def array(level: int, shape: Shape) -> ChunkedArray:
            folder = _CHUNK_FOLDERS[name].format(level)
            self._chunk_grids[folder] = Box.of(shape).coarser(CHUNK[0]).shape
            chunks = ZarrChunks(
                lambda: self.path / folder, dtype, lambda key: self._is_lost(folder, key)
            )
            return ChunkedArray(shape, dtype, CHUNK, chunks)

        return [array(*level) for level in enumerate(level_shapes(shape))]

    def _is_lost(self, folder: str, key: Key) -> bool:
        """Not if another run has taken this one's place, which a layer may still show."""
        if folder not in self._written or not self._written[folder][key]:
            return False
        return ZarrResult(self.path).provenance.digest == self.provenance.digest

    def _present(self, folder: str) -> NDArray[np.bool_]:
        mask = np.zeros(self._chunk_grids[folder], bool)
        for row, column in stored_keys(self.path / folder):
            mask[row : row + 1, column : column + 1] = True
        return mask

    def write_maps(self, box: Box, maps: Maps) -> None:
        super().write_maps(box, maps)
        with self._logging, writing(self.path / _LOG), (self.path / _LOG).open("a") as log:
            log.write(" ".join(map(str, box)) + "\n")

    def finish(self) -> None:
        with writing(self.path):
            self._written = {folder: self._present(folder) for folder in self._chunk_grids}
            contents = _Contents(
                rate_stride=self.rate_stride,
                count=self.count,
                tiles=tuple(sorted(set(self.done))),
                chunks={folder: PackedMask.of(mask) for folder, mask in self._written.items()},
            )
            _write_record(self.path, self.provenance, contents)
            for name in (_LOG, _CLAIM):
                (self.path / name).unlink(missing_ok=True)


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def is_result(path: Path) -> bool:
    return _record(path) is not None


def finished_result(path: Path) -> ZarrResult | None:
    result = ZarrResult(path) if is_result(path) else None
    return result if result and result.count is not None and result.is_whole else None


@contextmanager
def producing(path: Path, provenance: Provenance, rate_stride: int | None) -> Iterator[ZarrResult]:
    """A result with empty labels and all the maps that an earlier run has left for it.

    The caller sets its `count`. It then replaces `path`, which is untouched until then.
    Another model's result at `path` is not lost: it gets a name of its own beside it.
    """
    partial, outdated = partial_of(path), path.with_name(f".{path.name}.old")
    with _locked(path):
        if path.exists() and not is_result(path):
            raise StorageError(
                f"{path} exists and is not a napari-cmdnet result, or its record is damaged. "
                "Remove it, or choose another name."
            )
        if any(partial.glob("[!.]*")) and not ((partial / _CLAIM).exists() or is_result(partial)):
            raise StorageError(f"{partial} is in the way, and is not a napari-cmdnet result.")
        with writing(partial):
            partial.mkdir(exist_ok=True)
            (partial / _CLAIM).touch()
            result = _prepared(partial, path, provenance, rate_stride)
        yield result
        result.finish()
        with writing(path):
            _keep_if_by_another_model(path, provenance)
            if path.exists():
                shutil.rmtree(outdated, ignore_errors=True)
                path.rename(outdated)
            result.path = partial.rename(path)
            sync_folder(path.parent)
            shutil.rmtree(outdated, ignore_errors=True)


def _keep_if_by_another_model(path: Path, provenance: Provenance) -> None:
    earlier = ZarrResult(path).provenance if is_result(path) else None
    if earlier is None or earlier.model_sha256 == provenance.model_sha256:
        return
    stem = f"{path.name.removesuffix(SUFFIX)}_{earlier.model_tag}"
    stems = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    places = (path.with_name(name + SUFFIX) for name in stems)
    kept = path.rename(next(place for place in places if not place.exists()))
    logging.getLogger(__name__).warning(
        "The result of the model %s that was in %s is now %s.",
        earlier.model_in_words,
        path,
        kept.name,
    )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock lies beside the result, so that it holds while the result is renamed."""
    file = path.with_name(f".{path.name}.lock")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(file).acquire(_LOCK_SECONDS)
        except Timeout:
            raise StorageError(f"Another run is writing {path}. Wait for it to end.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing the lock removes it
                file.unlink()


def _prepared(partial: Path, path: Path, provenance: Provenance, stride: int | None) -> ZarrResult:
    from napari_cmdnet.labels.ome import create_hierarchy

    def reusable(folder: Path) -> ZarrResult | None:
        earlier = ZarrResult(folder) if is_result(folder) else None
        is_alike = earlier and earlier.provenance.maps_digest == provenance.maps_digest
        return earlier if earlier and is_alike and earlier.is_whole else None

    def note(earlier: ZarrResult | None) -> None:
        tiles = tuple(sorted(set(earlier.done))) if earlier else ()
        _write_record(partial, provenance, _Contents(rate_stride=stride, tiles=tiles))

    if earlier := reusable(partial):
        note(earlier)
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
        note(earlier)
    (partial / _LOG).unlink(missing_ok=True)
    return ZarrResult(partial)


def _record(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads((path / _METADATA).read_bytes())["attributes"][KEY])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write_record(path: Path, provenance: Provenance, contents: _Contents) -> None:
    metadata = json.loads((path / _METADATA).read_bytes())
    metadata["attributes"][KEY] = {
        "provenance": provenance.seen_from(path).model_dump(mode="json"),
        **contents.model_dump(mode="json"),
    }
    with replacing(path / _METADATA) as temporary:
        temporary.write_text(json.dumps(metadata), "utf-8")


def open_finished(path: Path) -> ZarrResult:
    """Open a result, and refuse one whose run has not ended."""
    result = ZarrResult(path)
    if result.count is None:
        raise InputError(f"{path} is unfinished. Segment the image again to resume it.")
    return result
