"""A project with its list of images: segment them all, keep track of their review, and measure.

    study = Study.open("slides")
    study.segment()
    study.measure().save("tables")

What needs pandas or torch is imported when it is used, so that a study opens at once.
"""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from napari_cmdnet.core.errors import CmdnetError, InputError, StorageError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count, list_briefly
from napari_cmdnet.formats.datasets import find_results
from napari_cmdnet.formats.sample_sheet import Manifest, read_manifest
from napari_cmdnet.inference.job import Settings
from napari_cmdnet.labels.provenance import Provenance, from_portable_path, to_portable_path
from napari_cmdnet.models.card import PostProcessing
from napari_cmdnet.models.model import DEFAULT_MODEL, Model, load_model
from napari_cmdnet.project.folder import Project, is_project, result_path
from napari_cmdnet.study import sources
from napari_cmdnet.study.image_list import PathLike
from napari_cmdnet.study.records import FOLDER_NAME, STUDY_RECORD, State, StudyImage, is_study
from napari_cmdnet.study.tracking import TrackedList

if TYPE_CHECKING:
    from napari_cmdnet.batch import Item, Outcome, Request
    from napari_cmdnet.measurement.cohort import Cohort
    from napari_cmdnet.measurement.specimen import Specimen
    from napari_cmdnet.measurement.tables import Tables


