"""The commands that segment many files and measure the results."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Exit, Option

from napari_cmdnet.cli import common
from napari_cmdnet.cli.common import printable, progress_bar, warn

if TYPE_CHECKING:
    from napari_cmdnet.batch import Item, Request
    from napari_cmdnet.formats.sample_sheet import Manifest
    from napari_cmdnet.study.study import Study


def segment(
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Images, slides, folders, or a manifest.")
    ],
    out: Annotated[
        Path | None,
        Option(
            "--out", metavar="DIR", help="The folder for the results. Without it, a study is made."
        ),
    ] = None,
    model: Annotated[
        str | None,
        Option("--model", metavar="NAME|FILE", help="Default: glands, or what a study last used."),
    ] = None,
    pixel_size: common.PixelSize = None,
    default_pixel_size: Annotated[
        float | None,
        Option(metavar="UM", help="Micrometres per pixel, only for the files that state none."),
    ] = None,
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
    from napari_cmdnet.formats.sample_sheet import read_manifest
    from napari_cmdnet.images.pixel_size import check_pixel_size
    from napari_cmdnet.inference.job import Settings
    from napari_cmdnet.models.model import DEFAULT_MODEL, load_model

    study = _study_to_segment(paths, out)
    is_whole_study = out is None or paths == [out]
    if study:
        out = study.results_folder
    elif out is None:
        raise BadParameter(
            "Give a folder for the results. Only a single folder or manifest needs none.",
            param_hint="--out",
        )
    loaded = load_model(model or (study.model_reference if study else DEFAULT_MODEL))
    if device != "auto" and not scheduler:  # one message, and not one for each file
        from napari_cmdnet.inference.devices import choose_device

        choose_device(device)
    asked = {"min_area": min_area, "smoothing": smoothing}
    changes = {name: value for name, value in asked.items() if value is not None}
    labelling = study.labelling_for(loaded) if study else loaded.card.labelling
    request = batch.Request(
        out=out.expanduser().absolute(),
        model=loaded.reference,
        labelling=labelling.changed(**changes),
        settings=Settings().changed(
            device=device, tta=tta, precision=precision, tile_size=tile_size
        ),
        pixel_size=None if pixel_size is None else check_pixel_size(pixel_size),
        default_pixel_size=(
            None if default_pixel_size is None else check_pixel_size(default_pixel_size)
        ),
        channel=channel,
        formats=tuple(formats or ()),
        read_regions=regions,
    )

    sheet = read_manifest(manifest) if manifest else None
    if study:
        items, request = _plan_study(study, [] if is_whole_study else paths, request, sheet)
        left_out_count = 0
    else:
        items, left_out_count = _plan_files(paths, request, sheet)
    counts: Counter[str] = Counter()
    with progress_bar("Segmenting") as monitor:
        if scheduler:
            outcomes = run_on_cluster(items, request, monitor, scheduler)
        else:
            outcomes = batch.run_batch(items, request, monitor)
        for outcome in outcomes:
            counts[outcome.status] += 1
            if study:
                study.record_outcome(outcome)
            if outcome.status == "done" and counts["done"] == 1 and not scheduler:
                # No earlier: a batch that is all skipped need not import torch.
                from napari_cmdnet.inference.devices import explain_choice

                print(explain_choice(device, loaded.card.architecture))
            stream = sys.stderr if outcome.status == "failed" else sys.stdout
            print(printable(outcome), file=stream, flush=True)
    print(batch.summary(counts, left_out_count))
    if counts["failed"]:
        raise Exit(1)


def _study_to_segment(paths: list[Path], out: Path | None) -> "Study | None":
    """Return the study that `out` is or, if there is no `out`, that of the only path."""
    from napari_cmdnet.study.records import is_study
    from napari_cmdnet.study.sources import is_study_source

    if out is not None:
        source = out.expanduser() if is_study(out.expanduser()) else None
    else:
        source = paths[0] if len(paths) == 1 and is_study_source(paths[0].expanduser()) else None
    if source is None:
        return None
    from napari_cmdnet.study.study import Study

    return Study.open(source)


def _plan_files(
    paths: list[Path], request: "Request", sheet: "Manifest | None"
) -> "tuple[list[Item], int]":
    """Return the items of a plain batch, and the number of files that are left out of it."""
    from napari_cmdnet import batch
    from napari_cmdnet.formats.datasets import list_images

    listing = list_images(paths)
    for left_out in listing.left_out:
        warn(left_out)
    if sheet:
        for sentence in sheet.mismatches([image.absolute() for image in listing.slides]):
            warn(sentence)
    return batch.plan(listing.slides, request, sheet), len(listing.left_out)


def _plan_study(
    study: "Study", paths: list[Path], request: "Request", sheet: "Manifest | None"
) -> "tuple[list[Item], Request]":
    """Plan a batch of the images among `paths`, which join the study, or else of all it has."""
    images = study.add(paths) if paths else None
    if sheet:
        study.apply_manifest(sheet)
    if request.default_pixel_size:
        study.set_pixel_size(request.default_pixel_size)
    for sentence in study.warnings:
        warn(sentence)
    return study.plan(request, images)


def measure(
    source: Annotated[
        Path,
        Argument(metavar="PROJECT|RESULTS", help="A study or project, or the --out of segment."),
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
    from napari_cmdnet.study.records import holds_study
    from napari_cmdnet.study.study import Study

    def log(line: str) -> None:
        print(printable(line))

    size = None if pixel_size is None else check_pixel_size(pixel_size)
    sheet = read_manifest(manifest) if manifest else None
    if holds_study(source.expanduser()):
        study = Study.open(source)
        for sentence in study.warnings:
            warn(sentence)
        if images or model or not regions:
            cohort = Cohort.at(study.path, None, images, regions, model, lumens)
        else:
            cohort = study.cohort(lumens=lumens)
        sheet = sheet or study.manifest_for(cohort)
    else:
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
