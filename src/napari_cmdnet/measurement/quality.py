"""Find the images that deserve a look before their numbers are used."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.tiles import TILE, nearest, read_labels
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.images.tissue import Colours, Overview, colours_at, shape_at
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.specimen import with_scene

SHARPNESS_MICRONS = 1.24
"""The pixel size at which sharpness is judged: the gland model's, so that noise and JPEG fade."""
SQUARE = 96
# Of 255. Where there is less contrast, there is only noise to judge.
_LEAST_CONTRAST = 4
# In optical density, past what GlaS train shows. Haematoxylin and eosin both absorb green most.
_RED_TO_GREEN, _VISIBLE, _COLOURED, _BLACK, _RED_PEN = 0.9, 0.6, 0.3, 1.15, 0.8
_NARROWEST = 5

SIDE = 384
_OUTLINE, _BLANK = np.array([0, 230, 60], np.float32), 235

# As `benchmarks/quality_control.py --fit` sets them, on GlaS train.
LEAST_CONFIDENCE, LEAST_SHARPNESS, MOST_INK = 0.895, 0.47, 0.005
LEAST_OTHER_CONFIDENCE = 0.87
"""Small objects are mostly edge, where a model is less sure. Set on training images of nuclei."""
LOW_CONFIDENCE, BLUR, INK, EMPTY = "low confidence", "blur", "pen ink", "nothing found"

_BLURRED_SHARE = 0.2


