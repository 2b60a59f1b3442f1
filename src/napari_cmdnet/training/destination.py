"""Where a new model goes. It is checked before training, so that none is spent in vain."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import temporary_beside, writing
from napari_cmdnet.models.model import BUNDLED, SUFFIX, Model


@dataclass(frozen=True)
class Destination:
    path: Path
    overwrite: bool = False

    @classmethod
    def checked(cls, path: Path, overwrite: bool, parent: Model | None = None) -> "Destination":
        path = path.expanduser().absolute()
        with writing(path):
            if path.is_file():
                if (parent and path.samefile(parent.path)) or path.parent.samefile(BUNDLED):
                    raise InputError(
                        f"{path} is the parent or a bundled model. Give a new file's name."
                    )
                if path.stat().st_size and not overwrite:
                    raise InputError(
                        f"{path} exists. Give another name, or replace it (overwrite=True in "
                        "Python, --overwrite on the command line)."
                    )
            path.parent.mkdir(parents=True, exist_ok=True)
            (trial := temporary_beside(path)).touch()
            trial.unlink()
        # An empty file is one that the caller made to hold the name.
        return cls(path, overwrite or path.is_file())

    @classmethod
    def numbered(cls, folder: Path, stem: str) -> "Destination":
        return cls.checked(next(_free(file_in(folder.expanduser(), stem))), overwrite=False)

    @contextmanager
    def claimed(self, note: Callable[[str], object]) -> Iterator[Path]:
        """The path to save to: this one, unless another run has taken it since the check."""
        path = self.path
        with writing(path):
            while not self.overwrite:
                with suppress(FileExistsError):
                    path.touch(exist_ok=False)
                    break
                path = next(_free(path.with_stem(re.sub(r"(?<=.)-\d+$", "", path.stem))))
        if path != self.path:
            note(f"Another run took the name, so this model is {path.name}.")
        try:
            yield path
        except BaseException:
            if not self.overwrite:
                path.unlink(missing_ok=True)
            raise


def file_in(folder: Path, name: str) -> Path:
    stem = "".join(c if c.isalnum() or c in " _-" else "_" for c in name)
    return folder / f"{stem}{SUFFIX}"


def _free(path: Path) -> Iterator[Path]:
    numbered = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in count(1))
    return (path for path in numbered if not os.path.lexists(path))
