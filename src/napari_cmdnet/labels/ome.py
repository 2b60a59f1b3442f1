"""The OME-Zarr 0.5 description of a result: its groups, arrays and their place on the image."""

from pathlib import Path
from typing import Any

import zarr
from zarr.codecs import ZstdCodec

from napari_cmdnet.core.arrays import CHUNK, level_shapes
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_chunks import ZSTD_LEVEL

LABELS, RATE = "labels/objects", "rate_field"
_VERSION = {"version": "0.5"}


def create_hierarchy(path: Path, provenance: Provenance, rate_stride: int | None) -> None:
    """The probabilities are the image at the root; labels and rate field are groups in it."""
    place = provenance.grid, provenance.pixel_size
    window = {"min": 0, "max": 255, "start": 0, "end": 255}
    channels = [
        {"label": label, "color": colour, "active": True, "window": window}
        for label, colour in (("object probability", "00FF00"), ("contour probability", "FF00FF"))
    ]
    create_image(path, "probabilities", *place, 1, "uint8", {"omero": {"channels": channels}})
    attributes: Any = {"ome": {**_VERSION, "labels": ["objects"]}}
    zarr.create_group(path / "labels", attributes=attributes)
    source = {"image-label": {"source": {"image": "../../"}}}
    create_image(path / LABELS, provenance.objects, *place, 1, "uint32", source)
    if rate_stride:
        create_image(path / RATE, "rate field", *place, rate_stride, "float32", {})


def create_image(
    path: Path,
    name: str,
    grid: Grid,
    pixel_size: PixelSize | None,
    stride: int,
    dtype: str,
    extra: dict[str, Any],
) -> None:
    channels = len(extra.get("omero", {}).get("channels", ()))
    lead = (1,) * bool(channels)
    unit = {"unit": "micrometer"} if pixel_size else {}
    axes = [{"name": "c", "type": "channel"}] * len(lead)
    axes += [{"name": axis, "type": "space", **unit} for axis in "yx"]
    shapes = level_shapes(Box.of(grid.shape).coarser(stride).shape)
    datasets = []
    for level in range(len(shapes)):
        steps = [step * stride * 2**level for step in grid.step]
        sizes = list(zip(steps, pixel_size or (1, 1), strict=True))
        scale = [1.0] * len(lead) + [step * size for step, size in sizes]
        # Coordinates are pixel centres, with the image's first pixel at 0.
        translation = [0.0] * len(lead) + [(step - 1) / 2 * size for step, size in sizes]
        transforms = [
            {"type": "scale", "scale": scale},
            {"type": "translation", "translation": translation},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transforms})
    multiscale = {"name": name, "type": "nearest", "axes": axes, "datasets": datasets}
    attributes: Any = {"ome": {**_VERSION, "multiscales": [multiscale], **extra}}
    group = zarr.create_group(path, attributes=attributes)
    for level, shape in enumerate(shapes):
        group.create_array(
            str(level),
            shape=(channels,) * len(lead) + shape,
            chunks=lead + CHUNK,
            dtype=dtype,
            fill_value=0,
            compressors=ZstdCodec(level=ZSTD_LEVEL),
            dimension_names=[axis["name"] for axis in axes],
        )
