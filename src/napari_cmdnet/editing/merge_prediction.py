"""Take on a new run of a model, and keep all that the user has vouched for."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing import regions, tools
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.entries import Entry, Step
from napari_cmdnet.editing.state import State
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.labels.enlarging import enlarge_labels
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.project.predictions import ZARR, Prediction, new_id, run_folder

_TILE = 1024
_ROOM = 4


class Adoption(NamedTuple):
    """An entry that is ready for `Corrections.commit`, if nothing has changed since `revision`."""

    entry: Entry
    prediction: Prediction
    revision: int


def prediction_of(segmentation: Segmentation) -> Prediction:
    arrays, grid = segmentation.arrays, segmentation.grid
    if isinstance(arrays, ZarrResult):
        return Prediction.of_slide(arrays)
    # Not `segmentation.labels`: a layer may be painting on that array.
    labels = enlarge_labels(arrays.labels[0], grid, Box.of(grid.image_shape))
    return Prediction.of_labels(labels, segmentation.provenance, arrays)


def prediction_of_region(job: Job, slide_folder: Path | None, monitor: Monitor) -> Prediction:
    """On a slide it is made among the runs of those corrections, so that no copy is left over."""
    from napari_cmdnet.inference import segment

    if slide_folder is None:
        return prediction_of(segment.segment_in_memory(job, monitor))
    folder = run_folder(slide_folder, new_id())
    try:
        segment.segment_to_disk(job, folder / ZARR, monitor)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return Prediction.of_slide(ZarrResult(folder / ZARR), folder.name)


def plan_adoption(state: State, prediction: Prediction, monitor: Monitor | None = None) -> Adoption:
    """It only reads `state`, so it may run on a snapshot in a worker.

    A run of regions replaces the glands that reach into them; any other replaces them all.
    """
    provenance, subject = prediction.record.provenance, state.subject
    if prediction.record.image_shape != subject.shape or (
        provenance and provenance.image_identity != subject.identity
    ):
        raise InputError(f"That segmentation is of another image than {subject.name}.")
    draft = _Draft(state, prediction, monitor or Monitor())
    if provenance and provenance.regions:
        step = draft.replace_regions([np.array(region) for region in provenance.regions])
    else:
        step = draft.replace_all()
    return Adoption(Entry(step, tuple(draft.changes)), prediction, state.revision)


class _Draft:
    def __init__(self, old: State, prediction: Prediction, monitor: Monitor) -> None:
        self.old, self.new, self.monitor = old, old.snapshot(), monitor
        self.prediction, self.fresh = prediction, State(old.subject, prediction)
        self.changes: list[Change] = []
        self.kept = {label for label, gland in old.glands.items() if not gland.deleted}
        self.kept |= _reaching_into(old, old.approved_outline, monitor)

    def replace_all(self) -> Step:
        old, new, offset = self.old, self.new, self.old.next_label - 1
        step = Step(kind="new run", name="New segmentation", run=self.prediction.id, offset=offset)
        new.enter(Entry(step), self.prediction)
        displaced = _reaching_into(self.fresh, new.approved_outline, self.monitor)
        for box in new.erasures.boxes(new.grid.shape):
            self.monitor.check()
            displaced |= _labels_under(self.fresh, box, new.erased(box))
        kept = {label: found for label in self.kept if (found := self._gland(old, label))}
        for box, mask in kept.values():
            displaced |= _labels_under(self.fresh, box, mask)
        for label in sorted(displaced):
            self._remove(label + offset)
        for label, (box, mask) in sorted(kept.items()):
            self._paint(box, mask, label)
        self._add_fresh(displaced)
        return step

    def replace_regions(self, polygons: list[NDArray[np.float64]]) -> Step:
        old, fresh = (
            _reaching_into(state, regions.outline_of(polygons, state.grid), self.monitor)
            for state in (self.old, self.fresh)
        )
        for label in sorted(old - self.kept):
            self._remove(label)
        self._add_fresh(fresh)
        return Step(kind="new run", name="Segment region again", run=self.prediction.id)

    def _gland(self, state: State, label: int) -> tuple[Box, NDArray[np.bool_]] | None:
        """A gland of `state` in the new labels' pixels."""
        self.monitor.check()
        if (bounds := state.bounds(label)) is None:
            return None
        source, target = state.grid.shape, self.new.grid.shape
        box = regions.rescaled(bounds, source, target).grown(_ROOM) & Box.of(target)
        return box, regions.resampled(state.overlay.read, source, target, box) == label

    def _add_fresh(self, labels: set[int]) -> None:
        new, scene = self.new, self.new.scene()
        for box, mask in filter(None, (self._gland(self.fresh, n) for n in sorted(labels))):
            present = new.overlay.read(box)
            frozen = new.erased(box) | regions.mask_of(new.approved_outline, box)
            if not (mask & (frozen | (present > 0))).any():
                self._paint(box, mask, new.next_label)
                continue
            others = np.unique(present).tolist()
            with suppress(NothingChanged):
                fresh = mask.astype(np.uint32)
                self._push(tools.replace_region(scene, box, fresh, others, frozen=frozen))

    def _remove(self, label: int) -> None:
        if found := self._gland(self.new, label):
            self._paint(*found, 0)

    def _paint(self, box: Box, mask: NDArray[np.bool_], label: int) -> None:
        before = self.new.overlay.read(box)
        self._push(Change.between(before, np.where(mask, np.uint32(label), before), box))

    def _push(self, change: Change) -> None:
        if len(change.runs):
            self.new.enter(Entry(Step(kind="new run"), (change,)))
            self.changes.append(change)


def _labels_under(state: State, box: Box, mask: NDArray[np.bool_]) -> set[int]:
    return set(np.unique(state.overlay.read(box)[mask]).tolist()) - {0}


def _reaching_into(state: State, outline: object, monitor: Monitor) -> set[int]:
    labels: set[int] = set()
    for box in regions.boxes_of(outline):
        for tile in box.tiles(_TILE, _TILE):
            monitor.check()
            labels |= _labels_under(state, tile & box, regions.mask_of(outline, tile & box))
    return labels
