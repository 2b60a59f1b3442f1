"""List the results and corrections in a folder or a project, from their records alone."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

from napari_cmdnet.core.errors import CmdnetError, StorageError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.tiles import TILE
from napari_cmdnet.formats.datasets import OUTPUT_ENDING, results_in
from napari_cmdnet.formats.tiff import tiff_record
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.inference.segmentation import PLANE_ENDING, open_result
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.label_set import export_record
from napari_cmdnet.labels.provenance import KEY, Notes, Provenance, parse_provenance
from napari_cmdnet.measurement.specimen import name_of, with_scene
from napari_cmdnet.project.folder import SUBJECT, Project, Subject, read_record
from napari_cmdnet.project.predictions import RECORD, Prediction, run_folder

_DAMAGED = "{} is damaged, or was saved by another program."
_PLANE = re.compile(PLANE_ENDING.format(r"\d+"))


@dataclass(frozen=True, eq=False)
class Member:
    """One stored set of labels: a result, or the corrections of an image."""

    place: Path
    """Its file or folder."""
    image: Path
    """Where its image was, or only the image's name."""
    identity: str
    shape: Shape
    objects: str
    runs: tuple[Provenance, ...]
    """The runs of a model that it rests on; one for a result."""
    is_corrections: bool = False
    is_edited: bool = False
    """Whether it holds a user's work."""
    index: tuple[int, ...] = ()
    """Of its plane in a stack, where its record says so."""
    plane: str = ""
    """Differs between the planes of a stack. It is empty for labels of all of them."""
    label_set: str = ""
    """Differs between the sets of labels of one image that no model of ours made."""

    @property
    def notes(self) -> Notes:
        return self.runs[0].notes if self.runs else Notes()

    @property
    def file_name(self) -> str:
        """Of the image."""
        return name_of(self.image.name, str(self.image) if self.has_path else None)

    @property
    def name(self) -> str:
        """Of the image and its scene, for messages."""
        return with_scene(self.file_name, self.notes.scene)

    @property
    def has_path(self) -> bool:
        return bool(PureWindowsPath(self.image).root)  # it takes either kind of slash

    @property
    def is_small(self) -> bool:
        """Whether several such fit in memory at once."""
        return Box.of(self.shape).area <= TILE**2

    def __str__(self) -> str:
        what = f"the corrections {self.place.name}" if self.is_corrections else self.place.name
        return f"{what} by {self.runs[0].model_in_words}" if self.runs else what


@dataclass
class Inventory:
    """What was found, the members best first."""

    members: list[Member] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    failures: list[tuple[str, str]] = field(default_factory=list)
    """The name of each file that cannot be read, and the reason."""

    def add_corrections(self, project: Project) -> None:
        """The latest edited first."""
        for folder in project.corrected():
            try:
                self.members.append(_of_corrections(folder))
            except CmdnetError as error:
                self.failures.append((folder.name, str(error)))

    def add_results(self, folder: Path, in_project: bool = False) -> None:
        """A user's work first, then in a project whole slides before parts, then the newest."""
        self.failures += [(path.name, _DAMAGED.format(path)) for path in _without_record(folder)]
        found: list[Member] = []
        written: dict[str, int] = {}
        for path in results_in(folder):
            try:
                member = self._of_result(path, in_project)
            except CmdnetError as error:
                self.failures.append((path.name, str(error)))
                continue
            if member:
                found.append(member)
                digest = member.runs[0].digest
                written[digest] = max(written.get(digest, 0), path.stat().st_mtime_ns)

        def rank(member: Member) -> tuple[bool, bool, int, int, str, int]:
            run, name = member.runs[0], member.image.name
            is_part = in_project and run.regions is not None
            # One run may be stored for several copies of an image, and "a" is before "a - Copy".
            of_run = len(name), name, -member.place.stat().st_mtime_ns
            return not member.is_edited, is_part, -written[run.digest], *of_run

        self.members += sorted(_with_paths(found), key=rank)

    def _of_result(self, path: Path, in_project: bool) -> Member | None:
        if path.suffix == zarr_store.PARTIAL:
            self.left_out.append(f"{path.name} is unfinished. Segment again to resume it.")
            return None
        if path.is_dir():
            run, is_edited = open_result(path).provenance, False
        else:
            record = tiff_record(path)
            if not (export := export_record(record, path)):
                raise StorageError(_DAMAGED.format(path))
            if KEY not in record:
                self.left_out.append(
                    f"{path.name} is left out: it does not say which image it is of."
                )
                return None
            run, is_edited = parse_provenance(record[KEY], path), export["corrected"]
        if not run.image:  # an export keeps its image's name to itself
            run = run.changed(image=stem_of(path)[: -len(OUTPUT_ENDING)] or path.name)
        # A project's results hold one plane each, and their names do not say which.
        plane = run.image_identity if in_project else "".join(_PLANE.findall(path.name))
        image = _path_of(run.image, run.notes.image_path)
        return Member(
            path,
            image,
            run.image_identity,
            run.image_shape,
            run.objects,
            (run,),
            is_edited=is_edited,
            plane=plane,
        )


def _with_paths(members: list[Member]) -> list[Member]:
    """An export does not say where its image is, but another result of the same pixels may."""
    paths = {member.identity: member.image for member in members if member.has_path}
    return [
        member
        if member.has_path
        else replace(member, image=paths.get(member.identity, member.image))
        for member in members
    ]


def _of_corrections(folder: Path) -> Member:
    subject = read_record(Subject, folder / SUBJECT)
    others = sorted(record.parent.name for record in run_folder(folder).glob(f"*/{RECORD}"))
    runs = [
        Prediction.stored(run_folder(folder, name)).record.provenance
        for name in dict.fromkeys([subject.first_run, *others])
    ]
    known = tuple(filter(None, runs))
    return Member(
        folder,
        _path_of(subject.name, subject.path or (known[0].notes.image_path if known else None)),
        subject.identity,
        subject.shape,
        subject.objects,
        known,
        is_corrections=True,
        is_edited=True,
        index=subject.plane,
        plane=str(subject.plane),
        label_set=folder.name.partition("-")[2] if subject.objects == "objects" else "",
    )


def _without_record(folder: Path) -> Iterator[Path]:
    """Results that can only be known by their folders, since they have lost their metadata."""
    for path in (folder, *folder.glob("[!.]*.[zZ][aA][rR][rR]")):
        if (path / "labels/objects/0/c").is_dir():
            try:
                json.loads((path / "zarr.json").read_bytes())
            except (OSError, ValueError):
                yield path


def _path_of(name: str, path: str | None) -> Path:
    """A path from Windows keeps its folders here."""
    return Path(path.replace("\\", "/") if path else name_of(name, None))
