"""Tie the results and corrections in a study's folder to its images, and sum up each image."""

import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_cmdnet.batch.output_names import is_same_model, unique_stems
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing.corrections import Corrections
from napari_cmdnet.editing.merge_prediction import plan_adoption
from napari_cmdnet.editing.subjects import folder_kind
from napari_cmdnet.formats.sample_sheet import Manifest
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import SCENE_ENDING
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.measurement import selection
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.image_search import find_image
from napari_cmdnet.measurement.members import Inventory, Member
from napari_cmdnet.measurement.pipeline import Overrides, Pipeline
from napari_cmdnet.models.model import SUFFIX, Model, bundled_names, load_model
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import Project, result_path
from napari_cmdnet.project.predictions import Prediction
from napari_cmdnet.study.records import StudyImage, identity_of, last_written, normal_path
from napari_cmdnet.study.stored_results import copy_into_memory


def list_stored(project: Project, results: Iterable[Path], corrections: list[Path]) -> Inventory:
    """Read the records of these results and sets of corrections. The corrections come first."""
    inventory = Inventory()
    inventory.add_corrections(project, corrections)
    for result in results:
        if result.exists():
            inventory.add_results(result, in_project=result.parent != project.path)
    return inventory


def images_worked_on(project: Project) -> list[Path]:
    """List the image files that a project has corrections or results of."""
    members = list_stored(project, [project.path / "results"], project.corrected()).members
    return sorted({member.image for member in members if member.has_path})


def rank_results(project: Project, results: Iterable[Path]) -> list[Member]:
    """Read one image's results. A user's export goes first, then whole runs, then the newest.

    Of one run, the Zarr goes before the TIFF, since only that has the maps.
    """
    members = list_stored(project, results, []).members
    written: dict[str, int] = defaultdict(int)
    for member in members:
        digest = member.runs[0].digest
        written[digest] = max(written[digest], last_written([member.path]))

    def rank(member: Member) -> tuple[bool, bool, int, bool]:
        run = member.runs[0]
        return not member.is_edited, _is_partial(run), -written[run.digest], member.path.is_file()

    return sorted(members, key=rank)


def present_runs(ranked: list[Member]) -> tuple[str, ...]:
    """Return the digest of the first run of each plane and kind of object."""
    runs = {(one.identity, one.objects): one.runs[0].digest for one in reversed(ranked)}
    return tuple(sorted(runs.values()))


def assumed_size(ranked: list[Member]) -> PixelSize | None:
    """Return the pixel size of the run that counts, if it was the study's and not the image's."""
    run = ranked[0].runs[0] if ranked else None
    is_assumed = run and run.notes.pixel_size_source in ("default", "magnification")
    return run.pixel_size if run and is_assumed else None


def most_usual(runs: list[Provenance]) -> Provenance:
    """Return a run with the model and the thresholds that most of these have."""
    counts = Counter((run.model_sha256, run.labelling) for run in runs)
    return max(runs, key=lambda run: counts[run.model_sha256, run.labelling])


def find_model(run: Provenance, project: Project) -> Model | None:
    """Return the model that made a run, if it is a bundled one or was tuned in a project."""
    references: list[str | Path] = [*bundled_names(), *project.models.glob(f"*{SUFFIX}")]
    for reference in references:
        with suppress(CmdnetError):
            model = load_model(reference)
            if model.card.name == run.model and model.sha256 == run.model_sha256:
                return model
    return None


def match_members(
    members: list[Member], images: list[StudyImage]
) -> dict[StudyImage, list[Member]]:
    """Return the members of each image. Those of other images are passed over.

    A member belongs to the image at its recorded path, else to the one with its pixels, else to the
    only one of its name, provided that nothing lies at the recorded path any more.
    """
    by_path = {image.path: image for image in images}
    by_identity = {identity: image for image in images for identity in image.status.identities}
    by_name = defaultdict(list)
    for image in images:
        by_name[image.name].append(image)
    matched = defaultdict(list)
    for member in members:
        owner = by_path.get(normal_path(member.image)) if member.has_path else None
        owner = owner or by_identity.get(member.identity)
        namesakes = by_name.get(member.image.name, [])
        if owner is None and len(namesakes) == 1 and not member.image.exists():
            owner = namesakes[0]
        if owner:
            matched[owner].append(member)
    return matched


def cohort_of(project: Project, images: list[StudyImage], lumens: bool = True) -> Cohort:
    """Return the stored labels of these images: one set for each image and kind of object."""
    wait_for_saves()
    identities = {identity for image in images for identity in image.status.identities}
    prefix = next(iter(identities)) if len(identities) == 1 else ""
    corrected = [
        folder for folder in project.corrected(prefix) if identity_of(folder) in identities
    ]
    results = (project.path / name for image in images for name in image.status.results)
    inventory = list_stored(project, results, corrected)
    members = list(_at_present_paths(_without_superseded(inventory.members, images), images))
    members, duplicates = selection.deduplicate(members, lambda member: find_image(member, ()))
    place = {image.path: index for index, image in enumerate(images)}
    members.sort(key=lambda member: (place[member.image], member.notes.scene or 0, member.index))
    return Cohort(
        path=project.path,
        project=project,
        measures_glands=lumens,
        members=members,
        left_out=inventory.left_out + duplicates,
        warnings=selection.warn_of_several_label_sets(members),
        failures=inventory.failures,
    )


