"""Decode the label images that are read whole: TIFF, PNG and other pictures, and NumPy arrays."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.formats.mask_checks import checked_mask
from napari_cmdnet.images.readers import pillow
from napari_cmdnet.images.readers.opening import PICTURE_SUFFIXES, is_tiff, reporting_read_errors

MAX_LABEL_PIXELS = 1 << 30
"""In a file that is read whole."""
_TOO_LARGE = f"it has more than the limit of {MAX_LABEL_PIXELS:,} pixels"
_LOSSY = "JPEG blurs the numbers of labels; save them as PNG or TIFF"
_UNDO_ORIENTATION: dict[int, Callable[[NDArray[np.uint32]], NDArray[np.uint32]]] = {
    5: np.transpose,
    6: np.rot90,
    7: lambda upright: upright[::-1, ::-1].T,
    8: lambda upright: np.rot90(upright, -1),
}
"""From upright to stored pixels, for each EXIF orientation that swaps rows and columns."""


def read_label_image(path: Path, image: Path | None = None) -> NDArray[np.uint32]:
    """Read an annotation as one plane of labels, with 0 as background.

    Args:
        path: The annotation's file. It is refused if its values would give the wrong objects.
        image: The file that it annotates. If given, the labels lie as its pixels are stored.
    """
    labels = plane_of_labels(read_values(path), str(path))
    labels = checked_mask(labels, path)
    return _orient_like_image(labels, path, image) if image else labels


def read_values(path: Path) -> Pixels:
    """Decode a file whole, with all its axes. A palette gives indices, with 0 as background."""
    try:
        if path.suffix.lower() == ".npy":
            return _read_npy(path)
        return _read_tiff(path) if is_tiff(path) else _read_picture(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to say that a file is damaged
        raise InputError(f"Cannot read labels from {path}: {error}") from error


def _read_npy(path: Path) -> Pixels:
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


def _read_tiff(path: Path) -> Pixels:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        series = tiff.series[0]
        if series.size // page.samplesperpixel > MAX_LABEL_PIXELS:
            raise ValueError(_TOO_LARGE)
        if page.compression == tifffile.COMPRESSION.JPEG:
            raise ValueError(_LOSSY)
        values = series.asarray()
        if series.axes == "SYX" and values.dtype == np.uint8:
            return np.moveaxis(values, 0, -1)
        if page.colormap is not None and values.ndim == 2 and values.dtype.kind == "u":
            is_black = page.colormap.max(0) == 0
            return _background_first(values, is_black)
        return values


def _read_picture(path: Path) -> Pixels:
    with pillow.open_with_pillow(path) as picture:
        if picture.format == "JPEG":
            raise ValueError(_LOSSY)
        values = pillow.stored_values(picture, path)
        if picture.mode != "P":
            return values
        picture.apply_transparency()
        colours = np.reshape(picture.getpalette("RGBA") or [], (-1, 4))
        is_clear = colours[:, 3] == 0
        is_black = colours[:, :3].max(1) == 0
        return _background_first(values, is_clear if is_clear.any() else is_black)


def _background_first(indices: Pixels, is_blank: NDArray[np.bool_]) -> Pixels:
    """Swap a palette's background index with 0, since a paint program orders it as it likes.

    The background is the only blank colour in use, if it lines more of the edge than index 0 does.

    Args:
        indices: The picture's palette indices.
        is_blank: For each colour of the palette, whether it is clear or black.
    """
    if is_blank[0]:
        return indices
    used = np.unique(indices).clip(max=len(is_blank) - 1)
    if np.count_nonzero(is_blank[used]) != 1:
        return indices
    rim = np.concatenate((indices[0], indices[-1], indices[:, 0], indices[:, -1]))
    rim_counts = np.bincount(rim, minlength=len(is_blank))[: len(is_blank)]
    background = int((rim_counts * is_blank).argmax())
    if rim_counts[background] <= rim_counts[0]:
        return indices
    swapped = np.arange(int(indices.max()) + 1, dtype=indices.dtype)
    swapped[[0, background]] = background, 0
    return np.asarray(swapped[indices])


def plane_of_labels(values: Pixels, name: str) -> NDArray[np.uint32]:
    """Reduce a file's values to one plane of labels, or refuse the file of this `name`.

    Leading axes of length one are dropped, and colours are numbered.
    """
    if values.ndim > 2:
        leading = [length for length in values.shape[:-2] if length > 1]
        values = values.reshape(*leading, *values.shape[-2:])
    if values.ndim == 3 and values.shape[2] <= 4:
        values = _number_colours(values)
    return checked_labels(values, name)


def _number_colours(pixels: Pixels) -> Pixels:
    """Give each colour a label. The background is what is clear, or else black, or else white."""
    if pixels.shape[2] in (2, 4):
        pixels, alpha = pixels[..., :-1], pixels[..., -1]
        is_opaque = alpha > alpha.max() // 2
        if not pixels[is_opaque].any():
            return is_opaque & ~is_opaque.all()  # painted in black on a clear layer, or else empty
        pixels = pixels * is_opaque[..., None]
    if (pixels == pixels[..., :1]).all():  # grey
        return pixels[..., 0]
    codes = pixels.astype(np.int64) @ (1 << np.array([32, 16, 0]))
    if codes.all() and pixels.dtype == np.uint8:
        codes[(pixels == 255).all(2)] = 0
    return np.searchsorted(np.union1d(codes, [0]), codes)


def _orient_like_image(labels: NDArray[np.uint32], path: Path, image: Path) -> NDArray[np.uint32]:
    """Turn labels that were painted on the upright image to lie on its stored pixels.

    Paint programs turn a photograph as its EXIF says, and scientific ones do not.
    """
    orientation = _exif_orientation(image)
    own_orientation = _exif_orientation(path)
    if orientation == own_orientation or own_orientation != 1:
        return labels
    with pillow.open_with_pillow(image) as picture:
        width, height = picture.size
    if orientation not in _UNDO_ORIENTATION or width == height:
        raise InputError(
            f"{image} says that it is to be turned or flipped (EXIF), so it is not known which way "
            f"{path.name} lies on it. Save the image as PNG from the program that made the labels."
        )
    is_upright = labels.shape == (width, height)
    return np.ascontiguousarray(_UNDO_ORIENTATION[orientation](labels)) if is_upright else labels


def _exif_orientation(path: Path) -> int:
    """Return a picture's EXIF orientation, or 1, which is upright, if it states no valid one."""
    with reporting_read_errors(path):
        is_picture = path.suffix.lower() in PICTURE_SUFFIXES and not is_tiff(path)
        orientation = pillow.exif_orientation(path) if is_picture else 1
    return orientation if 1 <= orientation <= 8 else 1
