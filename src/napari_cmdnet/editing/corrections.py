"""The corrected labels of one image: edit them, undo, and have every step saved by itself.

    corrections = Corrections.of_segmentation(segment(image))
    corrections.apply(tools.delete(corrections.scene(), [(120, 80)]), "Delete")
    corrections.labels[0][:]

`CorrectionState` documents what can be read.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from psygnal import Signal

from napari_cmdnet.core.errors import InputError, StorageError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.records import read_record
from napari_cmdnet.editing.change import Change, NothingChanged
from napari_cmdnet.editing.deleting import Deletion, plan_deletion
from napari_cmdnet.editing.entries import Entry, GlandStatus, Region, Step
from napari_cmdnet.editing.history import EditSummary, History
from napari_cmdnet.editing.merge_prediction import Adoption, as_prediction, plan_adoption
from napari_cmdnet.editing.painting import to_uint32_labels
from napari_cmdnet.editing.regions import region_to_approve
from napari_cmdnet.editing.saving import InUse, JournalWriter, PixelCopier
from napari_cmdnet.editing.subjects import describe_image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import IMAGE_RECORD, JOURNAL, ImageRecord, Project, last_saved
from napari_cmdnet.project.predictions import Prediction, run_folder

ProjectLike = str | Path | Project | None
"""A project or its folder. None is the default project."""


class Corrections(History):
    """The editable labels of one image, whose every step is saved in a project in the background.

    Make one with `of_segmentation`, `of_labels` or `open`, and edit it from one thread. Nothing is
    written until the first edit.
    """

    changed = Signal(EditSummary)
    """Emitted after each edit, undo and redo, on the thread that made it."""
    saving_changed = Signal()
    """Emitted from any thread, when `save_error` changes or all has been saved."""

    def __init__(
        self, folder: Path, subject: ImageRecord, first: Prediction | None, read_only: bool = False
    ) -> None:
        """Replay the journal in `folder` on `first`, or with None on the stored first run."""
        self.read_only = read_only
        self._writer = JournalWriter(folder, self.saving_changed.emit)
        self._copier = PixelCopier(folder, self.saving_changed.emit)
        self._first = first or Prediction.stored(run_folder(folder, subject.first_run))
        super().__init__(subject, self._first)
        self._replay()

    @classmethod
    def of_segmentation(
        cls,
        segmentation: Segmentation,
        project: ProjectLike = None,
        source: ImageSource | None = None,
        path: Path | None = None,
    ) -> "Corrections":
        """Open the saved corrections of a segmentation's image, or start afresh if it has none.

        Saved ones may rest on another run: see `rests_on` and `adopt`.

        Args:
            segmentation: The result for one plane.
            project: Where the corrections are kept.
            source: The image, by default the one that was segmented.
            path: The image's file, which is recorded so that it can be found again.
        """
        if source is None and segmentation.job:
            source = segmentation.job.source
        return cls.of_prediction(as_prediction(segmentation), project, source, path, name="")

    @classmethod
    def of_labels(
        cls,
        labels: ArrayLike,
        project: ProjectLike = None,
        source: ImageSource | None = None,
        path: Path | None = None,
        name: str = "labels",
    ) -> "Corrections":
        """Correct labels from anywhere. The same labels on the same image find their corrections.

        Args:
            labels: One plane of whole numbers, of the image's shape.
            project: Where the corrections are kept.
            source: The image. Without it, nothing can be learned from the corrections.
            path: The image's file, which is recorded so that it can be found again.
            name: What to call the labels in messages, and the image if it is not given.
        """
        prediction = Prediction.of_labels(to_uint32_labels(np.asarray(labels), name))
        return cls.of_prediction(prediction, project, source, path, name)

    @classmethod
    def of_prediction(
        cls,
        first: Prediction,
        project: ProjectLike,
        source: ImageSource | None,
        path: Path | None,
        name: str,
        objects: str | None = None,
    ) -> "Corrections":
        """Open the saved corrections that a prediction belongs to, or start afresh from it.

        `objects` says what labels without a provenance outline. The rest is as in `of_labels`.
        """
        subject, kind = describe_image(first, source, name, objects)
        folder = Project.at(project).folder_for(subject.identity, kind)
        wait_for_saves()
        is_new = last_saved(folder) is None
        corrections = cls(folder, subject, first) if is_new else cls.open(folder)
        if source:
            corrections.attach(source, path)
        return corrections

    @classmethod
    def open(cls, folder: Path, read_only: bool = False) -> "Corrections":
        """Open one of the folders of `Project.corrected()`. It needs neither image nor viewer."""
        wait_for_saves()
        subject = read_record(ImageRecord, folder / IMAGE_RECORD)
        return cls(folder, subject, first=None, read_only=read_only)

    @property
    def folder(self) -> Path:
        """The folder of these corrections, inside the project."""
        return self._writer.folder

    @property
    def save_error(self) -> str | None:
        """Why the latest edits are not on disk yet. They are kept, and tried again each second."""
        return self._writer.saver.error or self._copier.saver.error

    @property
    def is_saved(self) -> bool:
        """Whether nothing is waiting to be written."""
        return self._writer.saver.is_idle and self._copier.saver.is_idle

    @property
    def damage(self) -> str | None:
        """A warning, if the journal could be read only in part, or has a conflicting copy."""
        return self._writer.warning()

    @property
    def unreadable(self) -> str | None:
        """A warning, if the image cannot be read round something that is approved or corrected."""
        return self._copier.warning(self)

    def set_pixel_size(self, pixel_size: PixelSize) -> None:
        """Change the image's pixel size, and save it with any edits. It is not a step of undo."""
        if pixel_size == self.subject.pixel_size:
            return
        self.subject = self.subject.changed(pixel_size=pixel_size)
        if self.entries and not self.read_only:
            self._writer.claim()
            self._writer.add(self.subject, predictions=[], entries=[])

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

    def prepare(self) -> None:
        """Load what would slow the first gesture. Call it in a worker."""
        base = self.predictions[0]
        self.overlay.warm_up()
        if not base.has_whole_objects:
            base.find_box(base.record.highest_label)  # which indexes all of them
        with suppress(StorageError):  # without maps the labels are still of use
            if maps := self.scene().maps:
                maps.object(Box(0, 0, 1, 1))
                maps.contour(Box(0, 0, 1, 1))

    def apply(self, change: Change, name: str = "Edit", approve: int | None = None) -> None:
        """Make a change as one undoable step, called `name`.

        `approve` is a label that the change touches, and whose whole outline the user vouches for.

        Raises:
            InUse: If another napari is editing this image. Nothing is changed then.
        """
        if not len(change.runs):
            return
        if (change.box & self.overlay.box) != change.box:
            raise InputError(f"The change at {change.box} lies outside the labels.")
        glands = self.statuses_after(change)
        if approve is not None:
            glands[approve] = glands[approve].changed(approved=True)
        self._record(Entry(self.make_step(name, glands), (change,)))

    def approve(self, labels: Iterable[int], approved: bool = True) -> None:
        """Mark the outlines of glands as right or, with `approved=False`, take that back."""
        name = "Approve" if approved else "Withdraw approval"
        self._set_status_field(name, "approved", dict.fromkeys(map(int, labels), approved))

    def classify(self, labels: Iterable[int], category: str) -> None:
        """Give glands a class of any name; "" takes it away."""
        self.set_classes(dict.fromkeys(map(int, labels), category))

    def set_classes(self, classes: Mapping[int, str]) -> None:
        """Give each of these labels its own class, all in one undoable step."""
        self._set_status_field("Set class", "category", classes)

    def delete(self, labels: Iterable[int]) -> None:
        """Remove any number of objects as one undoable step.

        To keep a window responsive, run `plan_deletion` on a snapshot in a worker, then `commit`.
        """
        self.commit(plan_deletion(self, labels))

    def approve_region(self, vertices: ArrayLike | None = None) -> Region:
        """Mark everything in a polygon as right, background too, and return the new region.

        Args:
            vertices: (row, column) in *image* pixels. By default, the whole image.
        """
        region = region_to_approve(vertices, self.grid)
        self._record(Entry(Step(name="Approve region", added_regions=(region,))))
        return region

    def withdraw_regions(self, regions: Iterable[Region]) -> None:
        """Take back the approval of some of `self.regions`, in one undoable step."""
        ids = tuple(region.id for region in regions)
        if ids:
            self._record(Entry(Step(name="Withdraw approval", removed_regions=ids)))

    def rests_on(self, prediction: Prediction) -> bool:
        """Return whether a prediction is the base, or has replaced a region of the base."""
        provenance = prediction.record.provenance
        if provenance is None:
            return True
        in_use = (run.record.provenance for run in self.predictions)
        return any(own and own.digest == provenance.digest for own in in_use)

    def adopt(self, segmentation: Segmentation) -> None:
        """Take a new run as one undoable step, keeping all that is approved, corrected or deleted.

        To keep a window responsive, run `plan_adoption` on a snapshot in a worker, then `commit`.
        """
        self.commit(plan_adoption(self, as_prediction(segmentation)))

    def commit(self, plan: Adoption | Deletion) -> bool:
        """Carry out a plan of `plan_adoption` or `plan_deletion`, and return whether it could be.

        If there were edits since it was planned, nothing is changed: plan again.
        """
        if plan.revision != self.revision:
            return False
        self._record(plan.entry, plan.prediction if isinstance(plan, Adoption) else None)
        return True

    def undo(self) -> None:
        """Take back the last step in force, or raise `NothingChanged` if there is none."""
        if self.undo_name is None:
            raise NothingChanged("There is nothing to undo.")
        self._record(Entry(Step(kind="undo")))

    def redo(self) -> None:
        """Bring back the step last undone, or raise `NothingChanged` if there is none."""
        if self.redo_name is None:
            raise NothingChanged("There is nothing to redo.")
        self._record(Entry(Step(kind="redo")))

    def flush(self) -> None:
        """Wait until every edit is on disk, or raise why it cannot be."""
        if not (self._writer.saver.flush() and self._copier.saver.flush()):
            raise StorageError(self.save_error or f"Saving to {self.folder} takes too long.")

    def move_to(self, project: ProjectLike) -> None:
        """Save the whole history in another project, and go on there."""
        old_folder = self.folder
        project_path = Project.at(project).path
        folder = project_path / old_folder.parent.name / old_folder.name
        if folder == old_folder:
            return
        writer = JournalWriter(folder, self.saving_changed.emit)
        if writer.contents.end:
            raise InUse(f"{project_path} has its own corrections of {self.subject.name}.")
        self._stop_saving()
        self._writer = writer
        self._copier = PixelCopier(folder, self.saving_changed.emit)
        if self.entries:
            runs = list(self.runs.values())
            writer.add(self.subject, runs, self.entries.copy(), self.superseded_runs)
            self._copier.copy_from_folder(old_folder)
            if self.source:
                self._copier.copy_all(self, self.source)

    def close(self) -> None:
        """Finish saving, and let other processes edit.

        If saving fails it raises, and stays open to try again.
        """
        self.flush()
        self._writer.clean_up(self.runs.keys(), self.superseded_runs)
        self.read_only = True
        self._stop_saving()

    def _stop_saving(self) -> None:
        self._copier.saver.abandon()
        self._writer.close()

    def _set_status_field(self, name: str, field: str, values: Mapping[int, bool | str]) -> None:
        """Set one field of each label's status, as a step called `name`.

        Labels that have the value already, or no pixels, are passed over.
        """
        glands = {}
        # A million objects share a few statuses, so each new one is made only once.
        updated: dict[tuple[int, bool | str], GlandStatus] = {}
        for label, value in values.items():
            old = self.gland(label)
            if getattr(old, field) != value and self.bounds(label):
                key = id(old), value
                if key not in updated:
                    updated[key] = old.changed(**{field: value})
                glands[label] = updated[key]
        if glands:
            self._record(Entry(self.make_step(name, glands)))

    def _record(self, entry: Entry, run: Prediction | None = None) -> None:
        """Carry out an entry, queue it for saving, and tell the listeners."""
        if self.read_only:
            raise StorageError(f"The corrections of {self.subject.name} are open only for reading.")
        if self._writer.claim():
            self._writer.clean_up(self.runs.keys(), self.superseded_runs)
        predictions = [self._first]
        if run:  # only now, or the clean-up would take it for one that nothing reaches
            self.runs[run.id] = run
            predictions.append(run)
        outcome = self.play_and_describe(entry)
        self._writer.add(self.subject, predictions, [entry])
        if self.source:
            self._copier.copy_changed(self, self.source, outcome)
        self.changed.emit(outcome)

    def _replay(self) -> None:
        """Play the entries that the journal file held when it was read."""
        contents = self._writer.contents
        if contents.damaged and self.read_only:
            raise StorageError(f"{self.damage} Correct the image once more in napari to go on.")
        for number, data in enumerate(contents.entries, 1):
            try:
                entry = Entry.from_bytes(data)
                if run_id := entry.step.run:
                    self.runs[run_id] = Prediction.stored(run_folder(self.folder, run_id))
                self.play(entry)
            except (ValueError, IndexError, TypeError, AttributeError, zlib.error) as error:
                raise StorageError(
                    f"Step {number} of {self.folder / JOURNAL} is damaged."
                ) from error


def saved_corrections(project: ProjectLike = None) -> Iterator[Corrections]:
    """Open every corrected image of a project in turn, read-only.

    It first waits for this process's own edits to be saved, so they are included.
    """
    wait_for_saves()
    return (Corrections.open(folder, read_only=True) for folder in Project.at(project).corrected())
