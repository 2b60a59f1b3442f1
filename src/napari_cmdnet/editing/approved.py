"""What the user approved, as training data that needs nothing but the project folder."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import supervision_mask as knowledge
from napari_cmdnet.editing.corrections import saved_corrections
from napari_cmdnet.editing.state import State
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project.folder import Project, Subject
from napari_cmdnet.project.imported_slides import outlined_in
from napari_cmdnet.project.training_pixels import REMEDY, PixelStore

_log = logging.getLogger(__name__)
_GAP_MARGIN = 32
"""Label pixels round a missing tile that are not learned from, since the network sees the gap."""


@dataclass(frozen=True, eq=False)
class ApprovedRegion:
    """`pixels`, `labels` and `known` all fill `box`, and are read when first asked for."""

    id: str
    """The same for as long as anything in this part of this image is approved."""
    box: Box
    """In label pixels: a whole ordinary image, or a cell with its context."""
    cell: Box
    """The part that is this region's own. No pixel is `known` in two regions."""
    state: State
    store: PixelStore

    @property
    def subject(self) -> Subject:
        """The image's name, identity, path and shape, and what kind of object is outlined."""
        subject = self.state.subject
        return subject.changed(objects=outlined_in(subject.objects))

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """Of `pixels`, in µm. On a slide it is the model's, not the scanner's."""
        return self.state.pixel_size

    @cached_property
    def pixels(self) -> NDArray[Any]:
        """Rows, columns and channels, in the image's own type."""
        return self.store.read(self.box)

    @cached_property
    def source(self) -> ImageSource:
        """`pixels` as an image whose `intensity` is that of the whole, ready for a `Job`."""
        source = Image([self.pixels], "YXS", self.pixel_size, self.subject.name).plane()
        vars(source)["intensity"] = self.store.intensity
        return source

    @cached_property
    def labels(self) -> NDArray[np.uint32]:
        """All current labels. Where `known` is false they are only the model's opinion."""
        labels = self.state.overlay.read(self.box)
        self._release()
        return labels

    @cached_property
    def checked(self) -> NDArray[np.bool_]:
        """What the user has vouched for."""
        checked, own = np.zeros(self.box.shape, bool), self.box & self.cell
        checked[own.within(self.box)] = knowledge.known_mask(self.state, own)
        self._release()
        return checked

    @cached_property
    def known(self) -> NDArray[np.bool_]:
        """What the user has vouched for, and the project has the pixels of."""
        known = self.checked.copy()
        for gap in self.store.missing(self.box):
            known[(gap.grown(_GAP_MARGIN) & self.box).within(self.box)] = False
        return known

    @property
    def count(self) -> int:
        """How many objects have known pixels."""
        return int(np.count_nonzero(np.unique(self.labels[self.known])))

    def _release(self) -> None:
        """A project may have thousands of images. One with other cells keeps its labels at hand."""
        self.state.overlay.release(prediction_too=self.cell == self.state.overlay.box)


def approved_regions(
    project: str | Path | Project | None = None,
    left_out: Callable[[str], object] = _log.warning,
) -> list[ApprovedRegion]:
    """Over all the project's images, as they stand after every undo. Call it in a worker.

    `left_out` gets a sentence for each image of which the project lacks pixels, as when labels
    were corrected without their image.
    """
    regions = []
    for corrections in saved_corrections(project):
        own = _regions_of(corrections, corrections.folder)
        with_gaps = [region for region in own if region.store.missing(region.box)]
        kept = [region for region in own if region not in with_gaps or region.known.any()]
        if any((region.checked & ~region.known).any() for region in with_gaps):
            part, name = "Part of what" if kept else "What", corrections.subject.name
            left_out(f"{part} you checked in {name} is left out, for lack of its pixels. {REMEDY}")
        regions += kept
        corrections.overlay.release()
    return sorted(regions, key=lambda region: region.id)


def _regions_of(state: State, folder: Path) -> list[ApprovedRegion]:
    store, boxes = PixelStore(folder, state.grid.shape), knowledge.known_boxes(state)
    cells = knowledge.cells_with_context(state, boxes)
    side = max(max(cell.shape) for cell in cells) if cells else 1
    # A cell that wholly holds something known need not be read to tell.
    certain = {spanned[:2] for box in boxes if (spanned := box.coarser(side)).area == 1}
    return [
        ApprovedRegion(f"{folder.name}/{cell.top}-{cell.left}", box, cell, state, store)
        for cell, box in cells.items()
        if cell.coarser(side)[:2] in certain
        or knowledge.known_mask(state, cell & state.overlay.box).any()
    ]
