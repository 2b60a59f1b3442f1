"""Create the groups and empty arrays of an OME-Zarr 0.5 store, placed on their image.

This module imports zarr, which is slow, so others import it only when they write.
"""

from collections.abc import Mapping
from pathlib import Path

import zarr
from pydantic import JsonValue
from zarr.codecs import ZstdCodec

from napari_cmdnet.core.arrays import CHUNK, level_shapes
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_chunks import ZSTD_LEVEL

_LABELS_GROUP = "labels/objects"
_RATE_GROUP = "rate_field"
_CHANNEL_COLOURS = {"object probability": "00FF00", "contour probability": "FF00FF"}


def create_hierarchy(path: Path, provenance: Provenance, rate_stride: int | None) -> None:
    """Create an empty result: probabilities at the root, with groups for labels and rate field."""
    grid = provenance.grid
    pixel_size = provenance.pixel_size
    window: JsonValue = {"min": 0, "max": 255, "start": 0, "end": 255}
    channels: list[JsonValue] = [
        {"label": label, "color": colour, "active": True, "window": window}
        for label, colour in _CHANNEL_COLOURS.items()
    ]
    create_image(
        path,
        "probabilities",
        grid,
        pixel_size,
        "uint8",
        channels=len(channels),
        metadata={"omero": {"channels": channels}},
    )
    _create_group(path / "labels", {"labels": ["objects"]})
    create_image(
        path / _LABELS_GROUP,
        provenance.objects,
        grid,
        pixel_size,
        "uint32",
        metadata={"image-label": {"source": {"image": "../../"}}},
    )
    if rate_stride:
        create_image(
            path / _RATE_GROUP, "rate field", grid, pixel_size, "float32", stride=rate_stride
        )


def create_image(
    path: Path,
    name: str,
    grid: Grid,
    pixel_size: PixelSize | None,
    dtype: str,
    *,
    stride: int = 1,
    channels: int = 0,
    metadata: Mapping[str, JsonValue] | None = None,
) -> None:
    """Create a multiscale group with an empty array for each level.

    Args:
        path: The group's folder.
        name: What viewers call it.
        grid: Relates the model's pixels to the image's.
        pixel_size: Of the image, in µm. Without it, coordinates are in image pixels.
        dtype: Of the arrays.
        stride: Grid pixels per value of the finest level.
        channels: The length of a first axis of channels, or 0 for no such axis.
        metadata: More members of the group's "ome" attribute.
    """
    unit = {"unit": "micrometer"} if pixel_size else {}
    axes: list[JsonValue] = [{"name": axis, "type": "space", **unit} for axis in "yx"]
    if channels:
        axes.insert(0, {"name": "c", "type": "channel"})
    shapes = level_shapes(Box.from_shape(grid.shape).coarser(stride).shape)
    datasets: list[JsonValue] = [
        {
            "path": str(level),
            "coordinateTransformations": _transforms(grid, pixel_size, stride * 2**level, channels),
        }
        for level in range(len(shapes))
    ]
    multiscale: JsonValue = {"name": name, "type": "nearest", "axes": axes, "datasets": datasets}
    group = _create_group(path, {"multiscales": [multiscale], **(metadata or {})})
    for level, shape in enumerate(shapes):
        group.create_array(
            str(level),
            shape=(channels, *shape) if channels else shape,
            chunks=(1, *CHUNK) if channels else CHUNK,
            dtype=dtype,
            fill_value=0,
            compressors=ZstdCodec(level=ZSTD_LEVEL),
            dimension_names=["c", "y", "x"] if channels else ["y", "x"],
        )


def _transforms(grid: Grid, pixel_size: PixelSize | None, stride: int, channels: int) -> JsonValue:
    """Return the scale and translation of a level that has one value per `stride` grid pixels."""
    scale: list[JsonValue] = [1.0] if channels else []
    translation: list[JsonValue] = [0.0] if channels else []
    for grid_step, size in zip(grid.step, pixel_size or (1, 1), strict=True):
        step = grid_step * stride
        scale.append(step * size)
        # Coordinates are pixel centres, with the image's first pixel at 0.
        translation.append((step - 1) / 2 * size)
    return [
        {"type": "scale", "scale": scale},
        {"type": "translation", "translation": translation},
    ]


def _create_group(path: Path, metadata: Mapping[str, JsonValue]) -> zarr.Group:
    return zarr.create_group(path, attributes={"ome": {"version": "0.5", **metadata}})
