"""Measure the images of a cohort, a few at a time. `measure` and `write_tables` both do it here."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from napari_cmdnet.core.errors import Cancelled, CmdnetError, InputError, StorageError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.core.tiles import map_tiles
from napari_cmdnet.formats.exports import export_labels, for_writing
from napari_cmdnet.formats.geojson import geojson_record
from napari_cmdnet.formats.region_files import Regions
from napari_cmdnet.formats.registry import GEOJSON
from napari_cmdnet.formats.sample_sheet import Manifest
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import SCENE_ENDING, stem_of
from napari_cmdnet.inference.nuclei import NucleiOptions
from napari_cmdnet.labels.export_record import LabelExport
from napari_cmdnet.measurement.class_prediction import Classifiers
from napari_cmdnet.measurement.classifier import PredictedClasses
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.lumens import UNREADABLE
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.members import Failure, Member
from napari_cmdnet.measurement.nuclei import Nuclei
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.plane_rows import PlaneRows
from napari_cmdnet.measurement.quality import QualityResult, assess_quality
from napari_cmdnet.measurement.row_cache import MeasuredPlane, RowCache
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.zones import MIN_SEGMENTED_SHARE, require_regions

_MAX_GROUP_SIZE = 32
_SHARE_WITHOUT_NETWORKS = 0.05


@dataclass(frozen=True)
class Overrides:
    """What the user says of the images, in place of what their results state."""

    pixel_size: PixelSize | None = None
    manifest: Manifest | None = None
    """More columns for each image, and pixel sizes that win over `pixel_size`."""
    regions: Regions | None = None
    """None keeps each image's own."""
    region_file: Path | None = None
    """A GeoJSON file whose regions go before `regions`. It is read for each image's size."""


@dataclass(frozen=True)
class MeasuredMember:
    """The rows and the quality checks of one member of a cohort, one of each for a plane."""

    member: Member
    planes: list[PlaneRows]
    """Empty if its image has changed, so that it is left out."""
    checks: list[QualityResult]
    """Empty if quality is not checked."""


