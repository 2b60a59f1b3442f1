"""A state with the entries that led to it, which can be undone and redone."""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from napari_cmdnet import runs as rle
from napari_cmdnet.editing import outlines
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.entries import UNREVIEWED, Entry, Gland, Step
from napari_cmdnet.editing.state import State
from napari_cmdnet.geometry import Box
from napari_cmdnet.storage.prediction import Prediction
from napari_cmdnet.storage.project import Subject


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
        boxes = [change.box for change in changes]
        if moved := regions ^ set(self.regions):
            boxes += outlines.boxes_of(outlines.outline_of((r.vertices for r in moved), self.grid))
        if not changes:
            boxes += filter(None, map(self.bounds, step.glands))
        labels = frozenset(step.glands).union(*(change.touched for change in changes))
        box = reduce(Box.__or__, boxes) if boxes else Box(0, 0, 0, 0)
        return Changed(step.name, box, labels, changes, False)

    def step_for(self, name: str, glands: dict[int, Gland]) -> Step:
        boxes = {label: box for label in glands if (box := self.overlay.extent(label))}
        return Step(name=name, glands=glands, boxes={**boxes})

    def glands_after(self, change: Change) -> dict[int, Gland]:
        """Each gland that a change touches is corrected, or deleted, or merged into another."""
        glands, lengths = {}, rle.lengths(change.runs)
        for label in change.touched:
            if label in change.after or self._area(label) > lengths[change.before == label].sum():
                gland = self.gland(label)
                givers = set(change.before[change.after == label].tolist())
                classes = [gland.category, *(self.gland(n).category for n in sorted(givers))]
                category = next(filter(None, classes), "")
                glands[label] = Gland(approved=gland.approved, corrected=True, category=category)
            elif change.after[change.before == label].any():
                glands[label] = UNREVIEWED
            else:
                glands[label] = Gland(deleted=True)
        return glands

    def _area(self, label: int) -> int:
        box = self.overlay.extent(label)
        return int((self.overlay.read(box) == label).sum()) if box else 0
