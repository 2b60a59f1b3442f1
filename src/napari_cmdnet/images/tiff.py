"""TIFF and its dialects: OME, ImageJ, Aperio, Hamamatsu."""

import math
import re
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, RESUNIT

from napari_cmdnet.geometry import Box
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.formats import open_picture
from napari_cmdnet.images.image import MAX_PIXELS_IN_MEMORY, Image, infer_axes
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.lazy import LazyArray, box_of

_NEED_CONVERSION = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB)


class _OpenFile:
    """Closes the file once no array reads from it."""

    def __init__(self, path: Path) -> None:
        self.tiff = tifffile.TiffFile(path)
        self.tiff.filehandle.set_lock(True)
        weakref.finalize(self, self.tiff.close)


def open_tiff(path: Path) -> Image:
    file = _OpenFile(path)
    tiff = file.tiff
    series = _main_series(tiff)
    page = series.keyframe
    size = _pixel_size(tiff, series)
    from_scanner = tiff.is_svs or tiff.is_ndpi
    if page.photometric in _NEED_CONVERSION and len(series) == 1 and not tiff.is_imagej:
        picture = open_picture(path)
        return Image(picture.levels, picture.axes, size, path.name)
    if from_scanner or series.is_pyramidal or series.size > 3 * MAX_PIXELS_IN_MEMORY:
        levels = [_lazy(file, level) for level in series.levels]
    else:
        levels = [series.asarray()]
        if page.photometric == PHOTOMETRIC.MINISWHITE and series.dtype.kind in "bu":
            levels = [~levels[0]]
    return Image(levels, _axes(series.axes, levels[-1]), size, path.name, from_scanner)


def tiff_pixel_size(path: Path, shape: tuple[int, ...]) -> PixelSize | None:
    with tifffile.TiffFile(path) as tiff:
        series = _main_series(tiff)
        return _pixel_size(tiff, series) if series.keyframe.shaped[2:4] == shape else None


def _main_series(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    """Not a slide's label or overview."""
    return max(tiff.series, key=lambda series: series.keyframe.size)


def _axes(axes: str, array: Any) -> str:
    if "Q" in axes and not {"S", "C"} & set(axes):  # an array that was saved without saying
        return infer_axes(array)
    if "S" in axes and array.shape[axes.index("S")] > 1:
        return axes.replace("C", "Z")
    return axes.replace("S", "Z") if "C" in axes else axes


def _pixel_size(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> PixelSize | None:
    page = series.keyframe
    if tiff.is_ome:
        images = tifffile.xml2dict(tiff.ome_metadata or "")["OME"].get("Image", {})
        image = images[tiff.series.index(series)] if isinstance(images, list) else images
        pixels = image.get("Pixels", {})
        sizes = [pixels.get(f"PhysicalSize{axis}") for axis in "YX"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "YX"]
        if size := pixel_size.stated(sizes, units):
            return size
    if tiff.is_svs and (found := re.search(r"MPP\s*=\s*([\d.,]+)", page.description)):
        return pixel_size.stated([float(found[1].replace(",", "."))] * 2, ["µm"] * 2)
    tags = {RESUNIT.INCH: "inch", RESUNIT.CENTIMETER: "cm", RESUNIT.MILLIMETER: "mm"}
    unit = (tags | {RESUNIT.MICROMETER: "µm"}).get(RESUNIT(page.resolutionunit))
    unit = (tiff.imagej_metadata or {}).get("unit", unit)
    sizes = [1 / count if count else None for count in page.resolution[::-1]]
    return pixel_size.stated(sizes, [unit] * 2)


def _lazy(file: _OpenFile, level: tifffile.TiffPageSeries) -> Any:
    if level.dataoffset is not None:
        dtype = file.tiff.byteorder + level.dtype.char
        return np.memmap(file.tiff.filehandle.path, dtype, "r", level.dataoffset, level.shape)
    page = level.keyframe
    is_regular = level.shape[-page.ndim :] == page.shape and page.imagedepth == 1
    if is_regular and not level.is_multifile and len(level) * page.size == level.size:
        return _Segments(file, level)
    import zarr

    return _Held(file, zarr.open_array(level.aszarr(level=0), mode="r"))


class _Held(LazyArray):
    def __init__(self, file: _OpenFile, array: Any) -> None:
        super().__init__(array.shape, array.dtype)
        self._file, self._array = file, array

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        return np.asarray(self._array[slices])


class _Segments(LazyArray):
    """Decodes tiles or strips in the calling thread: several times faster than through Zarr."""

    def __init__(self, file: _OpenFile, level: tifffile.TiffPageSeries) -> None:
        super().__init__(level.shape, level.dtype)
        self._file, self._pages, self._layout = file, list(level), level.keyframe
        self._decode = level.keyframe.decode

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        layout = self._layout
        leading = self.ndim - layout.ndim
        spans = dict(zip(layout.axes, slices[leading:], strict=True))
        box = box_of(spans["Y"], spans["X"])
        pages = np.arange(len(self._pages)).reshape(self.shape[:leading])[slices[:leading]]
        planes = [self._read_page(self._pages[index], box) for index in pages.flat]
        block = np.stack(planes) if len(planes) > 1 else planes[0]
        in_page = [dict(zip("YX", box.shape, strict=True)).get(axis, -1) for axis in layout.axes]
        samples: Any = [spans[axis] if axis == "S" else slice(None) for axis in layout.axes]
        return block.reshape(*pages.shape, *in_page)[..., *samples]

    def _read_page(self, page: Any, box: Box) -> NDArray[Any]:
        """Separate samples, rows, columns, interleaved samples."""
        layout, handle = self._layout, self._file.tiff.filehandle
        separate, _, height, width, interleaved = layout.shaped
        tile = (
            (layout.tilelength, layout.tilewidth)
            if layout.is_tiled
            else (layout.rowsperstrip, width)
        )
        down, across = math.ceil(height / tile[0]), math.ceil(width / tile[1])
        result = np.empty((separate, *box.shape, interleaved), self.dtype)
        for sample in range(separate):
            for cell in box.tiles(*tile):
                index = (sample * down + cell.top // tile[0]) * across + cell.left // tile[1]
                target = result[sample][(box & cell).within(box)]
                if page is None or not (count := page.databytecounts[index]):
                    target[:] = (
                        255 if self.dtype == np.uint8 and interleaved > 1 else 0
                    )  # unscanned
                    continue
                with handle.lock:
                    handle.seek(page.dataoffsets[index])
                    data = handle.read(count)
                try:
                    if len(data) < count:
                        raise ValueError("the file ends early")
                    tables = {"jpegtables": page.jpegtables, "jpegheader": layout.jpegheader}
                    segment: Any = self._decode(data, index, **tables)[0]
                    target[:] = segment[0][(box & cell).within(cell)]
                except (ValueError, RuntimeError) as error:
                    raise OSError(
                        f"the tile at {cell} of its level is damaged ({error})"
                    ) from error
        return result
