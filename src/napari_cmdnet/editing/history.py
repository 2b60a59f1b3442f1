"""A state with the entries that led to it, which can be undone and redone."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import regions as outlines
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.entries import UNREVIEWED, Entry, Gland, Step
from napari_cmdnet.editing.state import State
from napari_cmdnet.project.folder import Subject
from napari_cmdnet.project.predictions import Prediction


class Changed(NamedTuple):
    """What one edit, undo or redo did."""

    name: str
    box: Box
    """Holds every pixel that changed, and any region that was approved or withdrawn."""
    labels: frozenset[int]
    """Those whose pixels or state changed. Some may have no pixels left."""
    changes: tuple[Change, ...]
    """Empty if only states or regions changed."""
    everything: bool
    """A new run came or went: read all again, `labels`, `grid` and `scene()` included."""


class History(State):
    def __init__(self, subject: Subject, prediction: Prediction) -> None:
        super().__init__(subject, prediction)
        self.runs = {prediction.id: prediction}
        self.entries: list[Entry] = []
        """The whole journal, with each undo and redo."""
        self._done: list[tuple[Entry, Callable[[], None]]] = []
        self._undone: list[Entry] = []

    @property
    def undo_name(self) -> str | None:
        """What undo would take back, or None if there is nothing."""
        return self._done[-1][0].step.name if self._done else None

    @property
    def redo_name(self) -> str | None:
        return self._undone[-1].step.name if self._undone else None

    @property
    def step_count(self) -> int:
        """The steps that are in force."""
        return len(self._done)

    @property
    def superseded_runs(self) -> set[str]:
        """Those that were undone and then edited over, so that no redo brings them back."""
        reachable = (*(entry for entry, _ in self._done), *self._undone)
        return self.runs.keys() - {self.subject.first_run, *(entry.step.run for entry in reachable)}

    def play(self, entry: Entry) -> Entry:
        """Carry out any entry. Returns the one that was done, undone or redone."""
        self.entries.append(entry)
        if entry.step.kind == "undo":
            entry, take_back = self._done.pop()
            take_back()
            self._undone.append(entry)
            return entry
        if entry.step.kind == "redo":
            entry = self._undone.pop()
        else:
            self._undone.clear()
        run = entry.step.run
        self._done.append((entry, self.enter(entry, self.runs[run] if run else None)))
        return entry

    def played(self, entry: Entry) -> Changed:
        regions = set(self.regions)
        subject = self.play(entry)
        step, changes = subject.step, subject.changes
        if step.kind == "new run":
            return Changed(step.name, self.overlay.box, frozenset(), (), True)
        if entry.step.kind == "undo":
            changes = tuple(change.reversed() for change in reversed(changes))
        boxes: list[tuple[int, int, int, int]] = [change.box for change in changes]
        if moved := regions ^ set(self.regions):
            boxes += outlines.boxes_of(outlines.outline_of((r.vertices for r in moved), self.grid))
        if not changes:
            boxes += step.boxes.values()
        labels = frozenset(step.glands).union(*(change.touched for change in changes))
        top, left, bottom, right = zip(*boxes or [(0, 0, 0, 0)], strict=True)
        box = Box(min(top), min(left), max(bottom), max(right))
        return Changed(step.name, box, labels, changes, False)

    def step_for(self, name: str, glands: dict[int, Gland]) -> Step:
        boxes = {label: box for label in glands if (box := self.overlay.extent(label))}
        return Step(name=name, glands=glands, boxes={**boxes})

    def glands_after(self, change: Change) -> dict[int, Gland]:
        """Each gland that a change touches is corrected, or deleted, or merged into another."""
        lost: Counter[int] = Counter()
        givers: dict[int, set[int]] = defaultdict(set)
        pairs, which = np.unique(
            change.before.astype(np.uint64) << 32 | change.after.astype(np.uint64),
            return_inverse=True,
        )
        areas = np.bincount(which, rle.lengths(change.runs))
        for pair, area in zip(pairs.tolist(), areas.tolist(), strict=True):
            lost[pair >> 32] += int(area)
            givers[pair & 0xFFFFFFFF].add(pair >> 32)
        merged = set().union(*(others for label, others in givers.items() if label))
        glands = {}
        for label in change.touched:
            if label in givers or rle.area(self.overlay.pixels_of(label)) > lost[label]:
                classes = (self.gland(n).category for n in (label, *sorted(givers.get(label, ()))))
                category, approved = next(filter(None, classes), ""), self.gland(label).approved
                glands[label] = Gland(approved=approved, corrected=True, category=category)
            else:
                glands[label] = UNREVIEWED if label in merged else Gland(deleted=True)
        return glands
