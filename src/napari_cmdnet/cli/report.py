"""The command that compares the groups of a study."""

import csv
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from napari_cmdnet.cli import common
from napari_cmdnet.cli.common import printable, progress_bar, warn


def report(
    source: Annotated[
        Path,
        Argument(metavar="TABLES|STUDY", help="The --out of measure, its images.csv, or a study."),
    ],
    group: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of groups. A study knows its own."),
    ] = None,
    unit: Annotated[
        str | None,
        Option(
            metavar="COLUMN",
            help="The column of patients or animals. Default: one with such a name, else image.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="The folder for the report. A study needs none."),
    ] = None,
    reference: Annotated[
        str | None,
        Option(metavar="GROUP", help="Compare each group only with this one. Default: all pairs."),
    ] = None,
    order: Annotated[
        str, Option(metavar="A,B,C", help="The order of the groups. Any others follow.")
    ] = "",
    measures: Annotated[
        list[str] | None,
        Option(
            "--measure",
            metavar="COLUMN",
            help="Compare this column in place of the usual ones. May be repeated.",
        ),
    ] = None,
    objects: Annotated[
        str | None,
        Option(metavar="PLURAL", help="The kind of object, if there are several. Default: glands."),
    ] = None,
    manifest: Annotated[
        Path | None,
        Option(metavar="CSV", help="More columns for each image, such as patient and group."),
    ] = None,
    model: Annotated[
        Path | None,
        Option("--model", metavar="FILE", help="Your own model, so that the methods describe it."),
    ] = None,
    nuclei: Annotated[
        bool, Option("--nuclei", help="For a study: also find and compare the nuclei in glands.")
    ] = False,
    device: common.Device = "auto",
) -> None:
    """Compare groups of patients, and write tables, plots, methods and report.html."""
    from napari_cmdnet.study.records import holds_study

    source = source.expanduser()
    names = [name.strip() for name in next(csv.reader([order], skipinitialspace=True), [])]
    # A folder with tables is taken as it is, even if it is also a study.
    if holds_study(source) and not ((source / "images.csv").exists() and group and out):
        from napari_cmdnet.study.study import Study
        from napari_cmdnet.study.study_report import report_study

        if manifest or model:
            raise BadParameter("A study has its own columns and models, so give it neither.")
        study = Study.open(source)
        for sentence in study.warnings:
            warn(sentence)
        with progress_bar("Measuring") as monitor:
            result = report_study(
                study,
                out,
                group,
                unit,
                reference=reference,
                order=names,
                measures=measures or (),
                objects=objects,
                nuclei=nuclei,
                device=device,
                monitor=monitor,
            )
    else:
        if not group:
            raise BadParameter("Name the column that holds the groups.", param_hint="--group")
        if not out:
            raise BadParameter("Give a folder for the report.", param_hint="--out")
        if nuclei:
            raise BadParameter("For tables, give it to `cmdnet measure`.", param_hint="--nuclei")
        from napari_cmdnet.reporting.report import report as report_tables

        result = report_tables(
            source,
            group,
            unit,
            out,
            reference=reference,
            order=names,
            measures=measures or (),
            objects=objects,
            manifest=manifest,
            model=model,
        )
    for sentence in result.warnings + result.notes:
        warn(sentence)
    print(printable(f"{result} -> {result.page}"))
