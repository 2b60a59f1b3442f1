"""TIFF and its dialects, such as OME, ImageJ and QPTIFF, read through tifffile."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from napari_cmdnet.core.arrays import LazyArray
from napari_cmdnet.core.progress import core_count
from napari_cmdnet.images.image import (
    MAX_BYTES_IN_MEMORY,
    MAX_PIXELS_IN_MEMORY,
    Header,
    Image,
    infer_axes,
)
from napari_cmdnet.images.pixel_size import plausible
from napari_cmdnet.images.readers.channels import are_stains
from napari_cmdnet.images.readers.pillow import in_rgb
from napari_cmdnet.images.readers.pyramids import without_padding
from napari_cmdnet.images.readers.tiff_series import Description, accessories, describe_series
from napari_cmdnet.images.readers.tiff_tiles import OpenFile, lazy_level
from napari_cmdnet.images.slide import Scene, Slide

Conversion = Callable[[NDArray[Any]], NDArray[Any]]

_PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr"}
# Of 255, between neighbouring entries: ImageJ's look-up tables stay below it, and palettes do not.
_SMOOTH_STEP = 4


def open_tiff(path: Path) -> Slide:
    """Describe each series of a TIFF: a scene, or a label, an overview or a smaller copy."""
    file = OpenFile(path)
    descriptions = describe_series(file.tiff)
    pictures = [
        Scene(
            description.name,
            series.keyframe.shaped[2:4],
            description.pixel_size,
            series.is_pyramidal,
            partial(_open_series, file, series, description),
        )
        for series, description in zip(file.tiff.series, descriptions, strict=True)
    ]
    left_out = [pictures[index] for index in accessories(file)]
    slide = Slide.of([picture for picture in pictures if picture not in left_out])
    return replace(slide, not_tissue=(*slide.not_tissue, *map(str, left_out)))


def open_largest_series(path: Path) -> Image:
    """Open the series with the most pixels, with its levels as they are stored."""
    file = OpenFile(path)
    series = _main_series(file.tiff)
    description = describe_series(file.tiff)[file.tiff.series.index(series)]
    return _as_stored(file, series, description, from_scanner=True)


def _open_series(
    file: OpenFile, series: tifffile.TiffPageSeries, description: Description
) -> Image:
    tiff = file.tiff
    image = _as_stored(file, series, description, tiff.is_svs or tiff.is_ndpi or tiff.is_scn)
    if len(image.levels) == 1:
        return image
    pages = [level.keyframe for level in series.levels]
    return without_padding(image, [(page.tilelength or 1, page.tilewidth or 1) for page in pages])


def _as_stored(
    file: OpenFile, series: tifffile.TiffPageSeries, description: Description, from_scanner: bool
) -> Image:
    tiff = file.tiff
    is_large = series.size > 3 * MAX_PIXELS_IN_MEMORY or series.nbytes > MAX_BYTES_IN_MEMORY
    is_lazy = from_scanner or series.is_pyramidal or is_large
    levels = [lazy_level(file, level) for level in series.levels] if is_lazy else [_whole(series)]
    axes, page = _axes(series.axes, levels[-1]), series.keyframe
    if page.photometric == PHOTOMETRIC.CIELAB:
        with PIL.Image.open(tiff.filehandle.path) as picture:
            picture.seek(page.index)
            levels, axes = [in_rgb(picture)], "YXS"
    elif (convert := _conversion(tiff, page)) is np.invert and not is_lazy:
        levels = [~levels[0]]
    elif convert:
        levels = [_Converted(level, series.axes, convert) for level in levels]
        axes = series.axes.replace("S", "").replace("C", "Z") + "S"
        levels = levels if is_lazy else [levels[0][...]]
    elif page.extrasamples and page.extrasamples[0] == EXTRASAMPLE.UNSPECIFIED and not is_lazy:
        levels[0], axes = _without_false_alpha(levels[0], axes, page.photometric)
    return Image(
        levels,
        axes,
        plausible(description.pixel_size),
        tiff.filename,
        from_scanner,
        channel_names=description.channel_names,
    )


def _whole(series: tifffile.TiffPageSeries) -> NDArray[Any]:
    """tifffile would fill with black what a truncated file lacks."""
    if series.dataoffset is None and not series.is_multifile:
        size = series.parent.filehandle.size if series.parent else 0
        for page in filter(None, series):
            ends = np.add(page.dataoffsets, page.databytecounts)
            if len(ends) < math.prod(series.keyframe.chunked) or (ends > size).any():
                raise ValueError("the file ends early")
    return series.asarray(maxworkers=core_count())


def _conversion(tiff: tifffile.TiffFile, page: Any) -> Conversion | None:
    """To grey or RGB, if the file holds something else."""
    kind = page.photometric
    if kind == PHOTOMETRIC.MINISWHITE and page.dtype.kind in "bu" and page.samplesperpixel == 1:
        return np.invert
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colours = (page.colormap.T >> 8 * (page.colormap.max() > 255)).astype(np.uint8)
        steps = np.abs(np.diff(colours.astype(int), axis=0))
        is_ramp = steps.sum() <= _SMOOTH_STEP * 3 * np.count_nonzero(steps.any(1))
        only_tints = is_ramp and (tiff.is_imagej or len(_main_series(tiff)) > 1)
        return None if only_tints else lambda pixels: colours[pixels[..., 0] * 1]
    is_decoded = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG) or tiff.is_svs
    if kind == PHOTOMETRIC.SEPARATED or (kind == PHOTOMETRIC.YCBCR and not is_decoded):
        return partial(_through_pillow, _PILLOW_MODES[kind])
    return None


def _through_pillow(mode: str, pixels: NDArray[Any]) -> NDArray[Any]:
    channels = PIL.Image.getmodebands(mode)
    values = (pixels[..., :channels] >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
    rows = values.reshape(-1, *values.shape[-2:])
    picture = PIL.Image.frombytes(mode, rows.shape[1::-1], rows.tobytes())
    return np.asarray(picture.convert("RGB")).reshape(*values.shape[:-1], 3)


class _Converted(LazyArray):
    """Its last axis is grey or RGB."""

    def __init__(self, array: Any, axes: str, convert: Conversion) -> None:
        self._array, self._samples, self._convert = array, axes.find("S"), convert
        sides = [side for side, letter in zip(array.shape, axes, strict=True) if letter != "S"]
        corner = self._read((*[slice(0, 1)] * len(sides), slice(None)))
        super().__init__((*sides, corner.shape[-1]), corner.dtype)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        *key, colours = slices
        if self._samples < 0:
            stored = self._array[tuple(key)][..., None]
        else:
            key.insert(self._samples, slice(None))
            stored = np.moveaxis(self._array[tuple(key)], self._samples, -1)
        return self._convert(stored)[..., colours]


def _without_false_alpha(pixels: NDArray[Any], axes: str, kind: int) -> tuple[NDArray[Any], str]:
    """A last sample that the file does not call alpha is another channel, or is unused."""
    axis = axes.find("S")
    if axis < 0 or pixels.shape[axis] not in (2, 4):
        return pixels, axes
    if (last := pixels.take(-1, axis)).min() == last.max() > 0:
        return pixels, axes
    if kind == PHOTOMETRIC.RGB:
        return pixels.take(range(3), axis), axes
    return pixels, axes.replace("S", "C")


def tiff_header(path: Path) -> Header:
    with tifffile.TiffFile(path) as tiff:
        series = _main_series(tiff)
        page = series.keyframe
        is_misread = (
            page.photometric == PHOTOMETRIC.CIELAB
            or _conversion(tiff, page) is not None
            or EXTRASAMPLE.UNSPECIFIED in page.extrasamples
        )
        description = describe_series(tiff)[tiff.series.index(series)]
        return Header(
            page.shaped[2:4],
            plausible(description.pixel_size),
            is_misread and len(series) == 1 and len(tiff.series) == 1,
            "C" in series.axes and are_stains(description.channel_names),
        )


def _main_series(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    if not tiff.series:
        raise ValueError("it holds no image, or ends early")
    return max(tiff.series, key=lambda series: series.keyframe.size)


def _axes(axes: str, array: Any) -> str:
    if "Q" in axes and not {"S", "C"} & set(axes):  # an array that was saved without saying
        return infer_axes(array)
    if "S" in axes and array.shape[axes.index("S")] > 1:
        return axes.replace("C", "Z")
    return axes.replace("S", "Z") if "C" in axes else axes
