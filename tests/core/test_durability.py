"""A file that is said to survive a power cut has its name on disk too."""

import errno
import itertools
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from napari_cmdnet.core import files
from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import atomic_write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")


def test_the_folder_is_synced_after_the_rename_and_so_are_new_folders(tmp_path, monkeypatch):
    path, synced = tmp_path / "new" / "newer" / "file", {}
    monkeypatch.setattr(os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: path.exists()}))
    with atomic_write(path) as temporary:
        temporary.write_text("saved")
    assert synced[path.stat().st_ino] is False
    assert synced[path.parent.stat().st_ino] is True
    assert {tmp_path.stat().st_ino, (tmp_path / "new").stat().st_ino} <= synced.keys()


def test_a_drive_that_cannot_sync_folders_is_still_written(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_write(tmp_path / "file") as temporary:
        temporary.write_text("saved")
    assert (tmp_path / "file").read_text() == "saved"


@pytest.mark.parametrize(("refusals", "is_written"), [(2, True), (3, False)])
def test_a_file_that_is_open_for_a_moment_is_still_replaced(
    tmp_path, monkeypatch, refusals, is_written
):
    path = tmp_path / "chunk"
    path.write_text("old")
    replace = Path.replace
    attempts = itertools.count(1)

    def as_on_windows(source, target):
        if next(attempts) <= refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(files, "_RENAME_PAUSES", (0, 0))
    monkeypatch.setattr(Path, "replace", as_on_windows)
    with suppress(StorageError), atomic_write(path) as temporary:
        temporary.write_text("new")
    assert path.read_text() == ("new" if is_written else "old")
    assert list(tmp_path.iterdir()) == [path]


def test_a_path_that_is_too_long_for_windows_is_named_as_the_cause(tmp_path, monkeypatch):
    path = tmp_path / "gone" / "result.tif"
    with pytest.raises(StorageError, match="No such file"), files.reporting_write_errors(path):
        path.touch()
    monkeypatch.setattr(files, "_MAX_PATH_LENGTH", len(str(path)) - 1)
    with pytest.raises(StorageError, match="too long"), files.reporting_write_errors(path):
        path.touch()
