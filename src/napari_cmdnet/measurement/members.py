"""List the results and corrections in a folder or a project, from their records alone."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from napari_cmdnet.core.errors import CmdnetError, StorageError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.records import read_record
from napari_cmdnet.core.tiles import TILE
from napari_cmdnet.editing.lumens import holds_lumens
from napari_cmdnet.formats.datasets import OUTPUT_ENDING, find_results
from napari_cmdnet.formats.tiff import tiff_record
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.inference.segmentation import PLANE_ENDING, open_result
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.export_record import export_record
from napari_cmdnet.labels.provenance import PROVENANCE_KEY, Notes, Provenance, parse_provenance
from napari_cmdnet.measurement.specimen import image_file_name, name_with_scene
from napari_cmdnet.project.folder import IMAGE_RECORD, ImageRecord, Project
from napari_cmdnet.project.predictions import RECORD, Prediction, run_folder

_DAMAGED = "{} is damaged, or was saved by another program."
_PLANE_IN_NAME = re.compile(PLANE_ENDING.format(r"\d+"))


@dataclass(frozen=True, eq=False)
class Member:
    """One stored set of labels: a result, or the corrections of an image."""

    path: Path
    """Its own file or folder."""
    image: Path
    """Where its image was, or only the image's name."""
    identity: str
    """The digest of its image's pixels."""
    shape: Shape
    """The height and width of its image."""
    objects: str
    """The kind of object, such as "glands"."""
    runs: tuple[Provenance, ...]
    """The runs of a model that it rests on; one for a result."""
    is_corrections: bool = False
    is_edited: bool = False
    """Whether it holds a user's work."""
    index: tuple[int, ...] = ()
    """The index of its plane in a stack, where its record says so."""
    plane: str = ""
    """Differs between the planes of a stack. It is empty for labels of all of them."""
    label_set: str = ""
    """Differs between the sets of labels of one image that no model of ours made."""
    is_of_file: bool = False
    """Whether it is known to be of the file's own pixels, and not of a layer made from them."""

    @property
    def notes(self) -> Notes:
        """The notes of its first run, or empty ones."""
        return self.runs[0].notes if self.runs else Notes()

    @property
    def file_name(self) -> str:
        """The name of the image's file."""
        return image_file_name(self.image.name, str(self.image) if self.has_path else None)

    @property
    def name(self) -> str:
        """The name of the image and its scene, for messages."""
        return name_with_scene(self.file_name, self.notes.scene)

    @property
    def has_path(self) -> bool:
        """Whether `image` is a whole path, and not only a name."""
        return bool(PureWindowsPath(self.image).root)  # it takes either kind of slash

    @property
    def is_small(self) -> bool:
        """Whether several images of this size fit in memory at once."""
        return Box.from_shape(self.shape).area <= TILE**2

    def __str__(self) -> str:
        what = f"the corrections {self.path.name}" if self.is_corrections else self.path.name
        return f"{what} by {self.runs[0].model_description}" if self.runs else what


class Failure(NamedTuple):
    """A file that cannot be read or measured."""

    name: str
    reason: str
    """A sentence for the user, which may name folders."""


