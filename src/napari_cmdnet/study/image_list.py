"""The stored half of a study: its images, their groups and pixel sizes, and each one's status."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from psygnal import Signal

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.records import read_record, write_record
from napari_cmdnet.core.text import format_count
from napari_cmdnet.formats.datasets import list_images
from napari_cmdnet.formats.sample_sheet import (
    Manifest,
    ManifestRow,
    guess_group_column,
    guess_unit_column,
    read_manifest,
)
from napari_cmdnet.images.pixel_size import check_pixel_size
from napari_cmdnet.labels.provenance import from_portable_path, to_portable_path
from napari_cmdnet.project.entered_sizes import save_entered_size
from napari_cmdnet.project.folder import Project
from napari_cmdnet.study import records, sources
from napari_cmdnet.study.records import (
    STUDY_RECORD,
    ListedImage,
    State,
    StudyImage,
    StudyRecord,
    StudySettings,
)

PathLike = str | os.PathLike[str]

_IF_DAMAGED = "Restore it, or delete it and make the study again. Results and corrections stay."


class ImageList:
    """The list of images in a folder, or an empty one, which is saved once it has any.

    Every change is saved at once. The methods may be called from any thread.
    """

    image_changed = Signal(StudyImage)
    """Emitted when an image's status has changed, on the thread that changed it."""
    list_changed = Signal()
    """Emitted when the images, their columns or the settings have changed, likewise."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.expanduser().resolve()
        self.project = Project.at(self.path)
        self._file = self.path / STUDY_RECORD
        self.settings = StudySettings()
        self.images: list[StudyImage] = []
        self.warnings: list[str] = []
        self._removed: list[StudyImage] = []
        self._stored_paths: dict[Path, str] = {}
        """Each path as the file has it, which is slow to work out for thousands."""
        self._written_at = 0
        """When the file had been written, as it was last read or saved."""
        self._lock = threading.RLock()
        self._read()

    @property
    def name(self) -> str:
        """The name of its folder or, if that is the usual one, of the folder of its images."""
        return records.study_name(self.path)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that any of its images has."""
        return list(dict.fromkeys(name for image in self.images for name in image.columns))

    def group_of(self, image: StudyImage) -> str:
        """Return an image's group, or "" if it has none."""
        return image.columns.get(self.settings.group_column, "")

    def find(self, path: PathLike | None) -> StudyImage | None:
        """Return the image at a path, or None if it is not in the study."""
        wanted = records.normal_path(Path(path)) if path else None
        return next((image for image in self.images if image.path == wanted), None)

    def describe_progress(self) -> str:
        """Count the images by their state, as in "30 images: 12 to review, 18 done"."""
        counts = Counter(image.state for image in self.images)
        states = ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state])
        total = format_count(len(self.images), "images")
        return f"{total}: {states}" if states else total

    def manifest(self, images: Iterable[StudyImage] | None = None) -> Manifest:
        """Return the images' columns and own pixel sizes, in the form that measuring takes."""
        blank = dict.fromkeys(self.columns, "")
        rows = [
            ManifestRow(str(image.path), blank | image.columns, image.pixel_size, line)
            for line, image in enumerate(self.images if images is None else images, 1)
        ]
        return Manifest.from_rows(self._file, tuple(blank), rows)

    def add(self, paths: Iterable[PathLike]) -> list[StudyImage]:
        """Add image files, or those in folders, and return them, also if they were there before."""
        listing = list_images(map(Path, paths))
        images = sources.images_at(listing.slides)
        with self._editing():
            groups = {self.group_of(image) for image in self.images}
            earlier = {image.path: image for image in self._removed}
            for image in images:
                if image.path.parent.name in groups:
                    image.columns = {self.settings.group_column: image.path.parent.name}
            images = [earlier.pop(image.path, image) for image in images]
            self._removed = list(earlier.values())
            self._add(sources.Found(images, [str(entry) for entry in listing.left_out]))
        wanted = {image.path for image in images}
        return [image for image in self.images if image.path in wanted]

    def remove(self, images: Iterable[StudyImage]) -> None:
        """Take images off the list. Their files, results and corrections stay where they are."""
        gone = set(images)
        with self._editing():
            self._removed += [image for image in self.images if image in gone]
            self.images = [image for image in self.images if image not in gone]
            self._save()

    def relocate(self, folder: PathLike) -> int:
        """Look in and under a folder for the images that have moved. Return how many are found."""
        with self._editing():
            moved = self._follow_moves(sources.list_tree(Path(folder).expanduser()).images)
            self._save()
        return len(moved)

    def apply_manifest(self, manifest: Manifest | PathLike) -> None:
        """Give the images the columns and pixel sizes of a manifest. See `warnings` afterwards."""
        sheet = manifest if isinstance(manifest, Manifest) else read_manifest(Path(manifest))
        with self._editing():
            earlier = [image.pixel_size for image in self.images]
            path = self._stored_path(records.normal_path(sheet.path))
            if path == self.settings.manifest:
                self._drop_columns(set(self.settings.manifest_columns) - set(sheet.columns))
            sources.apply_manifest(sheet, self._removed)
            mismatches = sources.apply_manifest(sheet, self.images)
            self.warnings = list(dict.fromkeys(self.warnings + mismatches))
            self._save(
                manifest=path,
                manifest_digest=sources.digest_of(sheet),
                manifest_columns=sheet.columns,
            )
            for image, size in zip(self.images, earlier, strict=True):
                if image.pixel_size != size:
                    self._forget_entered_size(image)

    def set_group(self, images: Iterable[StudyImage], group: str) -> None:
        """Put images into a group."""
        with self._editing():
            column = self.settings.group_column or sources.GROUP
            for image in images:
                image.columns = image.columns | {column: group}
            self._save(group_column=column)

    def set_columns(self, group: str, unit: str = "") -> None:
        """Say which column holds the groups, and which the patients or other units."""
        for column in filter(None, (group, unit)):
            if column not in self.columns:
                known = ", ".join(self.columns) or "none"
                raise InputError(f"The study has no column '{column}'. Its columns are: {known}.")
        with self._editing():
            self._save(group_column=group, unit_column=unit, has_chosen_columns=True)

    def set_pixel_size(
        self,
        pixel_size: float | Sequence[float] | None,
        image: StudyImage | None = None,
        is_nominal: bool = False,
    ) -> None:
        """Give the pixel size in µm of one image, or else of all whose files state none.

        `is_nominal` says that the size for all is only what is typical of a magnification.
        """
        size = None if pixel_size is None else check_pixel_size(pixel_size)
        with self._editing():
            if image:
                image.pixel_size = size
                image.is_size_from_manifest = False
                self._save()
                self._forget_entered_size(image)
            else:
                self._save(pixel_size=size, is_pixel_size_nominal=is_nominal and size is not None)

    def mark_done(self, image: StudyImage, is_done: bool = True) -> None:
        """Record that an image has been reviewed, or that it is to be reviewed again."""
        self._update_status(image, is_done=is_done)

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """Hold the lock for a change of the list, which another process may have changed first."""
        with self._lock:
            if self._read():
                self.list_changed.emit()
            yield

    def _read(self) -> bool:
        """Read the file if it is new to us, and return whether it was. Known images stay valid."""
        written_at = records.last_written([self._file])
        if written_at in (0, self._written_at):
            return False
        record = read_record(StudyRecord, self._file, _IF_DAMAGED)
        known = {image.key: image for image in (*self.images, *self._removed)}

        def restore(listed: ListedImage) -> StudyImage:
            path = Path(from_portable_path(listed.path, self._file))
            self._stored_paths[path] = listed.path
            image = known.get(listed.key) or StudyImage(listed.key, path)
            image.path = path
            image.columns = listed.columns
            image.pixel_size = listed.pixel_size
            image.is_size_from_manifest = listed.is_size_from_manifest
            image.status = records.read_status(self.path, listed.key)
            return image

        self.settings = record.settings
        self.images = list(map(restore, record.images))
        self._removed = list(map(restore, record.removed))
        self._written_at = written_at
        return True

    def _stored_path(self, path: Path) -> str:
        if path not in self._stored_paths:
            self._stored_paths[path] = to_portable_path(str(path), self._file)
        return self._stored_paths[path]

    def _listed(self, images: list[StudyImage]) -> tuple[ListedImage, ...]:
        return tuple(
            ListedImage(
                key=image.key,
                path=self._stored_path(image.path),
                columns=image.columns,
                pixel_size=image.pixel_size,
                is_size_from_manifest=image.is_size_from_manifest,
            )
            for image in images
        )

    def _save(self, **changes: object) -> None:
        """Change some settings, and write the list."""
        with self._lock:
            settings = self.settings.changed(**changes)
            if not settings.has_chosen_columns:
                columns = self.columns
                settings = settings.changed(
                    group_column=guess_group_column(columns), unit_column=guess_unit_column(columns)
                )
            record = StudyRecord(
                settings=settings,
                images=self._listed(self.images),
                removed=self._listed(self._removed),
            )
            self.project.create()
            write_record(record, self._file)
            self.settings = settings
            self._written_at = records.last_written([self._file])
        self.list_changed.emit()

    def _add(self, found: sources.Found) -> None:
        """Add those of these images that are new, and were never taken off the list."""
        with self._editing():
            moved = self._follow_moves(found.images)
            known = *self.images, *self._removed
            paths = {image.path for image in known}
            keys = {image.key for image in known}
            new = [image for image in found.images if image.path not in paths]
            for image in new:
                while image.key in keys:  # an image that has moved away from here still has it
                    image.key = records.new_key(image.path / image.key)
                image.status = records.read_status(self.path, image.key)
            self.images = self.images + new
            self.warnings = found.warnings
            if new or moved:
                self._save()

    def _drop_columns(self, names: set[str]) -> None:
        """Take columns from all images. If one had been chosen, the choice is guessed anew."""
        for image in (*self.images, *self._removed):
            image.columns = {key: cell for key, cell in image.columns.items() if key not in names}
        if names & {self.settings.group_column, self.settings.unit_column}:
            self.settings = self.settings.changed(has_chosen_columns=False)

    def _follow_moves(self, found: list[StudyImage]) -> list[StudyImage]:
        """Give the images whose files are gone their new paths or names, and return them.

        One that was in a group by its subfolder is in that of its new subfolder now.
        """
        known = *self.images, *self._removed
        paths = {image.path for image in known}
        strangers = [image for image in found if image.path not in paths]
        missing = [image for image in known if strangers and not image.path.exists()]
        moved = sources.find_moved(missing, strangers)
        taken = set(moved.values())
        if lost := [image for image in missing if image not in moved]:
            moved |= sources.find_renamed(lost, [one for one in strangers if one not in taken])
        for image, namesake in moved.items():
            group = namesake.columns.get(sources.GROUP)
            if group and image.columns.get(sources.GROUP) in image.path.parts:
                image.columns = image.columns | {sources.GROUP: group}
            image.path = namesake.path
            self._update_status(image, error="", measured_at=0)
        return list(moved)

    def _update_status(self, image: StudyImage, **changes: object) -> None:
        """Change and save an image's status. Another process may have changed it meanwhile."""
        with self._lock:
            stored = records.read_status(self.path, image.key)
            status = stored.changed(**changes)
            if status != stored:
                write_record(status, records.status_path(self.path, image.key))
            is_changed = status != image.status
            image.status = status
        if is_changed:
            self.image_changed.emit(image)

    def _forget_entered_size(self, image: StudyImage) -> None:
        """Drop a size that was entered in the window, which would override the list's there."""
        for identity in image.status.identities:
            save_entered_size(self.project, identity, None)
