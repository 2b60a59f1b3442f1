"""The commands that segment many files and measure the results."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from napari_cmdnet.cli import common
from napari_cmdnet.cli.common import printable, progress_bar, warn


def segment(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, slides or folders.")],
    out: Annotated[Path, Option("--out", metavar="DIR", help="The folder for the results.")],
    model: common.ModelName = "glands",
    pixel_size: common.PixelSize = None,
    device: common.Device = "auto",
    tta: common.Tta = False,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="tiff|zarr|geojson|roi|csv|tiff-full",
            help="May be repeated. Default: tiff for an image, zarr for a slide. For a large "
            "slide, tiff has the model's resolution and tiff-full the slide's.",
        ),
    ] = None,
    manifest: Annotated[
        Path | None,
        Option(
            metavar="CSV", help="A pixel size for each file, and more columns for --format csv."
        ),
    ] = None,
    regions: Annotated[
        bool, Option(help="Keep to the regions in the QuPath GeoJSON beside each image.")
    ] = True,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the files over this Dask cluster.")
    ] = None,
    channel: common.Channel = None,
    precision: common.Precision = "auto",
    tile_size: Annotated[
        int | None, Option(metavar="PX", help="Default: suits the device.")
    ] = None,
    min_area: Annotated[
        float | None, Option(metavar="A", help="Drop smaller objects; µm² for the gland model.")
    ] = None,
    smoothing: Annotated[
        float | None, Option(metavar="R", help="Radius of a disk filter; µm for the gland model.")
    ] = None,
) -> None:
    """Segment images and slides. What is already done is skipped, and stopped runs resume."""
    from napari_cmdnet import batch
    from napari_cmdnet.batch.cluster import run_on_cluster
    from napari_cmdnet.formats.datasets import list_images
    from napari_cmdnet.formats.sample_sheet import read_manifest
    from napari_cmdnet.images.pixel_size import check_pixel_size
    from napari_cmdnet.inference.job import Settings
    from napari_cmdnet.models.model import load_model

    loaded = load_model(model)
    if device != "auto" and not scheduler:  # one message, and not one for each file
        from napari_cmdnet.inference.devices import choose_device

        choose_device(device)
    asked = {"min_area": min_area, "smoothing": smoothing}
    changes = {name: value for name, value in asked.items() if value is not None}
    request = batch.Request(
        out=out.expanduser().absolute(),
        model=loaded.reference,
        labelling=loaded.card.labelling.changed(**changes),
        settings=Settings().changed(
            device=device, tta=tta, precision=precision, tile_size=tile_size
        ),
        pixel_size=None if pixel_size is None else check_pixel_size(pixel_size),
        channel=channel,
        formats=tuple(formats or ()),
        read_regions=regions,
    )

    listing = list_images(paths)
    images = listing.slides
    sheet = read_manifest(manifest) if manifest else None
    for left_out in listing.left_out:
        warn(left_out)
    if sheet:
        for sentence in sheet.mismatches([image.absolute() for image in images]):
            warn(sentence)

    items = batch.plan(images, request, sheet)
    counts: Counter[str] = Counter()
    with progress_bar("Segmenting") as monitor:
        if scheduler:
            outcomes = run_on_cluster(items, request, monitor, scheduler)
        else:
            outcomes = batch.run_batch(items, request, monitor)
        for outcome in outcomes:
            counts[outcome.status] += 1
            if outcome.status == "done" and counts["done"] == 1 and not scheduler:
                # No earlier: a batch that is all skipped need not import torch.
                from napari_cmdnet.inference.devices import explain_choice

                print(explain_choice(device))
            stream = sys.stderr if outcome.status == "failed" else sys.stdout
            print(printable(outcome), file=stream, flush=True)
    print(batch.summary(counts, len(listing.left_out)))
    if counts["failed"]:
        raise Exit(1)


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
    lumens: Annotated[
        bool, Option(help="Measure each gland's lumens, epithelium, middle line and gap.")
    ] = True,
    nuclei: Annotated[
        bool, Option("--nuclei", help="Find the nuclei inside the glands, and write nuclei.csv.")
    ] = False,
    nuclei_model: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="Find them with this model. Default: nuclei-he."),
    ] = None,
    classifier: Annotated[
        Path | None,
        Option(
            metavar="PROJECT|FILE",
            help="Predict classes, from those given in a project or with a saved classifier.",
        ),
    ] = None,
    fragments: Annotated[
        bool, Option("--fragments", help="Give each piece of tissue a row in regions.csv.")
    ] = False,
    device: common.Device = "auto",
    geojson: Annotated[
        bool,
        Option("--geojson", help="Write outlines for QuPath, with the measurements and nuclei."),
    ] = False,
) -> None:
    """Write tables of glands and images, and a quality page."""
    from napari_cmdnet.formats.sample_sheet import read_manifest
    from napari_cmdnet.images.pixel_size import check_pixel_size
    from napari_cmdnet.inference.nuclei import NucleiOptions
    from napari_cmdnet.measurement.cohort import Cohort
    from napari_cmdnet.measurement.table_files import write_tables
    from napari_cmdnet.models.model import NUCLEI_MODEL, load_model

    def log(line: str) -> None:
        print(printable(line))

    size = None if pixel_size is None else check_pixel_size(pixel_size)
    sheet = read_manifest(manifest) if manifest else None
    cohort = Cohort.at(source, project, images, regions, model, lumens)
    options = None
    if nuclei or nuclei_model:
        options = NucleiOptions(
            load_model(nuclei_model or NUCLEI_MODEL), device, cohort.project.path
        )
    with progress_bar("Measuring") as monitor:
        report = write_tables(
            cohort,
            out,
            sheet,
            size,
            quality,
            monitor,
            log,
            paths,
            options,
            geojson,
            classifier=classifier,
            fragments=fragments,
            device=device,
        )
    for sentence in report.warnings:
        warn(sentence)
    for sentence in report.failures:
        print("FAILED.", printable(sentence), file=sys.stderr)
    print(report)
    if report.failures:
        raise Exit(1)
