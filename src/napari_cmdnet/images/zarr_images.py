"""OME-Zarr 0.4 and later, and plain Zarr arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import zarr

from napari_cmdnet.errors import InputError
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image, infer_axes


def open_zarr(path: Path) -> Image:
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return Image([root], infer_axes(root), name=path.name)
    if "cmdnet" in root.attrs:
        raise InputError(f"{path} is a segmentation result, not an image.")
    group: Any = root
    if "bioformats2raw.layout" in _metadata(root):
        group = root["0"]
    if "multiscales" not in _metadata(group):
        raise InputError(f"{path} holds no OME-Zarr image: it has no 'multiscales' entry.")
    multiscale = _metadata(group)["multiscales"][0]
    levels = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    axes = multiscale.get("axes") or multiscale["coordinateSystems"][0]["axes"]
    letters = "".join("C" if a.get("type") == "channel" else a["name"][0].upper() for a in axes)
    scale = _scale(multiscale, len(axes)) * _scale(multiscale["datasets"][0], len(axes))
    spatial = [letters.index(letter) for letter in "YX"]
    size = pixel_size.stated(scale[spatial].tolist(), [axes[i].get("unit") for i in spatial])
    return Image(levels, letters, size, path.name)


def _metadata(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _scale(entry: Any, dimensions: int) -> Any:
    scale = np.ones(dimensions)
    for step in entry.get("coordinateTransformations", entry.get("transformations", ())):
        scale = scale * step.get("scale", 1) * _scale(step, dimensions)
    return scale
