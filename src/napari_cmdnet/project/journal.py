"""An append-only file of checksummed entries. A crash can only cut the last one short.

A mark beside it says how far it had been saved, which tells a crash from an incomplete copy.
"""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import refuse_newer, replacing, writing

FORMAT_VERSION = 1
_MAGIC = b"cmdnet journal\n"
_START = _MAGIC + bytes([FORMAT_VERSION])
_HEAD = struct.Struct("<QI")  # the entry's length and checksum; the head's own checksum follows
_FRAME = _HEAD.size + 4


class Contents(NamedTuple):
    entries: list[bytes]
    end: int
    """Where the last whole entry ends, or 0 if there is no file."""
    size: int
    damaged: bool
    """Whether what follows `end` is anything but an entry that a crash cut short."""


def end_mark(path: Path) -> Path:
    return path.with_suffix(".end")


def mark_end(path: Path, end: int) -> None:
    with replacing(end_mark(path), durable=False) as temporary:
        temporary.write_text(f"{end}\n")


def read_journal(path: Path) -> Contents:
    marked, remedy = 0, f"Restore it from a backup, or delete {path.parent} to start afresh."
    with suppress(OSError, ValueError):  # first, since another process may be appending
        marked = int(end_mark(path).read_bytes())
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if marked:
            raise StorageError(f"{path} is missing. {remedy}") from None
        return Contents([], 0, 0, False)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) < len(_START) or not data.startswith(_MAGIC):
        raise StorageError(f"{path} is damaged: it does not begin as a journal does. {remedy}")
    refuse_newer(data[len(_MAGIC)], FORMAT_VERSION, path)
    entries, end, following = [], len(_START), b""
    while end + _FRAME <= len(data):
        length, checksum = _HEAD.unpack_from(data, end)
        if data[end : end + _FRAME] != _frame(length, checksum):
            following = data[end + _FRAME :]
            break
        stop = end + _FRAME + length
        entry = data[end + _FRAME : stop]
        if stop > len(data) or zlib.crc32(entry) != checksum:
            following = data[stop:]
            break
        entries.append(entry)
        end = stop
    # After a power cut, some file systems fill the part that was never written with zeros.
    return Contents(entries, end, len(data), end < marked or bool(following.strip(b"\0")))


def rivals(path: Path) -> list[Path]:
    """Copies with other edits, as a sync tool leaves when two computers have changed a file."""
    found = []
    with suppress(OSError):
        for copy in sorted(path.parent.glob(f"{path.stem}?*{path.suffix}")):
            if not path.read_bytes().startswith(copy.read_bytes()):
                found.append(copy)
    return found


def append(path: Path, end: int, entries: list[bytes]) -> int:
    """Write after the first `end` bytes, wait for the disk, and return the new end.

    It can be repeated after a failure, since whatever lies past `end` is dropped.
    """
    data = b"".join(_frame(len(entry), zlib.crc32(entry)) + entry for entry in entries)
    if end == 0:
        with replacing(path) as temporary:
            temporary.write_bytes(_START + data)
        return len(_START) + len(data)
    with writing(path), path.open("rb+") as file:
        if file.seek(0, os.SEEK_END) < end:
            raise StorageError(f"{path} was cut short by another program.")
        file.truncate(end)
        file.seek(end)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return end + len(data)


def _frame(length: int, checksum: int) -> bytes:
    head = _HEAD.pack(length, checksum)
    return head + zlib.crc32(head).to_bytes(4, "little")
