"""A state with the entries that led to it, which can be undone and redone."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.entries import UNREVIEWED, Entry, GlandStatus, Step
from napari_cmdnet.editing.regions import outline_boxes, union_outline
from napari_cmdnet.editing.state import CorrectionState
from napari_cmdnet.project.folder import ImageRecord
from napari_cmdnet.project.predictions import Prediction


class EditSummary(NamedTuple):
    """What one edit, undo or redo did."""

    name: str
    box: Box
    """Holds every pixel that changed, and any region that was approved or withdrawn."""
    labels: frozenset[int]
    """The labels whose pixels or status changed. Some may have no pixels left."""
    changes: tuple[Change, ...]
    """Empty if only statuses or regions changed."""
    everything: bool
    """A new run came or went: read all again, `labels`, `grid` and `scene()` included."""


class History(CorrectionState):
    """A state with undo and redo, which are themselves entries. It writes nothing to disk."""

    def __init__(self, subject: ImageRecord, prediction: Prediction) -> None:
        super().__init__(subject, prediction)
        self.runs = {prediction.id: prediction}
        """Every prediction that the journal names, by its id."""
        self.entries: list[Entry] = []
        """The whole journal, with each undo and redo."""
        self._undo_stack: list[tuple[Entry, Callable[[], None]]] = []
        self._redo_stack: list[Entry] = []

    @property
    def undo_name(self) -> str | None:
        """The name of the step that undo would take back, or None if there is none."""
        if not self._undo_stack:
            return None
        entry, _ = self._undo_stack[-1]
        return entry.step.name

    @property
    def redo_name(self) -> str | None:
        """The name of the step that redo would bring back, or None if there is none."""
        return self._redo_stack[-1].step.name if self._redo_stack else None

    @property
    def step_count(self) -> int:
        """The number of steps that are in force."""
        return len(self._undo_stack)

    @property
    def superseded_runs(self) -> set[str]:
        """The ids of the runs that were undone and then edited over, beyond the reach of redo."""
        reachable = [entry for entry, _ in self._undo_stack] + self._redo_stack
        return self.runs.keys() - {self.subject.first_run, *(entry.step.run for entry in reachable)}

    def play(self, entry: Entry) -> Entry:
        """Append any entry and carry it out. Return the one that was done, undone or redone."""
        self.entries.append(entry)
        if entry.step.kind == "undo":
            undone, take_back = self._undo_stack.pop()
            take_back()
            self._redo_stack.append(undone)
            return undone
        if entry.step.kind == "redo":
            entry = self._redo_stack.pop()
        else:
            self._redo_stack.clear()
        prediction = self.runs[entry.step.run] if entry.step.run else None
        take_back = self.enter(entry, prediction)
        self._undo_stack.append((entry, take_back))
        return entry

    def play_and_describe(self, entry: Entry) -> EditSummary:
        """Play an entry, and return what it did for those who show or measure the labels."""
        old_regions = set(self.regions)
        played = self.play(entry)
        step = played.step
        if step.kind == "new run":
            return EditSummary(
                step.name, self.overlay.box, labels=frozenset(), changes=(), everything=True
            )

        changes = played.changes
        if entry.step.kind == "undo":
            changes = tuple(change.reversed() for change in reversed(changes))
        labels = frozenset(step.glands).union(*(change.touched for change in changes))

        boxes: list[tuple[int, int, int, int]] = [change.box for change in changes]
        polygons = [region.vertices for region in old_regions ^ set(self.regions)]
        if polygons:
            boxes += outline_boxes(union_outline(polygons, self.grid))
        if not changes:
            boxes += step.boxes.values()
        return EditSummary(step.name, _enclosing_box(boxes), labels, changes, everything=False)

    def make_step(self, name: str, glands: dict[int, GlandStatus]) -> Step:
        """Return the step that gives glands these statuses, with where they lie now."""
        boxes: dict[int, tuple[int, int, int, int]] = {}
        for label in glands:
            if box := self.overlay.extent(label):
                boxes[label] = box
        return Step(name=name, glands=glands, boxes=boxes)

    def statuses_after(self, change: Change) -> dict[int, GlandStatus]:
        """Return the status that each gland gets from a change that touches it.

        One that still has pixels is corrected and, if it has no class, takes that of a gland that
        gave it pixels. One that has none left was either merged into another or deleted.
        """
        lost_areas, donors = _pixel_transfers(change)
        gave_to_a_gland = set().union(*(others for label, others in donors.items() if label))
        glands = {}
        for label in change.touched:
            if label in donors or rle.area(self.overlay.pixels_of(label)) > lost_areas[label]:
                sources = (label, *sorted(donors.get(label, ())))
                categories = (self.gland(source).category for source in sources)
                glands[label] = GlandStatus(
                    approved=self.gland(label).approved,
                    corrected=True,
                    category=next(filter(None, categories), ""),
                )
            elif label in gave_to_a_gland:
                glands[label] = UNREVIEWED
            else:
                glands[label] = GlandStatus(deleted=True)
        return glands


def _pixel_transfers(change: Change) -> tuple[Counter[int], dict[int, set[int]]]:
    """Return how many pixels each label loses, and the labels from which each gains any."""
    packed = (change.before.astype(np.uint64) << 32) | change.after.astype(np.uint64)
    pairs, pair_of_run = np.unique(packed, return_inverse=True)
    areas = np.bincount(pair_of_run, rle.lengths(change.runs))
    lost_areas: Counter[int] = Counter()
    donors: dict[int, set[int]] = defaultdict(set)
    for pair, area in zip(pairs.tolist(), areas.tolist(), strict=True):
        old, new = divmod(pair, 2**32)
        lost_areas[old] += int(area)
        donors[new].add(old)
    return lost_areas, donors


def _enclosing_box(boxes: list[tuple[int, int, int, int]]) -> Box:
    if not boxes:
        return Box(0, 0, 0, 0)
    tops, lefts, bottoms, rights = zip(*boxes, strict=True)
    return Box(min(tops), min(lefts), max(bottoms), max(rights))
