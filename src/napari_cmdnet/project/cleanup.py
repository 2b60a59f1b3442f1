"""Drop from a set of corrections what nothing refers to any more."""

import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from napari_cmdnet.project.predictions import RECORD, run_folder

_ABANDONED_SECONDS = 24 * 3600
"""Anything younger may be a run in progress, or on its way from another computer."""


def tidy(folder: Path, needed: Collection[str], superseded: Collection[str]) -> None:
    """For the holder of the folder's lock. What cannot be removed stays for the next time.

    Args:
        needed: The runs that undo and redo can reach.
        superseded: The others that the journal names. It still needs their records.
    """
    with suppress(OSError):
        for run in list(run_folder(folder).iterdir()):
            if run.name in superseded:
                for part in list(run.glob("*")):
                    if part.name != RECORD:
                        _remove(part)
            elif run.name not in needed and not (run / RECORD).exists() and _is_abandoned(run):
                _remove(run)
        for pattern in (".*.tmp", "runs/*/.*.tmp", "pixels/*/.*.tmp"):
            for leftover in filter(_is_abandoned, list(folder.glob(pattern))):
                _remove(leftover)


def _is_abandoned(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > _ABANDONED_SECONDS


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
