"""The stored half of a study: its images, their groups and pixel sizes, and each one's status."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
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
from napari_cmdnet.study.records import STUDY_RECORD, ListedImage, State, StudyImage, StudyRecord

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
        record = StudyRecord()
        if self._file.exists():
            record = read_record(StudyRecord, self._file, _IF_DAMAGED)
        self.settings = record.settings
        self.images = [self._read_image(listed) for listed in record.images]
        self.warnings: list[str] = []
        self._lock = threading.RLock()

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
        with self._lock:
            removed = set(self.settings.removed) - {self._stored_path(image) for image in images}
            self.settings = self.settings.changed(removed=sorted(removed))
            self._add(sources.Found(images, [str(entry) for entry in listing.left_out]))
        wanted = {image.path for image in images}
        return [image for image in self.images if image.path in wanted]

    def remove(self, images: Iterable[StudyImage]) -> None:
        """Take images off the list. Their files, results and corrections stay where they are."""
        gone = set(images)
        with self._lock:
            self.images = [image for image in self.images if image not in gone]
            self._save(removed=sorted({*self.settings.removed, *map(self._stored_path, gone)}))

    def relocate(self, folder: PathLike) -> int:
        """Look in and under a folder for the images that have moved. Return how many are found."""
        with self._lock:
            missing = [image for image in self.images if not image.path.exists()]
            present = {image.path for image in self.images}
            moved = sources.find_moved(missing, Path(folder).expanduser(), present)
            for image, path in moved.items():
                image.path = path
            self._save()
        for image in moved:
            self._update_status(image, error="", measured_at=0)
        return len(moved)

    def apply_manifest(self, manifest: Manifest | PathLike) -> None:
        """Give the images the columns and pixel sizes of a manifest. See `warnings` afterwards."""
        sheet = manifest if isinstance(manifest, Manifest) else read_manifest(Path(manifest))
        with self._lock:
            earlier = [image.pixel_size for image in self.images]
            mismatches = sources.apply_manifest(sheet, self.images)
            self.warnings = list(dict.fromkeys(self.warnings + mismatches))
            self._save()
            for image, size in zip(self.images, earlier, strict=True):
                if image.pixel_size != size:
                    self._forget_entered_size(image)

    def set_group(self, images: Iterable[StudyImage], group: str) -> None:
        """Put images into a group."""
        with self._lock:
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
        if image:
            image.pixel_size = size
            self._save()
            self._forget_entered_size(image)
        else:
            self._save(pixel_size=size, is_pixel_size_nominal=is_nominal and size is not None)

    def mark_done(self, image: StudyImage, is_done: bool = True) -> None:
        """Record that an image has been reviewed, or that it is to be reviewed again."""
        self._update_status(image, is_done=is_done)

    def _read_image(self, listed: ListedImage) -> StudyImage:
        return StudyImage(
            key=listed.key,
            path=Path(from_portable_path(listed.path, self._file)),
            columns=listed.columns,
            pixel_size=listed.pixel_size,
            status=records.read_status(self.path, listed.key),
        )

    def _stored_path(self, image: StudyImage) -> str:
        return to_portable_path(str(image.path), self._file)

    def _save(self, **changes: object) -> None:
        """Change some settings, and write the list."""
        with self._lock:
            settings = self.settings.changed(**changes)
            if not settings.has_chosen_columns:
                columns = self.columns
                settings = settings.changed(
                    group_column=guess_group_column(columns), unit_column=guess_unit_column(columns)
                )
            listed = tuple(
                ListedImage(
                    key=image.key,
                    path=self._stored_path(image),
                    columns=image.columns,
                    pixel_size=image.pixel_size,
                )
                for image in self.images
            )
            self.project.create()
            write_record(StudyRecord(settings=settings, images=listed), self._file)
            self.settings = settings
        self.list_changed.emit()

    def _add(self, found: sources.Found) -> None:
        """Add those of these images that are new, and were never taken off the list."""
        with self._lock:
            paths = {image.path for image in self.images}
            keys = {image.key for image in self.images}
            removed = set(self.settings.removed)
            new = [image for image in found.images if image.path not in paths]
            new = [image for image in new if self._stored_path(image) not in removed]
            for image in new:
                while image.key in keys:  # an image that has moved away from here still has it
                    image.key = records.new_key(image.path / image.key)
                image.status = records.read_status(self.path, image.key)
            self.images = self.images + new
            self.warnings = found.warnings
            if new:
                self._save()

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
