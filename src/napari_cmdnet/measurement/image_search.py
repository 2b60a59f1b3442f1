"""Find the image that stored labels were made from, or learn that it has changed since."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.images.image import Image, as_image
from napari_cmdnet.images.readers.opening import SUFFIXES, stem_of
from napari_cmdnet.measurement.members import Member
from napari_cmdnet.project.earlier_identities import reopen
from napari_cmdnet.project.predictions import RECORD, run_folder


class Found(NamedTuple):
    path: Path
    image: Image
    plane: tuple[int, ...]
    """Empty if the labels are of the whole image."""


class Lost(Enum):
    MISSING = auto()
    """No file is where the image was, or it cannot be read."""
    CHANGED = auto()
    """The file is there, and now has other pixels."""


def search(member: Member, folders: Sequence[Path]) -> Found | Lost:
    """Look where the image was, then in `folders`. Only a file with the same pixels counts."""
    outcome = Lost.MISSING
    for path in _candidates(member, folders):
        with suppress(CmdnetError, OSError, ValueError, IndexError):
            if found := _matching(member, path):
                return found
            if member.has_path and path == member.image and _was_made_from(member, path):
                outcome = Lost.CHANGED
    return outcome


def _candidates(member: Member, folders: Sequence[Path]) -> Iterator[Path]:
    name = member.image.name
    yield member.image
    for folder in folders:
        if (path := folder / name) != member.image:
            yield path
        if not member.has_path:  # an export is named after its image's stem
            alike = sorted(folder.glob(glob.escape(name) + ".*"))
            yield from (p for p in alike if p.suffix.lower() in SUFFIXES and stem_of(p) == name)


def _matching(member: Member, path: Path) -> Found | None:
    channel, scene = member.notes.channel, member.notes.scene
    if scene:  # its own scene first, since another may have the same pixels
        with suppress(CmdnetError):
            if found := _in_image(member, path, as_image(path, channel=channel, scene=scene)):
                return found
    image = reopen(path, member.identity, channel, member.index)
    return _in_image(member, path, image) if image else None


def _in_image(member: Member, path: Path, image: Image) -> Found | None:
    if len(member.index) == len(image.stack_shape):
        planes = [member.index]
    elif image.identity == member.identity:
        return Found(path, image, ())
    else:  # a plane of a slide has a result of its own
        planes = list(np.ndindex(image.stack_shape))
    for plane in planes:
        if image.plane(plane).identity == member.identity:
            return Found(path, image, plane)
    return None


def _was_made_from(member: Member, path: Path) -> bool:
    """Whether a file that has other pixels once had the member's.

    A batch, which alone notes the tissue, segments the file itself. A viewer's layer may never have
    had its file's pixels, so there the file must also have been written since.
    """
    if member.notes.tissue and not member.is_corrections:
        return True
    records = run_folder(member.place).glob(f"*/{RECORD}") if member.is_corrections else ()
    made = min((record.stat().st_mtime for record in records), default=member.place.stat().st_mtime)
    return path.stat().st_mtime > made
