"""Read labels from a picture, and refuse one whose values would give the wrong objects."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.tiles import checked_labels
from napari_cmdnet.images.readers import pillow
from napari_cmdnet.images.readers.opening import PICTURES, is_tiff, reading

Labels = NDArray[np.uint32]

_WHITES = (255, 65535)
_LEAST_PIXELS = 32 * 32
"""A smaller picture has too few outlines to judge by."""
_MOST_PIXELS_COMPARED = 1 << 24
# A soft brush or a smooth resize leaves at least this many values that fill no area.
_SOFT_VALUES = 8
# Of the changes of value along a row. Labels have next to none that are steps of a ramp.
_RAMP_SHARE = 0.15
# Of the objects' outlines. No one object lies along so much of all the others.
_BORDER_SHARE = 0.75
_WIDEST_BORDER = 8
_ROUND = 0.85
"""Glands and nuclei are more solid than this, and the stroma between glands is less."""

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


def checked_mask(labels: Labels, path: Path) -> Labels:
    """The labels of another program's picture. The soft edges of a white mask are cut halfway."""
    if labels.size < _LEAST_PIXELS or labels.min() == labels.max():
        return labels
    if _has_stray_values(labels) or _has_ramps(labels):
        labels = _sharpened(labels, path)
    if labels.all():
        raise InputError(f"{path} has no background. Save it with 0 or black between the objects.")
    if _is_inverted(labels):
        raise InputError(
            f"{path} seems to have black objects on a white background. Invert it, so that 0 or "
            "black lies between the objects. If it really is one object with holes, save that "
            "with the value 2."
        )
    if border := _border_value(labels):
        raise InputError(
            f"{path} has a border of the value {border} round its objects, and each piece of that "
            "would count as an object. Set the border to 0, or to its object's own number."
        )
    return labels


def _sharpened(labels: Labels, path: Path) -> Labels:
    """Cut a black and white mask halfway. Any other picture with soft edges is refused."""
    white = int(labels.max())
    if white in _WHITES:
        areas, inner = _areas_and_interiors(labels)
        is_mostly_pure = areas[0] + areas[white] > labels.size / 2
        if is_mostly_pure and inner[white] > inner[1:white].sum():
            return (labels > white // 2).astype(np.uint32)
    raise InputError(
        f"{path} has soft edges or is a photograph, so its values are not labels. Save it without "
        "antialiasing or lossy compression, and resize it by nearest neighbour, not bilinearly."
    )


def _areas_and_interiors(labels: Labels) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """By value: its pixels, and those of them whose next neighbours have it too."""
    corner = labels[:-1, :-1]
    is_inner = (corner == labels[1:, :-1]) & (corner == labels[:-1, 1:])
    areas = np.bincount(labels.ravel())
    return areas, np.bincount(corner[is_inner], minlength=len(areas))


def _has_stray_values(labels: Labels) -> bool:
    """Whether most values fill no area, as the shades of a soft edge or a photograph do."""
    if not _SOFT_VALUES < labels.max() <= max(labels.size, *_WHITES):
        return False
    areas, inner = _areas_and_interiors(labels)
    is_solid = inner > areas / 4
    return bool(np.count_nonzero(areas[~is_solid]) >= max(_SOFT_VALUES, int(is_solid.sum())))


def _has_ramps(labels: Labels) -> bool:
    """Whether edges pass through the values in between, as after a smooth resize.

    Those values are other objects' numbers, so they do fill an area elsewhere.
    """
    rows = _some_rows(labels)
    rises, falls = rows[:, 1:] > rows[:, :-1], rows[:, 1:] < rows[:, :-1]
    in_ramp = (rises[:, 1:] & rises[:, :-1]) | (falls[:, 1:] & falls[:, :-1])
    return bool(np.count_nonzero(in_ramp) > _RAMP_SHARE * np.count_nonzero(rises | falls))


def _some_rows(labels: Labels) -> Labels:
    return labels[:: labels.size // _MOST_PIXELS_COMPARED + 1]


def _is_inverted(labels: Labels) -> bool:
    """Whether the black pieces of a two-valued mask are round like objects, in a sheet of white.

    A tumour may fill most of a field, but the gaps in it are few and small, or else ragged.
    """
    value = labels.max()
    if value not in (1, *_WHITES) or ((labels > 0) & (labels < value)).any():
        return False
    step = int(np.sqrt(labels.size / _MOST_PIXELS_COMPARED)) + 1
    white = labels[::step, ::step] > 0
    white_rim = np.concatenate((white[0], white[-1], white[:, 0], white[:, -1])).mean()
    if white_rim < 0.2:
        return False
    holes, hole_count = ndimage.label(~white)
    is_framed = white_rim >= 0.9
    has_many_holes = hole_count >= 8 or (hole_count >= 3 and white.mean() <= 0.85)
    if not hole_count or not (is_framed or has_many_holes):
        return False
    solidity = _solidity(holes)
    return solidity > _ROUND and (is_framed or _solidity(ndimage.label(white)[0]) < solidity - 0.1)


def _solidity(pieces: NDArray[np.int32]) -> float:
    """The share of their convex hulls that the pieces fill."""
    from skimage.measure import regionprops

    hulls = sum(piece.area_convex for piece in regionprops(pieces))
    return float(np.count_nonzero(pieces) / hulls)


def _border_value(labels: Labels) -> int | None:
    """The value that outlines the other objects or parts them, if there is one."""
    rows = _some_rows(labels)
    is_edge = rows[:, 1:] != rows[:, :-1]
    left, right = rows[:, :-1][is_edge], rows[:, 1:][is_edge]
    sides, across = np.concatenate((left, right)), np.concatenate((right, left))
    values, contacts = np.unique(sides[(sides > 0) & (across > 0)], return_counts=True)
    for at in np.argsort(contacts)[-2:]:  # with only two values, both have the same contacts
        value = int(values[at])
        own_outline = np.count_nonzero(sides == value)
        other_outlines = np.count_nonzero(sides) - own_outline
        width = 2 * np.count_nonzero(rows == value) / own_outline
        surrounds = contacts[at] > _BORDER_SHARE * other_outlines and own_outline >= other_outlines
        is_white_line = value in _WHITES and width < _WIDEST_BORDER
        if is_white_line and contacts[at] > own_outline / 3 and (labels == value - 1).sum() == 0:
            return value
        if surrounds and ndimage.label((labels > 0) & (labels != value))[1] > 1:
            return value
    return None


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
    with pillow.opened(path) as picture:
        if picture.format == "JPEG":
            raise ValueError(_LOSSY)
        values = pillow.stored_values(picture, path)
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
    with pillow.opened(image) as picture:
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
        orientation = pillow.exif_orientation(path) if is_picture else 1
    return orientation if 1 <= orientation <= 8 else 1
