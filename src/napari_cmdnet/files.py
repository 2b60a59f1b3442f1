"""Write files so that they are either whole or as they were, and say why one cannot be used."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from napari_cmdnet.errors import CmdnetError, StorageError


def is_stray(name: str) -> bool:
    """Whether a file manager put it there."""
    return name.startswith("._") or name.lower() in (".ds_store", "thumbs.db", "desktop.ini")


def refuse_newer(version: object, known: int, path: Path) -> None:
    if isinstance(version, int) and version > known:
        raise StorageError(f"{path} was written by a newer napari-cmdnet. Upgrade to open it.")


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}.tmp")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure of the disk with the path that was being written."""
    try:
        yield
    except CmdnetError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` if all goes well.

    A `durable` file also survives a power cut, at the cost of waiting for the disk.
    """
    temporary = temporary_beside(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            if durable:
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
            try:
                temporary.replace(path)
            except PermissionError as error:  # as on Windows, while the file is open
                raise StorageError(
                    f"Cannot replace {path}: {error.strerror}. Close it in other programs."
                ) from error
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def link_tree(source: Path, target: Path) -> None:
    """Copy files that are never changed in place, as hard links where the disk can.

    It can be repeated after a failure.
    """
    target.mkdir(parents=True, exist_ok=True)
    for entry in list(os.scandir(source)):
        copy = target / entry.name
        if entry.is_dir():
            link_tree(Path(entry), copy)
        elif not (entry.name.startswith(".") or (copy.exists() and copy.samefile(entry))):
            copy.unlink(missing_ok=True)
            try:
                os.link(entry, copy)
            except OSError:
                with replacing(copy, durable=False) as temporary:
                    shutil.copyfile(entry, temporary)
