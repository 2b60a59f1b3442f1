"""Name a batch's outputs so that no other image's or model's result, nor a user's file, is lost.

An output's name is a *stem*, which all formats of one result share, and its format's ending.
"""

import hashlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.formats.datasets import fold_name
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.labels.provenance import Provenance

# Of the 255 bytes that a name may have, these leave room for every hash and ending. Windows allows
# about as many for the whole path, with the folders above a result and the files inside it.
_STEM_BYTES = 100 if sys.platform == "win32" else 200
_STEM_BYTES_BEFORE_MODEL = _STEM_BYTES - 30
_WAIT_SECONDS = 0.2

Owners = list[Provenance | None]
"""The runs whose outputs have one stem; None for a file that is no output of a batch."""


def unique_stems(paths: list[Path]) -> list[tuple[str, ...]]:
    """Return possible stems for each file's outputs, best first. No two files share one."""
    candidates = [_candidate_stems(path) for path in paths]
    uses = Counter(fold_name(stem) for stems in candidates for stem in stems)
    return [tuple(stem for stem in stems if uses[fold_name(stem)] == 1) for stems in candidates]


def _candidate_stems(path: Path) -> list[str]:
    """Return the file's own stem, that with its extension, and that with a hash of its path."""
    stem = stem_of(path)
    extension = re.sub(r"\W", "_", path.name.removeprefix(stem))
    path_hash = hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    stem = _truncate(stem, _STEM_BYTES)
    stems = [stem, f"{stem}{extension}", f"{stem}_{path_hash}"]
    return list(dict.fromkeys(stems))  # a folder has no extension


def _truncate(stem: str, max_bytes: int) -> str:
    while len(os.fsencode(stem)) > max_bytes:
        stem = stem[:-1]
    return stem


def choose_stem(stems: Sequence[str], run: Provenance, owners_of: Callable[[str], Owners]) -> str:
    """Return the stem that this image's outputs by this model already have, or an unused one.

    If another model's result has the image's name, the new name is that with this model's tag.

    Args:
        stems: The image's possible stems, best first.
        run: What the outputs are to be made from.
        owners_of: Says what the existing files with a stem were made from.
    """

    def with_model_tag(stem: str) -> str:
        return f"{_truncate(stem, _STEM_BYTES_BEFORE_MODEL)}_{run.model_tag}"

    def is_of_image(owner: Provenance | None) -> bool:
        return owner is not None and owner.image_identity == run.image_identity

    def is_of_image_and_model(owner: Provenance | None) -> bool:
        return owner is not None and is_of_image(owner) and is_same_model(owner, run)

    plain_stems = [*stems, f"{stems[-1]}_{run.image_identity[:8]}"]
    all_stems = [*plain_stems, *map(with_model_tag, plain_stems)]
    owners = {stem: owners_of(stem) for stem in all_stems}
    for stem in all_stems:
        if owners[stem] and all(map(is_of_image_and_model, owners[stem])):
            return stem
    taken_by_other_models = [
        stem for stem in plain_stems if owners[stem] and all(map(is_of_image, owners[stem]))
    ]
    for stem in [*map(with_model_tag, taken_by_other_models), *all_stems]:
        if not owners[stem]:
            return stem
    raise StorageError("Other files in the folder have every name for this image's result.")


def is_same_model(earlier: Provenance, run: Provenance) -> bool:
    """Return whether two runs used the same weights.

    A result that has lost files no longer states its weights, so then the model's name decides.
    """
    if earlier.model_sha256:
        return earlier.model_sha256 == run.model_sha256
    return earlier.model == run.model


@contextmanager
def claiming(out: Path, image: Path, check: Callable[[], None]) -> Iterator[None]:
    """Lock the folder `out` against other runs that write for an image of the same stem.

    `check` is called while waiting for the lock, and may raise to stop.
    """
    stem = fold_name(_candidate_stems(image)[0])
    stem_hash = hashlib.sha256(os.fsencode(stem)).hexdigest()[:16]
    lock_path = out / f".{stem_hash}.lock"
    lock = FileLock(lock_path)
    while not lock.is_locked:
        check()
        with reporting_write_errors(out), suppress(Timeout):
            lock.acquire(_WAIT_SECONDS)
    try:
        yield
    finally:
        with suppress(OSError):  # on Windows, releasing the lock removes it
            lock_path.unlink()
        lock.release()
