"""Write a report's files, without losing anything that the user has put or changed among them."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from pydantic import Field

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import atomic_write, rename, reporting_write_errors
from napari_cmdnet.core.records import Record, read_record, write_record

REPORT_FOLDER = "report"
"""Where a study keeps its report."""
PAGE = "report.html"
METHODS = "methods.md"
TABLES = ("groups.csv", "comparisons.csv", "units.csv")

_RECORD = ".cmdnet-report.json"
_PLOT = re.compile(r"plots/\w+\.(svg|png)")


class _Written(Record):
    """What the last report in a folder consisted of."""

    format_version: int = 1
    digests: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file as it was written, by its path from the folder."""


def is_report(folder: Path) -> bool:
    """Return whether a report has been written into a folder, whose plots are not images."""
    return (folder / _RECORD).is_file()


def check_folder(folder: Path, names: Iterable[str] = (*TABLES, METHODS, PAGE)) -> None:
    """Refuse a folder in which one of these names is taken by a file that no report wrote."""
    if folder.exists() and not folder.is_dir():
        raise StorageError(f"{folder} is a file. Give a folder for the report.")
    digests = _read_digests(folder)
    for name in names:
        if name not in digests and (folder / name).exists():
            raise StorageError(
                f"{folder / name} is not from a report of ours, so it stays. Choose another folder."
            )


def write_files(folder: Path, files: Mapping[str, bytes]) -> list[str]:
    """Replace the report in a folder. A file that the user has edited is kept under a new name.

    Returns:
        A sentence for each file that was kept.
    """
    check_folder(folder, files)
    digests = _read_digests(folder)
    stale_plots = [name for name in digests if name not in files and _PLOT.fullmatch(name)]
    sentences = []
    try:
        for name in (*stale_plots, *files):
            path = folder / name
            with reporting_write_errors(path):
                if path.exists() and _digest(path.read_bytes()) != digests[name]:
                    kept = rename(path, _name_for_edited(path))
                    sentences.append(f"You had changed {path.name}, so it is kept as {kept.name}.")
                if name in files:
                    with atomic_write(path, durable=False) as temporary:
                        temporary.write_bytes(files[name])
                    digests[name] = _digest(files[name])
                else:  # it would pass for a part of this report
                    path.unlink(missing_ok=True)
                    del digests[name]
    finally:  # also if a file is open in a spreadsheet, so that the others are known next time
        if digests:
            write_record(_Written(digests=digests), folder / _RECORD)
    return sentences


def _read_digests(folder: Path) -> dict[str, str]:
    with suppress(StorageError):
        return dict(read_record(_Written, folder / _RECORD).digests)
    return {}


def _name_for_edited(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-edited-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
