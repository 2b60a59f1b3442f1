"""The folder of one set of corrections, and the right to write to it."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from napari_cmdnet.editing.entries import Entry
from napari_cmdnet.editing.saver import Saver
from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import writing
from napari_cmdnet.storage import journal
from napari_cmdnet.storage.prediction import Prediction
from napari_cmdnet.storage.project import JOURNAL, SUBJECT, Project, Subject, write_record


class InUse(StorageError):
    """Another process has these corrections, or has changed them since they were read."""


class Logbook:
    """Anyone may read. The first to edit holds a lock until it closes or dies."""

    def __init__(self, folder: Path, report: Callable[[], None]) -> None:
        self.folder = folder
        self.contents = journal.read_journal(folder / JOURNAL)
        self.saver = Saver(report)
        self._end = self.contents.end
        self._lock = FileLock(folder / "lock", thread_local=False)
        self._subject: Subject | None = None

    def prediction_folder(self, run: str) -> Path:
        return self.folder / "runs" / run

    def claim(self) -> None:
        """Raises `InUse`. Any other failure is left for the saver to report and try again."""
        if self.saver.is_idle:
            try:
                self._acquire()
            except InUse:
                raise
            except StorageError:
                pass

    def add(self, subject: Subject, predictions: list[Prediction], entries: list[Entry]) -> None:
        """What an entry refers to is on disk before the entry is."""

        def save() -> None:
            self._acquire()
            for prediction in predictions:
                prediction.save(self.prediction_folder(prediction.id))
            if subject != self._subject:
                Project(self.folder.parent.parent).create()
                write_record(subject, self.folder / SUBJECT)
                self._subject = subject
            if entries:
                encoded = [entry.encoded() for entry in entries]
                self._end = journal.append(self.folder / JOURNAL, self._end, encoded)

        self.saver.add(save)

    def close(self) -> None:
        self.saver.abandon()
        with suppress(OSError):
            self._lock.release(force=True)

    def _acquire(self) -> None:
        if self._lock.is_locked:
            return
        path = self.folder / JOURNAL
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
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
