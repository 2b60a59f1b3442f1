"""Name a batch's outputs so that no other image's or model's result, nor a user's file, is lost."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import writing
from napari_cmdnet.formats.datasets import folded
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.labels.provenance import Provenance

# Of the 255 bytes that a name may have, these leave room for every hash and ending.
_STEM_BYTES, _STEM_BYTES_BEFORE_MODEL = 200, 170
_WAIT_SECONDS = 0.2

Owners = list[Provenance | None]
"""The runs whose outputs have a name; None for a file that is no output of a batch."""


def stems_for(paths: list[Path]) -> list[tuple[str, ...]]:
    """Names for each file's outputs, best first. No two files have one in common."""
    names = [_stems(path) for path in paths]
    uses = Counter(folded(name) for options in names for name in options)
    return [tuple(name for name in options if uses[folded(name)] == 1) for options in names]


def _stems(path: Path) -> list[str]:
    stem = stem_of(path)
    kind = re.sub(r"\W", "_", path.name.removeprefix(stem))
    place = hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]
    stem = _shortened(stem, _STEM_BYTES)
    return list(dict.fromkeys([stem, f"{stem}{kind}", f"{stem}_{place}"]))  # a folder has no kind


def _shortened(stem: str, most_bytes: int) -> str:
    while len(os.fsencode(stem)) > most_bytes:
        stem = stem[:-1]
    return stem


def free_stem(stems: Sequence[str], run: Provenance, owners_of: Callable[[str], Owners]) -> str:
    """The name that this image's outputs by this model already have, or else an unused one.

    If another model's result has the image's name, the new name is that with this model's tag.
    """

    def tagged(stem: str) -> str:
        return f"{_shortened(stem, _STEM_BYTES_BEFORE_MODEL)}_{run.model_tag}"

    def is_of_image(owner: Provenance | None) -> bool:
        return owner is not None and owner.image_identity == run.image_identity

    def is_own(owner: Provenance | None) -> bool:
        return owner is not None and is_of_image(owner) and is_same_model(owner, run)

    plain = [*stems, f"{stems[-1]}_{run.image_identity[:8]}"]
    owners = {stem: owners_of(stem) for stem in [*plain, *map(tagged, plain)]}
    for stem, found in owners.items():
        if found and all(map(is_own, found)):
            return stem
    of_other_models = [
        stem for stem in plain if owners[stem] and all(map(is_of_image, owners[stem]))
    ]
    for stem in [*map(tagged, of_other_models), *owners]:
        if not owners[stem]:
            return stem
    raise StorageError("Other files in the folder have every name for this image's result.")


def is_same_model(earlier: Provenance, run: Provenance) -> bool:
    """By the weights. A result that has lost files no longer vouches for its own."""
    if earlier.model_sha256:
        return earlier.model_sha256 == run.model_sha256
    return earlier.model == run.model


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
