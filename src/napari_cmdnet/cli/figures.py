"""The command that saves figures."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from napari_cmdnet.cli.common import printable, progress_bar, warn


def figures(
    source: Annotated[
        Path,
        Argument(metavar="STUDY|RESULTS", help="A study, a project, or results of `segment`."),
    ],
    out: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="Where to write. Default: `figures` in the study."),
    ] = None,
    kind: Annotated[str, Option("--format", metavar="png|tif|pdf|svg")] = "png",
    width: Annotated[float, Option("--width", metavar="MM", help="Of each figure.")] = 170,
    dpi: Annotated[int, Option("--dpi", metavar="N", help="Pixels per inch.")] = 300,
    show: Annotated[
        str, Option("--show", metavar="outline|fill|none", help="How to draw the objects.")
    ] = "outline",
    rate_field: Annotated[
        bool, Option("--rate-field", help="Lay the rate field over the tissue.")
    ] = False,
    no_legend: Annotated[bool, Option("--no-legend", help="Leave the legend out.")] = False,
    no_scale_bar: Annotated[bool, Option("--no-scale-bar", help="Leave the bar out.")] = False,
    images: Annotated[
        Path | None, Option("--images", metavar="DIR", help="Where the images are, if they moved.")
    ] = None,
    project: Annotated[
        Path | None,
        Option("--project", metavar="DIR", help="Where the results have their corrections."),
    ] = None,
) -> None:
    """Save a figure of each image, with outlines, a legend and a scale bar."""
    from napari_cmdnet.core.text import format_count
    from napari_cmdnet.figures.options import FigureOptions

    options = FigureOptions(width, dpi, show, rate_field, not no_legend, not no_scale_bar)
    from napari_cmdnet.study.study_figures import write_figures

    with progress_bar("Drawing") as monitor:
        saved = write_figures(source, out, kind, options, images, project, monitor=monitor)
    for sentence in saved.failures + saved.warnings:
        warn(sentence)
    print(printable(f"{format_count(len(saved.paths), 'figures')} -> {saved.folder}"))
    if saved.failures:
        raise Exit(1)
