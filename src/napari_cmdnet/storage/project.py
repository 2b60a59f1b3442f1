"""The project folder: corrections, what they were made on, and fine-tuned models."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import Field, ValidationError

from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import replacing
from napari_cmdnet.models.card import Record, first_fault
from napari_cmdnet.storage.locations import default_project, models_folder

FORMAT_VERSION = 1
MARKER, SUBJECT, JOURNAL = "project.json", "image.json", "journal.bin"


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


def read_record(kind: type[Stored], path: Path) -> Stored:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}.") from None
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise StorageError(f"{path} was written by a newer napari-cmdnet. Upgrade to open it.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise StorageError(f"{path} is damaged: {first_fault(error)}.") from None


def write_record(record: Versioned, path: Path) -> None:
    with replacing(path) as temporary:
        temporary.write_text(record.model_dump_json(indent=1) + "\n", "utf-8")


def is_project(path: Path) -> bool:
    return (path / MARKER).is_file()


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
        if is_project(folder):
            read_record(Versioned, folder / MARKER)
        return cls(folder)

    @property
    def models(self) -> Path:
        return models_folder(self.path)

    def create(self) -> None:
        if not is_project(self.path):
            write_record(Versioned(), self.path / MARKER)

    def folder_for(self, identity: str, kind: str) -> Path:
        """Where the corrections of one kind of object in one image go."""
        return self.path / "corrections" / f"{identity}-{kind}"

    def corrected(self, identity: str = "*") -> list[Path]:
        """The folder of each set of corrections, or of those of one image; the latest first."""
        journals = (self.path / "corrections").glob(f"{identity}-*/{JOURNAL}")
        return [path.parent for path in sorted(journals, key=lambda p: (-p.stat().st_mtime, p))]
