"""The project folder: where it is, and its corrections, results and fine-tuned models."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path
from pydantic import Field

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.records import Record, read_record, write_record
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import SUFFIX
from napari_cmdnet.project.journal import end_mark_path

FORMAT_VERSION = 1
PROJECT_VARIABLE = "CMDNET_PROJECT"
"""The environment variable that overrides the default project."""

MARKER = "project.json"
"""The file that marks a folder as a project."""
# The files in the folder of each set of corrections.
IMAGE_RECORD = "image.json"
JOURNAL = "journal.bin"

_CHOSEN_PROJECT = "chosen-project.txt"
_RECENT_STUDIES = "recent-studies.txt"
_MAX_RECENT_STUDIES = 5
_CORRECTIONS_NAME = re.compile(r"[0-9a-z]+-[0-9a-z]+(-slide)?")
"""Matches the folders that we make.

A sync tool's "NAME (conflicted copy)", "NAME 2" or "NAME-LAPTOP" would count an image twice.
"""


class Versioned(Record):
    """A record that is stored as a JSON file of its own, with the version of its format."""

    format_version: int = FORMAT_VERSION


class ImageRecord(Versioned):
    """The image that a set of corrections belongs to."""

    identity: str = Field(pattern=r"^[0-9a-z]+$")
    """`ImageSource.identity`, or a digest of labels that came without an image."""
    name: str
    path: str | None = None
    """Where the image was last seen."""
    shape: tuple[int, int]
    pixel_size: tuple[float, float] | None = None
    """The height and width of an image pixel, in µm."""
    plane: tuple[int, ...] = ()
    """The index of the plane, if the image is a stack."""
    objects: str
    """What is outlined, such as "glands"; "objects" for labels that no model of ours made."""
    first_run: str = Field(pattern=r"^[0-9a-f]+$")
    """The id of the prediction that the journal starts from."""


@dataclass(frozen=True)
class Project:
    """A folder of plain files that holds the work on a study.

    Nothing is written, not even the folder, until there is something to keep.
    """

    path: Path

    @classmethod
    def at(cls, path: "str | Path | Project | None" = None) -> "Project":
        """Return the project in a folder, by default the user's own. A newer format is refused."""
        if isinstance(path, Project):
            return path
        folder = default_project() if path is None else Path(path)
        folder = folder.expanduser().absolute()
        if folder.is_file():
            raise StorageError(f"{folder} is a file, and a project is a folder.")
        if (folder / MARKER).is_file():
            read_record(Versioned, folder / MARKER, "Delete it: it holds only a version number.")
        return cls(folder)

    @property
    def models(self) -> Path:
        """The folder of its fine-tuned models."""
        return models_folder(self.path)

    def create(self) -> None:
        """Make the folder and mark it as a project, unless that is done already."""
        if not (self.path / MARKER).is_file():
            write_record(Versioned(), self.path / MARKER)

    def folder_for(self, identity: str, kind: str) -> Path:
        """Return the folder for the corrections of one kind of object in one image."""
        return self.path / "corrections" / f"{identity}-{kind}"

    def corrected(self, identity: str = "") -> list[Path]:
        """List the folder of each set of corrections, or of one image's, the latest first."""
        parent = self.path / "corrections"
        try:
            names = os.listdir(parent)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise StorageError(f"Cannot read {parent}: {error.strerror}.") from None
        prefix = f"{identity}-" if identity else ""
        saved = []
        for name in names:
            if name.startswith(prefix) and _CORRECTIONS_NAME.fullmatch(name):
                time = last_saved(parent / name)
                if time is not None:
                    saved.append((-time, parent / name))
        return [folder for _, folder in sorted(saved)]


def is_project(path: Path) -> bool:
    """Return whether a folder is a project: it has the marker file, or corrections."""
    return (path / MARKER).is_file() or bool(Project(path).corrected())


def default_project() -> Path:
    """Return the folder that the environment names, else the last chosen, else the user's own."""
    if chosen := os.environ.get(PROJECT_VARIABLE):
        return Path(chosen)
    try:
        return Path(os.fsdecode((_user_folder() / _CHOSEN_PROJECT).read_bytes()))
    except OSError:
        return _user_folder() / "project"


def remember_project(folder: Path) -> None:
    """Make a folder the default project from now on, unless the environment names one."""
    if not os.environ.get(PROJECT_VARIABLE):
        with atomic_write(_user_folder() / _CHOSEN_PROJECT) as temporary:
            temporary.write_bytes(os.fsencode(folder))


def recent_studies() -> list[Path]:
    """List the studies that were last opened in the window and still exist, the latest first."""
    if os.environ.get(PROJECT_VARIABLE):
        return []
    try:
        lines = (_user_folder() / _RECENT_STUDIES).read_bytes().splitlines()
    except OSError:
        return []
    folders = (Path(os.fsdecode(line)) for line in lines)
    return [folder for folder in folders if os.path.isfile(folder / MARKER)]  # noqa: PTH113


def remember_study(folder: Path) -> None:
    """Put a study first among `recent_studies`, unless the environment names the project."""
    if not os.environ.get(PROJECT_VARIABLE):
        folders = list(dict.fromkeys([folder, *recent_studies()]))[:_MAX_RECENT_STUDIES]
        with atomic_write(_user_folder() / _RECENT_STUDIES, durable=False) as temporary:
            temporary.write_bytes(b"\n".join(map(os.fsencode, folders)))


def _user_folder() -> Path:
    return user_data_path("napari-cmdnet", appauthor=False)


def result_path(provenance: Provenance, project: Path | None = None) -> Path:
    """Return where a project keeps the result of a run.

    The same image, model and regions give the same folder, whatever the image is called now.
    """
    folder = (project or default_project()) / "results"
    ending = f"-{provenance.digest_without('labelling')}{SUFFIX}"
    for existing in folder.glob(f"*{ending}*"):  # which also finds an unfinished run
        if not existing.name.startswith("."):
            stem, _, _ = existing.name.partition(ending)
            return folder / (stem + ending)
    stem = "".join(
        character if character.isalnum() or character in " .-" else "_"
        for character in provenance.image[:60]
    )
    return folder / (stem.lstrip(".") + ending)


def models_folder(project: Path | None = None) -> Path:
    """Return where a project, by default the user's own, keeps fine-tuned models."""
    return (project or default_project()) / "models"


def last_saved(folder: Path) -> float | None:
    """Return when a set of corrections was last written to, or None if it never was."""
    for path in (folder / JOURNAL, end_mark_path(folder / JOURNAL)):
        with suppress(OSError):
            return path.stat().st_mtime
    return None
