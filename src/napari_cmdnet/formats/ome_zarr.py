"""Labels alone, as a label image in an OME-Zarr or SpatialData store."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.core import arrays
from napari_cmdnet.core.arrays import CHUNK, ChunkedArray, copy_labels
from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.files import temporary_beside, writing
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.images.readers.opening import is_zarr
from napari_cmdnet.labels.label_set import EXPORT_KEY, LabelSet
from napari_cmdnet.labels.zarr_chunks import ZarrChunks

METADATA_FILES = ("zarr.json", ".zattrs", ".zarray")
_IDENTITY = [("scale", [1, 1]), ("translation", [0, 0]), ("identity", [])]


def write_label_zarr(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    import zarr

    from napari_cmdnet.labels.ome import create_image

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
            shapes = enumerate(arrays.level_shapes(grid.shape))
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


def zarr_record(path: Path) -> Any:
    try:
        return json.loads((path / "zarr.json").read_bytes())["attributes"][EXPORT_KEY]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def is_label_group(path: Path) -> bool:
    metadata = _ome_metadata(path)
    is_listed = path.parent.name == "labels" and "multiscales" in metadata
    return "image-label" in metadata or is_listed


def label_group(path: Path) -> Path:
    """The labels that `path` stands for: itself, or the only ones that it holds."""
    if not is_label_group(path):
        folder = path if path.name == "labels" else path / "labels"
        groups = sorted(filter(is_label_group, folder.glob("[!.]*")))
        if len(groups) > 1:
            names = ", ".join(group.name for group in groups)
            raise InputError(f"{path.name} holds several labels. Choose one in {folder}: {names}.")
        path = groups[0] if groups else path
    _refuse_displaced(path)
    return path


def _refuse_displaced(group: Path) -> None:
    """SpatialData may move or turn labels, so that their pixels are not those of any image."""
    images = [image for image in (group.parent.parent / "images").glob("[!.]*") if is_zarr(image)]
    if group.parent.name != "labels" or not images:
        return
    if _placement(group) not in map(_placement, images):
        raise InputError(
            f"The store moves, turns or scales {group.name} against its images. Rasterize the "
            "labels onto the image's pixels in SpatialData, and import those."
        )


def _placement(group: Path) -> list[tuple[str, list[Any]]]:
    """What the group's transformations do to rows and columns."""
    multiscale = (_ome_metadata(group).get("multiscales") or [{}])[0]
    steps = list(multiscale.get("coordinateTransformations", ()))
    placement = []
    while steps:
        step = steps.pop(0)
        kind = step.get("type")
        if kind == "sequence":
            steps = [*step.get("transformations", ()), *steps]
            continue
        values = list(step.get(kind, ()))[-2:]
        values = [row[-3:] for row in values] if kind == "affine" else values
        if (kind, values) not in _IDENTITY:
            placement.append((kind, values))
    return placement


def _ome_metadata(group: Path) -> dict[str, Any]:
    """Read without zarr, which is slow to import, since napari asks this of every file."""
    for name in METADATA_FILES[:2]:
        with suppress(OSError, ValueError, AttributeError, TypeError):
            stored = json.loads((group / name).read_bytes())
            attributes = stored.get("attributes", stored)
            return dict(attributes.get("ome", attributes))
    return {}