class Study(TrackedList):
    """A project with its list of images. Make or open one with `Study.open`.

    Every change is saved at once.

    Attributes:
        path: The study's folder, which is also its project.
        images: Its images, each with its `path`, `columns`, `state` and `status`.
        settings: Its `group_column`, `unit_column`, `pixel_size` and `model`.
        warnings: Sentences on what was left out or did not match when images were last added.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.in_use: StudyImage | None = None
        """The image that a window shows. That window alone changes its corrections."""

    @classmethod
    def open(
        cls, source: PathLike, folder: PathLike | None = None, manifest: PathLike | None = None
    ) -> "Study":
        """Open a study, or make one of a folder of images, a manifest or the results of a batch.

        Args:
            source: A study, a folder of images, a manifest, a project, or the `--out` of
                `cmdnet segment`. Subfolders of images are groups. A study notices new images and
                an edited manifest.
            folder: Where the study is kept. By default, that is the folder `cmdnet-study` beside
                the images, or a batch's or project's own folder.
            manifest: A CSV file with more columns and a pixel size for each image.
        """
        source = Path(source).expanduser().resolve()
        if source.name == STUDY_RECORD:
            source = source.parent
        if not source.exists():
            raise InputError(f"There is no folder or manifest {source}.")
        sheet = read_manifest(Path(manifest)) if manifest else None
        if sources.is_manifest(source):
            study = cls(Path(folder or source.parent / FOLDER_NAME))
            study._take_images_from(source, sheet)
        elif not source.is_dir():
            raise InputError(f"{source} is neither a folder nor a manifest, which is a CSV file.")
        elif is_study(source) or (folder is None and is_study(source / FOLDER_NAME)):
            study = cls(source if is_study(source) else source / FOLDER_NAME)
            study._look_at_sources(sheet)
        elif folder is None and find_results(source):
            study = cls(source)
            study._take_over_batch()
            study._follow_manifest(sheet, [])
        elif folder is None and (worked_on := _images_of_project(source)):
            study = cls(source)
            with suppress(InputError):  # few projects hold images themselves
                study._take_images_from(source, sheet)
            study._add(sources.Found(sources.images_at(worked_on), study.warnings))
            study._find_new_work()
            study._follow_manifest(sheet, [])
        else:
            study = cls(Path(folder or source / FOLDER_NAME))
            study._take_images_from(source, sheet)
        return study

    def __repr__(self) -> str:
        return f"<Study {self.name}: {self.describe_progress()}>"

    # Segmenting

    @property
    def results_folder(self) -> Path:
        """The folder into which its images are segmented."""
        return self.path if self.settings.has_results_at_top else self.path / "results"

    @property
    def model_reference(self) -> str:
        """The name or the path of the model that it was last segmented with, or of the default."""
        return from_portable_path(self.settings.model or DEFAULT_MODEL, self._file)

    def labelling_for(self, model: Model) -> PostProcessing:
        """Return the thresholds that it was last segmented with by a model, or the model's own."""
        is_same = to_portable_path(model.reference, self._file) == self.settings.model
        return (self.settings.labelling if is_same else None) or model.card.labelling

    def at_earlier_size(self) -> list[StudyImage]:
        """List the images that were segmented at a pixel size that the study no longer has."""
        sizes = None, self.settings.pixel_size
        return [
            one for one in self.images if not (one.pixel_size or one.status.assumed_size in sizes)
        ]

    def segment(
        self,
        model: PathLike | Model | None = None,
        images: Iterable[StudyImage] | None = None,
        *,
        labelling: PostProcessing | None = None,
        settings: Settings | None = None,
        monitor: Monitor | None = None,
    ) -> "list[Outcome]":
        """Segment the images, and return what became of each. What is already done is skipped.

        An image that gets a new result keeps its corrections, and is to be reviewed again unless
        all its objects are approved.

        Args:
            model: A bundled model's name or a model file. By default, the one that was last used.
            images: Only these, in this order.
            labelling: The thresholds and areas. By default, those that were last used.
            settings: The device, and how the network is run.
            monitor: For progress and cancelling.
        """
        from napari_cmdnet import batch

        loaded = load_model(model or self.model_reference)
        request = batch.Request(
            out=self.results_folder,
            model=loaded.reference,
            labelling=labelling or self.labelling_for(loaded),
            settings=settings or Settings(),
        )
        monitor = monitor or Monitor()
        items, request = self.plan(request, images)
        outcomes = []
        for outcome in batch.run_batch(items, request, monitor):
            self.record_outcome(outcome, Monitor(cancel=monitor.cancel))
            outcomes.append(outcome)
        return outcomes

    def plan(
        self, request: "Request", images: Iterable[StudyImage] | None = None
    ) -> "tuple[list[Item], Request]":
        """Return the items of a batch that segments into the study, and its completed request.

        Hand each of that batch's outcomes to `record_outcome`.
        """
        from napari_cmdnet import batch

        self._note_settings(load_model(request.model), request.labelling)
        request = replace(
            request,
            out=self.results_folder,
            formats=tuple(dict.fromkeys(("zarr", *request.formats))),  # only it keeps the maps
            default_pixel_size=self.settings.pixel_size,
            is_default_nominal=self.settings.is_pixel_size_nominal,
        )
        # All are planned, so that an output's name does not depend on which images are chosen.
        items = batch.plan([image.path for image in self.images], request, self.manifest())
        if images is not None:
            items = batch.select(items, [image.path for image in images])
        return items, request

    def _note_settings(self, model: Model, labelling: PostProcessing) -> None:
        with self._editing():
            self._save(
                model=to_portable_path(model.reference, self._file),
                labelling=None if labelling == model.card.labelling else labelling,
            )

    def record_outcome(self, outcome: "Outcome", monitor: Monitor | None = None) -> None:
        """Note what a batch has made of an image, and count its objects."""
        image = self.find(outcome.path)
        if image is None:  # it has been taken off the list meanwhile
            return
        self.record_results(image, outcome.outputs, monitor)
        if outcome.status == "failed":
            self._update_status(image, error=outcome.message)

    def record_results(
        self, image: StudyImage, paths: Iterable[Path], monitor: Monitor | None = None
    ) -> None:
        """Make these results an image's present ones, merge its corrections in, and count it."""
        from napari_cmdnet.study import results

        found = [result for path in paths for result in find_results(path)]
        if not found:
            return
        present = {self.path / name for name in image.status.results[: len(found)]}
        if not present.issuperset(found):
            for result in found:  # an earlier model's may be chosen again, and the newest counts
                with suppress(OSError):
                    os.utime(result)
        earlier = image.status.runs
        was_done = image.status.is_done
        self._attach(image, found)
        error = ""
        if image.status.runs != earlier and image is not self.in_use:
            error = results.adopt_results(self.project, found)
        if image.status.error:  # it is measured anew, which tells whether the fault remains
            self._update_status(image, error="", measured_at=0)
        self.refresh([image], monitor)
        if was_done and image.status.is_approved:  # the new result has added nothing to look at
            self.mark_done(image)
        if error:
            self._update_status(image, error=error)

    def result_path(self, run: Provenance) -> Path:
        """Return where to store a run that is not made by a batch, so that a batch finds it."""
        from napari_cmdnet.study import results

        image = self.find(run.notes.image_path)
        if image is None:
            return result_path(run, self.path)
        paths = [one.path for one in self.images]
        return results.choose_path(self.results_folder, paths, image.path, run, self.project)

    # Measuring

    def cohort(self, images: Iterable[StudyImage] | None = None, lumens: bool = True) -> "Cohort":
        """Return the stored labels of these images, by default of all, and of no others."""
        from napari_cmdnet.study import results

        self._find_new_work()
        chosen = self.images if images is None else list(images)
        cohort = results.cohort_of(self.project, chosen, lumens)
        if not cohort.members and not cohort.failures:
            what = chosen[0].name if len(chosen) == 1 else f"The study {self.name}"
            raise InputError(" ".join([f"{what} is not segmented yet.", *cohort.left_out]))
        if waiting := sum(image.state is State.NOT_SEGMENTED for image in chosen):
            images_text = format_count(waiting, "images")
            cohort.warnings.append(f"The tables lack {images_text} without a segmentation.")
        measured = set(cohort.image_paths)
        if gone := [one.name for one in chosen if one.path in measured and not one.path.exists()]:
            cohort.warnings.append(
                f"The tables include {format_count(len(gone), 'images')} whose file is gone: "
                f"{list_briefly(gone)}. To leave an image out, take it off the study's list."
            )
        if outdated := set(self.at_earlier_size()).intersection(chosen):
            cohort.warnings.append(
                f"The study's pixel size has changed since {format_count(len(outdated), 'images')} "
                "had been segmented. The earlier size holds until you segment the study again."
            )
        return cohort

    def manifest_for(self, cohort: "Cohort") -> Manifest:
        """Return the manifest of just the images in a cohort, so that no row is left over."""
        measured = set(cohort.image_paths)
        return self.manifest(image for image in self.images if image.path in measured)

    def specimens(self, image: StudyImage, lumens: bool = False) -> "list[Specimen]":
        """Open the present labels of each of an image's scenes and planes, with their pixels."""
        cohort = self.cohort([image], lumens)
        opened = [specimen for member in cohort.members for specimen in cohort.open(member)]
        return [specimen.with_pixel_size(image.pixel_size, "manifest") for specimen in opened]

    def measure(
        self, lumens: bool = True, quality: bool = False, monitor: Monitor | None = None
    ) -> "Tables":
        """Measure all segmented images with their corrections. The tables have their columns.

        Args:
            lumens: Measure each gland's lumens, epithelium, middle line and gap.
            quality: Add the columns `flags`, `sharpness` and `ink_mm2` to the table of images.
            monitor: For progress and cancelling.
        """
        from napari_cmdnet.measurement.pipeline import Overrides, Pipeline
        from napari_cmdnet.measurement.row_cache import RowCache
        from napari_cmdnet.measurement.tables import Tables

        cache = RowCache(self.project)
        cohort = self.cohort(lumens=lumens)
        if cohort.failures:
            raise StorageError(cohort.failures[0].reason)
        overrides = Overrides(manifest=self.manifest_for(cohort))
        pipeline = Pipeline(cohort.image_paths, overrides, check_quality=quality, cache=cache)
        groups = pipeline.measure_cohort(cohort, monitor or Monitor())
        members = (member for group in groups for member in group)
        tables = Tables.from_planes([plane for member in members for plane in member.planes])
        for sentence in cohort.sorted_warnings() + pipeline.list_warnings(tables.images):
            warnings.warn(sentence, stacklevel=2)
        return tables

    # Following the folder, manifest or batch that it was made from

    def _take_images_from(self, source: Path, sheet: Manifest | None) -> None:
        """Add the new images of a folder or a manifest, and give them their columns."""
        if source.is_dir():
            found = sources.find_in_folder(source, not (sheet or self.settings.manifest))
        else:
            found = sources.find_in_manifest(read_manifest(source))
        earlier = set(self.images)
        if not self.settings.source:
            self.settings = self.settings.changed(source=self._stored_path(source))
        self._add(found)
        new = [image for image in self.images if image not in earlier]
        self._follow_manifest(sheet or found.manifest, new)

    def _look_at_sources(self, sheet: Manifest | None) -> None:
        """Catch up with the folder or manifest that it was made from, as far as that is there."""
        source = Path(from_portable_path(self.settings.source, self._file))
        try:
            if self.settings.source and source.exists():
                self._take_images_from(source, sheet)
            else:
                self._follow_manifest(sheet, [])
        except CmdnetError as error:  # the study itself is whole, though it may be read-only
            if sheet:
                raise
            self.warnings.append(f"The study's list could not be brought up to date. {error}")

    def _follow_manifest(self, sheet: Manifest | None, new: list[StudyImage]) -> None:
        """Apply this manifest or the last one: to all if it has changed, else to the new images.

        Groups that were given in the window thus stay until the manifest is edited.
        """
        last = Path(from_portable_path(self.settings.manifest, self._file))
        sheet = sheet or (read_manifest(last) if last.is_file() else None)
        if sheet and sources.digest_of(sheet) != self.settings.manifest_digest:
            self.warnings.insert(0, f"The images have their columns from {sheet.path.name}.")
            self.apply_manifest(sheet)
        elif sheet and new:
            sources.apply_manifest(sheet, new)
            self._save()

    def _take_over_batch(self) -> None:
        """List a batch's images, and copy in the work that the user's own project has on them."""
        from napari_cmdnet.batch.outputs import recorded_runs
        from napari_cmdnet.study import results

        runs = list(recorded_runs(self.path))
        self.settings = self.settings.changed(has_results_at_top=True)
        self._add(sources.find_in_batch(runs, self.path))
        run = results.most_usual(runs)
        if model := results.find_model(run, Project.at()):
            self._note_settings(model, run.labelling)
        else:
            self.warnings.append(
                f"The results were made with the model {run.model}. Choose its file before you "
                "segment more."
            )
        own = Project.at()
        if copied := results.copy_work(own, self.project, self.identities()):
            self.warnings.append(
                f"The corrections of {format_count(copied, 'images')} were copied into the study "
                f"from {own.path}."
            )


def _images_of_project(folder: Path) -> list[Path]:
    """List the images that were worked on in a folder, if it is a project."""
    if not is_project(folder):
        return []
    from napari_cmdnet.study import results

    return results.images_worked_on(Project.at(folder))
