"""Read what a TIFF says of each of its series: its name, its pixel size and its channels."""

import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray
from tifffile import RESUNIT

from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.pyramids import true_shapes
from napari_cmdnet.images.readers.tiff_tiles import OpenFile, lazy_level
from napari_cmdnet.images.slide import NOT_TISSUE_NAME

_UNITS: dict[int, str] = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "µm",
}
_DESCRIBED_SIZE = re.compile(
    r"(?:\|\s*MPP\s*=\s*"  # Aperio's way, which many scanners and converters copy
    r"|3dh_PixelSizeX\s*=\s*"  # 3DHISTECH
    r"|\bResolution\s*=\s*(?=[\d.]+ ?um)"  # Huron
    r"|\bPixelResolution=\""  # OptraSCAN
    r"|<PixelSizeMicrons>\s*"  # Akoya
    r")(\d*[.,]?\d+)"
)
_THUMBNAIL_SHAPE = (32, 32)
_MAX_PIXELS_COMPARED = 1 << 25
# Between the thumbnails of a picture and of its smaller copy. Two scenes stay far below it.
_COPY_CORRELATION = 0.9


class Description(NamedTuple):
    """The metadata of one series of a TIFF."""

    name: str
    pixel_size: PixelSize | None
    """As the file states it, even if it is too coarse for tissue."""
    channel_names: tuple[str, ...]


def describe_series(tiff: tifffile.TiffFile) -> list[Description]:
    """Describe each series, in the order of `tiff.series`."""
    if not tiff.series:
        raise ValueError("it holds no image, or ends early")
    images: list[ElementTree.Element | None] = [None] * len(tiff.series)
    if tiff.series[0].kind == "ome":
        listed = ElementTree.fromstring(tiff.ome_metadata or "").findall("{*}Image")
        images[:0] = [image for image in listed if image.find(".//{*}TiffData") is not None]
    descriptions = []
    for series, image in zip(tiff.series, images, strict=False):
        sizes = [_described_size(series), _tagged_size(tiff, series)]
        if series.kind == "qpi":
            sizes.reverse()  # its text gives the scan's size, also on a binned or reduced page
        ome_size = _ome_pixel_size(image)
        size = next(filter(pixel_size.plausible, (ome_size, *sizes)), ome_size)
        descriptions.append(Description(_name(series), size, _channel_names(tiff, series, image)))
    if tiff.series[0].kind == "scn":
        return _with_leica_metadata(tiff, descriptions)
    return descriptions


def _with_leica_metadata(
    tiff: tifffile.TiffFile, descriptions: list[Description]
) -> list[Description]:
    """Correct the pixel sizes of a Leica SCN file, and name its overview.

    Each scan states its extent in nanometres, and the overview is the one of the whole glass.
    """
    glass = ElementTree.fromstring(tiff.scn_metadata or "").findall("{*}collection")[0]
    views = glass.findall("{*}image/{*}view")
    corrected = []
    for description, series, view in zip(descriptions, tiff.series, views, strict=True):
        extent = [view.get(f"size{axis}", "0") for axis in "YX"]
        is_overview = extent == [glass.get(f"size{axis}") for axis in "YX"]
        sizes = np.divide([float(side) for side in extent], series.keyframe.shaped[2:4]).tolist()
        size = pixel_size.in_microns(sizes, ["nm"] * 2)
        name = "overview" if is_overview else description.name
        corrected.append(description._replace(name=name, pixel_size=size))
    return corrected


def ome_file_names(path: Path) -> set[str]:
    """Return the names of all the files over which an OME-TIFF is spread."""
    with tifffile.TiffFile(path) as tiff:
        metadata = ElementTree.fromstring(tiff.ome_metadata or "<OME/>")
    names = (file.get("FileName") for file in metadata.iterfind(".//{*}UUID"))
    return {name for name in names if name}


def _name(series: tifffile.TiffPageSeries) -> str:
    """Return a series' name or, without one, any note on its page that marks it as a label."""
    page = series.keyframe
    notes = [page.tags.valueof("PageName", ""), *page.description.splitlines()[:2]]
    marks = (note for note in notes if len(note) < 80 and NOT_TISSUE_NAME.search(str(note)))
    return str(series.name or next(marks, ""))


def _ome_pixel_size(image: ElementTree.Element | None) -> PixelSize | None:
    pixels = None if image is None else image.find("{*}Pixels")
    if pixels is None:
        return None
    sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "YX"]
    units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "YX"]
    return pixel_size.in_microns(sizes, units)


