"""Read labels from a picture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.errors import InputError
from napari_cmdnet.images import pictures
from napari_cmdnet.images.formats import PICTURES, is_tiff, reading

MAX_LABEL_PIXELS = 1 << 30
"""In a file that is read whole."""
_LOSSY = "JPEG blurs the numbers of labels; save them as PNG or TIFF"
# A soft brush or a smooth resize leaves at least this many values that fill no area.
_SOFT_VALUES = 8
# By EXIF orientation, for those that swap rows and columns.
_TURNED_BACK: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {
    5: np.transpose,
    6: np.rot90,
    7: lambda upright: upright[::-1, ::-1].T,
    8: lambda upright: np.rot90(upright, -1),
}


def read_label_image(path: Path, image: Path | None = None) -> NDArray[np.uint32]:
    """An annotation, with 0 as background, lying as the pixels of `image` are stored."""
    labels = _sharpened(plane_of_labels(read_values(path), str(path)), path)
    if labels.all() and labels.min() != labels.max():
        raise InputError(f"{path} has no background. Save it with 0 or black between the objects.")
    return _aligned(labels, path, image) if image else labels


def read_values(path: Path) -> NDArray[Any]:
    """A palette gives its indices, with the background's as 0."""
    try:
        return _tiff_values(path) if is_tiff(path) else _picture_values(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to say that a file is damaged
        raise InputError(f"Cannot read labels from {path}: {error}") from error


def _tiff_values(path: Path) -> NDArray[Any]:
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        if series.size // page.samplesperpixel > MAX_LABEL_PIXELS:
            raise ValueError(f"it has more than the limit of {MAX_LABEL_PIXELS:,} pixels")
        if page.compression == tifffile.COMPRESSION.JPEG:
            raise ValueError(_LOSSY)
        values = series.asarray()
        if series.axes == "SYX" and values.dtype == np.uint8:
            return np.moveaxis(values, 0, -1)
        if page.colormap is not None and values.ndim == 2 and values.dtype.kind == "u":
            return _background_first(values, ~page.colormap.any(0))
        return values


def _picture_values(path: Path) -> NDArray[Any]:
    with pictures.opened(path) as picture:
        if picture.format == "JPEG":
            raise ValueError(_LOSSY)
        values = pictures.stored_values(picture, path)
        if picture.mode != "P":
            return values
        picture.apply_transparency()
        colours = np.reshape(picture.getpalette("RGBA") or [], (-1, 4))
        is_clear = colours[:, 3] == 0
        return _background_first(values, is_clear if is_clear.any() else ~colours[:, :3].any(1))


def _background_first(indices: NDArray[Any], is_empty: Any) -> NDArray[Any]:
    """A paint program orders its palette as it likes. Black is background if it lines the edge."""
    rim = np.concatenate((indices[0], indices[-1], indices[:, 0], indices[:, -1]))
    counts = np.bincount(rim, minlength=len(is_empty))[: len(is_empty)]
    if is_empty[0] or np.count_nonzero(is_empty[np.unique(indices).clip(max=len(counts) - 1)]) != 1:
        return indices
    background = int((counts * is_empty).argmax())
    if counts[background] <= counts[0]:
        return indices
    swapped = np.arange(int(indices.max()) + 1, dtype=indices.dtype)
    swapped[[0, background]] = background, 0
    return np.asarray(swapped[indices])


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
    """Each colour is a label. The background is what is clear, or else black, or else white."""
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1]
        seen = alpha > alpha.max() // 2
        if not pixels[seen].any():
            return seen & ~seen.all()  # painted in black on a clear layer, or else empty
        pixels = pixels * seen[..., None]
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    codes = pixels.astype(np.int64) @ (1 << np.array([32, 16, 0]))
    if codes.all() and pixels.dtype == np.uint8:
        codes[(pixels == 255).all(2)] = 0
    return np.searchsorted(np.union1d(codes, [0]), codes)


def _sharpened(labels: NDArray[np.uint32], path: Path) -> NDArray[np.uint32]:
    """Every shade of a soft edge would be an object."""
    top = int(labels.max())
    if not _SOFT_VALUES < top <= labels.size:
        return labels
    corner = labels[:-1, :-1]
    is_inner = (corner == labels[1:, :-1]) & (corner == labels[:-1, 1:])
    areas, inner = (np.bincount(a, minlength=top + 1) for a in (labels.ravel(), corner[is_inner]))
    is_solid = inner > areas / 4
    if np.count_nonzero(areas[~is_solid]) < max(_SOFT_VALUES, int(is_solid.sum())):
        return labels
    if top == 255 and areas[0] + areas[top] > areas.sum() / 2 and inner[top] > inner[1:top].sum():
        return (labels > top // 2).astype(np.uint32)
    raise InputError(
        f"{path} has soft edges or is a photograph, so its values are not labels. Save it without "
        "antialiasing or lossy compression, and resize it by nearest neighbour."
    )


def _aligned(labels: NDArray[np.uint32], path: Path, image: Path) -> NDArray[np.uint32]:
    """Paint programs turn a photograph as its EXIF says, and scientific ones do not."""
    orientation, own = (_orientation(file) for file in (image, path))
    if orientation == own or own != 1:
        return labels
    with pictures.opened(image) as picture:
        width, height = picture.size
    if orientation not in _TURNED_BACK or width == height:
        raise InputError(
            f"{image} says that it is to be turned or flipped (EXIF), so it is not known which way "
            f"{path.name} lies on it. Save the image as PNG from the program that made the labels."
        )
    is_upright = labels.shape == (width, height)
    return np.ascontiguousarray(_TURNED_BACK[orientation](labels)) if is_upright else labels


def _orientation(path: Path) -> int:
    with reading(path):
        is_picture = path.suffix.lower() in PICTURES and not is_tiff(path)
        orientation = pictures.exif_orientation(path) if is_picture else 1
    return orientation if 1 <= orientation <= 8 else 1
