"""The folder of one set of corrections, and the right to write to it."""

import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from napari_cmdnet.editing.entries import Entry
from napari_cmdnet.editing.saver import Saver
from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import make_folder, writing
from napari_cmdnet.storage import journal
from napari_cmdnet.storage.prediction import Prediction, run_folder
from napari_cmdnet.storage.project import JOURNAL, SUBJECT, Project, Subject, write_record
from napari_cmdnet.storage.tidying import tidy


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
