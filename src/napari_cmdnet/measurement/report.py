"""Write the tables and the quality page of a cohort, a few images at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.core.errors import Cancelled, CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import counted
from napari_cmdnet.formats.csv import table_writer
from napari_cmdnet.formats.sample_sheet import Manifest
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.measurement import quality_page
from napari_cmdnet.measurement.cohort import Cohort, in_groups
from napari_cmdnet.measurement.description import Description
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.members import Member
from napari_cmdnet.measurement.object_rows import ObjectRows
from napari_cmdnet.measurement.plane_rows import PlaneRows
from napari_cmdnet.measurement.quality import Verdict, judge
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.measurement.tables import (
    IMAGES,
    REGIONS,
    Tables,
    check_replaceable,
    objects_path,
    objects_table,
    remove_stale,
)


@dataclass(frozen=True)
class Report:
    files: list[Path]
    tables: Tables
    """Without the rows of objects, which are only on disk."""
    warnings: list[str]
    failures: list[str]
    left_out_count: int = 0
    """Of results that are not measured. The first `warnings` name them."""

    def __str__(self) -> str:
        images = self.tables.images
        parts = [f"{len(images):,} measured", f"{len(self.failures):,} failed"]
        if self.left_out_count:
            parts.append(f"{self.left_out_count:,} left out")
        if "flags" in images:
            parts.append(f"{(images['flags'] != '').sum():,} flagged")
        totals = images.groupby("objects")["count"].sum().items()
        counts = " and ".join(counted(count, str(objects)) for objects, count in totals)
        names = ", ".join(path.name for path in self.files)
        return f"{', '.join(parts)}; {counts} counted -> {names}"


def write_report(
    cohort: Cohort,
    out: Path,
    manifest: Manifest | None = None,
    pixel_size: PixelSize | None = None,
    quality: bool = True,
    monitor: Monitor | None = None,
    tell: Callable[[str], object] = lambda line: None,
    paths: bool = False,
) -> Report:
    """Measure a cohort into `out`. An image that cannot be read fails alone.

    `tell` gets a line for each that is done. With `paths`, the tables say where each image is.
    """
    out, monitor, members = out.expanduser(), monitor or Monitor(), cohort.members
    path, page = objects_path(out, {member.objects for member in members}), out / quality_page.NAME
    check_replaceable(path, out / IMAGES, out / REGIONS)
    if quality:
        quality_page.check_replaceable(page)
    description = Description([member.image for member in members], pixel_size, manifest)
    failures = list(cohort.failures)
    planes: list[PlaneRows] = []
    verdicts: list[Verdict] = []

    def measured(member: Member, part: Monitor) -> list[tuple[PlaneRows, Verdict | None]] | str:
        try:
            specimens = [description.applied(one, member.image) for one in cohort.open(member)]
            return [_measured(specimen, quality, paths, part) for specimen in specimens]
        except Cancelled:
            raise
        except (CmdnetError, MemoryError) as error:
            return f"{member.name}: {str(error) or 'Out of memory.'}"

    with table_writer(path) as add:
        for group in in_groups(members, measured, monitor):
            fresh = []
            for member, outcome in group:
                if isinstance(outcome, str):
                    failures.append((member.name, outcome))
                    continue
                fresh += (own := [rows for rows, _ in outcome])
                verdicts += [verdict for _, verdict in outcome if verdict]
                if own:
                    tell(_in_words(member, own))
            if fresh:
                add(objects_table(fresh))
                planes += map(PlaneRows.without_objects, fresh)
        if not planes:
            reason = failures[0][1] if failures else min(cohort.left_out)
            raise InputError(f"Nothing could be measured. {reason}")
    tables = Tables.of(planes)
    files = [path, *tables.save_summaries(out / IMAGES, out / REGIONS)]
    left_out = sorted(cohort.left_out)
    doubts = [*left_out, *sorted(cohort.warnings), *description.doubts(tables.images)]
    doubts += _unchecked(verdicts)
    if quality:
        quality_page.write_page(page, verdicts, [name for name, _ in failures], left_out)
        files.append(page)
    doubts += remove_stale(out, files)
    return Report(files, tables, doubts, [reason for _, reason in failures], len(left_out))


def _measured(
    specimen: Specimen, quality: bool, paths: bool, monitor: Monitor
) -> tuple[PlaneRows, Verdict | None]:
    measured = Measurement.of(specimen, monitor)
    rows = ObjectRows(measured)
    verdict = judge(measured, rows, monitor) if quality else None
    return PlaneRows.of(measured, rows, verdict.columns() if verdict else {}, paths), verdict


def _in_words(member: Member, planes: list[PlaneRows]) -> str:
    count, visible = (sum(rows.image[n] for rows in planes) for n in ("count", "visible_count"))
    review = planes[0].last["review"]
    return f"{member.name}: {count:,} counted of {counted(visible, member.objects)}, {review}"


def _unchecked(verdicts: list[Verdict]) -> list[str]:
    doubts = [
        f"{verdict.name} is not checked for blur and ink. {verdict.damage}"
        for verdict in verdicts
        if verdict.damage
    ]
    if lost := sum(not verdict.has_image for verdict in verdicts):
        doubts.append(
            f"{lost} of the images cannot be found, so they are not checked for blur and ink. "
            "Say where they are now (--images on the command line)."
        )
    return doubts