def sharpness_of_squares(colours: Colours) -> NDArray[np.float64]:
    """For each square, how much of its change from pixel to pixel a slight blur would remove.

    It runs from 0 to 1, whatever the contrast, and is NaN for a square with nothing in it.
    """
    grey = colours.mean(2)
    softened = ndimage.gaussian_filter(grey, 1.0)
    counts = [max(round(side / SQUARE), 1) for side in grey.shape]
    starts = [np.arange(n) * side // n for n, side in zip(counts, grey.shape, strict=True)]

    def sums(values: NDArray[np.floating]) -> NDArray[np.float64]:
        return np.add.reduceat(np.add.reduceat(values, starts[0], 0, np.float64), starts[1], 1)

    def change(values: NDArray[np.floating], axis: int) -> NDArray[np.float64]:
        return sums(np.diff(values, axis=axis, prepend=values.take([0], axis)) ** 2)

    size = sums(np.ones_like(grey))
    contrast = np.sqrt(np.maximum(sums(softened**2) / size - (sums(softened) / size) ** 2, 0))
    # The worse of the two directions, because a moving stage smears only one.
    kept = np.maximum(*(change(softened, a) / (change(grey, a) + 1e-9) for a in (0, 1)))
    return np.where(contrast > _LEAST_CONTRAST, (1 - kept).clip(0, 1), np.nan)


def ink(colours: Colours) -> NDArray[np.bool_]:
    """Patches of green, blue, black or red that are wider than any nucleus, in an overview."""
    red, green, blue = np.moveaxis(-np.log(colours.clip(1) / 255), 2, 0)
    other = np.minimum(green, blue)
    is_green_or_blue = (red > np.maximum(_RED_TO_GREEN * green, _VISIBLE)) & (
        red - other > _COLOURED
    )
    is_black, is_red = np.minimum(red, other) > _BLACK, other - red > _RED_PEN
    was_scanned = colours.max(2) > 4
    marked = (is_green_or_blue | is_black | is_red) & was_scanned
    return np.asarray(ndimage.grey_opening(marked, _NARROWEST))


def thumbnail(measured: Measurement) -> bytes:
    """JPEG. Objects are outlined or, where they are too small for that, tinted."""
    specimen = measured.specimen
    scale = min(SIDE / max(specimen.image_shape), 1)
    height, width = (max(round(side * scale), 1) for side in specimen.image_shape)
    colours = np.full((height, width, 3), _BLANK, np.float32)
    if specimen.source:
        with suppress(InputError):  # a damaged image, or a standardised one, which has no white
            colours = colours_at(specimen.source, (height, width))
    fine_enough = [a for a in specimen.levels if a.shape[1] >= width] or [specimen.levels[0]]
    labels = _sampled(fine_enough[-1], (height, width))
    edges = np.zeros(labels.shape, bool)
    for view, marks in ((labels, edges), (labels.T, edges.T)):
        marks[1:] |= view[1:] != view[:-1]
        marks[:-1] |= view[1:] != view[:-1]
    is_tiny = (edges & (labels > 0)).sum() > (labels > 0).sum() / 2
    strength = 0.55 * (labels > 0) if is_tiny else np.where(edges, 0.9, 0.1 * (labels > 0))
    colours += strength.astype(np.float32)[..., None] * (_OUTLINE - colours)
    outside = ~measured.zones.mask(specimen.grid.shape, (height, width))
    colours[outside] = colours[outside].mean(1, keepdims=True) * 0.4 + 60
    file = io.BytesIO()
    PIL.Image.fromarray(colours.round().astype(np.uint8)).save(file, "JPEG", quality=80)
    return file.getvalue()


def _sampled(labels: Any, shape: Shape) -> NDArray[np.uint32]:
    rows, columns = nearest(Box.of(shape), shape, labels.shape)
    sample = np.zeros(shape, np.uint32)
    for tile in Box.of(labels.shape).tiles(TILE, TILE):
        tile &= Box.of(labels.shape)
        down = slice(*np.searchsorted(rows, (tile.top, tile.bottom)))
        across = slice(*np.searchsorted(columns, (tile.left, tile.right)))
        places = np.ix_(rows[down] - tile.top, columns[across] - tile.left)
        sample[down, across] = read_labels(labels, tile)[places]
    return sample


_PATCH, _MOST_PATCHES = 2 * SQUARE, 64


@dataclass(frozen=True)
class Verdict:
    """A sign is NaN if it cannot be judged."""

    name: str
    objects: str
    count: int
    visible: int
    review: str
    confidence: float
    sharpness: float
    ink: float
    """In mm²."""
    has_image: bool
    damage: str
    """Why an image that was found could not be read."""
    picture: bytes
    """JPEG."""

    @property
    def doubts(self) -> dict[str, float]:
        """For each flag, a number that passes 1 where the flag is raised."""
        least = LEAST_CONFIDENCE if self.objects == "glands" else LEAST_OTHER_CONFIDENCE
        ratios = {
            LOW_CONFIDENCE: (1 - self.confidence) / (1 - least),
            BLUR: LEAST_SHARPNESS / max(self.sharpness, 0.01),
            INK: (self.ink / MOST_INK) ** 0.25,
            EMPTY: 2.0 * (not self.visible),
        }
        return {flag: ratio for flag, ratio in ratios.items() if not np.isnan(ratio)}

    @property
    def flags(self) -> list[str]:
        return [flag for flag, ratio in self.doubts.items() if ratio > 1]

    @property
    def doubt(self) -> float:
        return max(self.doubts.values())

    def columns(self) -> dict[str, Any]:
        return {"flags": "; ".join(self.flags), "sharpness": self.sharpness, "ink_mm2": self.ink}


def judge(measured: Measurement, rows: ObjectRows, monitor: Monitor) -> Verdict:
    specimen = measured.specimen
    source = specimen.source and replace(specimen.source, pixel_size=specimen.pixel_size)
    sharpness, ink, damage = np.nan, np.nan, ""
    try:
        if source and (overview := Overview(source)).is_brightfield:
            analysed = measured.zones.mask(specimen.grid.shape, overview.colours.shape[:2])
            sharpness, ink = signs(source, overview, analysed, monitor)
    except InputError as error:
        damage = str(error)
    name = with_scene(specimen.name, specimen.scene)
    return Verdict(
        " ".join([name, *(f"plane {index}" for index in specimen.plane)]),
        specimen.objects,
        int(rows.columns["counted"].sum()),
        len(rows.columns["label"]),
        rows.review,
        rows.confidence,
        sharpness,
        ink,
        source is not None,
        damage,
        thumbnail(measured),
    )


def signs(
    source: ImageSource, overview: Overview, analysed: NDArray[np.bool_], monitor: Monitor
) -> tuple[float, float]:
    """The sharpness that a fifth of the tissue falls short of, and the area of ink in mm²."""
    inked = ink(overview.colours) & analysed
    tissue = overview.tissue() & analysed & ~inked
    shape = shape_at(source, SHARPNESS_MICRONS)
    values = []
    for patch in _patches(shape, tissue):
        monitor.check()
        squares = sharpness_of_squares(colours_at(source, shape, patch))
        under = tissue[np.ix_(*nearest(patch, shape, tissue.shape))]
        values += squares[
            under[np.ix_(*nearest(Box.of(squares.shape), squares.shape, patch.shape))]
        ].tolist()
    judged = [value for value in values if not np.isnan(value)]
    sharpness = float(np.quantile(judged, _BLURRED_SHARE)) if judged else np.nan
    return sharpness, float(inked.sum() * overview.pixel_area)


def _patches(shape: tuple[int, int], tissue: NDArray[np.bool_]) -> list[Box]:
    """A whole field, or on a slide an even spread over the tissue."""
    whole = Box.of(shape)
    if whole.area <= _MOST_PATCHES * _PATCH**2:
        return [whole]
    cells = whole.coarser(_PATCH)
    places = np.argwhere(tissue[np.ix_(*nearest(cells, cells.shape, tissue.shape))])
    picks = np.random.default_rng(0).permutation(len(places))[:_MOST_PATCHES]
    return [Box(y, x, y + 1, x + 1).finer(_PATCH) & whole for y, x in places[picks].tolist()]
