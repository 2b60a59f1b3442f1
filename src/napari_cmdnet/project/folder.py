"""The project folder: where it is, and its corrections, results and fine-tuned models."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from platformdirs import user_data_path
from pydantic import Field, ValidationError

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import refuse_newer, replacing
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import SUFFIX
from napari_cmdnet.models.card import Record, first_fault
from napari_cmdnet.project.journal import end_mark

PROJECT_VARIABLE = "CMDNET_PROJECT"
_CHOICE = "chosen-project.txt"

FORMAT_VERSION = 1
MARKER, SUBJECT, JOURNAL = "project.json", "image.json", "journal.bin"
_OWN_NAME = re.compile(r"[0-9a-z]+-[0-9a-z]+(-slide)?")
"""Not "NAME (conflicted copy)", "NAME 2" or "NAME-LAPTOP", which would count an image twice."""


def default_project() -> Path:
    """The folder that the environment names, else the one last chosen, else the user's own."""
    if chosen := os.environ.get(PROJECT_VARIABLE):
        return Path(chosen)
    try:
        return Path(os.fsdecode((_home() / _CHOICE).read_bytes()))
    except OSError:
        return _home() / "project"


def remember_project(folder: Path) -> None:
    if not os.environ.get(PROJECT_VARIABLE):
        with replacing(_home() / _CHOICE) as temporary:
            temporary.write_bytes(os.fsencode(folder))


def _home() -> Path:
    return user_data_path("napari-cmdnet", False)


def result_path(provenance: Provenance, project: Path | None = None) -> Path:
    """The same image, model and regions give the same folder, whatever the image is called now."""
    folder = (project or default_project()) / "results"
    ending = f"-{provenance.digest_without('labelling')}{SUFFIX}"
    for earlier in folder.glob(f"*{ending}*"):
        if not earlier.name.startswith("."):
            return folder / (earlier.name.partition(ending)[0] + ending)
    readable = "".join(c if c.isalnum() or c in " .-" else "_" for c in provenance.image[:60])
    return folder / (readable.lstrip(".") + ending)


def models_folder(project: Path | None = None) -> Path:
    """Where fine-tuned models are kept."""
    return (project or default_project()) / "models"


class Versioned(Record):
    format_version: int = FORMAT_VERSION


Stored = TypeVar("Stored", bound=Versioned)


class Subject(Versioned):
    """The image that a set of corrections belongs to."""

    identity: str = Field(pattern=r"^[0-9a-z]+$")
    """`ImageSource.identity`, or a digest of labels that came without an image."""
    name: str
    path: str | None = None
    """Where the image was last seen."""
    shape: tuple[int, int]
    pixel_size: tuple[float, float] | None = None
    plane: tuple[int, ...] = ()
    objects: str
    """What is outlined, such as "glands"; "objects" for labels that no model of ours made."""
    first_run: str = Field(pattern=r"^[0-9a-f]+$")


def read_record(
    kind: type[Stored], path: Path, remedy: str = "Restore it from a backup."
) -> Stored:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}. {remedy}") from None
    known = kind.model_fields["format_version"].default
    refuse_newer(isinstance(fields, dict) and fields.get("format_version"), known, path)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise StorageError(f"{path} is damaged: {first_fault(error)}. {remedy}") from None


def write_record(record: Versioned, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(record.model_dump_json(indent=1) + "\n", "utf-8")


def is_project(path: Path) -> bool:
    return (path / MARKER).is_file() or bool(Project(path).corrected())


def last_saved(folder: Path) -> float | None:
    """When a set of corrections was last written to, or None if it never was."""
    for path in (folder / JOURNAL, end_mark(folder / JOURNAL)):
        with suppress(OSError):
            return path.stat().st_mtime
    return None


@dataclass(frozen=True)
class Project:
    """Nothing is written, not even the folder, until there is something to keep."""

    path: Path

    @classmethod
    def at(cls, path: "str | Path | Project | None" = None) -> "Project":
        """The project in a folder, by default the user's own. A newer format is refused."""
        if isinstance(path, Project):
            return path
        folder = (default_project() if path is None else Path(path)).expanduser().absolute()
        if folder.is_file():
            raise StorageError(f"{folder} is a file, and a project is a folder.")
        if (folder / MARKER).is_file():
            read_record(Versioned, folder / MARKER, "Delete it: it holds only a version number.")
        return cls(folder)

    @property
    def models(self) -> Path:
        return models_folder(self.path)

    def create(self) -> None:
        if not (self.path / MARKER).is_file():
            write_record(Versioned(), self.path / MARKER)

    def folder_for(self, identity: str, kind: str) -> Path:
        """Where the corrections of one kind of object in one image go."""
        return self.path / "corrections" / f"{identity}-{kind}"

    def corrected(self, identity: str = "") -> list[Path]:
        """The folder of each set of corrections, or of those of one image; the latest first."""
        parent = self.path / "corrections"
        try:
            names = os.listdir(parent)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise StorageError(f"Cannot read {parent}: {error.strerror}.") from None
        start = f"{identity}-" if identity else ""
        own = (parent / n for n in names if n.startswith(start) and _OWN_NAME.fullmatch(n))
        saved = [(-time, folder) for folder in own if (time := last_saved(folder)) is not None]
        return [folder for _, folder in sorted(saved)]
