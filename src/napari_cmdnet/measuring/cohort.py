"""Find what there is to measure in a project or a folder of results. Each is opened in its turn."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_cmdnet.analysis.tiles import TILE
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.saver import wait_for_saves
from napari_cmdnet.errors import CmdnetError, InputError, StorageError
from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.images.image import Image, as_image
from napari_cmdnet.imports import import_labels
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.measuring.corrected import with_corrections
from napari_cmdnet.measuring.specimen import Specimen
from napari_cmdnet.storage import region_files, zarr_result
from napari_cmdnet.storage.folders import results_in
from napari_cmdnet.storage.label_images import read_values
from napari_cmdnet.storage.label_set import export_record
from napari_cmdnet.storage.label_tiff import tiff_record
from napari_cmdnet.storage.project import SUBJECT, Project, Subject, is_project, read_record
from napari_cmdnet.storage.provenance import KEY, Provenance, parse_provenance

_DAMAGED = "{} is damaged, or was saved by another program."


class Member(NamedTuple):
    image: Path
    """Where the image was, or only its name."""
    identity: str
    objects: str
    place: Path
    open: Callable[[], list[Specimen]]
    is_small: bool = False
    """Whether several such fit in memory at once."""


@dataclass
class Cohort:
    path: Path
    project: Project
    """Where corrections and drawn regions are looked for."""
    images: Path | None = None
    """Where the images are now, if they have moved."""
    read_regions: bool = True
    members: list[Member] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @classmethod
    def at(
        cls,
        path: Path,
        project: Path | None = None,
        images: Path | None = None,
        read_regions: bool = True,
    ) -> "Cohort":
        """A project, a folder of results, or one result."""
        path = path.expanduser().absolute()
        for folder in (path, project, images):
            if folder and not folder.expanduser().exists():
                raise InputError(f"There is no folder or result {folder}.")
        wait_for_saves()
        in_project = is_project(path) or (not results_in(path) and (path / "results").is_dir())
        chosen = Project.at(path if in_project else project)
        cohort = cls(path, chosen, images and images.expanduser(), read_regions)
        if in_project:
            cohort._keep([*cohort._corrected(), *cohort._results(path / "results")], by_name=False)
        else:
            cohort._keep(list(cohort._results(path)), by_name=True)
        if not cohort.members and not cohort.failures:
            raise InputError(
                f"There is nothing to measure in {path}. Give a project with corrections, or a "
                f"folder that `cmdnet segment` has filled with TIFF or Zarr results. "
                + " ".join(cohort.warnings)
            )
        return cohort

    def _keep(self, members: list[Member], by_name: bool) -> None:
        """Only the first for each image, so that none is counted twice."""
        kept: dict[tuple[str, ...], Member] = {}
        for member in members:
            key = member.identity, member.objects, member.image.name * by_name
            first = kept.setdefault(key, member)
            if first is not member and by_name:
                self.warnings.append(
                    f"{member.image.name} has several results. {first.place.name} is measured, "
                    f"and not {member.place.name}."
                )
        self.members = sorted(kept.values(), key=_order)

    def _corrected(self) -> Iterator[Member]:
        for folder in self.project.corrected():
            try:
                subject = read_record(Subject, folder / SUBJECT)
            except CmdnetError as error:
                self.failures.append(str(error))
                continue
            opener = partial(self._open_corrected, folder)
            image = _path_of(subject.name, subject.path)
            yield Member(
                image, subject.identity, subject.objects, folder, opener, _is_small(subject.shape)
            )

    def _results(self, folder: Path) -> Iterator[Member]:
        """The latest first but, in a project, whole slides before parts of them."""
        found = []
        self.failures += map(_DAMAGED.format, _without_record(folder))
        for path in results_in(folder):
            try:
                if provenance := self._provenance(path):
                    is_part = folder != self.path and provenance.regions is not None
                    found.append((is_part, -path.stat().st_mtime_ns, path, provenance))
            except CmdnetError as error:
                self.failures.append(str(error))
        runs: dict[tuple[str, str], Path] = {}
        for *_, path, run in sorted(found):
            if runs.setdefault((run.digest, run.image), path) == path:  # not its other format
                image = _path_of(run.image, run.notes.image_path)
                opener = partial(self._open_result, path, run)
                yield Member(
                    image, run.image_identity, run.objects, path, opener, _is_small(run.image_shape)
                )

    def _provenance(self, path: Path) -> Provenance | None:
        if path.suffix == zarr_result.PARTIAL:
            self.warnings.append(f"{path.name} is unfinished. Segment again to resume it.")
        elif path.is_dir():
            return open_result(path).provenance
        elif not export_record(record := tiff_record(path), path):
            raise StorageError(_DAMAGED.format(path))
        elif KEY in record:
            return parse_provenance(record[KEY], path)
        else:
            self.warnings.append(f"{path.name} is left out: it does not say which image it is of.")
        return None

    def _open_corrected(self, folder: Path) -> list[Specimen]:
        specimen = Specimen.of_state(Corrections.open(folder, read_only=True))
        return self._on_image([specimen])

    def _open_result(self, path: Path, provenance: Provenance) -> list[Specimen]:
        specimens = (
            Specimen.of_result(open_result(path)) if path.is_dir() else _of_tiff(path, provenance)
        )
        return [with_corrections(one, self.project) for one in self._on_image(specimens)]

    def _on_image(self, specimens: list[Specimen]) -> list[Specimen]:
        """With the image, if it can be found, and with its regions as they are now."""
        first = specimens[0]
        path, image, plane = self._image(first, is_stack=len(specimens) > 1)
        if plane != first.plane:
            specimens = [first := replace(first, plane=plane)]
        identity = image.identity if image and first.plane else first.identity
        drawn = region_files.path_in_project(self.project.path, identity)
        placed = []
        for specimen in specimens:
            source = image.plane(specimen.plane or (0,) * len(image.stack_shape)) if image else None
            regions: region_files.Regions = ()
            if self.read_regions:
                regions, file = region_files.regions_of(path, specimen.image_shape, drawn)
                regions = regions if file else specimen.regions
            placed.append(
                replace(specimen, source=source, path=path or first.path, regions=regions)
            )
        return placed

    def _image(
        self, specimen: Specimen, is_stack: bool
    ) -> tuple[Path | None, Image | None, tuple[int, ...]]:
        """A file of the right name counts only if it has the same pixels, or a plane of them."""
        folders = filter(None, (self.images, self.path, self.path.parent))
        for path in filter(None, (specimen.path, *(folder / specimen.name for folder in folders))):
            with suppress(CmdnetError, OSError, ValueError, IndexError):
                image = as_image(path, channel=specimen.notes.channel)
                if not is_stack and len(specimen.plane) == len(image.stack_shape):
                    if image.plane(specimen.plane).identity == specimen.identity:
                        return path, image, specimen.plane
                elif image.identity == specimen.identity:
                    return path, image, specimen.plane
                elif not is_stack:  # a plane of a slide has a result of its own
                    for plane in np.ndindex(image.stack_shape):
                        if image.plane(plane).identity == specimen.identity:
                            return path, image, plane
        return None, None, specimen.plane


def _without_record(folder: Path) -> Iterator[Path]:
    """Results that can only be known by their folders, since they have lost their metadata."""
    for path in (folder, *folder.glob("[!.]*.[zZ][aA][rR][rR]")):
        if (path / "labels/objects/0/c").is_dir():
            try:
                json.loads((path / "zarr.json").read_bytes())
            except (OSError, ValueError):
                yield path


def _order(member: Member) -> tuple[Any, ...]:
    """By name; the shorter name of a result first, so that plane 2 comes before plane 10."""
    place = member.place.name
    return member.image.name.casefold(), member.image, len(place), place


def _is_small(shape: Shape) -> bool:
    return Box.of(shape).area <= TILE**2


def _path_of(name: str, path: str | None) -> Path:
    """A path from Windows keeps its folders here."""
    return Path((path or name).replace("\\", "/"))


def _of_tiff(path: Path, provenance: Provenance) -> list[Specimen]:
    import tifffile

    is_edited = bool(export_record(tiff_record(path), path).get("corrected"))
    with tifffile.TiffFile(path) as tiff:
        stack_shape = tuple(tiff.series[0].shape[:-2]) if tiff.series else ()
    if is_edited:
        provenance = provenance.changed(notes=provenance.notes.changed(values=()))
    planes = read_values(path) if stack_shape else import_labels(path).labels
    planes = planes.reshape(*stack_shape, *provenance.image_shape) if stack_shape else planes
    return [
        Specimen.of_run(provenance, [planes[i] if i else planes], plane=i, is_edited=is_edited)
        for i in np.ndindex(stack_shape)
    ]
