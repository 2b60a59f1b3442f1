"""Find the images that deserve a look before their numbers are used."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.tiles import TILE, nearest_indices, read_labels
from napari_cmdnet.editing.review_scores import LEAST_CONFIDENCE as LEAST_CONFIDENCE
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.images.tissue import Colours, Overview, resized_colours, shape_at_pixel_size
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.quality_doubt import estimate_doubt
from napari_cmdnet.measurement.quality_flags import BLUR, EMPTY, HUGE, INK, LOW_CONFIDENCE
from napari_cmdnet.measurement.specimen import name_with_scene

# As `python -m benchmarks.measuring.quality_control --fit` sets them, on GlaS train.
LEAST_SHARPNESS = 0.47
MOST_INK = 0.005
LEAST_OTHER_CONFIDENCE = 0.87
"""Small objects are mostly edge, where a model is less sure. Set on training images of nuclei."""

_SEVERITY_OF_FAULTS = 0.5
"""The least severity of an image with ink or a huge object: worse than most outlines get.

Blur is not among these. The model withstands most of it, and is unsure where it does not.
"""

_SHARPNESS_MICRONS = 1.24
"""The pixel size at which sharpness is measured: the gland model's, so that noise and JPEG fade."""
_SQUARE_SIDE = 96
_PATCH_SIDE = 2 * _SQUARE_SIDE
_MAX_PATCHES = 64
_MIN_CONTRAST = 4
"""Of 255. Where there is less contrast, there is only noise to measure."""
_BLURRED_SHARE = 0.2

# Ink, in optical density, past what GlaS train shows. Haematoxylin and eosin both absorb green
# most.
_MIN_RED_TO_GREEN = 0.9
_MIN_RED_DENSITY = 0.6
_MIN_RED_EXCESS = 0.3
_MIN_BLACK_DENSITY = 1.15
_MIN_RED_PEN_CONTRAST = 0.8
_LIGHTEST_SHARE = 0.01
_MIN_INK_WIDTH = 5
"""In pixels of the overview."""

_THUMBNAIL_SIDE = 384
_OUTLINE_COLOUR = np.array([0, 230, 60], np.float32)
_BLANK_GREY = 235


@dataclass(frozen=True)
class QualityResult:
    """The quality checks of one plane. A figure is NaN if it cannot be measured."""

    name: str
    objects: str
    """The kind of object, such as "glands"."""
    count: int
    visible_count: int
    review: str
    confidence: float
    doubt: float
    """The error to expect of its outlines, from 0 to 1."""
    has_huge_object: bool
    """Whether it has one that the user has not approved."""
    sharpness: float
    ink: float
    """The area of pen ink, in mm²."""
    has_image: bool
    read_error: str
    """Why an image that was found could not be read."""
    thumbnail: bytes
    """A JPEG file."""

    @property
    def flags(self) -> list[str]:
        """The flags that are raised. Once all is approved, only those of the picture remain."""
        least = LEAST_CONFIDENCE if self.objects == "glands" else LEAST_OTHER_CONFIDENCE
        is_open = self.review != "approved"
        raised = {
            LOW_CONFIDENCE: is_open and self.confidence < least,
            BLUR: self.sharpness < LEAST_SHARPNESS,
            INK: self.ink > MOST_INK,
            EMPTY: is_open and not self.visible_count,
            HUGE: self.has_huge_object,
        }
        return [flag for flag, is_raised in raised.items() if is_raised]

    @property
    def severity(self) -> float:
        """How much the image deserves a look, from 0 to 1. Images are reviewed in this order."""
        if self.review == "approved":
            return 0.0
        if not self.visible_count:
            return 1.0
        doubt = float(np.nan_to_num(self.doubt))
        if {INK, HUGE}.intersection(self.flags):
            return _SEVERITY_OF_FAULTS + (1 - _SEVERITY_OF_FAULTS) * doubt
        return doubt

    def columns(self) -> dict[str, str | float]:
        """Return what the checks add to the table of images."""
        return {"flags": "; ".join(self.flags), "sharpness": self.sharpness, "ink_mm2": self.ink}