def summarise(
    cohort: Cohort, manifest: Manifest, monitor: Monitor
) -> tuple[dict[str, object], bytes]:
    """Measure one image's cohort, and return fields for its status, and its thumbnail.

    If the image has several kinds of object, glands are preferred.
    """
    if cohort.failures:
        raise CmdnetError(cohort.failures[0].reason)
    if not cohort.members:
        raise CmdnetError(" ".join(cohort.left_out) or "Its result is missing. Segment it again.")
    first = min(cohort.members, key=lambda member: member.objects != "glands")
    kind = first.objects, first.label_set
    cohort.members = [one for one in cohort.members if (one.objects, one.label_set) == kind]
    pipeline = Pipeline(
        cohort.image_paths, Overrides(manifest=manifest), check_quality=True, is_whole_cohort=False
    )
    measured = [member for group in pipeline.measure_cohort(cohort, monitor) for member in group]
    rows = [plane.image for member in measured for plane in member.planes]
    if not rows:
        raise CmdnetError("Its file has changed since it was segmented. Segment it again.")
    checks = [check for member in measured for check in member.checks]
    fullest = max(range(len(rows)), key=lambda index: rows[index]["visible_count"])
    figures = {
        name: float(value)
        for name, value in rows[fullest].items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
    fields = {
        "objects": first.objects,
        "count": sum(row["visible_count"] for row in rows),
        "is_approved": all(check.review == "approved" for check in checks),
        "flags": tuple(dict.fromkeys(flag for check in checks for flag in check.flags)),
        "severity": max(check.severity for check in checks),
        "figures": figures,
    }
    return fields, checks[fullest].thumbnail


def adopt_results(project: Project, results: list[Path]) -> str:
    """Bring any corrections of their images onto new results, as one step that can be undone.

    Returns:
        Why that could not be done, or "" if all is well.
    """
    try:
        for path in filter(zarr_store.is_result, results):
            stored = ZarrResult(path)
            run = stored.provenance
            for folder in project.corrected(run.image_identity):
                if folder.name.partition("-")[2].removesuffix("-slide") == folder_kind(run.objects):
                    _adopt(Corrections.open(folder), stored)
    except CmdnetError as error:
        return f"Its corrections still rest on the earlier result. {error}"
    return ""


def choose_path(
    folder: Path, images: list[Path], image: Path, run: Provenance, project: Project
) -> Path:
    """Return the path that a batch would give a run, unless that is partial or the path is taken.

    Args:
        folder: The study's results.
        images: All its images, whose results must have different names.
        image: The one that is segmented.
        run: What the result is made from.
        project: It names any other result.
    """
    stem = unique_stems(images)[images.index(image)][0]
    scene = SCENE_ENDING.format(run.notes.scene) if run.notes.scene else ""
    path = folder / (stem + scene + zarr_store.SUFFIX)
    is_free = not path.exists()
    if zarr_store.is_result(path):
        earlier = ZarrResult(path).provenance
        is_free = earlier.image_identity == run.image_identity and is_same_model(earlier, run)
    return path if is_free and not _is_partial(run) else result_path(run, project.path)


def copy_work(source: Project, target: Project, identities: set[str]) -> int:
    """Copy the corrections, regions and pixel sizes of these images. Count the corrected images."""
    corrected = set()
    for folder in ("corrections", "regions", "pixel-sizes"):
        for path in (source.path / folder).glob("[!.]*"):
            identity = path.stem.partition("-")[0]
            copy = target.path / folder / path.name
            if identity not in identities or copy.exists():
                continue
            with reporting_write_errors(copy):
                copy.parent.mkdir(exist_ok=True)
                if path.is_dir():
                    shutil.copytree(path, copy)
                    corrected.add(identity)
                else:
                    shutil.copy2(path, copy)
    return len(corrected)


def _adopt(corrections: Corrections, stored: ZarrResult) -> None:
    """Merge a result into corrections, unless they rest on it already, and close them."""
    try:
        if corrections.is_slide:
            prediction = Prediction.of_slide(stored)
        else:
            arrays = copy_into_memory(stored)
            labels = Segmentation(stored.provenance.grid, arrays, stored.count or 0, None).labels
            prediction = Prediction.of_labels(np.asarray(labels), stored.provenance, arrays)
        if not corrections.rests_on(prediction):
            corrections.commit(plan_adoption(corrections, prediction))
        if stored.provenance.pixel_size:
            corrections.set_pixel_size(stored.provenance.pixel_size)
    finally:
        corrections.close()


def _is_partial(run: Provenance) -> bool:
    """Return whether a run was of some area that was picked for it alone, such as the view."""
    return run.regions is not None and not run.notes.regions


def _without_superseded(members: list[Member], images: list[StudyImage]) -> list[Member]:
    """Drop the results that a later run has replaced. In a study that needs no warning."""
    present = {digest for image in images for digest in image.status.runs}
    results = [member for member in members if not member.is_corrections]
    current = {member for member in results if member.runs[0].digest in present}
    covered = {(member.identity, member.objects) for member in current}
    superseded = {one for one in results if (one.identity, one.objects) in covered} - current
    return [member for member in members if member.is_edited or member not in superseded]


def _at_present_paths(members: list[Member], images: list[StudyImage]) -> Iterator[Member]:
    """Yield each member with the path that the study has for its image, which may have moved."""
    matched = match_members(members, images)
    owners = {member: image for image, own in matched.items() for member in own}
    for member in members:
        if member in owners:
            yield replace(member, image=owners[member].path, is_of_file=True)
