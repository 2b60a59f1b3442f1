"""List what there is to measure in a project or a folder of results, and open it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.lumens import saved_lumens
from napari_cmdnet.formats import region_files
from napari_cmdnet.formats.datasets import find_results
from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
from napari_cmdnet.formats.label_images import LabelImage
from napari_cmdnet.inference.segmentation import open_result
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.measurement import selection
from napari_cmdnet.measurement.image_search import FoundImage, LostImage, find_image
from napari_cmdnet.measurement.members import Failure, Inventory, Member
from napari_cmdnet.measurement.specimen import Specimen, apply_saved_corrections
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.entered_sizes import entered_pixel_size
from napari_cmdnet.project.folder import Project, is_project


@dataclass
class Cohort:
    """The stored labels of a study, one set for each image and kind of object."""

    path: Path
    """The project, the folder of results or the one result."""
    project: Project
    """Where corrections and drawn regions are looked for."""
    images: Path | None = None
    """Where the images are now, if they have moved."""
    read_regions: bool = True
    measures_glands: bool = True
    members: list[Member] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """A sentence for each result that is not measured. Opening members may add to it."""
    warnings: list[str] = field(default_factory=list)
    """Doubts about those that are measured. Opening members may add to it."""
    failures: list[Failure] = field(default_factory=list)
    """The files that cannot be read. Measuring members may add to it."""

    @classmethod
    def at(
        cls,
        path: Path,
        project: Path | None = None,
        images: Path | None = None,
        read_regions: bool = True,
        model: str | None = None,
        lumens: bool = True,
    ) -> "Cohort":
        """List a project, a folder of results, or one result.

        Args:
            path: What to list.
            project: Where a folder of results has its corrections. By default, the user's project.
            images: The folder that has the images now, if they have moved.
            read_regions: Give each image its own regions. If False, it has none.
            model: Keep to the results of one model, by its name or the start of its SHA-256.
            lumens: Measure the columns that only glands have. If False, they are empty.
        """
        path = path.expanduser().absolute()
        for folder in (path, project, images):
            if folder and not folder.expanduser().exists():
                raise InputError(f"There is no folder or result {folder}.")
        wait_for_saves()
        in_project = is_project(path) or (not find_results(path) and (path / "results").is_dir())
        cohort = cls(
            path=path,
            project=Project.at(path if in_project else project),
            images=images.expanduser() if images else None,
            read_regions=read_regions,
            measures_glands=lumens,
        )

        inventory = Inventory()
        if in_project:
            inventory.add_corrections(cohort.project)
            inventory.add_results(path / "results", in_project=True)
        inventory.add_results(path)  # a project has some too, if it began as a batch
        members = inventory.members
        if model is not None:
            members = _filter_by_model(members, model)
        members, duplicates = selection.deduplicate(members, cohort._find_image)

        cohort.members = sorted(members, key=_sort_key)
        cohort.left_out = inventory.left_out + duplicates
        cohort.failures = inventory.failures
        cohort.warnings = selection.warn_of_several_label_sets(cohort.members)
        if not cohort.members and not cohort.failures:
            raise InputError(
                f"There is nothing to measure in {path}. Give a project with corrections, or a "
                f"folder that `cmdnet segment` has filled with TIFF or Zarr results. "
                + " ".join(cohort.left_out)
            )
        return cohort

    @property
    def image_paths(self) -> list[Path]:
        """Where each member's image was, or only its name."""
        return [member.image for member in self.members]

    def sorted_warnings(self) -> list[str]:
        """Return `left_out` and then `warnings`, each sorted, since threads add to them."""
        return sorted(self.left_out) + sorted(self.warnings)

    def open(self, member: Member) -> list[Specimen]:
        """Open a member's planes with their image, regions and corrections.

        A member whose image has changed has none, unless the user named that very result.
        """
        found = self._find_image(member)
        if found is LostImage.CHANGED and member.path != self.path:
            self.left_out.append(selection.changed_image_message(member))
            return []
        self.warnings += _warn_of_outdated_labels(member, found)
        if member.is_corrections:
            state = Corrections.open(member.path, read_only=True)
            return [self._attach_image(Specimen.from_state(state), member, found)]
        if member.path.is_dir():
            specimens = Specimen.from_result(open_result(member.path))
        else:
            specimens = _read_tiff_planes(member)
        specimens = [self._attach_image(specimen, member, found) for specimen in specimens]
        return [apply_saved_corrections(specimen, self.project) for specimen in specimens]

    def _find_image(self, member: Member) -> FoundImage | LostImage:
        folders = [folder for folder in (self.images, self.path, self.path.parent) if folder]
        return find_image(member, folders)

    def _attach_image(
        self, specimen: Specimen, member: Member, found: FoundImage | LostImage
    ) -> Specimen:
        """Add the image, if it was found, and its pixel size and regions as they are now."""
        specimen = replace(specimen, name=member.file_name, label_set=member.label_set)
        path = None
        identity = member.identity
        if isinstance(found, FoundImage):
            path = found.path
            plane = found.plane or specimen.index
            source = found.image.plane(plane or (0,) * len(found.image.stack_shape))
            specimen = replace(specimen, index=plane, source=source, path=path)
            if not member.has_path and path.is_file():
                specimen = replace(specimen, name=path.name)
            if plane:  # regions and pixel sizes are stored for the whole stack
                identity = found.image.identity
        lumens = saved_lumens(self.project.path, specimen.source or member.identity)
        specimen = replace(specimen, lumens=lumens, measures_glands=self.measures_glands)
        if self.project.path == self.path and not member.is_corrections:
            specimen = specimen.with_pixel_size(entered_pixel_size(self.project, identity), "given")
        if not self.read_regions:
            return replace(specimen, regions=())
        drawn = region_files.path_in_project(self.project.path, identity)
        regions, file = region_files.find_regions(
            path, specimen.image_shape, drawn, specimen.bounds, specimen.scene
        )
        return replace(specimen, regions=regions) if file else specimen


