"""Labels alone, as an OME-Zarr label image. `zarr_result` holds a run's labels with its maps."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.errors import InputError, StorageError
from napari_cmdnet.files import temporary_beside, writing
from napari_cmdnet.geometry import Box
from napari_cmdnet.storage import pyramid
from napari_cmdnet.storage.chunked import CHUNK, ChunkedArray
from napari_cmdnet.storage.label_set import EXPORT_KEY, LabelSet, Progress, unwatched
from napari_cmdnet.storage.pyramid import Pyramid
from napari_cmdnet.storage.zarr_chunks import ZarrChunks

_BLOCK = 4 * CHUNK[0]


def write_label_zarr(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    import zarr

    from napari_cmdnet.storage.ome_metadata import create_image

    if labels.stack_shape:
        raise InputError("An OME-Zarr export holds one plane. Export a stack as TIFF.")
    if path.exists() and zarr_record(path) is None:
        raise StorageError(f"{path} exists and is not an export of labels. Choose another name.")
    temporary, outdated = temporary_beside(path), temporary_beside(path)
    try:
        with writing(path):
            grid, size = labels.grid, labels.pixel_size
            create_image(temporary, "labels", grid, size, 1, "uint32", {"image-label": {}})
            zarr.open_group(temporary).attrs[EXPORT_KEY] = labels.record(path)
            shapes = enumerate(pyramid.level_shapes(grid.shape))
            copy_labels(labels.labels, [_level(temporary, *level) for level in shapes], progress)
            if path.exists():
                path.rename(outdated)
            temporary.rename(path)
    finally:
        if outdated.exists() and not path.exists():
            outdated.rename(path)
        for folder in (temporary, outdated):
            shutil.rmtree(folder, ignore_errors=True)


def _level(path: Path, level: int, shape: tuple[int, int]) -> ChunkedArray:
    return ChunkedArray(shape, np.uint32, CHUNK, ZarrChunks(lambda: path / f"{level}/c", np.uint32))


def copy_labels(labels: Any, target: Pyramid, progress: Progress) -> int:
    """Fill an empty pyramid from a plane of its shape. Returns the highest label."""
    whole, highest = Box.of(labels.shape), 0
    blocks = [block & whole for block in whole.tiles(_BLOCK, _BLOCK)]
    for done, block in enumerate(blocks):
        progress(done / len(blocks))
        values = np.asarray(labels[block.slices], np.uint32)
        if values.any():
            pyramid.write(target, block, values)
            highest = max(highest, int(values.max()))
    return highest


def zarr_record(path: Path) -> Any:
    try:
        return json.loads((path / "zarr.json").read_bytes())["attributes"][EXPORT_KEY]
    except (OSError, ValueError, KeyError, TypeError):
        return None
