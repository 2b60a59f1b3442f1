"""Where a new model goes. It is checked before training, so that none is spent in vain."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import reporting_write_errors, temporary_sibling
from napari_cmdnet.models.model import BUNDLED, SUFFIX, Model

_TRAILING_NUMBER = re.compile(r"(?<=.)-\d+$")


@dataclass(frozen=True)
class Destination:
    """The file that a new model will be saved to."""

    path: Path
    overwrite: bool = False

    @classmethod
    def from_file(cls, path: Path, overwrite: bool, parent: Model | None = None) -> "Destination":
        """Make a path's folder, and check that the path can and may be written.

        The parent and the bundled models are never replaced, and other files only if `overwrite`.
        """
        path = path.expanduser().absolute()
        with reporting_write_errors(path):
            if path.is_file():
                _check_replaceable(path, overwrite, parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            probe = temporary_sibling(path)
            probe.touch()
            probe.unlink()
        # An empty file is one that the caller made to hold the name.
        return cls(path, overwrite=overwrite or path.is_file())

    @classmethod
    def from_folder(cls, folder: Path, stem: str) -> "Destination":
        """Choose the first of STEM-1, STEM-2 and so on that is free in a folder."""
        path = _first_free(model_file_in(folder.expanduser(), stem))
        return cls.from_file(path, overwrite=False)

    @contextmanager
    def claim(self, note: Callable[[str], object]) -> Iterator[Path]:
        """Reserve the path and yield it, and release it again if saving fails.

        If another run has taken it since the check, yield a numbered one, and tell `note` so.
        """
        path = self.path
        with reporting_write_errors(path):
            while not self.overwrite:
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)
                    break
                path = _first_free(path.with_stem(_TRAILING_NUMBER.sub("", path.stem)))
        if path != self.path:
            note(f"Another run took the name, so this model is {path.name}.")
        try:
            yield path
        except BaseException:
            if not self.overwrite:
                path.unlink(missing_ok=True)
            raise


def model_file_in(folder: Path, name: str) -> Path:
    """Return the path for a model of this name, with "_" for any unsafe character."""
    stem = "".join(char if char.isalnum() or char in " _-" else "_" for char in name)
    return folder / f"{stem}{SUFFIX}"


def _check_replaceable(path: Path, overwrite: bool, parent: Model | None) -> None:
    is_parent = parent is not None and path.samefile(parent.path)
    if is_parent or path.parent.samefile(BUNDLED):
        raise InputError(f"{path} is the parent or a bundled model. Give a new file's name.")
    if path.stat().st_size and not overwrite:
        raise InputError(
            f"{path} exists. Give another name, or replace it (overwrite=True in "
            "Python, --overwrite on the command line)."
        )


def _first_free(path: Path) -> Path:
    """Return the path with the first of -1, -2 and so on after its stem that is not taken."""
    numbered = (path.with_name(f"{path.stem}-{n}{path.suffix}") for n in itertools.count(1))
    return next(candidate for candidate in numbered if not os.path.lexists(candidate))
