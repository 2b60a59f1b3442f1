"""Open what there is to measure in a project or a folder of results, a few images at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor, progress_of
from napari_cmdnet.core.tiles import over_tiles
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.formats import region_files
from napari_cmdnet.formats.datasets import results_in
from napari_cmdnet.formats.imports import import_labels
from napari_cmdnet.formats.masks import read_values
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.measurement import image_search, selection
from napari_cmdnet.measurement.image_search import Found, Lost
from napari_cmdnet.measurement.members import Inventory, Member
from napari_cmdnet.measurement.specimen import Specimen, with_corrections
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.entered_sizes import entered_pixel_size
from napari_cmdnet.project.folder import Project, is_project

_MOST_AT_ONCE = 32

T = TypeVar("T")


@dataclass
class Cohort:
    path: Path
    project: Project
    """Where corrections and drawn regions are looked for."""
    images: Path | None = None
    """Where the images are now, if they have moved."""
    read_regions: bool = True
    members: list[Member] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """A sentence for each result that is not measured. Opening members may add to it."""
    warnings: list[str] = field(default_factory=list)
    """Doubts about those that are measured. Opening members may add to it."""
    failures: list[tuple[str, str]] = field(default_factory=list)
    """The name of each file that cannot be read, and the reason."""

    @classmethod
    def at(
        cls,
        path: Path,
        project: Path | None = None,
        images: Path | None = None,
        read_regions: bool = True,
        model: str | None = None,
    ) -> "Cohort":
        """List a project, a folder of results, or one result.

        `model` keeps to the results of one model, by its name or the start of its SHA-256.
        """
        path = path.expanduser().absolute()
        for folder in (path, project, images):
            if folder and not folder.expanduser().exists():
                raise InputError(f"There is no folder or result {folder}.")
        wait_for_saves()
        in_project = is_project(path) or (not results_in(path) and (path / "results").is_dir())
        chosen = Project.at(path if in_project else project)
        cohort = cls(path, chosen, images and images.expanduser(), read_regions)
        stored = Inventory()
        if in_project:
            stored.add_corrections(chosen)
        stored.add_results(path / "results" if in_project else path, in_project)
        members = stored.members if model is None else _by_model(stored.members, model)
        members, left_out = selection.once_each(members, cohort._search)
        cohort.members = sorted(members, key=_order)
        cohort.left_out, cohort.failures = stored.left_out + left_out, stored.failures
        cohort.warnings = selection.several_label_sets(cohort.members)
        if not cohort.members and not cohort.failures:
            raise InputError(
                f"There is nothing to measure in {path}. Give a project with corrections, or a "
                f"folder that `cmdnet segment` has filled with TIFF or Zarr results. "
                + " ".join(cohort.left_out)
            )
        return cohort

    def open(self, member: Member) -> list[Specimen]:
        """Its planes with their image, regions and corrections; none if the image has changed."""
        found = self._search(member)
        if found is Lost.CHANGED and member.place != self.path:
            self.left_out.append(selection.has_changed(member))
            return []
        self.warnings += _doubts(member, found)
        if member.is_corrections:
            specimens = [Specimen.of_state(Corrections.open(member.place, read_only=True))]
        elif member.place.is_dir():
            specimens = Specimen.of_result(open_result(member.place))
        else:
            specimens = _of_tiff(member)
        specimens = [self._placed(specimen, member, found) for specimen in specimens]
        if member.is_corrections:
            return specimens
        return [with_corrections(specimen, self.project) for specimen in specimens]

    def _search(self, member: Member) -> Found | Lost:
        folders = [folder for folder in (self.images, self.path, self.path.parent) if folder]
        return image_search.search(member, folders)

    def _placed(self, specimen: Specimen, member: Member, found: Found | Lost) -> Specimen:
        """With the image, if it was found, and with its regions as they are now."""
        specimen = replace(specimen, name=member.file_name, label_set=member.label_set)
        path, identity = None, member.identity
        if isinstance(found, Found):
            path, image, plane = found.path, found.image, found.plane or specimen.plane
            source = image.plane(plane or (0,) * len(image.stack_shape))
            specimen = replace(specimen, plane=plane, source=source, path=path)
            if not member.has_path and path.is_file():
                specimen = replace(specimen, name=path.name)
            identity = image.identity if plane else identity
        if self.project.path == self.path and not member.is_corrections:
            specimen = specimen.sized(entered_pixel_size(self.project, identity), "given")
        if not self.read_regions:
            return replace(specimen, regions=())
        drawn = region_files.path_in_project(self.project.path, identity)
        regions, file = region_files.regions_of(
            path, specimen.image_shape, drawn, specimen.bounds, specimen.scene
        )
        return replace(specimen, regions=regions) if file else specimen


def _by_model(members: list[Member], model: str) -> list[Member]:
    chosen = [
        member
        for member in members
        if any(model == run.model or run.model_sha256.startswith(model) for run in member.runs)
    ]
    if members and not chosen:
        models = sorted({run.model_in_words for member in members for run in member.runs})
        raise InputError(
            f"No result is by the model '{model}'. They are by: {', '.join(models) or 'no model'}."
        )
    return chosen


def _doubts(member: Member, found: Found | Lost) -> list[str]:
    """What the image, as it is now, says against labels that are measured all the same."""
    if found is Lost.CHANGED:
        return [f"{member.name} has changed since {member} was made. This measures what it was."]
    if not isinstance(found, Found) or not member.runs:
        return []
    doubts = []
    if found.image.earlier and all(run.reading == 1 for run in member.runs):
        doubts.append(
            f"{member.name} was segmented by an earlier release, which read this kind of file "
            "wrongly. Segment it again."
        )
    if found.image.scene and not member.notes.scene:
        doubts.append(
            f"{member.name} has several scenes, and an earlier release segmented only scene "
            f"{found.image.scene}. Segment it again."
        )
    return doubts


def _order(member: Member) -> tuple[Any, ...]:
    """By name; the shorter name of a result first, so that plane 2 comes before plane 10."""
    name, place = member.image.name.casefold(), member.place.name
    return name, member.image, member.notes.scene or 0, len(place), place


def _of_tiff(member: Member) -> list[Specimen]:
    import tifffile

    path, provenance, is_edited = member.place, member.runs[0], member.is_edited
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


def in_groups(
    members: Sequence[Member], work: Callable[[Member, Monitor], T], monitor: Monitor
) -> Iterator[list[tuple[Member, T]]]:
    """Each member with its outcome, in their order, and no more at once than fits in memory."""
    done = 0
    for is_small, alike in groupby(members, lambda member: member.is_small):
        waiting, size = list(alike), _MOST_AT_ONCE if is_small else 1
        for start in range(0, len(waiting), size):
            group = waiting[start : start + size]
            yield _worked(group, work, monitor.part(done / len(members), len(group) / len(members)))
            done += len(group)


def _worked(
    group: list[Member], work: Callable[[Member, Monitor], T], monitor: Monitor
) -> list[tuple[Member, T]]:
    own = monitor if len(group) == 1 else Monitor(cancel=monitor.cancel)
    return over_tiles(lambda member: (member, work(member, own)), group, progress_of(monitor))
