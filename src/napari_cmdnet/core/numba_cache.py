"""Give numba a folder for compiled kernels where it has none, as in a read-only container."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def ensure_kernel_cache() -> None:
    """Point numba at a temporary folder if it can write to none of its usual ones.

    It tries the package's folder and the user's cache, and then fails on import.
    """
    package = Path(__file__).parent
    if os.environ.get("NUMBA_CACHE_DIR") or sys.platform == "win32":
        return
    if _is_writable(package / "__pycache__") or _is_writable(_user_cache() / "numba"):
        return
    with suppress(OSError):
        os.environ["NUMBA_CACHE_DIR"] = _private_folder()
    numba = sys.modules.get("numba")
    if numba:
        numba.config.reload_config()


def _user_cache() -> Path:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111  (a container's user may have no home)
    if sys.platform == "darwin":
        return home / "Library/Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")


def _is_writable(folder: Path) -> bool:
    """Tell whether a folder can be written to, or created if it does not exist."""
    nearest = next((path for path in (folder, *folder.parents) if os.access(path, os.F_OK)), folder)
    return os.access(nearest, os.W_OK)


def _private_folder() -> str:
    """Return a temporary folder that only this user can write to, since the cache holds code."""
    import tempfile

    folder = Path(tempfile.gettempdir(), f"napari-cmdnet-kernels-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    status = folder.lstat()
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    return str(folder) if is_private else tempfile.mkdtemp(prefix="napari-cmdnet-kernels-")
