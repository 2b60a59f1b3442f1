"""Keep each image's status in step with the results and corrections in a study's folder.

A batch, another window or Python may write there at any time, without the study's knowledge.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.datasets import find_results
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import JOURNAL
from napari_cmdnet.study import records, sources
from napari_cmdnet.study.image_list import ImageList
from napari_cmdnet.study.records import StudyImage


class TrackedList(ImageList):
    """A list of images that finds the work on each of them, and keeps their counts up to date."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._foreign: set[Path] = set()
        """The results and corrections that are known to be of no image of the study."""
        self.list_changed.connect(self._forget_foreign)

    def thumbnail(self, image: StudyImage) -> Path | None:
        """Return a small JPEG file of an image, with its outlines if it has been counted.

        It is made now if there is none. None means that the image cannot be read.
        """
        path = records.thumbnail_path(self.path, image.key)
        if not path.is_file():
            try:
                picture = sources.draw_thumbnail(image.path)
                with self._lock:
                    if not path.is_file():  # one with outlines may have come meanwhile
                        _write_thumbnail(path, picture)
            except CmdnetError:
                return None
        return path

    def refresh(
        self, images: Iterable[StudyImage] | None = None, monitor: Monitor | None = None
    ) -> None:
        """Bring the counts, flags and thumbnails up to date with the results and corrections."""
        monitor = monitor or Monitor()
        corrected = self._find_new_work()
        chosen = self.images if images is None else list(images)
        for index, image in enumerate(chosen):
            monitor.update(index / len(chosen))
            status = image.status
            journals = (one / JOURNAL for name in status.identities for one in corrected[name])
            stored = [*(self.path / name for name in status.results), *journals]
            may_be_mended = images is None and bool(status.identities) and status.count is None
            is_replaced = status.file_size and records.file_size(image.path) not in (
                0,
                status.file_size,
            )
            if may_be_mended or is_replaced or records.last_written(stored) != status.measured_at:
                self._summarise(image, stored, Monitor(cancel=monitor.cancel))

    def identities(self) -> set[str]:
        """Return the identities of its images' planes, by which their corrections are known."""
        self._find_new_work()
        return {identity for image in self.images for identity in image.status.identities}

    def _forget_foreign(self) -> None:
        self._foreign = set()

    def _attach(self, image: StudyImage, paths: list[Path], corrected: Iterable[str] = ()) -> None:
        """Add results, and the identities of corrected planes, to what an image has."""
        from napari_cmdnet.study import results

        with self._lock:
            status = records.read_status(self.path, image.key)
            known = [self.path / name for name in status.results]
            members = results.rank_results(self.project, dict.fromkeys(paths + known))
            runs = results.present_runs(members)
            identities = [*(member.identity for member in members), *corrected, *status.identities]
            self._update_status(
                image,
                results=[member.path.relative_to(self.path).as_posix() for member in members],
                runs=runs,
                assumed_size=results.assumed_size(members),
                identities=tuple(dict.fromkeys(identities)),
                is_done=status.is_done and runs == status.runs,
            )

    def _find_new_work(self) -> dict[str, list[Path]]:
        """Tie to the images whatever has been written without the study's knowledge.

        Returns:
            All folders of corrections, by the identity of their image.
        """
        wait_for_saves()
        corrected = defaultdict(list)
        for folder in self.project.corrected():
            corrected[records.identity_of(folder)].append(folder)
        identities = {identity for image in self.images for identity in image.status.identities}
        folders = [one for name in corrected.keys() - identities for one in corrected[name]]
        folders = [folder for folder in folders if folder not in self._foreign]
        unknown = self._unknown_results()
        if unknown or folders:
            from napari_cmdnet.study import results

            members = results.list_stored(self.project, unknown, folders).members
            matched = results.match_members(members, self.images)
            for image, own in matched.items():
                paths = [member.path for member in own if not member.is_corrections]
                self._attach(image, paths, [member.identity for member in own])
            ours = {member.path for own in matched.values() for member in own}
            self._foreign |= {member.path for member in members} - ours
        return corrected

    def _unknown_results(self) -> list[Path]:
        """List the results that no image's status names. Only those are opened."""
        known = {name for image in self.images for name in image.status.results}
        unknown = []
        for prefix in ("results/", ""):
            with suppress(OSError):
                for name in os.listdir(self.path / prefix):  # noqa: PTH208
                    if prefix + name not in known and name.endswith((".zarr", ".tif")):
                        unknown.append(self.path / prefix / name)
        unknown = [path for path in unknown if path not in self._foreign]
        return [result for path in unknown for result in find_results(path)]

    def _summarise(self, image: StudyImage, stored: list[Path], monitor: Monitor) -> None:
        """Measure an image for its status, from these results and journals."""
        from napari_cmdnet.study import results

        written_at = records.last_written(stored)
        if not written_at:  # they have been deleted
            with suppress(OSError):
                records.thumbnail_path(self.path, image.key).unlink()
            self._update_status(image, **dict(records.ImageStatus()))
            return
        if size := records.file_size(image.path):
            self._update_status(image, file_size=size)
        self._attach(image, [])  # a result may have been made anew under its old name
        cohort = results.cohort_of(self.project, [image], lumens=False)
        try:
            fields, thumbnail = results.summarise(cohort, self.manifest([image]), monitor)
        except Cancelled:
            raise
        except Exception as error:  # as in a batch, a fault in one image does not stop the others
            reason = str(error) if isinstance(error, CmdnetError) else repr(error)
            self._update_status(image, error=reason, count=None, measured_at=written_at)
            return
        with self._lock:
            _write_thumbnail(records.thumbnail_path(self.path, image.key), thumbnail)
        self._update_status(image, **fields, error="", measured_at=written_at)


def _write_thumbnail(path: Path, picture: bytes) -> None:
    with atomic_write(path, durable=False) as temporary:
        temporary.write_bytes(picture)
