"""All that has to be read from a specimen's pixels. After an edit, only that part is read again."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor, progress_of
from napari_cmdnet.core.tiles import TILE, Report, over_tiles
from napari_cmdnet.editing import regions
from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
from napari_cmdnet.images.tissue import TISSUE_VERSION, Overview
from napari_cmdnet.measurement.region_stats import Tally, tally
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.zones import Cover, Zones

DETECTED, ASSUMED, UNKNOWN = "detected", "whole area", "unknown"


class Tissue(NamedTuple):
    mask: NDArray[np.bool_] | None
    """None if all counts as tissue."""
    source: str

    @classmethod
    def of(cls, specimen: Specimen) -> "Tissue":
        """As the result noted it, unless the image is at hand and the method has since changed."""
        notes = specimen.notes
        if notes.tissue and (notes.tissue_version == TISSUE_VERSION or not specimen.source):
            mask = notes.tissue.unpacked()
        elif specimen.source:
            mask = Overview(replace(specimen.source, pixel_size=specimen.pixel_size)).tissue()
        else:  # a slide is mostly glass, so its whole area is no estimate of its tissue
            is_slide = Box.of(specimen.image_shape).area > SMALL_SLIDE_PIXELS
            return cls(None, UNKNOWN if is_slide and specimen.runs else ASSUMED)
        return cls(None if mask.all() else mask, DETECTED)


@dataclass(frozen=True, eq=False)
class Measurement:
    specimen: Specimen
    tally: Tally
    tissue: Tissue
    zones: Zones
    covers: dict[Box, Cover]

    @classmethod
    def of(cls, specimen: Specimen, monitor: Monitor | None = None) -> "Measurement":
        monitor = monitor or Monitor()
        found = tally(specimen.labels, specimen.maps, report=progress_of(monitor.part(0, 0.7)))
        measured = cls(specimen, found, Tissue.of(specimen), Zones(specimen), {})
        return measured._covered(Box.of(specimen.grid.shape), progress_of(monitor.part(0.7, 0.3)))

    def updated(
        self,
        specimen: Specimen,
        changed: Collection[int] = (),
        box: Box | None = None,
        monitor: Monitor | None = None,
    ) -> "Measurement":
        """The same run, with other regions, states or pixel size, or edited inside `box`.

        `box` is in the pixels of the corrections, and `changed` has the labels that were touched.
        """
        new, stale = replace(self, specimen=specimen), Box(0, 0, 0, 0)
        if box and box.area and specimen.state:
            stale = regions.rescaled(box.grown(2), specimen.state.grid.shape, specimen.grid.shape)
            if specimen.state.grid != specimen.grid:  # neighbours vote on enlarged outlines
                boxes = self.tally.boxes
                is_near = ((boxes[:, :2] < stale[2:]) & (boxes[:, 2:] > stale[:2])).all(1)
                changed = {*changed, *self.tally.labels[is_near].tolist()}
            found = self.tally.updated(specimen.labels, specimen.maps, changed, stale)
            new = replace(new, tally=found)
        if (specimen.regions, specimen.pixel_size) != (
            self.specimen.regions,
            self.specimen.pixel_size,
        ):
            is_resized = specimen.pixel_size != self.specimen.pixel_size
            tissue = Tissue.of(specimen) if is_resized else self.tissue
            new = replace(new, tissue=tissue, zones=Zones(specimen), covers={})
            stale = Box.of(specimen.grid.shape)
        return new._covered(stale, progress_of(monitor or Monitor()))

    @property
    def covered(self) -> NDArray[np.int64]:
        """Pixels of tissue and of objects, for each of `zones.all`."""
        if self._is_plain:
            return np.array([[rle.area(self.zones.analysed), self.tally.pixels.sum()]])
        return np.sum([cover.counts for cover in self.covers.values()], 0)

    @property
    def is_listed(self) -> NDArray[np.bool_]:
        """Which objects of the tally reach into what the named regions leave."""
        if self.zones.wanted is None:
            return np.ones(len(self.tally), bool)
        return np.isin(
            self.tally.labels, np.concatenate([c.reaching for c in self.covers.values()])
        )

    @property
    def _is_plain(self) -> bool:
        return self.zones.is_whole and self.zones.wanted is None and self.tissue.mask is None

    def _covered(self, stale: Box, report: Report) -> "Measurement":
        if self._is_plain:
            return self
        labels, whole = self.specimen.labels, Box.of(self.specimen.grid.shape)
        tiles = [tile & whole for tile in (stale & whole).tiles(TILE, TILE)]
        covers = over_tiles(lambda t: self.zones.cover(labels, self.tissue.mask, t), tiles, report)
        return replace(self, covers=self.covers | dict(zip(tiles, covers, strict=True)))
