"""Write files so that they are either whole or as they were."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from napari_cmdnet.errors import CmdnetError, StorageError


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
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            if durable:
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())
            temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
