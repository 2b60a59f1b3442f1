import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from napari_cmdnet.cli import options
from napari_cmdnet.cli.terminal import plain, progress_bar


def segment(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, slides or folders.")],
    out: Annotated[Path, Option("--out", metavar="DIR", help="The folder for the results.")],
    model: options.ModelName = "glands",
    pixel_size: options.PixelSize = None,
    device: options.Device = "auto",
    tta: options.Tta = False,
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
    channel: options.Channel = None,
    precision: options.Precision = "auto",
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
    from napari_cmdnet.images.pixel_size import given
    from napari_cmdnet.inference.job import Settings
    from napari_cmdnet.models.model import load_model

    loaded = load_model(model)
    if device != "auto" and not scheduler:  # one message, and not one for each file
        from napari_cmdnet.inference.devices import choose_device

        choose_device(device)
    changes = {"min_area": min_area, "smoothing": smoothing}
    request = batch.Request(
        out.expanduser().absolute(),
        loaded.reference,
        loaded.card.labelling.changed(**{k: v for k, v in changes.items() if v is not None}),
        Settings().changed(device=device, tta=tta, precision=precision, tile_size=tile_size),
        None if pixel_size is None else given(pixel_size),
        channel,
        tuple(formats or ()),
        regions,
    )
    listing, sheet = list_images(paths), read_manifest(manifest) if manifest else None
    images = listing.slides
    for left_out in listing.left_out:
        print(f"Warning: {plain(left_out)}", file=sys.stderr)
    for warning in sheet.mismatches([image.absolute() for image in images]) if sheet else ():
        print(f"Warning: {warning}", file=sys.stderr)
    items = batch.plan(images, request, sheet)
    counts: Counter[str] = Counter()
    with progress_bar("Segmenting") as monitor:
        for outcome in (
            run_on_cluster(items, request, monitor, scheduler)
            if scheduler
            else batch.run_batch(items, request, monitor)
        ):
            counts[outcome.status] += 1
            stream = sys.stderr if outcome.status == "failed" else sys.stdout
            print(plain(outcome), file=stream, flush=True)
    print(batch.summary(counts, len(listing.left_out)))
    if counts["failed"]:
        raise Exit(1)
