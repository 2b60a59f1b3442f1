"""Read labels from a picture."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.errors import InputError
from napari_cmdnet.images.formats import TIFFS

MAX_LABEL_PIXELS = 1 << 30
"""In a file that is read whole."""


def read_label_image(path: Path) -> NDArray[np.uint32]:
    """0, or black, is background. A palette gives its indices, and each other colour is a label."""
    return plane_of_labels(read_values(path), str(path))


def read_values(path: Path) -> NDArray[Any]:
    try:
        if path.suffix.lower() in TIFFS:
            with tifffile.TiffFile(path) as tiff:
                _check_pixels(tiff.series[0].size // tiff.pages.first.samplesperpixel)
                values = tiff.asarray()
                is_lossy = tiff.pages.first.compression == tifffile.COMPRESSION.JPEG
        else:
            with PIL.Image.open(path) as picture:
                _check_pixels(picture.width * picture.height)
                values, is_lossy = np.array(picture), picture.format == "JPEG"
        if is_lossy:
            raise ValueError("JPEG blurs the numbers of labels; save them as PNG or TIFF")
    except Exception as error:  # each library has its own ways to say that a file is damaged
        raise InputError(f"Cannot read labels from {path}: {error}") from error
    return values


def _check_pixels(count: int) -> None:
    if count > MAX_LABEL_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_LABEL_PIXELS:,} pixels")


def plane_of_labels(values: NDArray[Any], name: str) -> NDArray[np.uint32]:
    if values.ndim > 2:
        values = values.reshape([n for n in values.shape[:-2] if n > 1] + [*values.shape[-2:]])
    if values.ndim == 3 and values.shape[2] <= 4:
        values = _of_colours(values)
    return checked_labels(values, name)


def checked_labels(values: NDArray[Any], name: str) -> NDArray[np.uint32]:
    if values.ndim != 2:
        raise InputError(f"{name} must be one plane of labels, but has shape {values.shape}.")
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.uint32)
    if not np.can_cast(values.dtype, np.uint32) and (labels != values).any():
        raise InputError(
            f"{name} holds negative or fractional values, or values past 32 bits, "
            "so it is not a label image."
        )
    return labels


def _of_colours(pixels: NDArray[Any]) -> NDArray[Any]:
    if pixels.shape[2] in (2, 4):
        pixels = pixels[..., :-1] * (pixels[..., -1:] > 0)
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    codes = pixels.astype(np.int64) @ (1 << np.array([32, 16, 0]))
    return np.searchsorted(np.union1d(codes, [0]), codes)
