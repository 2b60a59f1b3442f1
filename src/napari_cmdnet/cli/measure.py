import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from napari_cmdnet.cli.terminal import plain, progress_bar


def measure(
    source: Annotated[
        Path, Argument(metavar="PROJECT|RESULTS", help="A project, or the --out of segment.")
    ],
    out: Annotated[Path, Option("--out", metavar="DIR", help="The folder for the tables.")],
    manifest: Annotated[
        Path | None,
        Option(metavar="CSV", help="More columns, such as patient and group, and pixel sizes."),
    ] = None,
    pixel_size: Annotated[
        float | None,
        Option(metavar="UM", help="Micrometres per pixel. Default: what each result states."),
    ] = None,
    project: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where RESULTS have their corrections. Default: your project."),
    ] = None,
    images: Annotated[
        Path | None, Option(metavar="DIR", help="Where the images are now, if they have moved.")
    ] = None,
    regions: Annotated[
        bool, Option(help="Keep to the regions drawn in napari or in a GeoJSON beside each image.")
    ] = True,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="NAME|SHA256",
            help="Only this model's results. Default: the newest of each image and kind of object.",
        ),
    ] = None,
    quality: Annotated[bool, Option(help="Check each image, and write quality.html.")] = True,
    paths: Annotated[
        bool, Option("--paths", help="Put each image's whole path into the tables.")
    ] = False,
) -> None:
    """Write tables of glands and images, and a quality page."""
    from napari_cmdnet.formats.sample_sheet import read_manifest
    from napari_cmdnet.images.pixel_size import given
    from napari_cmdnet.measurement.cohort import Cohort
    from napari_cmdnet.measurement.report import write_report

    size = None if pixel_size is None else given(pixel_size)
    sheet = read_manifest(manifest) if manifest else None
    cohort = Cohort.at(source, project, images, regions, model)
    with progress_bar("Measuring") as monitor:
        report = write_report(cohort, out, sheet, size, quality, monitor, _say, paths)
    for word, lines in (("Warning:", report.warnings), ("FAILED.", report.failures)):
        for line in lines:
            print(word, plain(line), file=sys.stderr)
    print(report)
    if report.failures:
        raise Exit(1)


def _say(line: str) -> None:
    print(plain(line))
