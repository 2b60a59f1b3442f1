"""Find work that releases up to 0.2.0 stored under an identity that its image no longer has.

They only sampled a large image, so two slides could share an identity, and they read some
scanners' files otherwise. An image goes on using that identity if such work is truly its own.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.core.records import read_record
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import open_slide, stem_of
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import ZarrResult, is_result
from napari_cmdnet.project.folder import IMAGE_RECORD, ImageRecord, Project


class _StoredWork(NamedTuple):
    """What a stored result or set of corrections says of its image."""

    identity: str
    shape: Shape
    name: str
    path: str | None

    @classmethod
    def from_provenance(cls, run: Provenance) -> "_StoredWork":
        return cls(run.image_identity, run.image_shape, run.image, run.notes.image_path)


def with_recorded_identity(image: Image, path: Path | None, runs: Iterable[Provenance]) -> Image:
    """Return the image at `path`, under its earlier identity if one of these runs is of it."""
    return _choose_identity(image, path, map(_StoredWork.from_provenance, runs))


def with_project_identity(image: Image, path: Path | None, project: Path | None = None) -> Image:
    """Return the image at `path`, under its earlier identity if the project holds work on it."""
    return _choose_identity(image, path, _work_in_project(image, project))


def open_by_identity(
    path: Path, identity: str, channel: int | None = None, plane: tuple[int, ...] = ()
) -> Image | None:
    """Open whichever scene at `path` has an identity, or return None if none has it any more.

    Args:
        path: The image's file.
        identity: That of the whole image or of one plane, present or earlier.
        channel: The channel that was segmented, if it is known.
        plane: The index of that plane, if it is known. It saves trying them all.
    """
    for image in _candidate_images(path, channel):
        variants = [image]
        if _had_other_identity(image):
            variants.insert(0, replace(image, keeps_earlier_identity=True))  # the quicker digest
        for variant in variants:
            if _has_plane(image, plane):
                if variant.plane(plane).identity == identity:
                    return variant
            elif identity in _identities(variant):
                return variant
    return None


def identities_at(path: Path) -> set[str]:
    """Return the present identities of all scenes, channels and planes of a file."""
    return {identity for image in _candidate_images(path, None) for identity in _identities(image)}


def _choose_identity(image: Image, path: Path | None, stored: Iterable[_StoredWork]) -> Image:
    """Return the image under its earlier identity if any of this work is its own, or as it is."""
    if not _had_other_identity(image):
        return image
    same_shape = [work for work in stored if work.shape == image.shape]
    if not same_shape:
        return image
    earlier = replace(image, keeps_earlier_identity=True)
    identities = set(_identities(earlier))
    for work in same_shape:
        if work.identity in identities and _is_own_work(work, image, path):
            return earlier
    return image


def _is_own_work(work: _StoredWork, image: Image, path: Path | None) -> bool:
    """Return whether work under the image's earlier identity was not done on a look-alike."""
    recorded = Path(work.path) if work.path else None
    if recorded and recorded.exists():
        if path and path.exists() and recorded.samefile(path):
            return True
        with suppress(CmdnetError):
            others = _candidate_images(recorded, image.channel)
            return any(other.identity == image.identity for other in others)
    if work.name and stem_of(Path(work.name)) == stem_of(path or Path(image.name)):
        return True
    return next(image.planes()).was_told_apart


def _work_in_project(image: Image, folder: Path | None) -> Iterator[_StoredWork]:
    """Yield the project's corrections, results and regions.

    Damaged records are passed over: whatever opens them will report them.
    """
    with suppress(CmdnetError):
        project = Project.at(folder)
        for corrections in project.corrected():
            with suppress(CmdnetError):
                subject = read_record(ImageRecord, corrections / IMAGE_RECORD)
                yield _StoredWork(subject.identity, subject.shape, subject.name, subject.path)
        for result in filter(is_result, project.path.glob("results/*")):
            with suppress(CmdnetError):
                yield _StoredWork.from_provenance(ZarrResult(result).provenance)
        for regions in project.path.glob("regions/*.geojson"):  # named by the identity alone
            yield _StoredWork(regions.stem, image.shape, name="", path=None)


def _candidate_images(path: Path, channel: int | None) -> Iterator[Image]:
    """Yield each scene and channel at `path` that work may have been done on."""
    slide = open_slide(path)
    for number in slide.numbers:
        image = replace(slide.open(number), channel=channel)
        if channel is not None or image.is_one_picture:
            yield image
            continue
        for each_channel in range(image.channel_count):
            yield replace(image, channel=each_channel)
        if image.channel_count == 3:  # which a user may also take as red, green and blue
            yield replace(image, channel_names=())
    if slide.canvas:
        yield replace(slide.canvas.open(), name=slide.name, channel=channel)


def _has_plane(image: Image, plane: tuple[int, ...]) -> bool:
    if len(plane) != len(image.stack_shape):
        return False
    return all(index < side for index, side in zip(plane, image.stack_shape, strict=True))


def _had_other_identity(image: Image) -> bool:
    first_plane = (0,) * len(image.stack_shape)
    return replace(image, channel=0).plane(first_plane).had_other_identity


def _identities(image: Image) -> Iterator[str]:
    """Yield the identity of each plane and, for a stack, that of the whole."""
    for plane in image.planes():
        yield plane.identity
    if image.stack_shape:
        yield image.identity
