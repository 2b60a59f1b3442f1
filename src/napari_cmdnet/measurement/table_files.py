"""Write the tables and the quality page of a cohort, a few images at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.formats.csv import table_writer
from napari_cmdnet.formats.sample_sheet import Manifest
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.nuclei import NucleiOptions
from napari_cmdnet.measurement import quality_page
from napari_cmdnet.measurement.class_prediction import Classifiers
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.pipeline import MeasuredMember, Overrides, Pipeline
from napari_cmdnet.measurement.plane_rows import PlaneRows
from napari_cmdnet.measurement.quality import QualityResult
from napari_cmdnet.measurement.row_cache import RowCache
from napari_cmdnet.measurement.tables import (
    IMAGES_CSV,
    NUCLEI_CSV,
    REGIONS_CSV,
    Tables,
    check_replaceable,
    nuclei_table,
    objects_path,
    objects_table,
    remove_stale,
)

OUTLINES_FOLDER = "outlines"


@dataclass(frozen=True)
class WrittenTables:
    """What `write_tables` wrote, and what went wrong. `str` gives a one-line summary."""

    files: list[Path]
    """The tables, then the folder of outlines and the quality page if there are any."""
    tables: Tables
    """Without the rows of objects, which are only on disk."""
    warnings: list[str]
    failures: list[str]
    """Why each image that could not be measured failed."""
    left_out_count: int = 0
    """How many results are not measured. The first `warnings` name them."""

    def __str__(self) -> str:
        images = self.tables.images
        parts = [f"{len(images):,} measured", f"{len(self.failures):,} failed"]
        if self.left_out_count:
            parts.append(f"{self.left_out_count:,} left out")
        if "flags" in images:
            parts.append(f"{(images['flags'] != '').sum():,} flagged")
        totals = images.groupby("objects")["count"].sum().items()
        counts = " and ".join(format_count(count, str(objects)) for objects, count in totals)
        names = ", ".join(path.name for path in self.files)
        return f"{', '.join(parts)}; {counts} counted -> {names}"


def write_tables(
    cohort: Cohort,
    out: Path,
    manifest: Manifest | None = None,
    pixel_size: PixelSize | None = None,
    quality: bool = True,
    monitor: Monitor | None = None,
    tell: Callable[[str], object] = lambda line: None,
    paths: bool = False,
    nuclei: NucleiOptions | None = None,
    geojson: bool = False,
    classifier: Path | None = None,
    fragments: bool = False,
    device: str = "auto",
    reuse: bool = False,
) -> WrittenTables:
    """Measure a cohort and write its tables. An image that cannot be read fails alone.

    Args:
        cohort: What to measure.
        out: The folder for the files.
        manifest: More columns and a pixel size for each image.
        pixel_size: Micrometres per pixel (y, x), in place of what the results state.
        quality: Check each image, and write the quality page.
        monitor: For progress and cancelling.
        tell: Gets a line of text for each image that is done.
        paths: Put each image's whole path into the tables, and not only its name.
        nuclei: How to find the nuclei inside the objects, if they are wanted.
        geojson: Also write each image's outlines for QuPath, into a folder inside `out`.
        classifier: A project or a classifier's file, from which to predict classes.
        fragments: Give each separate piece of tissue a row among the regions.
        device: Where the classifier's network runs.
        reuse: Keep each image's rows in the project, and measure only what has changed since.
    """
    out = out.expanduser()
    objects_file = objects_path(out, {member.objects for member in cohort.members})
    page = out / quality_page.NAME
    check_replaceable(objects_file, out / IMAGES_CSV, out / REGIONS_CSV)
    if nuclei:
        check_replaceable(out / NUCLEI_CSV)
    if quality:
        quality_page.check_replaceable(page)

    monitor = monitor or Monitor()
    classifiers = None
    if classifier:
        classifiers = Classifiers.at(classifier, monitor.part(0, 0), cohort.images, device)
    overrides = Overrides(pixel_size, manifest)
    outlines = out / OUTLINES_FOLDER if geojson else None
    pipeline = Pipeline(
        cohort.image_paths,
        overrides,
        check_quality=quality,
        paths=paths,
        nuclei=nuclei,
        outlines=outlines,
        classifiers=classifiers,
        fragments=fragments,
        cache=RowCache(cohort.project) if reuse else None,
    )
    planes: list[PlaneRows] = []
    checks: list[QualityResult] = []
    write_nuclei = None
    with table_writer(objects_file) as write_rows, ExitStack() as open_files:
        for group in pipeline.measure_cohort(cohort, monitor, keep_going=True):
            new_planes: list[PlaneRows] = []
            for outcome in group:
                new_planes += outcome.planes
                checks += outcome.checks
                if outcome.planes:
                    tell(_progress_line(outcome))
            if (new_nuclei := nuclei_table(new_planes)) is not None:
                if write_nuclei is None:
                    write_nuclei = open_files.enter_context(table_writer(out / NUCLEI_CSV))
                write_nuclei(new_nuclei)
            if new_planes:
                write_rows(objects_table(new_planes))
                planes += [plane.without_objects() for plane in new_planes]

    tables = Tables.from_planes(planes)
    files = [objects_file, *tables.save_summaries(out / IMAGES_CSV, out / REGIONS_CSV)]
    if write_nuclei:
        files.append(out / NUCLEI_CSV)
    if outlines:
        files.append(outlines)
    warnings = cohort.sorted_warnings()
    warnings += pipeline.list_warnings(tables.images)
    warnings += _warn_of_unchecked_images(checks)
    if quality:
        failed = [failure.name for failure in cohort.failures]
        quality_page.write_page(page, checks, failed, sorted(cohort.left_out))
        files.append(page)
    warnings += remove_stale(out, files)
    return WrittenTables(
        files=files,
        tables=tables,
        warnings=warnings,
        failures=[failure.reason for failure in cohort.failures],
        left_out_count=len(cohort.left_out),
    )


def _progress_line(outcome: MeasuredMember) -> str:
    member = outcome.member
    count = sum(plane.image["count"] for plane in outcome.planes)
    visible = sum(plane.image["visible_count"] for plane in outcome.planes)
    review = outcome.planes[0].trailing["review"]
    found = format_count(visible, member.objects)
    if count < visible:
        found += f" ({count:,} counted, as the rest begin outside the analysed area)"
    return f"{member.name}: {found}, {review}"


def _warn_of_unchecked_images(checks: list[QualityResult]) -> list[str]:
    """Return a warning for each damaged image, and one for all that were not found."""
    warnings = [
        f"{check.name} is not checked for blur and ink. {check.read_error}"
        for check in checks
        if check.read_error
    ]
    missing = sum(not check.has_image for check in checks)
    if missing:
        warnings.append(
            f"{missing} of the images cannot be found, so they are not checked for blur and ink. "
            "Say where they are now (--images on the command line)."
        )
    return warnings
