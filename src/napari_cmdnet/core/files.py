"""Write files so that they are either whole or as they were, and say why one cannot be used."""

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from napari_cmdnet.core.errors import CmdnetError, StorageError

# Windows cannot rename what a virus scanner, an indexer or a reader has open for a moment.
_RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0) if sys.platform == "win32" else ()
# Unless long paths are turned on there, it says of a longer one that it does not exist.
_MAX_PATH_LENGTH = 259 if sys.platform == "win32" else sys.maxsize


def is_stray(name: str) -> bool:
    """Tell whether a file name is one that a file manager leaves in folders."""
    return name.startswith("._") or name.lower() in (".ds_store", "thumbs.db", "desktop.ini")


def temporary_sibling(path: Path) -> Path:
    """Return a random hidden name in the folder of `path`, from which a rename is atomic."""
    return path.with_name(f".{secrets.token_hex(8)}.tmp")


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError` that names `path`."""
    try:
        yield
    except CmdnetError:
        raise
    except OSError as error:
        reason = error.strerror or error
        if len(str(error.filename)) > _MAX_PATH_LENGTH and isinstance(error, FileNotFoundError):
            reason = "the path is too long for Windows. Choose a folder with a shorter path"
        raise StorageError(f"Cannot write {path}: {reason}.") from error


def rename(source: Path, target: Path) -> Path:
    """Rename a file or folder, replacing any file at `target`, and return `target`."""
    for seconds in _RENAME_PAUSES:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(seconds)
    return source.replace(target)


def sync_file(descriptor: int) -> None:
    """Wait until what was written to an open file is on disk."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # network drives do not have it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Wait until the names in a folder are on disk. Syncing a file saves only its contents."""
    if sys.platform == "win32":  # it cannot open a folder
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network drives cannot sync a folder, and a drop box may be written but not opened.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):
            raise


def make_folder(folder: Path, durable: bool = True) -> None:
    """Create a folder and its parents. If `durable`, the new ones survive a power cut."""
    missing = list(takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    if durable:
        for new in missing:
            sync_folder(new.parent)


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` atomically if all goes well.

    A `durable` file also survives a power cut, at the cost of waiting for the disk.
    """
    temporary = temporary_sibling(path)
    try:
        with reporting_write_errors(path):
            make_folder(path.parent, durable)
            yield temporary
            if durable:
                with temporary.open("rb+") as file:
                    sync_file(file.fileno())
            try:
                rename(temporary, path)
            except PermissionError as error:  # as on Windows, while the file is open
                raise StorageError(
                    f"Cannot replace {path}: {error.strerror}. Close it in other programs."
                ) from error
            if durable:
                sync_folder(path.parent)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def link_tree(source: Path, target: Path) -> None:
    """Copy a folder as hard links where the disk can, leaving out hidden files.

    Its files must never be changed in place. The copy can be repeated after a failure.
    """
    target.mkdir(parents=True, exist_ok=True)
    for entry in list(os.scandir(source)):
        copy = target / entry.name
        if entry.is_dir():
            link_tree(Path(entry), copy)
        elif not entry.name.startswith("."):
            _link_or_copy(Path(entry), copy)


def _link_or_copy(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        return
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        with atomic_write(target, durable=False) as temporary:
            shutil.copyfile(source, temporary)


def is_zarr(path: Path) -> bool:
    """Tell whether a path is a Zarr store, or a group or array in one."""
    markers = ("zarr.json", ".zgroup", ".zarray")
    with suppress(OSError):
        return any((path / marker).is_file() for marker in markers)
    return False