class Pipeline:
    """The steps from specimens to rows, with the warnings that they give rise to."""

    def __init__(
        self,
        images: Sequence[Path],
        overrides: Overrides,
        *,
        check_quality: bool = False,
        paths: bool = False,
        is_whole_cohort: bool = True,
        nuclei: NucleiOptions | None = None,
        outlines: Path | None = None,
        classifiers: Classifiers | None = None,
        fragments: bool = False,
        cache: RowCache | None = None,
    ) -> None:
        """Match the manifest's rows to the images.

        Args:
            images: The paths, or only the names, of all images that will be measured.
            overrides: What the user says of them.
            check_quality: Look for blur, ink and low confidence, and make thumbnails.
            paths: Put each image's whole path into the tables, and not only its name.
            is_whole_cohort: False for one result in memory, where neither the manifest's other
                rows nor a partly segmented image deserve a warning.
            nuclei: How to find the nuclei inside the objects, if they are wanted.
            outlines: A folder for a GeoJSON file of each plane, with its measurements and nuclei.
            classifiers: They predict a class for each object that was not given one.
            fragments: Give each separate piece of tissue a row among the regions.
            cache: Rows that need not be measured again. It is not used with `outlines`, which need
                the pixels, nor with `classifiers`, which depend on the other images.
        """
        self._overrides = overrides
        self._check_quality = check_quality
        self._paths = paths
        self._is_whole_cohort = is_whole_cohort
        self._nuclei = nuclei
        self._outlines = outlines
        self._classifiers = classifiers
        self._fragments = fragments
        self._cache = None if outlines or classifiers else cache
        self._nuclei_warnings: set[str] = set()
        manifest = overrides.manifest
        self._manifest_rows = (
            dict(zip(images, manifest.rows_for(images), strict=True)) if manifest else {}
        )
        self._manifest_warnings = manifest.mismatches(images, is_whole_cohort) if manifest else []
        self._pixel_size_warnings: set[str] = set()

    def measure_cohort(
        self, cohort: Cohort, monitor: Monitor, keep_going: bool = False
    ) -> Iterator[list[MeasuredMember]]:
        """Measure the members in their order, and yield them in groups that fit in memory.

        Args:
            cohort: What to measure.
            monitor: For progress and cancelling.
            keep_going: Add a member that cannot be read to `cohort.failures`, in place of raising.

        Raises:
            InputError: After the last group, if not one plane could be measured.
        """
        total = len(cohort.members)
        done = 0
        has_rows = False
        for group in _split_into_groups(cohort.members):
            group_monitor = monitor.part(done / total, len(group) / total)
            # Members that are measured side by side report no progress of their own.
            member_monitor = group_monitor if len(group) == 1 else Monitor(cancel=monitor.cancel)
            work = partial(self._measure_member, cohort, member_monitor, keep_going)
            outcomes = map_tiles(work, group, group_monitor.update)
            cohort.failures += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
            measured = [outcome for outcome in outcomes if isinstance(outcome, MeasuredMember)]
            has_rows |= any(outcome.planes for outcome in measured)
            done += len(group)
            yield measured
        if not has_rows:
            reason = cohort.failures[0].reason if cohort.failures else min(cohort.left_out)
            raise InputError(f"Nothing could be measured. {reason}")

    def measure_image(
        self, specimens: list[Specimen], image: Path, monitor: Monitor, member: Member | None = None
    ) -> tuple[list[PlaneRows], list[QualityResult]]:
        """Return the rows of each plane of one image, and their quality checks if asked for.

        Only the planes of a `member` are stored, and so only they can come from the cache.
        """
        planes: list[PlaneRows] = []
        checks: list[QualityResult] = []
        for specimen in specimens:
            specimen = self._apply_overrides(specimen, image)
            self._check_pixel_size(specimen)
            plane = self._reuse_or_measure(replace(specimen, columns={}), member, monitor)
            planes.append(plane.rows.with_columns(specimen.columns))
            checks += plane.checks
            self._nuclei_warnings.update(plane.warnings)
        return planes, checks

    def list_warnings(self, images: pd.DataFrame) -> list[str]:
        """Return the doubts about what was measured, given the finished table of images."""
        warnings = [*self._manifest_warnings, *sorted(self._pixel_size_warnings)]
        warnings += sorted(self._nuclei_warnings)
        if self._classifiers:
            warnings += self._classifiers.list_warnings(set(images["objects"]))
        if self._fragments and (unknown := int(images["fragment_count"].isna().sum())):
            warnings.append(
                f"No fragments were looked for in {format_count(unknown, 'images')}, because "
                "without the image it is not known where the tissue is."
            )
        if self._is_whole_cohort:
            warnings += [
                f"Only {share:.0%} of {name} was segmented, so its figures are for that part."
                for name, share in zip(images["image"], images["segmented_share"], strict=True)
                if share < MIN_SEGMENTED_SHARE
            ]
        return warnings + _warn_of_mixed_models(images)

    def _measure_member(
        self, cohort: Cohort, monitor: Monitor, keep_going: bool, member: Member
    ) -> MeasuredMember | Failure:
        try:
            planes, checks = self.measure_image(cohort.open(member), member.image, monitor, member)
        except (CmdnetError, MemoryError) as error:
            if isinstance(error, Cancelled) or not keep_going:
                raise
            return Failure(member.name, f"{member.name}: {str(error) or 'Out of memory.'}")
        return MeasuredMember(member, planes, checks)

    def _reuse_or_measure(
        self, specimen: Specimen, member: Member | None, monitor: Monitor
    ) -> MeasuredPlane:
        if not (self._cache and member):
            return self._measure_plane(specimen, monitor)
        options = self._check_quality, self._paths, self._nuclei and self._nuclei.model.sha256
        entry = self._cache.entry_for(member, specimen, options)
        plane = entry.read()
        if plane is None:
            plane = self._measure_plane(specimen, monitor)
            if plane.rows.image["lumen_source"] != UNREADABLE:  # the disk may be back next time
                entry.write(plane)
        return plane

    def _measure_plane(self, specimen: Specimen, monitor: Monitor) -> MeasuredPlane:
        # The network takes nearly all of the time, if it runs.
        networks = bool(self._nuclei) + bool(self._classifiers)
        share = _SHARE_WITHOUT_NETWORKS if networks else 1
        network_share = (1 - share) / max(networks, 1)
        measured = Measurement.from_specimen(specimen, monitor.part(0, share))
        rows = ObjectRows(measured)
        predicted = None
        if self._classifiers:
            predicted = self._classifiers.predict(
                measured, rows, monitor.part(share, network_share)
            )
        warnings: list[str] = []
        if self._nuclei:
            part = monitor.part(1 - network_share, network_share)
            nuclei, warnings = self._find_nuclei(measured, self._nuclei, part)
            rows.add_nuclei(nuclei)
        if self._outlines:
            _write_outlines(rows, predicted, self._outlines, Monitor(cancel=monitor.cancel))
        check = assess_quality(measured, rows, monitor) if self._check_quality else None
        quality_columns = check.columns() if check else None
        plane = PlaneRows.from_measurement(measured, rows, quality_columns, self._paths, predicted)
        return MeasuredPlane(plane, [check] if check else [], warnings)

    def _find_nuclei(
        self, measured: Measurement, options: NucleiOptions, monitor: Monitor
    ) -> tuple[Nuclei | None, list[str]]:
        """Return a plane's nuclei, and any warnings. In a cohort, an image may have none."""
        try:
            nuclei = Nuclei.find(measured, options, monitor)
        except InputError as error:
            if not self._is_whole_cohort:
                raise
            return None, [f"{error} Its columns of nuclei are empty."]
        return nuclei, [nuclei.finder.caveat] if nuclei.finder.caveat else []

    def _apply_overrides(self, specimen: Specimen, image: Path) -> Specimen:
        overrides = self._overrides
        specimen = replace(specimen, finds_fragments=self._fragments)
        regions = overrides.regions
        if overrides.region_file:
            in_file = require_regions(overrides.region_file, specimen.image_shape, specimen.bounds)
            regions = in_file + (regions or ())
        if regions is not None:
            specimen = replace(specimen, regions=regions)
        specimen = specimen.with_pixel_size(overrides.pixel_size, "given")
        if row := self._manifest_rows.get(image):
            specimen = replace(specimen, columns=row.columns)
            return specimen.with_pixel_size(row.pixel_size, "manifest")
        if overrides.manifest:
            return replace(specimen, columns=dict.fromkeys(overrides.manifest.columns, ""))
        return specimen

    def _check_pixel_size(self, specimen: Specimen) -> None:
        """Note a warning if the specimen was segmented at another pixel size than it has now."""
        segmented_at = specimen.runs[0].pixel_size if specimen.runs else None
        measured_at = specimen.pixel_size
        if segmented_at and measured_at and not np.allclose(segmented_at, measured_at, rtol=0.02):
            self._pixel_size_warnings.add(
                f"{specimen.name} is measured at {_format_pixel_size(measured_at)} µm per pixel, "
                f"but was segmented at {_format_pixel_size(segmented_at)}. "
                "If that was wrong, segment it again."
            )


