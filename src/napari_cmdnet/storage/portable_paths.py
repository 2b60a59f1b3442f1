"""An image's path as a result stores it: enough to find the image, and no more.

Results are shared, and the folders above them name users, disks and studies.
"""

import os
from contextlib import suppress
from pathlib import Path, PureWindowsPath

_HOME = "~/"


def portable(image: str, result: Path) -> str:
    """From the result's folder or, if that names fewer folders, from the user's home.

    If neither leads to the image, only its name is kept.
    """
    if not Path(image).is_absolute():  # only a name, or from another system
        return PureWindowsPath(image).name
    ways = []
    with suppress(ValueError):  # on another drive
        ways.append("./" + Path(os.path.relpath(image, result.parent.resolve())).as_posix())
    with suppress(ValueError, RuntimeError):  # not under a home folder
        ways.append(_HOME + Path(image).relative_to(Path.home()).as_posix())
    return min(ways, key=lambda way: way.count("/") - way.count("../"), default=Path(image).name)


def located(stored: str, result: Path) -> str:
    """Where that leads now. Earlier versions stored absolute paths, which stay as they are."""
    if stored.startswith("./"):
        return os.path.normpath(result.parent.resolve() / stored)
    with suppress(RuntimeError):
        return str(Path(stored).expanduser()) if stored.startswith(_HOME) else stored
    return stored
