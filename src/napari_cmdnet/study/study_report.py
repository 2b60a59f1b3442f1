"""Measure a study with its corrections, and compare its groups."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.formats.sample_sheet import column_name
from napari_cmdnet.inference.nuclei import NucleiOptions
from napari_cmdnet.measurement.audit import Audit
from napari_cmdnet.measurement.audit_estimates import CITATIONS
from napari_cmdnet.measurement.cohort import Cohort
from napari_cmdnet.measurement.table_files import write_tables
from napari_cmdnet.models.model import NUCLEI_MODEL, SUFFIX, Model, load_model
from napari_cmdnet.reporting.folder import REPORT_FOLDER, check_folder
from napari_cmdnet.reporting.groups import check_group
from napari_cmdnet.reporting.methods import Background
from napari_cmdnet.reporting.private_names import naming
from napari_cmdnet.reporting.reading import REGION, read_table
from napari_cmdnet.reporting.report import Report
from napari_cmdnet.reporting.units import IMAGE, make_units
from napari_cmdnet.study.records import State
from napari_cmdnet.study.study import Study

TABLES_FOLDER = "tables"

_MEASURING_SHARE = 0.85


def report_study(
    study: Study,
    out: str | os.PathLike[str] | None = None,
    group: str | None = None,
    unit: str | None = None,
    *,
    reference: str | None = None,
    order: Sequence[str] = (),
    measures: Sequence[str] = (),
    objects: str | None = None,
    nuclei: bool = False,
    device: str = "auto",
    monitor: Monitor | None = None,
) -> Report:
    """Measure what has changed in a study, and write its tables and its report.

    Args:
        study: What to report on. Images that are not segmented or cannot be read are left out,
            and the report says so.
        out: By default, the folder `report` in the study. The tables go into `tables` inside it.
        group: The column of groups. By default, the study's own.
        unit: The column of patients or animals, or "image". By default, the study's own.
        reference: Compare each group only with this one.
        order: The groups in the order in which to show them.
        measures: The columns to compare, in place of the usual ones.
        objects: The kind of object, if the study has several.
        nuclei: Also find and compare the nuclei inside the glands, which takes longer.
        device: Where the network for nuclei runs.
        monitor: For progress and cancelling.
    """
    out = Path(out).expanduser() if out else study.path / REPORT_FOLDER
    monitor = monitor or Monitor()
    group = group or study.settings.group_column
    unit = unit or study.settings.unit_column or IMAGE
    # Measuring may take long, so whatever can be refused is refused first.
    _check_columns(study, group, unit, [*order, *filter(None, [reference])])
    check_folder(out)

    cohort = study.cohort()
    written = write_tables(
        cohort,
        out / TABLES_FOLDER,
        study.manifest_for(cohort),
        monitor=monitor.part(0, _MEASURING_SHARE),
        nuclei=NucleiOptions(load_model(NUCLEI_MODEL), device, study.path) if nuclei else None,
        reuse=True,
    )
    table = read_table(written.tables, group)
    if column_name(group) in study.columns:  # a group may have no image that is segmented yet
        present = set(table.text(table.find(group)))
        order = [name for name in order if name in present]
    units = make_units(table, group, unit, measures, order, objects)
    result = Report(units, reference, _gather_background(study, cohort))
    result.warnings += written.failures + written.warnings
    result.save(out, monitor.part(_MEASURING_SHARE, 1 - _MEASURING_SHARE))
    return result


def _check_columns(study: Study, group: str, unit: str, named_groups: Sequence[str]) -> None:
    if not group:
        raise InputError(
            "The study has no groups yet. Put its images into groups, or give it a manifest with "
            "a column of groups."
        )
    for heading, built_in in ((group, REGION), (unit, IMAGE)):
        if column_name(heading) not in (*study.columns, built_in):
            known = ", ".join(study.columns) or "none"
            raise InputError(f"The study has no column '{heading}'. Its columns are: {known}.")
    if column_name(group) in study.columns:
        groups = {image.columns.get(column_name(group), "") for image in study.images} - {""}
        for name in named_groups:
            check_group(name, groups)


def _gather_background(study: Study, cohort: Cohort) -> Background:
    """Collect what the tables do not say: the models, the review, the audit and what is missing."""
    notes = []
    waiting = [image.name for image in study.images if image.state is State.NOT_SEGMENTED]
    # The reasons stay out, because they name folders and the page may be shared.
    failed = [failure.name for failure in cohort.failures]
    for names, why in ((waiting, "without a segmentation"), (failed, "that could not be measured")):
        if names:
            images = format_count(len(names), "images")
            notes.append(naming(f"The report leaves out {images} {why}", names))
    if cohort.left_out:  # the report's warnings name each
        notes.append(
            "Some stored outlines are left out, such as those of an image that has changed since "
            "or that has the same pixels as another."
        )

    review = []
    if done := sum(image.state is State.DONE for image in study.images):
        total = format_count(len(study.images), "images")
        review.append(f"Visual review was marked as complete for {done:,} of the study's {total}.")
    audit = Audit.load(study.project)
    result = audit.result() if audit else None
    references: list[str] = []
    if audit and result:
        review += filter(None, [result.methods(), audit.caveat()])
        references += [] if result.is_full_count else CITATIONS
    return Background(study.name, _own_models(study), review, references, notes)


def _own_models(study: Study) -> list[Model]:
    """Return the study's last model and those that were tuned in it, as far as they are there."""
    models = []
    for reference in (study.model_reference, *map(str, study.project.models.glob(f"*{SUFFIX}"))):
        with suppress(CmdnetError):  # the methods then ask the author to describe it
            models.append(load_model(reference))
    return models
