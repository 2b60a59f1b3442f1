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
from napari_cmdnet.storage.mask_checks import checked_mask

MAX_LABEL_PIXELS = 1 << 30
"""In a file that is read whole."""
_TOO_LARGE = f"it has more than the limit of {MAX_LABEL_PIXELS:,} pixels"
_LOSSY = "JPEG blurs the numbers of labels; save them as PNG or TIFF"
# By EXIF orientation, for those that swap rows and columns.
_TURNED_BACK: dict[int, Callable[[NDArray[Any]], NDArray[Any]]] = {
    5: np.transpose,
    6: np.rot90,
    7: lambda upright: upright[::-1, ::-1].T,
    8: lambda upright: np.rot90(upright, -1),
}


def read_label_image(path: Path, image: Path | None = None) -> NDArray[np.uint32]:
    """An annotation, with 0 as background, lying as the pixels of `image` are stored."""
    labels = checked_mask(plane_of_labels(read_values(path), str(path)), path)
    return _aligned(labels, path, image) if image else labels


def read_values(path: Path) -> NDArray[Any]:
    """A palette gives its indices, with the background's as 0."""
    try:
        if path.suffix.lower() == ".npy":
            return _array_values(path)
        return _tiff_values(path) if is_tiff(path) else _picture_values(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to say that a file is damaged
        raise InputError(f"Cannot read labels from {path}: {error}") from error


def _array_values(path: Path) -> NDArray[Any]:
    try:
        values = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(
            "it is not a plain NumPy array. Pickled ones, such as Cellpose's _seg.npy, are never "
            "opened, because they can run code. Save the masks as PNG or TIFF."
        ) from error
    if values.dtype.kind not in "buif" or values.ndim < 2 or not values.size:
        raise ValueError("it does not hold rows and columns of numbers")
    if values.size > MAX_LABEL_PIXELS:
        raise ValueError(_TOO_LARGE)
    return np.array(values)


def _tiff_values(path: Path) -> NDArray[Any]:
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        if series.size // page.samplesperpixel > MAX_LABEL_PIXELS:
            raise ValueError(_TOO_LARGE)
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
