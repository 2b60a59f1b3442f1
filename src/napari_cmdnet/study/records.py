"""The list of a study's images and what is known of each, and the files that hold them."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pydantic import Field

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.records import Record, read_record
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.models.card import PostProcessing
from napari_cmdnet.project.folder import Versioned

STUDY_RECORD = "study.json"
"""The file that marks a project as a study."""
FOLDER_NAME = "cmdnet-study"
"""The folder that a new study gets beside its images, unless another is given."""
STATUS_FOLDER = "status"
"""It has a small record and a thumbnail for each image, so that a change writes only those."""


class State(StrEnum):
    """How far the work on an image has got."""

    NOT_SEGMENTED = "not segmented"
    TO_REVIEW = "to review"
    DONE = "done"


class ListedImage(Record):
    """One image in the study's file."""

    key: str = Field(pattern=r"^[0-9a-f]+$")
    """It names the image's status, and stays the same when the image moves."""
    path: str
    """As `to_portable_path` gives it, so that a study can move together with its images."""
    columns: dict[str, str] = Field(default_factory=dict)
    pixel_size: tuple[float, float] | None = None
    is_size_from_manifest: bool = False


class StudySettings(Record):
    """What holds for all images of a study."""

    group_column: str = ""
    """The column that says which group an image is in, or "" if there are no groups."""
    unit_column: str = ""
    """The column that says which images are of one patient or animal, or "" if none does."""
    has_chosen_columns: bool = False
    """Whether the user chose those two. Otherwise they are guessed from the columns' names."""
    pixel_size: tuple[float, float] | None = None
    """In µm, for the images whose files state none."""
    is_pixel_size_nominal: bool = False
    """Whether that size is only what is typical of a magnification."""
    model: str = ""
    """The model that it was last segmented with: a bundled one's name, or a file's path."""
    labelling: PostProcessing | None = None
    """The thresholds that it was last segmented with, unless they were that model's own."""
    has_results_at_top: bool = False
    """Whether it began as a batch, whose results lie in the folder itself and not in results/."""
    source: str = ""
    """The folder or manifest that it was made from, where new images are looked for."""
    manifest: str = ""
    """The manifest that was last applied. It is applied again once it has been edited."""
    manifest_digest: str = ""
    manifest_columns: tuple[str, ...] = ()
    """Its columns then. One that is deleted from it or renamed leaves the study too."""


class StudyRecord(Versioned):
    """The contents of the study's file."""

    settings: StudySettings = StudySettings()
    images: tuple[ListedImage, ...] = ()
    removed: tuple[ListedImage, ...] = ()
    """Those that were taken off the list, so that they are not found again."""


class ImageStatus(Versioned):
    """What has been found and decided for one image. All but `is_done` can be worked out again."""

    is_done: bool = False
    """Whether the user has finished reviewing it."""
    results: tuple[str, ...] = ()
    """Its results, as paths from the study's folder, the one that counts first."""
    runs: tuple[str, ...] = ()
    """The digest of the run that counts, for each scene, plane and kind of object."""
    identities: tuple[str, ...] = ()
    """The identity of each of its scenes and planes that has a result or corrections."""
    assumed_size: tuple[float, float] | None = None
    """The study's pixel size as it was then, if the image was segmented at that."""
    error: str = ""
    """Why it could not be segmented or measured."""
    objects: str = ""
    """The kind of object that the figures below are of, such as "glands"."""
    count: int | None = None
    """All objects that are outlined, also those that the edge cuts. None until it is measured."""
    is_approved: bool = False
    """Whether the user has approved every one of them."""
    flags: tuple[str, ...] = ()
    """What the checks of quality have found, such as "blur"."""
    severity: float = 0
    """How much it deserves a look. The worst image has the greatest."""
    figures: dict[str, float] = Field(default_factory=dict)
    """The known numbers of its row in the table of images. Of several scenes, the fullest's."""
    measured_at: int = 0
    """When the newest of its results and corrections had been written as it was measured, in ns."""
    file_size: int = 0
    """That of the image's file then. It is a quick sign that a file was replaced or renamed."""


@dataclass(eq=False)
class StudyImage:
    """One image or slide of a study. Change it only through its `Study`."""

    key: str
    path: Path
    columns: dict[str, str] = field(default_factory=dict)
    """Its cells in the manifest, such as its group and its patient."""
    pixel_size: PixelSize | None = None
    """In µm, if the manifest or the user gave one for this very image."""
    status: ImageStatus = field(default_factory=ImageStatus)
    is_size_from_manifest: bool = False
    """Whether the manifest gave `pixel_size`, so that emptying its cell takes it away."""

    @property
    def name(self) -> str:
        """The name of its file."""
        return self.path.name

    @property
    def state(self) -> State:
        """Whether it is not segmented, is to be reviewed, or is done."""
        if not self.status.identities:
            return State.NOT_SEGMENTED
        return State.DONE if self.status.is_done else State.TO_REVIEW

    def __repr__(self) -> str:
        return f"<StudyImage: {self.name}, {self.state}>"


def is_study(folder: Path) -> bool:
    """Return whether a folder is a study."""
    return (folder / STUDY_RECORD).is_file()


def holds_study(folder: Path) -> bool:
    """Return whether a folder is a study, or has the images of one that is kept beside them."""
    return is_study(folder) or is_study(folder / FOLDER_NAME)


def study_name(folder: Path) -> str:
    """Return the name of a study's folder or, if that is the usual one, of its images' folder."""
    return folder.parent.name if folder.name == FOLDER_NAME else folder.name


def normal_path(path: Path) -> Path:
    """Return the one form of an image's path. A link keeps its own name, as it does in results."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    return path.parent.resolve() / path.name


def identity_of(corrections: Path) -> str:
    """Return the identity of the image that a folder of corrections is for."""
    return corrections.name.partition("-")[0]


def last_written(paths: Iterable[Path]) -> int:
    """Return when the newest of these files or folders was written, in ns, or 0 if none exists."""
    times = [0]
    for path in paths:
        with suppress(OSError):
            times.append(path.stat().st_mtime_ns)
    return max(times)


def file_size(path: Path) -> int:
    """Return the size of a file in bytes, or 0 if it is not there."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


def new_key(path: Path) -> str:
    """Return the key for an image that is being added."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def status_path(study: Path, key: str) -> Path:
    """Return the file that holds an image's status."""
    return study / STATUS_FOLDER / f"{key}.json"


def thumbnail_path(study: Path, key: str) -> Path:
    """Return the file that holds an image's thumbnail."""
    return status_path(study, key).with_suffix(".jpg")


def read_status(study: Path, key: str) -> ImageStatus:
    """Read an image's status. A damaged one counts as none, since it is worked out again."""
    try:
        return read_record(ImageStatus, status_path(study, key))
    except StorageError:  # a newer format has been refused already, with the study's own file
        return ImageStatus()