def _filter_by_model(members: list[Member], model: str) -> list[Member]:
    matching = [
        member
        for member in members
        if any(model == run.model or run.model_sha256.startswith(model) for run in member.runs)
    ]
    if members and not matching:
        models = sorted({run.model_description for member in members for run in member.runs})
        raise InputError(
            f"No result is by the model '{model}'. They are by: {', '.join(models) or 'no model'}."
        )
    return matching


def _warn_of_outdated_labels(member: Member, found: FoundImage | LostImage) -> list[str]:
    """Return what the image, as it is now, says against labels that are measured all the same."""
    if found is LostImage.CHANGED:
        return [f"{member.name} has changed since {member} was made. This measures what it was."]
    if not isinstance(found, FoundImage) or not member.runs:
        return []
    warnings = []
    if found.image.earlier and all(run.reading == 1 for run in member.runs):
        warnings.append(
            f"{member.name} was segmented by an earlier release, which read this kind of file "
            "wrongly. Segment it again."
        )
    if found.image.scene and not member.notes.scene:
        warnings.append(
            f"{member.name} has several scenes, and an earlier release segmented only scene "
            f"{found.image.scene}. Segment it again."
        )
    return warnings


def _sort_key(member: Member) -> tuple[str, Path, int, int, str]:
    """Order by image, then with the shorter name of a result first: plane 2 before plane 10."""
    image_name = member.image.name.casefold()
    result_name = member.path.name
    return image_name, member.image, member.notes.scene or 0, len(result_name), result_name


def _read_tiff_planes(member: Member) -> list[Specimen]:
    import tifffile

    provenance = member.runs[0]
    with tifffile.TiffFile(member.path) as tiff:
        stack_shape = tuple(tiff.series[0].shape[:-2]) if tiff.series else ()
    if member.is_edited:  # what the model noted of each object no longer holds
        provenance = provenance.changed(notes=provenance.notes.changed(values=()))
    file = LabelImage(member.path, SMALL_SLIDE_PIXELS)
    if stack_shape:
        stack = np.asarray(file.levels()[0]).reshape(*stack_shape, *provenance.image_shape)
        planes = [
            LabelPlane.from_run(provenance, [stack[index]], index=index)
            for index in np.ndindex(stack_shape)
        ]
    else:
        planes = [LabelPlane.from_run(provenance, [file.plane(None, ())])]
    return [Specimen.from_plane(plane, member.is_edited) for plane in planes]
