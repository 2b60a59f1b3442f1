"""Which images deserve a look before their numbers are used."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.analysis import artefacts
from napari_cmdnet.analysis.overview import Overview, colours_at, shape_at
from napari_cmdnet.analysis.tiles import nearest
from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.measuring.measurement import Measurement
from napari_cmdnet.measuring.object_rows import ObjectRows
from napari_cmdnet.measuring.specimen import with_scene
from napari_cmdnet.measuring.thumbnail import thumbnail

# As `benchmarks/quality_control.py --fit` sets them, on GlaS train.
LEAST_CONFIDENCE, LEAST_SHARPNESS, MOST_INK = 0.895, 0.47, 0.005
LEAST_OTHER_CONFIDENCE = 0.87
"""Small objects are mostly edge, where a model is less sure. Set on training images of nuclei."""
LOW_CONFIDENCE, BLUR, INK, EMPTY = "low confidence", "blur", "pen ink", "nothing found"

_BLURRED_SHARE = 0.2
_PATCH, _MOST_PATCHES = 2 * artefacts.SQUARE, 64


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
    inked = artefacts.ink(overview.colours) & analysed
    tissue = overview.tissue() & analysed & ~inked
    shape = shape_at(source, artefacts.SHARPNESS_MICRONS)
    values = []
    for patch in _patches(shape, tissue):
        monitor.check()
        squares = artefacts.sharpness(colours_at(source, shape, patch))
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
