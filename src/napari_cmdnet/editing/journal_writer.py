"""Save one set of corrections: its journal, and the pixels of the image that training needs."""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import link_tree, make_folder, writing
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.editing import supervision_mask
from napari_cmdnet.editing.entries import Entry
from napari_cmdnet.editing.history import Changed
from napari_cmdnet.editing.state import State
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.project import journal
from napari_cmdnet.project.autosave import Saver
from napari_cmdnet.project.cleanup import tidy
from napari_cmdnet.project.folder import JOURNAL, SUBJECT, Project, Subject, write_record
from napari_cmdnet.project.predictions import Prediction, run_folder
from napari_cmdnet.project.training_pixels import FOLDER, PixelStore


class InUse(StorageError):
    """Another process has these corrections, or has changed them since they were read."""


class _Page(NamedTuple):
    subject: Subject
    predictions: list[Prediction]
    entries: list[Entry]
    superseded: Collection[str]


class Logbook:
    """Anyone may read. The first to edit holds a lock until it closes or dies."""

    def __init__(self, folder: Path, report: Callable[[], None]) -> None:
        self.folder = folder
        self.contents = journal.read_journal(folder / JOURNAL)
        self.saver = Saver(report)
        self._end = self.contents.end
        self._lock = FileLock(folder / "lock", thread_local=False)
        self._subject: Subject | None = None
        self._waiting: list[_Page] = []

    def warning(self) -> str | None:
        path = self.folder / JOURNAL
        if self.contents.damaged:
            return (
                f"{path} is damaged after step {len(self.contents.entries)}; later steps cannot "
                "be read. The next edit keeps a copy of the file beside it."
            )
        if rivals := journal.rivals(path):
            return (
                f"{rivals[0]} holds other edits of this image, perhaps from another computer. "
                f"To use them instead, close the image and rename that file to {JOURNAL}."
            )
        return None

    def claim(self) -> bool:
        """Whether the lock was taken just now.

        Raises `InUse`. Any other failure is left for the saver to report and try again.
        """
        if self._lock.is_locked or not self.saver.is_idle:
            return False
        try:
            self._acquire()
        except InUse:
            raise
        except StorageError:
            return False
        return True

    def add(
        self,
        subject: Subject,
        predictions: list[Prediction],
        entries: list[Entry],
        superseded: Collection[str] = (),
    ) -> None:
        """What an entry refers to is on disk before the entry is."""
        self._waiting.append(_Page(subject, predictions, entries, superseded))
        self.saver.add(self._save)

    def tidy(self, needed: Collection[str], superseded: Collection[str]) -> None:
        """Call it when all is saved. Another journal in the folder may need any run."""
        if self._lock.is_locked and not self._has_other_journals():
            tidy(self.folder, needed, superseded)

    def close(self) -> None:
        self.saver.abandon()
        with suppress(OSError):
            self._lock.release(force=True)

    def _has_other_journals(self) -> bool:
        return bool(journal.rivals(self.folder / JOURNAL) or any(self.folder.glob("*.damaged-*")))

    def _save(self) -> None:
        """All that is waiting, so that quick edits share one wait for the disk."""
        if not (pages := self._waiting.copy()):
            return
        self._acquire()
        for page in pages:
            for run in page.predictions:
                run.save(run_folder(self.folder, run.id), run.id not in page.superseded)
        if (subject := pages[-1].subject) != self._subject:
            Project(self.folder.parent.parent).create()
            write_record(subject, self.folder / SUBJECT)
            self._subject = subject
        encoded = [entry.encoded() for page in pages for entry in page.entries]
        self._end = journal.append(self.folder / JOURNAL, self._end, encoded)
        del self._waiting[: len(pages)]
        with suppress(StorageError):  # the edits are safe without it
            journal.mark_end(self.folder / JOURNAL, self._end)

    def _acquire(self) -> None:
        if self._lock.is_locked:
            return
        path = self.folder / JOURNAL
        with writing(self.folder):
            make_folder(self.folder)
            try:
                self._lock.acquire(0)
            except Timeout:
                raise InUse(
                    "Another napari is correcting this image. Close the image there to go on here."
                ) from None
            try:
                if journal.read_journal(path).end != self._end:
                    raise InUse(
                        "Another napari has corrected this image since it was opened here. "
                        "Remove this layer and restore the saved corrections."
                    )
                if self.contents.damaged:
                    shutil.copyfile(path, path.with_suffix(f".damaged-{self.contents.size}"))
            except BaseException:
                self._lock.release()
                raise


class Copier:
    """It has a saver of its own, so that a slow slide never holds up the journal."""

    def __init__(self, folder: Path, report: Callable[[], None]) -> None:
        self.saver = Saver(report)
        self._folder = folder
        self._asked: set[tuple[Shape, Box]] = set()
        self._faults: dict[tuple[Shape, Box], str] = {}

    def warning(self, state: State) -> str | None:
        """Say why pixels are missing round something that is still approved or corrected."""
        if not (faults := self._faults.copy()):
            return None
        for box in _needed(state):
            if fault := faults.get((state.grid.shape, box)):
                return (
                    f"{fault.rstrip('.')}. Your edits are saved, but fine-tuning cannot learn "
                    "from that part of the image."
                )
        return None

    def copy_all(self, state: State, source: ImageSource) -> None:
        snapshot = state.snapshot()

        def copy() -> None:
            for box in _needed(snapshot):
                self._copy(source, snapshot.grid.shape, box)

        self.saver.add(copy)

    def follow(self, state: State, source: ImageSource, changed: Changed) -> None:
        """A class alone teaches nothing, so it copies nothing."""
        if changed.everything:
            self.copy_all(state, source)
            return
        boxes = [box for change in changed.changes for box in change.boxes]
        for label in state.trusted & changed.labels:
            boxes += state.overlay.surroundings(label)
        if not changed.labels:  # a region
            boxes = [changed.box]
        shape = state.grid.shape
        for box in supervision_mask.cells_with_context(state, boxes).values():
            if (shape, box) not in self._asked:
                self._asked.add((shape, box))
                self.saver.add(partial(self._copy, source, shape, box))

    def take_over(self, earlier: Path) -> None:
        """Bring along what another project has, since the image may not be open."""

        def copy() -> None:
            with suppress(OSError):  # a failing disk is one reason to move
                link_tree(earlier / FOLDER, self._folder / FOLDER)

        if (earlier / FOLDER).is_dir():
            self.saver.add(copy)

    def _copy(self, source: ImageSource, shape: Shape, box: Box) -> None:
        """Copy one box. Damage to the image is only noted, or the saver would never go on."""
        if fault := PixelStore(self._folder, shape).keep(source, box):
            self._faults[shape, box] = fault
            self._asked.discard((shape, box))  # the next edit there tries again
        else:
            self._faults.pop((shape, box), None)


def _needed(state: State) -> list[Box]:
    """List the boxes that training reads."""
    return list(
        supervision_mask.cells_with_context(state, supervision_mask.known_boxes(state)).values()
    )