def assess_quality(measured: Measurement, rows: ObjectRows, monitor: Monitor) -> QualityResult:
    """Check one plane. Blur and ink are looked for only in a brightfield image that is at hand."""
    specimen = measured.specimen
    sharpness = np.nan
    ink_area = np.nan
    read_error = ""
    try:
        if specimen.source:
            source = replace(specimen.source, pixel_size=specimen.pixel_size)
            overview = Overview(source)
            if overview.is_brightfield:
                shape = overview.colours.shape[:2]
                analysed = measured.zones.analysed_mask(specimen.grid.shape, shape)
                sharpness, ink_area = _sharpness_and_ink(source, overview, analysed, monitor)
    except InputError as error:
        read_error = str(error)
    name = name_with_scene(specimen.name, specimen.scene)
    return QualityResult(
        name=" ".join([name, *(f"plane {index}" for index in specimen.index)]),
        objects=specimen.objects,
        count=int(rows.columns["counted"].sum()),
        visible_count=len(rows.columns["label"]),
        review=rows.review,
        confidence=rows.confidence,
        doubt=estimate_doubt(measured, rows, monitor),
        has_huge_object=bool((rows.columns["outlier"] & ~rows.columns["approved"]).any()),
        sharpness=sharpness,
        ink=ink_area,
        has_image=specimen.source is not None,
        read_error=read_error,
        thumbnail=_draw_thumbnail(measured),
    )


def _sharpness_and_ink(
    source: ImageSource, overview: Overview, analysed: NDArray[np.bool_], monitor: Monitor
) -> tuple[float, float]:
    """Return the sharpness that a fifth of the tissue falls short of, and the ink's area in mm²."""
    is_ink = _detect_ink(overview.colours) & analysed
    tissue = overview.tissue() & analysed & ~is_ink
    shape = shape_at_pixel_size(source, _SHARPNESS_MICRONS)
    values = []
    for patch in _sample_patches(shape, tissue):
        monitor.check()
        squares = _sharpness_of_squares(resized_colours(source, shape, patch))
        tissue_in_patch = tissue[np.ix_(*nearest_indices(patch, shape, tissue.shape))]
        square_centres = np.ix_(
            *nearest_indices(Box.from_shape(squares.shape), squares.shape, patch.shape)
        )
        values += squares[tissue_in_patch[square_centres]].tolist()
    values = [value for value in values if not np.isnan(value)]
    sharpness = float(np.quantile(values, _BLURRED_SHARE)) if values else np.nan
    return sharpness, float(is_ink.sum() * overview.pixel_area)


def _sample_patches(shape: Shape, tissue: NDArray[np.bool_]) -> list[Box]:
    """Return a whole field as one patch, or for a slide an even spread over the tissue."""
    whole = Box.from_shape(shape)
    if whole.area <= _MAX_PATCHES * _PATCH_SIDE**2:
        return [whole]
    cells = whole.coarser(_PATCH_SIDE)
    on_tissue = np.argwhere(tissue[np.ix_(*nearest_indices(cells, cells.shape, tissue.shape))])
    picks = np.random.default_rng(0).permutation(len(on_tissue))[:_MAX_PATCHES]
    return [
        Box(y, x, y + 1, x + 1).finer(_PATCH_SIDE) & whole for y, x in on_tissue[picks].tolist()
    ]


