"""Find the image that stored labels were made from, or learn that it has changed since."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import SUFFIXES, as_image, stem_of
from napari_cmdnet.measurement.members import Member
from napari_cmdnet.project.earlier_identities import open_by_identity
from napari_cmdnet.project.predictions import RECORD, run_folder


class FoundImage(NamedTuple):
    """An image that has the pixels that a member was made from."""

    path: Path
    image: Image
    plane: tuple[int, ...]
    """Empty if the labels are of the whole image."""


class LostImage(Enum):
    """Why a member's image was not found."""

    MISSING = auto()
    """No file is where the image was, or it cannot be read."""
    CHANGED = auto()
    """The file is there, and now has other pixels."""


def find_image(member: Member, folders: Sequence[Path]) -> FoundImage | LostImage:
    """Look where the image was, then in `folders`. Only a file with the same pixels counts."""
    outcome = LostImage.MISSING
    for path in _candidate_paths(member, folders):
        with suppress(CmdnetError, OSError, ValueError, IndexError):
            if found := _match_file(member, path):
                return found
            if member.has_path and path == member.image and _was_made_from(member, path):
                outcome = LostImage.CHANGED
    return outcome


def _candidate_paths(member: Member, folders: Sequence[Path]) -> Iterator[Path]:
    name = member.image.name
    yield member.image
    for folder in folders:
        if folder / name != member.image:
            yield folder / name
        if not member.has_path:  # an export is named after its image's stem
            for path in sorted(folder.glob(glob.escape(name) + ".*")):
                if path.suffix.lower() in SUFFIXES and stem_of(path) == name:
                    yield path


def _match_file(member: Member, path: Path) -> FoundImage | None:
    """Find the scene and plane of a file that have the member's pixels."""
    channel = member.notes.channel
    scene = member.notes.scene
    if scene:  # its own scene first, since another may have the same pixels
        with suppress(CmdnetError):
            if found := _match_plane(member, path, as_image(path, channel=channel, scene=scene)):
                return found
    image = open_by_identity(path, member.identity, channel, member.index)
    return _match_plane(member, path, image) if image else None


def _match_plane(member: Member, path: Path, image: Image) -> FoundImage | None:
    """Find the plane of an image that has the member's pixels, unless the whole stack has."""
    if len(member.index) == len(image.stack_shape):
        planes = [member.index]
    elif image.identity == member.identity:
        return FoundImage(path, image, ())
    else:  # a plane of a slide has a result of its own
        planes = list(np.ndindex(image.stack_shape))
    for plane in planes:
        if image.plane(plane).identity == member.identity:
            return FoundImage(path, image, plane)
    return None


def _was_made_from(member: Member, path: Path) -> bool:
    """Return whether a file that has other pixels once had the member's.

    A batch, which alone notes the tissue, segments the file itself. A viewer's layer may never have
    had its file's pixels, so there the file must also have been written since.
    """
    if member.is_of_file or (member.notes.tissue and not member.is_corrections):
        return True
    records = run_folder(member.path).glob(f"*/{RECORD}") if member.is_corrections else ()
    run_times = (record.stat().st_mtime for record in records)
    made_at = min(run_times, default=member.path.stat().st_mtime)
    return path.stat().st_mtime > made_at
