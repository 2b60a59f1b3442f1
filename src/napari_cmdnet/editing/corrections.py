"""The corrected labels of one image: edit them, undo, and have every step saved by itself.

    corrections = Corrections.of_segmentation(segment(image))
    corrections.apply(tools.delete(corrections.scene(), [(120, 80)]), "Delete")
    corrections.labels[0][:]

`State` documents what can be read.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from psygnal import Signal

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.entries import Entry, Gland, Region, Step
from napari_cmdnet.editing.history import Changed, History
from napari_cmdnet.editing.journal_writer import Copier, InUse, Logbook
from napari_cmdnet.editing.merge_prediction import Adoption, plan_adoption, prediction_of
from napari_cmdnet.editing.painting import storable
from napari_cmdnet.editing.regions import region_to_approve
from napari_cmdnet.editing.subjects import subject_of
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import JOURNAL, SUBJECT, Project, Subject, last_saved, read_record
from napari_cmdnet.project.predictions import Prediction, run_folder

Where = str | Path | Project | None


class Corrections(History):
    """Edit from one thread. Nothing is written until the first edit."""

    changed = Signal(Changed)
    """After each edit, undo and redo, on the thread that made it."""
    saving_changed = Signal()
    """From any thread, when `save_error` changes or all has been saved."""

    def __init__(
        self, folder: Path, subject: Subject, first: Prediction | None, read_only: bool = False
    ) -> None:
        """Use `of_segmentation`, `of_labels` or `open`."""
        self.read_only = read_only
        self.source: ImageSource | None = None
        self._logbook = Logbook(folder, self.saving_changed.emit)
        self._copier = Copier(folder, self.saving_changed.emit)
        self._first = first or Prediction.stored(run_folder(folder, subject.first_run))
        super().__init__(subject, self._first)
        self._replay()

    @classmethod
    def of_segmentation(
        cls,
        segmentation: Segmentation,
        project: Where = None,
        source: ImageSource | None = None,
        path: Path | None = None,
    ) -> "Corrections":
        """The saved corrections of its image if there are any, or else a fresh start.

        Saved ones may rest on another run: see `rests_on` and `adopt`.
        """
        source = source or (segmentation.job.source if segmentation.job else None)
        return cls.of_prediction(prediction_of(segmentation), project, source, path, "")

    @classmethod
    def of_labels(
        cls,
        labels: NDArray[Any],
        project: Where = None,
        source: ImageSource | None = None,
        path: Path | None = None,
        name: str = "labels",
    ) -> "Corrections":
        """For labels from anywhere. The same labels on the same image find their corrections."""
        prediction = Prediction.of_labels(storable(np.asarray(labels), name))
        return cls.of_prediction(prediction, project, source, path, name)

    @classmethod
    def open(cls, folder: Path, read_only: bool = False) -> "Corrections":
        """One of `Project.corrected()`. It needs neither the image nor the viewer."""
        wait_for_saves()
        return cls(folder, read_record(Subject, folder / SUBJECT), None, read_only)

    @classmethod
    def of_prediction(
        cls,
        first: Prediction,
        project: Where,
        source: ImageSource | None,
        path: Path | None,
        name: str,
        objects: str | None = None,
    ) -> "Corrections":
        subject, kind = subject_of(first, source, name, objects)
        folder = Project.at(project).folder_for(subject.identity, kind)
        wait_for_saves()
        corrections = (
            cls(folder, subject, first) if last_saved(folder) is None else cls.open(folder)
        )
        if source:
            corrections.attach(source, path)
        return corrections

    @property
    def folder(self) -> Path:
        return self._logbook.folder

    @property
    def save_error(self) -> str | None:
        """Why the latest edits are not on disk yet. They are kept, and tried again each second."""
        return self._logbook.saver.error or self._copier.saver.error

    @property
    def is_saved(self) -> bool:
        return self._logbook.saver.is_idle and self._copier.saver.is_idle

    @property
    def damage(self) -> str | None:
        """A warning, if the journal could be read only in part, or has a rival."""
        return self._logbook.warning()

    @property
    def unreadable(self) -> str | None:
        """A warning, if the image cannot be read round something that the user vouches for."""
        return self._copier.warning(self)

    def set_pixel_size(self, pixel_size: PixelSize) -> None:
        """Change the image's pixel size, and save it with any edits. It is not a step of undo."""
        if pixel_size == self.subject.pixel_size:
            return
        self.subject = self.subject.changed(pixel_size=pixel_size)
        if self.entries and not self.read_only:
            self._logbook.claim()
            self._logbook.add(self.subject, [], [])

    def attach(self, source: ImageSource, path: Path | None = None) -> None:
        """Give the image, from which the pixels of whatever is approved are copied."""
        self.source = source
        self.subject = self.subject.changed(
            name=source.name,
            path=str(path) if path else self.subject.path,
            pixel_size=source.pixel_size or self.subject.pixel_size,
        )
        if self.entries and not self.read_only:
            self._copier.copy_all(self, source)

    def apply(self, change: Change, name: str = "Edit") -> None:
        """One undoable step. Raises `InUse`, and changes nothing, if another napari is editing."""
        if len(change.runs):
            if (change.box & self.overlay.box) != change.box:
                raise InputError(f"The change at {change.box} lies outside the labels.")
            self._commit(Entry(self.step_for(name, self.glands_after(change)), (change,)))

    def approve(self, labels: Iterable[int], approved: bool = True) -> None:
        name = "Approve" if approved else "Withdraw approval"
        self._mark(name, "approved", dict.fromkeys(map(int, labels), approved))

    def classify(self, labels: Iterable[int], category: str) -> None:
        """Give glands a class of any name; "" takes it away."""
        self.set_classes(dict.fromkeys(map(int, labels), category))

    def set_classes(self, classes: Mapping[int, str]) -> None:
        self._mark("Set class", "category", classes)

    def approve_region(self, vertices: ArrayLike | None = None) -> Region:
        """A polygon of (row, column) in *image* pixels, by default the whole image."""
        region = region_to_approve(vertices, self.grid)
        self._commit(Entry(Step(name="Approve region", added_regions=(region,))))
        return region

    def withdraw_regions(self, regions: Iterable[Region]) -> None:
        if ids := tuple(region.id for region in regions):
            self._commit(Entry(Step(name="Withdraw approval", removed_regions=ids)))

    def rests_on(self, prediction: Prediction) -> bool:
        """Whether it is the base, or a run that has replaced a region of the base."""
        known = (own.record.provenance for own in self.predictions)
        theirs = prediction.record.provenance
        return theirs is None or any(own and own.digest == theirs.digest for own in known)

    def prepare(self) -> None:
        """Do in a worker what would slow the first gesture."""
        base = self.predictions[0]
        self.overlay.warm_up()
        if not base.has_whole_objects:
            base.box_of(base.record.highest_label)
        with suppress(StorageError):  # without maps the labels are still of use
            if maps := self.scene().maps:
                maps.object(Box(0, 0, 1, 1)), maps.contour(Box(0, 0, 1, 1))

    def adopt(self, segmentation: Segmentation) -> None:
        """Take a new run as one undoable step, keeping all that is approved, corrected or deleted.

        To keep a window responsive, run `plan_adoption` on a snapshot in a worker, then `commit`.
        """
        self.commit(plan_adoption(self, prediction_of(segmentation)))

    def commit(self, adoption: Adoption) -> bool:
        """False, with nothing changed, if there were edits since it was planned: plan again."""
        if adoption.revision == self.revision:
            self._commit(adoption.entry, adoption.prediction)
            return True
        return False

    def undo(self) -> None:
        if self.undo_name is None:
            raise NothingChanged("There is nothing to undo.")
        self._commit(Entry(Step(kind="undo")))

    def redo(self) -> None:
        if self.redo_name is None:
            raise NothingChanged("There is nothing to redo.")
        self._commit(Entry(Step(kind="redo")))

    def flush(self) -> None:
        """Wait until every edit is on disk, or raise why it cannot be."""
        if not (self._logbook.saver.flush() and self._copier.saver.flush()):
            raise StorageError(self.save_error or f"Saving to {self.folder} takes too long.")

    def move_to(self, project: Where) -> None:
        """Save the whole history in another project, and go on there."""
        folder = Project.at(project).path / self.folder.parent.name / self.folder.name
        if folder == self.folder:
            return
        logbook = Logbook(folder, self.saving_changed.emit)
        if logbook.contents.end:
            raise InUse(f"{folder.parent.parent} has its own corrections of {self.subject.name}.")
        self._stop_saving()
        earlier, self._logbook = self.folder, logbook
        self._copier = Copier(folder, self.saving_changed.emit)
        if self.entries:
            runs = list(self.runs.values())
            logbook.add(self.subject, runs, self.entries.copy(), self.superseded_runs)
            self._copier.take_over(earlier)
            if self.source:
                self._copier.copy_all(self, self.source)

    def close(self) -> None:
        """Let other processes edit. If saving fails it raises, and stays open to try again."""
        self.flush()
        self._logbook.tidy(self.runs.keys(), self.superseded_runs)
        self.read_only = True
        self._stop_saving()

    def _stop_saving(self) -> None:
        self._copier.saver.abandon()
        self._logbook.close()

    def _mark(self, name: str, field: str, values: Mapping[int, Any]) -> None:
        glands = {}
        made: dict[tuple[int, Any], Gland] = {}  # a million objects share a few states
        for label, value in values.items():
            if getattr(old := self.gland(label), field) != value and self.bounds(label):
                if (key := (id(old), value)) not in made:
                    made[key] = old.changed(**{field: value})
                glands[label] = made[key]
        if glands:
            self._commit(Entry(self.step_for(name, glands)))

    def _commit(self, entry: Entry, run: Prediction | None = None) -> None:
        if self.read_only:
            raise StorageError(f"The corrections of {self.subject.name} are open only for reading.")
        if self._logbook.claim():
            self._logbook.tidy(self.runs.keys(), self.superseded_runs)
        if run:  # only now, or tidying would take it for one that nothing reaches
            self.runs[run.id] = run
        changed = self.played(entry)
        self._logbook.add(self.subject, [self._first, run] if run else [self._first], [entry])
        if self.source:
            self._copier.follow(self, self.source, changed)
        self.changed.emit(changed)

    def _replay(self) -> None:
        if self._logbook.contents.damaged and self.read_only:
            raise StorageError(f"{self.damage} Correct the image once more in napari to go on.")
        for number, data in enumerate(self._logbook.contents.entries, 1):
            try:
                entry = Entry.decoded(data)
                if run := entry.step.run:
                    self.runs[run] = Prediction.stored(run_folder(self.folder, run))
                self.play(entry)
            except (ValueError, IndexError, TypeError, AttributeError, zlib.error) as error:
                raise StorageError(
                    f"Step {number} of {self.folder / JOURNAL} is damaged."
                ) from error


def saved_corrections(project: Where = None) -> Iterator[Corrections]:
    """Every corrected image of a project, read-only, with all that this process has edited."""
    wait_for_saves()
    return (Corrections.open(folder, read_only=True) for folder in Project.at(project).corrected())
