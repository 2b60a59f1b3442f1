"""Write the tables and the quality page of a cohort, one image at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from napari_cmdnet.errors import Cancelled, CmdnetError, InputError
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.measuring import quality_page
from napari_cmdnet.measuring.cohort import Cohort
from napari_cmdnet.measuring.measure import described
from napari_cmdnet.measuring.measurement import Measurement
from napari_cmdnet.measuring.object_rows import ObjectRows
from napari_cmdnet.measuring.quality import Verdict, judge
from napari_cmdnet.measuring.tables import IMAGES, REGIONS, Tables, check_replaceable, objects_path
from napari_cmdnet.storage.manifest import Manifest
from napari_cmdnet.storage.spreadsheet import table_writer


@dataclass(frozen=True)
class Report:
    files: list[Path]
    tables: Tables
    """Without the rows of objects, which are only on disk."""
    warnings: list[str]
    failures: list[str]

    def __str__(self) -> str:
        images = self.tables.images
        kinds = " and ".join(images["objects"].unique())
        parts = [f"{len(images)} measured", f"{len(self.failures)} failed"]
        if "flags" in images:
            parts.append(f"{(images['flags'] != '').sum()} flagged")
        names = ", ".join(path.name for path in self.files)
        return f"{', '.join(parts)}; {images['count'].sum():,} {kinds} counted -> {names}"


def write_report(
    cohort: Cohort,
    out: Path,
    manifest: Manifest | None = None,
    pixel_size: PixelSize | None = None,
    quality: bool = True,
    monitor: Monitor | None = None,
    tell: Callable[[str], object] = lambda line: None,
) -> Report:
    """An image that cannot be read fails alone. `tell` gets a line for each that is done."""
    out, monitor, members = out.expanduser(), monitor or Monitor(), cohort.members
    path, page = objects_path(out, {member.objects for member in members}), out / quality_page.NAME
    check_replaceable(path, out / IMAGES, out / REGIONS)
    if quality:
        quality_page.check_replaceable(page)
    doubts, failures = list(cohort.warnings), list(cohort.failures)
    doubts += manifest.mismatches([member.image for member in members]) if manifest else []
    parts: list[Tables] = []
    verdicts: list[Verdict] = []
    with table_writer(path) as add:
        for index, member in enumerate(members):
            part, planes = monitor.part(index / len(members), 1 / len(members)), []
            try:
                for specimen in member.open():
                    specimen = described(specimen, member.image, pixel_size, manifest, doubts)
                    planes.append(_tables(Measurement.of(specimen, part), quality, part))
            except Cancelled:
                raise
            except CmdnetError as error:
                failures.append(f"{member.image.name}: {error}")
                continue
            for tables, verdict in planes:
                add(tables.objects)
                parts.append(replace(tables, objects=tables.objects[:0].copy()))
                verdicts += [verdict] if verdict else []
            count, visible = (
                sum(tables.images[column].sum() for tables, _ in planes)
                for column in ("count", "visible_count")
            )
            review = planes[0][0].images["review"][0]
            tell(
                f"{member.image.name}: {count:,} counted of {visible:,} {member.objects}, {review}"
            )
        if not parts:
            raise InputError(f"Nothing could be measured. {failures[0]}")
    tables = Tables.joined(parts)
    files = [path, *tables.save_summaries(out / IMAGES, out / REGIONS)]
    if lost := sum(not verdict.has_image for verdict in verdicts):
        doubts.append(
            f"{lost} of the images cannot be found, so they are not checked for blur and ink. "
            "Say where they are now (--images on the command line)."
        )
    if quality:
        quality_page.write_page(page, verdicts, failures)
    return Report(files + [page] * quality, tables, list(dict.fromkeys(doubts)), failures)


def _tables(
    measured: Measurement, quality: bool, monitor: Monitor
) -> tuple[Tables, Verdict | None]:
    rows = ObjectRows(measured)
    verdict = judge(measured, rows, monitor) if quality else None
    return Tables.of(measured, rows, verdict.columns() if verdict else {}), verdict