def _sharpness_of_squares(colours: Colours) -> NDArray[np.float64]:
    """Return for each square how much of its change from pixel to pixel a slight blur removes.

    It runs from 0 to 1, whatever the contrast, and is NaN for a square with nothing in it.
    """
    grey = colours.mean(2)
    blurred = ndimage.gaussian_filter(grey, 1.0)
    counts = [max(round(side / _SQUARE_SIDE), 1) for side in grey.shape]
    starts = [np.arange(n) * side // n for n, side in zip(counts, grey.shape, strict=True)]

    def sum_squares(values: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.add.reduceat(np.add.reduceat(values, starts[0], 0, np.float64), starts[1], 1)

    def gradient_energy(values: NDArray[np.floating], axis: int) -> NDArray[np.float64]:
        return sum_squares(np.diff(values, axis=axis, prepend=values.take([0], axis)) ** 2)

    def kept_by_blur(axis: int) -> NDArray[np.float64]:
        return gradient_energy(blurred, axis) / (gradient_energy(grey, axis) + 1e-9)

    size = sum_squares(np.ones_like(grey))
    variance = sum_squares(blurred**2) / size - (sum_squares(blurred) / size) ** 2
    contrast = np.sqrt(np.maximum(variance, 0))
    # The worse of the two directions, because a moving stage smears only one.
    kept = np.maximum(kept_by_blur(0), kept_by_blur(1))
    return np.where(contrast > _MIN_CONTRAST, (1 - kept).clip(0, 1), np.nan)


def _detect_ink(colours: Colours) -> NDArray[np.bool_]:
    """Find patches of green, blue, black or red in an overview that are wider than any nucleus."""
    red, green, blue = np.moveaxis(-np.log(colours.clip(1) / 255), 2, 0)  # optical densities
    green_or_blue = np.minimum(green, blue)
    was_scanned = colours.max(2) > 4
    # A bluish light takes red from the lightest parts too, which a stroke of a pen does not.
    lightest_red, lightest_other = np.quantile([red, green_or_blue], _LIGHTEST_SHARE, axis=(1, 2))
    red = red - max(lightest_red - lightest_other, 0)
    absorbs_red = red > np.maximum(_MIN_RED_TO_GREEN * green, _MIN_RED_DENSITY)
    is_green_or_blue_pen = absorbs_red & (red - green_or_blue > _MIN_RED_EXCESS)
    is_black_pen = np.minimum(red, green_or_blue) > _MIN_BLACK_DENSITY
    is_red_pen = green_or_blue - red > _MIN_RED_PEN_CONTRAST
    marked = (is_green_or_blue_pen | is_black_pen | is_red_pen) & was_scanned
    return np.asarray(ndimage.grey_opening(marked, _MIN_INK_WIDTH))


def _draw_thumbnail(measured: Measurement) -> bytes:
    """Return a JPEG of the image with its objects in green, and grey where it is not analysed."""
    specimen = measured.specimen
    scale = min(_THUMBNAIL_SIDE / max(specimen.image_shape), 1)
    height, width = (max(round(side * scale), 1) for side in specimen.image_shape)
    colours = np.full((height, width, 3), _BLANK_GREY, np.float32)
    if specimen.source:
        with suppress(InputError):  # a damaged image, or a standardised one, which has no white
            colours = resized_colours(specimen.source, (height, width))

    fine_enough = [level for level in specimen.levels if level.shape[1] >= width]
    labels = _downsample(fine_enough[-1] if fine_enough else specimen.labels, (height, width))
    colours += _overlay_opacity(labels)[..., None] * (_OUTLINE_COLOUR - colours)
    outside = ~measured.zones.analysed_mask(specimen.grid.shape, (height, width))
    colours[outside] = colours[outside].mean(1, keepdims=True) * 0.4 + 60

    file = io.BytesIO()
    PIL.Image.fromarray(colours.round().astype(np.uint8)).save(file, "JPEG", quality=80)
    return file.getvalue()


def _overlay_opacity(labels: NDArray[np.uint32]) -> NDArray[np.float32]:
    """Return opacities that outline the objects or, where they are too small for that, tint."""
    is_edge = np.zeros(labels.shape, bool)
    for values, edges in ((labels, is_edge), (labels.T, is_edge.T)):
        differs = values[1:] != values[:-1]
        edges[1:] |= differs
        edges[:-1] |= differs
    is_object = labels > 0
    are_tiny = (is_edge & is_object).sum() > is_object.sum() / 2
    opacity = 0.55 * is_object if are_tiny else np.where(is_edge, 0.9, 0.1 * is_object)
    return opacity.astype(np.float32)


def _downsample(labels: Sliceable, shape: Shape) -> NDArray[np.uint32]:
    """Resize labels of any size by nearest neighbours, reading a tile at a time."""
    whole = Box.from_shape(labels.shape)
    rows, columns = nearest_indices(Box.from_shape(shape), shape, whole.shape)
    sample = np.zeros(shape, np.uint32)
    for tile in whole.tiles(TILE, TILE):
        tile &= whole
        down = slice(*np.searchsorted(rows, (tile.top, tile.bottom)))
        across = slice(*np.searchsorted(columns, (tile.left, tile.right)))
        in_tile = np.ix_(rows[down] - tile.top, columns[across] - tile.left)
        sample[down, across] = read_labels(labels, tile)[in_tile]
    return sample
