"""Read TIFF and its dialects, such as OME, ImageJ and QPTIFF, through tifffile."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from napari_cmdnet.core.arrays import LazyArray, Pixels, Sliceable
from napari_cmdnet.core.progress import core_count
from napari_cmdnet.images.channels import are_stains
from napari_cmdnet.images.image import (
    MAX_BYTES_IN_MEMORY,
    MAX_PIXELS_IN_MEMORY,
    Header,
    Image,
    infer_axes,
)
from napari_cmdnet.images.pixel_size import plausible
from napari_cmdnet.images.readers.pillow import in_rgb
from napari_cmdnet.images.readers.pyramids import without_padding
from napari_cmdnet.images.readers.tiff_series import Description, accessories, describe_series
from napari_cmdnet.images.readers.tiff_tiles import OpenFile, lazy_level
from napari_cmdnet.images.slide import Scene, Slide

Conversion = Callable[[Pixels], Pixels]
"""Turns stored samples, along the last axis, into grey or RGB."""

_PILLOW_MODES: dict[int, str] = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr"}
# Of 255, between neighbouring entries: ImageJ's look-up tables stay below it, and palettes do not.
_SMOOTH_STEP = 4


def open_tiff(path: Path) -> Slide:
    """Describe each series of a TIFF: a scene, or a label, an overview or a smaller copy."""
    file = OpenFile(path)
    descriptions = describe_series(file.tiff)
    pictures = [
        Scene(
            name=description.name,
            shape=series.keyframe.shaped[2:4],
            pixel_size=description.pixel_size,
            is_pyramid=series.is_pyramidal,
            open=partial(_open_series, file, series, description),
        )
        for series, description in zip(file.tiff.series, descriptions, strict=True)
    ]
    left_out = [pictures[index] for index in accessories(file)]
    slide = Slide.of([picture for picture in pictures if picture not in left_out])
    return replace(slide, not_tissue=(*slide.not_tissue, *map(str, left_out)))


def open_largest_series(path: Path) -> Image:
    """Open the series with the most pixels, with its levels as they are stored."""
    file = OpenFile(path)
    series = _largest_series(file.tiff)
    description = describe_series(file.tiff)[file.tiff.series.index(series)]
    return _as_stored(file, series, description, from_scanner=True)


def _open_series(
    file: OpenFile, series: tifffile.TiffPageSeries, description: Description
) -> Image:
    """Open a series, with any padding cropped from its levels."""
    from_scanner = file.tiff.is_svs or file.tiff.is_ndpi or file.tiff.is_scn
    image = _as_stored(file, series, description, from_scanner)
    if len(image.levels) == 1:
        return image
    pages = [level.keyframe for level in series.levels]
    tiles = [(page.tilelength or 1, page.tilewidth or 1) for page in pages]
    return without_padding(image, tiles)


def _as_stored(
    file: OpenFile, series: tifffile.TiffPageSeries, description: Description, from_scanner: bool
) -> Image:
    """Open a series as grey, RGB or channels. A small plain one is decoded at once."""
    tiff = file.tiff
    is_large = series.size > 3 * MAX_PIXELS_IN_MEMORY or series.nbytes > MAX_BYTES_IN_MEMORY
    is_lazy = from_scanner or series.is_pyramidal or is_large
    decoded = None if is_lazy else _decode_whole(series)
    levels: list[Sliceable]
    levels = [lazy_level(file, level) for level in series.levels] if decoded is None else [decoded]
    axes = _image_axes(series.axes, levels[-1])
    page = series.keyframe
    convert = _conversion(tiff, page)
    has_unspecified_sample = page.extrasamples and page.extrasamples[0] == EXTRASAMPLE.UNSPECIFIED
    if page.photometric == PHOTOMETRIC.CIELAB:
        with PIL.Image.open(tiff.filehandle.path) as picture:
            picture.seek(page.index)
            levels = [in_rgb(picture)]
        axes = "YXS"
    elif convert is np.invert and decoded is not None:
        levels = [~decoded]
    elif convert:
        levels = [_Converted(level, series.axes, convert) for level in levels]
        axes = series.axes.replace("S", "").replace("C", "Z") + "S"
        if not is_lazy:
            levels = [np.asarray(levels[0])]
    elif has_unspecified_sample and decoded is not None:
        levels[0], axes = _without_false_alpha(decoded, axes, page.photometric)
    return Image(
        levels=levels,
        axes=axes,
        pixel_size=plausible(description.pixel_size),
        name=tiff.filename,
        from_scanner=from_scanner,
        channel_names=description.channel_names,
    )


def _decode_whole(series: tifffile.TiffPageSeries) -> Pixels:
    """Decode a series, but refuse a truncated file, whose rest tifffile would fill with black."""
    if series.dataoffset is None and not series.is_multifile:
        size = series.parent.filehandle.size if series.parent else 0
        for page in filter(None, series):
            ends = np.add(page.dataoffsets, page.databytecounts)
            if len(ends) < math.prod(series.keyframe.chunked) or (ends > size).any():
                raise ValueError("the file ends early")
    return series.asarray(maxworkers=core_count())


def _conversion(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> Conversion | None:
    """Return a conversion to grey or RGB, or None if the page needs none."""
    kind = page.photometric
    is_unsigned = page.dtype is not None and page.dtype.kind in "bu"
    if kind == PHOTOMETRIC.MINISWHITE and is_unsigned and page.samplesperpixel == 1:
        return np.invert
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        extra_bits = 8 if page.colormap.max() > 255 else 0
        colours = (page.colormap.T >> extra_bits).astype(np.uint8)
        steps = np.abs(np.diff(colours.astype(int), axis=0))
        is_ramp = steps.sum() <= _SMOOTH_STEP * 3 * np.count_nonzero(steps.any(1))
        only_tints = is_ramp and (tiff.is_imagej or len(_largest_series(tiff)) > 1)
        # Multiplying turns one-bit pixels into indices, which would otherwise act as a mask.
        return None if only_tints else lambda pixels: colours[pixels[..., 0] * 1]
    is_decoded = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG) or tiff.is_svs
    if kind == PHOTOMETRIC.SEPARATED or (kind == PHOTOMETRIC.YCBCR and not is_decoded):
        return partial(_through_pillow, _PILLOW_MODES[kind])
    return None


def _through_pillow(mode: str, pixels: Pixels) -> NDArray[np.uint8]:
    """Convert pixels of any bit depth from one of Pillow's colour modes to 8-bit RGB."""
    channels = PIL.Image.getmodebands(mode)
    values = (pixels[..., :channels] >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
    rows = values.reshape(-1, *values.shape[-2:])
    picture = PIL.Image.frombytes(mode, rows.shape[1::-1], rows.tobytes())
    return np.asarray(picture.convert("RGB")).reshape(*values.shape[:-1], 3)


class _Converted(LazyArray):
    """An array whose samples are converted as they are read, to a last axis of grey or RGB."""

    def __init__(self, array: Sliceable, axes: str, convert: Conversion) -> None:
        self._array = array
        self._sample_axis = axes.find("S")
        self._convert = convert
        sides = [side for side, letter in zip(array.shape, axes, strict=True) if letter != "S"]
        corner = self._read((*[slice(0, 1)] * len(sides), slice(None)))
        super().__init__((*sides, corner.shape[-1]), corner.dtype)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        *key, colours = slices
        if self._sample_axis < 0:
            stored = self._array[tuple(key)][..., None]
        else:
            key.insert(self._sample_axis, slice(None))
            stored = np.moveaxis(self._array[tuple(key)], self._sample_axis, -1)
        return self._convert(stored)[..., colours]


def _without_false_alpha(pixels: Pixels, axes: str, kind: int) -> tuple[Pixels, str]:
    """Keep a last sample that the file does not call alpha from being read as alpha.

    It is dropped after RGB, and is otherwise another channel. Return the pixels and their axes.
    """
    axis = axes.find("S")
    if axis < 0 or pixels.shape[axis] not in (2, 4):
        return pixels, axes
    last = pixels.take(-1, axis)
    if last.min() == last.max() > 0:  # harmless as alpha: it is opaque everywhere
        return pixels, axes
    if kind == PHOTOMETRIC.RGB:
        return pixels.take(range(3), axis), axes
    return pixels, axes.replace("S", "C")


def tiff_header(path: Path) -> Header:
    """Describe a TIFF's largest series without decoding it."""
    with tifffile.TiffFile(path) as tiff:
        series = _largest_series(tiff)
        page = series.keyframe
        is_misread = (
            page.photometric == PHOTOMETRIC.CIELAB
            or _conversion(tiff, page) is not None
            or EXTRASAMPLE.UNSPECIFIED in page.extrasamples
        )
        description = describe_series(tiff)[tiff.series.index(series)]
        return Header(
            shape=page.shaped[2:4],
            pixel_size=plausible(description.pixel_size),
            needs_conversion=is_misread and len(series) == 1 and len(tiff.series) == 1,
            has_stains="C" in series.axes and are_stains(description.channel_names),
        )


def _largest_series(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    if not tiff.series:
        raise ValueError("it holds no image, or ends early")
    return max(tiff.series, key=lambda series: series.keyframe.size)


def _image_axes(axes: str, array: Sliceable) -> str:
    """Convert tifffile's axes to those of an `Image`, which has at most one of S and C."""
    if "Q" in axes and not {"S", "C"} & set(axes):  # an array that was saved without saying
        return infer_axes(array)
    if "S" in axes and array.shape[axes.index("S")] > 1:
        return axes.replace("C", "Z")
    return axes.replace("S", "Z") if "C" in axes else axes