@dataclass
class Inventory:
    """All stored labels that were found, several of which may be of one image."""

    members: list[Member] = field(default_factory=list)
    """The best first: where two are of one image, the earlier is measured."""
    left_out: list[str] = field(default_factory=list)
    """A sentence for each result that can be read, but not measured."""
    failures: list[Failure] = field(default_factory=list)

    def add_corrections(self, project: Project, only: list[Path] | None = None) -> None:
        """Add a project's corrections, the latest edited first, or else `only` these folders."""
        for folder in project.corrected() if only is None else only:
            if holds_lumens(folder):  # they are measured as a part of their glands
                continue
            try:
                self.members.append(_read_corrections(folder))
            except CmdnetError as error:
                self.failures.append(Failure(folder.name, str(error)))

    def add_results(self, folder: Path, in_project: bool = False) -> None:
        """Add the results in a folder.

        A user's work goes first, then in a project whole slides before parts, then the newest.
        """
        for path in _results_without_record(folder):
            self.failures.append(Failure(path.name, _DAMAGED.format(path)))
        found: list[Member] = []
        last_written: dict[str, int] = {}
        for path in find_results(folder):
            try:
                member = self._read_result(path, in_project)
            except CmdnetError as error:
                self.failures.append(Failure(path.name, str(error)))
                continue
            if member:
                found.append(member)
                digest = member.runs[0].digest
                last_written[digest] = max(last_written.get(digest, 0), path.stat().st_mtime_ns)

        def rank(member: Member) -> tuple[bool, bool, int, int, str, int]:
            run = member.runs[0]
            is_part = in_project and run.regions is not None
            return (
                not member.is_edited,
                is_part,
                -last_written[run.digest],
                # One run may be stored for several copies of an image: "a" is before "a - Copy".
                len(member.image.name),
                member.image.name,
                -member.path.stat().st_mtime_ns,
            )

        self.members += sorted(_fill_in_image_paths(found), key=rank)

    def _read_result(self, path: Path, in_project: bool) -> Member | None:
        """Read a result's record. If it cannot be measured, add to `left_out` and return None."""
        if path.suffix == zarr_store.PARTIAL:
            self.left_out.append(f"{path.name} is unfinished. Segment again to resume it.")
            return None
        if path.is_dir():
            run = open_result(path).provenance
            is_edited = False
        else:
            record = tiff_record(path)
            export = export_record(record, path)
            if not export:
                raise StorageError(_DAMAGED.format(path))
            if PROVENANCE_KEY not in record:
                self.left_out.append(
                    f"{path.name} is left out: it does not say which image it is of."
                )
                return None
            run = parse_provenance(record[PROVENANCE_KEY], path)
            is_edited = bool(export["corrected"])
        if not run.image:  # an export keeps its image's name to itself
            run = run.changed(image=stem_of(path)[: -len(OUTPUT_ENDING)] or path.name)
        # A project's results hold one plane each, and their names do not say which.
        plane = run.image_identity if in_project else "".join(_PLANE_IN_NAME.findall(path.name))
        return Member(
            path=path,
            image=_image_path(run.image, run.notes.image_path),
            identity=run.image_identity,
            shape=run.image_shape,
            objects=run.objects,
            runs=(run,),
            is_edited=is_edited,
            plane=plane,
        )


def _fill_in_image_paths(members: list[Member]) -> list[Member]:
    """Give each export, which does not say where its image is, the path from another result."""
    paths = {member.identity: member.image for member in members if member.has_path}
    return [
        member
        if member.has_path
        else replace(member, image=paths.get(member.identity, member.image))
        for member in members
    ]


def _read_corrections(folder: Path) -> Member:
    """Read the records of one image's corrections, without playing their journal."""
    subject = read_record(ImageRecord, folder / IMAGE_RECORD)
    run_names = sorted(record.parent.name for record in run_folder(folder).glob(f"*/{RECORD}"))
    provenances = [
        Prediction.stored(run_folder(folder, name)).record.provenance
        for name in dict.fromkeys([subject.first_run, *run_names])
    ]
    runs = tuple(filter(None, provenances))
    noted_path = runs[0].notes.image_path if runs else None
    return Member(
        path=folder,
        image=_image_path(subject.name, subject.path or noted_path),
        identity=subject.identity,
        shape=subject.shape,
        objects=subject.objects,
        runs=runs,
        is_corrections=True,
        is_edited=True,
        index=subject.plane,
        plane=str(subject.plane),
        label_set=folder.name.partition("-")[2] if subject.objects == "objects" else "",
    )


def _results_without_record(folder: Path) -> Iterator[Path]:
    """Yield Zarr results that have lost their metadata, and are known only by their folders."""
    for path in (folder, *folder.glob("[!.]*.[zZ][aA][rR][rR]")):
        if (path / "labels/objects/0/c").is_dir():
            try:
                json.loads((path / "zarr.json").read_bytes())
            except (OSError, ValueError):
                yield path


def _image_path(name: str, path: str | None) -> Path:
    """Return the image's path or else its name. A path from Windows keeps its folders here."""
    return Path(path.replace("\\", "/") if path else image_file_name(name, None))
