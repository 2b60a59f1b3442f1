"""Find the label image in an OME-Zarr or SpatialData store of another program."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_cmdnet.errors import InputError
from napari_cmdnet.images.formats import is_zarr

METADATA_FILES = ("zarr.json", ".zattrs", ".zarray")
_IDENTITY = [("scale", [1, 1]), ("translation", [0, 0]), ("identity", [])]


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
