"""Read OME-Zarr images, stores of several (bioformats2raw, SpatialData), and plain arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, cast
from xml.etree import ElementTree

import numpy as np
import zarr
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import is_zarr
from napari_cmdnet.core.text import natural_order
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image, infer_axes
from napari_cmdnet.images.readers.pyramids import without_padding
from napari_cmdnet.images.slide import Scene, Slide

# Groups of a store that hold no images of tissue.
_OTHER_GROUPS = ("labels", "OME", "points", "shapes", "tables")


class _Transformed(TypedDict, total=False):
    """A dataset, a multiscale or a transformation: anything that may hold transformations."""

    path: str
    scale: list[float]
    coordinateTransformations: list["_Transformed"]
    transformations: list["_Transformed"]


class _Multiscale(_Transformed, total=False):
    """One pyramid."""

    name: str
    datasets: list[_Transformed]
    axes: Sequence[str | dict[str, str]]
    coordinateSystems: list["_Multiscale"]


class _Metadata(TypedDict, total=False):
    """The parts of a group's OME-Zarr metadata that are read here."""

    multiscales: list[_Multiscale]
    omero: dict[str, list[dict[str, str]]]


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
    """Yield the folder and group of each image at or below `folder`, leaving out labels."""
    group = zarr.open(folder, mode="r")
    if isinstance(group, zarr.Array):
        return
    if "multiscales" in _metadata(group):
        yield folder, group
        return
    for child in sorted(
        filter(is_zarr, folder.iterdir()), key=lambda path: natural_order(path.name)
    ):
        if child.name not in _OTHER_GROUPS:
            for image_folder, image in _images_under(child):
                if "image-label" not in _metadata(image):
                    yield image_folder, image


def _series_names(store: Path) -> dict[str, str | None]:
    """Return the names that bioformats2raw keeps in OME-XML, by the series' group."""
    file = store / "OME" / "METADATA.ome.xml"
    if not file.is_file():
        return {}
    images = ElementTree.parse(file).iterfind("{*}Image")
    return {str(index): image.get("Name") for index, image in enumerate(images)}


def _scene_of(group: zarr.Group, name: str) -> Scene:
    """Describe the first pyramid of a group, with its pixel size and channel names."""
    metadata = _metadata(group)
    multiscale = metadata["multiscales"][0]
    levels = [cast(zarr.Array, group[dataset["path"]]) for dataset in multiscale["datasets"]]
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
    image = without_padding(image, chunks, downsamples)
    return replace(Scene.of(image, name), pixel_size=size)


def _axes(multiscale: _Multiscale) -> list[dict[str, str]]:
    """Return the name, and any type and unit, of each axis.

    Before version 0.4 axes were only letters, and before 0.3 always the same five.
    """
    systems = multiscale.get("coordinateSystems", [{"axes": "tczyx"}])
    axes = multiscale.get("axes") or systems[0]["axes"]
    return [{"name": axis} if isinstance(axis, str) else axis for axis in axes]


def _metadata(group: zarr.Group) -> _Metadata:
    """Return a group's OME metadata, which lies under "ome" from version 0.5."""
    return cast(_Metadata, group.attrs.get("ome", group.attrs))


def _scale(entry: _Transformed, dimensions: int) -> NDArray[np.float64]:
    """Multiply the scales of all of an entry's transformations, nested ones included."""
    scale = np.ones(dimensions)
    for step in entry.get("coordinateTransformations", entry.get("transformations", ())):
        scale = scale * step.get("scale", 1) * _scale(step, dimensions)
    return scale