def _described_size(series: tifffile.TiffPageSeries) -> PixelSize | None:
    """Return the pixel size in a scanner's free text, provided that it names only one."""
    page = series.keyframe
    text = f"{page.description} {page.tags.valueof('XMP', '')!s}"
    sizes = {float(found.replace(",", ".")) for found in _DESCRIBED_SIZE.findall(text)}
    return pixel_size.from_metadata([*sizes] * 2, ["µm"] * 2) if len(sizes) == 1 else None


def _tagged_size(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> PixelSize | None:
    """Return the pixel size in the resolution tags, whose unit ImageJ keeps in its own metadata."""
    page = series.keyframe
    counts = page.resolution[::-1]
    imagej = tiff.imagej_metadata or {}
    if imagej.get("unit", "inch") != "inch":
        sizes = [1 / count if count else None for count in counts]
        return pixel_size.from_metadata(
            sizes, [imagej.get("yunit", imagej["unit"]), imagej["unit"]]
        )
    unit = imagej.get("unit", _UNITS.get(page.resolutionunit))
    return pixel_size.from_density(counts, unit, series.is_pyramidal)


def _channel_names(
    tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries, image: ElementTree.Element | None
) -> tuple[str, ...]:
    """Return the channels' names from OME's `image`, or from Akoya's, Leica's or ImageJ's text."""
    if "C" not in series.axes:
        return ()
    count = series.shape[series.axes.index("C")]
    if image is not None:
        channels = image.findall("{*}Pixels/{*}Channel")
        names = [channel.get("Name") or channel.get("Fluor", "") for channel in channels]
    elif series.kind == "qpi":
        descriptions = (page.aspage().description for page in filter(None, series))
        names = [ElementTree.fromstring(text).findtext("Name", "") for text in descriptions]
    elif series.kind == "scn":
        channels = ElementTree.fromstring(tiff.scn_metadata or "").findall(".//{*}channel")
        names = [channel.get("name", "") for channel in channels]
    else:
        # ImageJ labels every plane, with the channels of the first coming first.
        labels = (tiff.imagej_metadata or {}).get("Labels", [])
        names = [label.partition("\n")[0] for label in labels] if isinstance(labels, list) else []
    return tuple(names[:count])


def accessories(file: OpenFile) -> list[int]:
    """Return the indices of the series that only accompany the largest, such as its thumbnail."""
    all_series = file.tiff.series
    if all_series[0].kind not in ("generic", "shaped", "uniform"):
        return []
    largest = max(all_series, key=lambda series: series.keyframe.size)
    return [
        index
        for index, series in enumerate(all_series)
        if series is not largest and _is_accessory(file, series, largest)
    ]


def _is_accessory(
    file: OpenFile, series: tifffile.TiffPageSeries, largest: tifffile.TiffPageSeries
) -> bool:
    """Tell whether a series is a mask, a label, an overview or a smaller copy of the largest."""
    page = series.keyframe
    full = largest.keyframe
    if page.is_reduced or page.is_subifd or page.is_mask:
        return True
    if full.is_tiled and not page.is_tiled:
        return True  # as scanners store the label and the overview
    if page.imagewidth >= full.imagewidth:
        return False
    return _is_smaller_copy(file, series, largest)


def _is_smaller_copy(
    file: OpenFile, series: tifffile.TiffPageSeries, largest: tifffile.TiffPageSeries
) -> bool:
    """Tell whether a series has the proportions of the largest, and shows the same picture."""
    candidate = series.levels[-1]
    original = largest.levels[-1]
    pages = largest.keyframe, candidate.keyframe
    tiles = [(page.tilelength or 1, page.tilewidth or 1) for page in pages]
    _, unpadded = true_shapes([page.shaped[2:4] for page in pages], tiles)
    if not unpadded:
        return False
    if max(candidate.keyframe.size, original.keyframe.size) > _MAX_PIXELS_COMPARED:
        return not series.is_pyramidal
    small = _thumbnail(file, candidate, unpadded)
    large = _thumbnail(file, original)
    is_flat = not (small.std() and large.std())
    return is_flat or bool(np.corrcoef(small.ravel(), large.ravel())[0, 1] > _COPY_CORRELATION)


def _thumbnail(
    file: OpenFile, level: tifffile.TiffPageSeries, shape: Shape | None = None
) -> NDArray[np.float32]:
    """Shrink the first channel of the first plane, or its top left `shape`, to a few pixels."""
    sides = dict(zip("YX", shape or level.keyframe.shaped[2:4], strict=True))
    key = tuple(slice(sides[axis]) if axis in sides else 0 for axis in level.axes)
    plane = PIL.Image.fromarray(np.asarray(lazy_level(file, level)[key], np.float32))
    return np.asarray(plane.resize(_THUMBNAIL_SHAPE, PIL.Image.Resampling.BOX))
