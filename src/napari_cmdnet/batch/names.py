"""Name a batch's outputs so that neither another image's result nor a user's file is replaced."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import writing
from napari_cmdnet.images.formats import stem_of
from napari_cmdnet.storage.folders import folded

# Of the 255 bytes that a name may have, these leave room for every hash and ending.
_STEM_BYTES = 200
_WAIT_SECONDS = 0.2


def stems_for(paths: list[Path]) -> list[tuple[str, ...]]:
    """Names for each file's outputs, best first. No two files have one in common."""
    names = [_stems(path) for path in paths]
    uses = Counter(folded(name) for options in names for name in options)
    return [tuple(name for name in options if uses[folded(name)] == 1) for options in names]


def _stems(path: Path) -> list[str]:
    stem = stem_of(path)
    kind = re.sub(r"\W", "_", path.name.removeprefix(stem))
    place = hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    while len(os.fsencode(stem)) > _STEM_BYTES:
        stem = stem[:-1]
    return [stem, f"{stem}{kind}", f"{stem}_{place}"]


def free_stem(stems: list[str], identity: str, owners: Callable[[str], set[str | None]]) -> str:
    """The name under which this image's outputs already are, or else the first that is unused.

    `owners` gives the identities of the images whose results have a name; None for another file.
    """
    found = {stem: owners(stem) for stem in stems}
    for wanted in ({identity}, set()):
        for stem in stems:
            if found[stem] == wanted:
                return stem
    stem = f"{stems[-1]}_{identity[:8]}"
    if owners(stem) - {identity}:
        raise StorageError("Other files in the folder have every name for this image's result.")
    return stem


@contextmanager
def claiming(out: Path, image: Path, check: Callable[[], None]) -> Iterator[None]:
    """Wait until no other run writes to `out` for an image of this stem. `check` may raise."""
    name = hashlib.sha256(os.fsencode(folded(_stems(image)[0]))).hexdigest()[:16]
    lock = FileLock(file := out / f".{name}.lock")
    while not lock.is_locked:
        check()
        with writing(out), suppress(Timeout):
            lock.acquire(_WAIT_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):  # on Windows, releasing the lock removes it
            file.unlink()
        lock.release()