def _write_outlines(
    rows: ObjectRows, predicted: PredictedClasses | None, folder: Path, monitor: Monitor
) -> None:
    """Export a plane for QuPath, under a name that no other plane of the cohort has."""
    specimen = rows.specimen
    stem = stem_of(Path(specimen.name.replace("/", "_")))
    if specimen.scene:
        stem += SCENE_ENDING.format(specimen.scene)
    plane = (specimen.image_identity, specimen.index, specimen.objects, specimen.label_set)
    digest = hashlib.sha256(repr(plane).encode()).hexdigest()[:8]
    path = folder / f"{stem}_{digest}{GEOJSON.ending}"
    if path.exists() and not geojson_record(path):
        raise StorageError(f"{path} is not an export of ours, so it stays. Choose another folder.")
    labels = LabelExport(
        planes=[for_writing(specimen)],
        measurements=rows.values_by_label(),
        predicted=predicted.by_label(rows.columns["label"]) if predicted else {},
        nuclei=[rows.nuclei.tracer()] if rows.nuclei else (),
    )
    export_labels(labels, path, monitor=monitor)


def _split_into_groups(members: Sequence[Member]) -> Iterator[list[Member]]:
    """Group neighbouring small images. Each large one is a group of its own."""
    for is_small, neighbours in groupby(members, lambda member: member.is_small):
        waiting = list(neighbours)
        size = _MAX_GROUP_SIZE if is_small else 1
        for start in range(0, len(waiting), size):
            yield waiting[start : start + size]


def _warn_of_mixed_models(images: pd.DataFrame) -> list[str]:
    """Return a warning for each kind of object that more than one model has found."""
    warnings = []
    for objects, rows in images.groupby("objects"):
        uses = Counter(zip(rows["model"], rows["model_sha256"], strict=True))
        if len(uses) > 1:
            models = (
                f"{model or 'none'} ({digest[:8] or 'no file'}) in {format_count(count, 'images')}"
                for (model, digest), count in uses.most_common(5)
            )
            warnings.append(
                f"The {objects} were found by {len(uses)} different models, so their figures "
                f"may not compare: {', '.join(models)}. See the column model_sha256."
            )
    return warnings


def _format_pixel_size(size: PixelSize) -> str:
    """Return "width × height", or one number for square pixels."""
    return " × ".join(dict.fromkeys(f"{side:g}" for side in size[::-1]))
