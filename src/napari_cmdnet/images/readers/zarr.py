"""OME-Zarr images, stores that hold several (bioformats2raw, SpatialData), and plain arrays."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import zarr

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image, infer_axes
from napari_cmdnet.images.readers.opening import is_zarr
from napari_cmdnet.images.readers.pyramids import without_padding
from napari_cmdnet.images.slide import Scene, Slide

# Groups of a store that hold no images of tissue.
_OTHER_GROUPS = ("labels", "OME", "points", "shapes", "tables")


def open_zarr(path: Path) -> Slide:
    """Open a store or any group in it. Each image at or below `path` is a scene."""
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return Slide((Scene.of(Image([root], infer_axes(root))),))
    if "cmdnet" in root.attrs:
        raise InputError(f"{path} is a segmentation result, not an image.")
    series_names = _series_names(path)
    pictures = []
    for folder, group in _images_under(path):
        name = series_names.get(folder.name) or _metadata(group)["multiscales"][0].get("name")
        pictures.append(_scene_of(group, str(name or folder.name)))
    if not pictures:
        raise InputError(f"{path} holds no OME-Zarr image: it has no 'multiscales' entry.")
    return Slide.of(pictures)


def _images_under(folder: Path) -> Iterator[tuple[Path, zarr.Group]]:
    group = zarr.open(folder, mode="r")
    if isinstance(group, zarr.Array):
        return
    if "multiscales" in _metadata(group):
        yield folder, group
        return
    for child in sorted(filter(is_zarr, folder.iterdir()), key=_natural_order):
        if child.name not in _OTHER_GROUPS:
            images = _images_under(child)
            yield from (entry for entry in images if "image-label" not in _metadata(entry[1]))


def _natural_order(path: Path) -> str:
    """Series 10 comes after series 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), path.name)


def _series_names(store: Path) -> dict[str, str | None]:
    """The names that bioformats2raw keeps in OME-XML, by the series' group."""
    if not (file := store / "OME" / "METADATA.ome.xml").is_file():
        return {}
    images = ElementTree.parse(file).iterfind("{*}Image")
    return {str(index): image.get("Name") for index, image in enumerate(images)}


def _scene_of(group: Any, name: str) -> Scene:
    metadata = _metadata(group)
    multiscale = metadata["multiscales"][0]
    levels = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    axes = _axes(multiscale)
    letters = "".join("C" if a.get("type") == "channel" else a["name"][0].upper() for a in axes)
    plane = [letters.index(letter) for letter in "YX"]
    scales = [_scale(dataset, len(axes))[plane] for dataset in multiscale["datasets"]]
    sizes = _scale(multiscale, len(axes))[plane] * scales[0]
    size = pixel_size.in_microns(sizes.tolist(), [axes[axis].get("unit") for axis in plane])
    image = Image(levels, letters, pixel_size.plausible(size))
    if "C" in letters:
        channels = metadata.get("omero", {}).get("channels", ())
        image = replace(image, channel_names=tuple(str(c.get("label", "")) for c in channels))
    chunks = [(level.chunks[plane[0]], level.chunks[plane[1]]) for level in levels]
    downsamples = [scale[1] / scales[0][1] if scales[0][1] else None for scale in scales]
    return replace(Scene.of(without_padding(image, chunks, downsamples), name), pixel_size=size)


def _axes(multiscale: Any) -> list[dict[str, str]]:
    """Before version 0.4 axes were only letters, and before 0.3 always the same five."""
    systems = multiscale.get("coordinateSystems", [{"axes": "tczyx"}])
    axes = multiscale.get("axes") or systems[0]["axes"]
    return [{"name": axis} if isinstance(axis, str) else axis for axis in axes]


def _metadata(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _scale(entry: Any, dimensions: int) -> Any:
    scale = np.ones(dimensions)
    for step in entry.get("coordinateTransformations", entry.get("transformations", ())):
        scale = scale * step.get("scale", 1) * _scale(step, dimensions)
    return scale
