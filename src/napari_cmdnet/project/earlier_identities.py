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
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.readers.opening import open_slide, stem_of
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import ZarrResult, is_result
from napari_cmdnet.project.folder import SUBJECT, Project, Subject, read_record


class _Work(NamedTuple):
    """What a stored result or set of corrections says of its image."""

    identity: str
    shape: Shape
    name: str
    path: str | None

    @classmethod
    def of(cls, run: Provenance) -> "_Work":
        return cls(run.image_identity, run.image_shape, run.image, run.notes.image_path)


def as_recorded(image: Image, path: Path | None, runs: Iterable[Provenance]) -> Image:
    """The image at `path`, under its earlier identity if one of these runs was made from it."""
    return _adopting(image, path, map(_Work.of, runs))


def as_in_project(image: Image, path: Path | None, project: Path | None = None) -> Image:
    """The image at `path`, under its earlier identity if the project holds work on it."""
    return _adopting(image, path, _work_in(image, project))


def reopen(
    path: Path, identity: str, channel: int | None = None, plane: tuple[int, ...] = ()
) -> Image | None:
    """Open whichever scene at `path` has an identity. None if its pixels are now others.

    The identity may be that of the whole image or of one plane, which need not be given.
    """
    for image in _images_at(path, channel):
        variants = [image]
        if _had_other_identity(image):
            variants.insert(0, replace(image, keeps_earlier_identity=True))  # the quicker digest
        for variant in variants:
            if len(plane) == len(image.stack_shape) and _has_plane(image, plane):
                if variant.plane(plane).identity == identity:
                    return variant
            elif identity in _identities(variant):
                return variant
    return None


def _has_plane(image: Image, plane: tuple[int, ...]) -> bool:
    return all(index < side for index, side in zip(plane, image.stack_shape, strict=True))


def _images_at(path: Path, channel: int | None) -> Iterator[Image]:
    """Each image at `path` that work may have been done on."""
    slide = open_slide(path)
    for number in slide.numbers:
        image = replace(slide.open(number), channel=channel)
        if channel is not None or image.is_one_picture:
            yield image
            continue
        yield from (replace(image, channel=one) for one in range(image.channel_count))
        if image.channel_count == 3:  # which a user may also take as red, green and blue
            yield replace(image, channel_names=())
    if slide.canvas:
        yield replace(slide.canvas.open(), name=slide.name, channel=channel)


def _had_other_identity(image: Image) -> bool:
    return replace(image, channel=0).plane((0,) * len(image.stack_shape)).had_other_identity


def _identities(image: Image) -> Iterator[str]:
    yield from (plane.identity for plane in image.planes())
    if image.stack_shape:
        yield image.identity


def _adopting(image: Image, path: Path | None, stored: Iterable[_Work]) -> Image:
    if not _had_other_identity(image):
        return image
    alike = [work for work in stored if work.shape == image.shape]
    if not alike:
        return image
    earlier = replace(image, keeps_earlier_identity=True)
    identities = set(_identities(earlier))
    is_own = any(work.identity in identities and _is_own(work, image, path) for work in alike)
    return earlier if is_own else image


def _is_own(work: _Work, image: Image, path: Path | None) -> bool:
    """Whether work under the image's earlier identity was not done on a look-alike."""
    recorded = Path(work.path) if work.path else None
    if recorded and recorded.exists():
        if path and path.exists() and recorded.samefile(path):
            return True
        with suppress(CmdnetError):
            others = _images_at(recorded, image.channel)
            return any(other.identity == image.identity for other in others)
    has_same_name = work.name and stem_of(Path(work.name)) == stem_of(path or Path(image.name))
    return bool(has_same_name) or next(image.planes()).was_told_apart


def _work_in(image: Image, folder: Path | None) -> Iterator[_Work]:
    """Damaged records are passed over: whatever opens them will report them."""
    with suppress(CmdnetError):
        project = Project.at(folder)
        for corrections in project.corrected():
            with suppress(CmdnetError):
                subject = read_record(Subject, corrections / SUBJECT)
                yield _Work(subject.identity, subject.shape, subject.name, subject.path)
        for result in filter(is_result, project.path.glob("results/*")):
            with suppress(CmdnetError):
                yield _Work.of(ZarrResult(result).provenance)
        for regions in project.path.glob("regions/*.geojson"):
            yield _Work(regions.stem, image.shape, "", None)
