"""Segment into memory or onto disk."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from napari_cmdnet.core.errors import InputError, reporting_memory
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.image import Image, as_image
from napari_cmdnet.images.readers.opening import SCENE_ENDING, open_slide, stem_of
from napari_cmdnet.inference import engine
from napari_cmdnet.inference.job import MAX_RESULT_PIXELS, Job, Settings
from napari_cmdnet.inference.labeller import renumber
from napari_cmdnet.inference.regions import area_of, checked_polygon, of_file
from napari_cmdnet.inference.segmentation import (
    PLANE_ENDING,
    Result,
    SceneSegmentations,
    Segmentation,
    StackSegmentation,
)
from napari_cmdnet.inference.tiling import Area, cells_of, tissue_area
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.provenance import Notes
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.models.model import DEFAULT_MODEL, Model, load_model
from napari_cmdnet.project.earlier_identities import as_in_project
from napari_cmdnet.project.folder import result_path


@reporting_memory()
def segment(
    image: Any,
    model: "str | os.PathLike[str] | Model" = DEFAULT_MODEL,
    pixel_size: float | Sequence[float] | None = None,
    *,
    device: str = "auto",
    tile_size: int | None = None,
    tta: bool = False,
    precision: str = "auto",
    regions: Iterable[Any] | None = None,
    ignore: Iterable[Any] | None = None,
    axes: str | None = None,
    channel: int | None = None,
    scene: int | None = None,
    out: "str | os.PathLike[str] | None" = None,
    monitor: Monitor | None = None,
    **labelling: Any,
) -> Any:
    """Find the objects in an image. Returns a `Segmentation`, or a `StackSegmentation`.

    A slide with several scenes gives `SceneSegmentations`, unless `scene` chooses one.

    Args:
        image: A path, an array (NumPy, Dask, Zarr), or a list of arrays that form a pyramid.
        model: A bundled model's name, a model file, or what `load_model` returns.
        pixel_size: Micrometres per pixel, or (y, x). By default, what the file states.
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        tile_size: In the model's pixels. By default it suits the device.
        tta: Average eight flips and turns.
        precision: "auto" for the fastest that the device has, or "float32".
        regions: Polygons of (row, column) vertices. Objects that reach into one are found, whole.
        ignore: Polygons to leave out. If neither is given, a file's are read from the GeoJSON
            beside it; `ignore=[]` turns that off.
        axes: Such as "ZYX" or "CYX", where the array's shape does not tell.
        channel: Use only this channel.
        scene: Segment only this scene of a slide, counted from 1.
        out: Write the result here, as OME-Zarr. Slides go to the project folder by default.
            Each plane of a stack gets its own: NAME_plane0.ome.zarr and so on. So does
            each scene: NAME_scene1.ome.zarr.
        monitor: For progress and cancelling.
        labelling: Changes to the model's thresholds and areas, such as `min_area=500`.
    """
    path = Path(image).expanduser() if isinstance(image, str | os.PathLike) else None
    slide = open_slide(path) if path else None
    size = None if pixel_size is None else pixel_sizes.given(pixel_size)
    loaded = load_model(model)
    settings = Settings().changed(
        device=str(device), tile_size=tile_size, tta=tta, precision=precision
    )
    included = None if regions is None else tuple(map(checked_polygon, regions))
    ignored = () if ignore is None else tuple(map(checked_polygon, ignore))

    def job_for(described: Image) -> Job:
        job = Job(
            next(described.planes()),
            loaded,
            loaded.card.labelling.changed(**labelling),
            settings,
            included,
            ignored,
            Notes(channel=channel, pixel_size_source="given" if size else "file"),
        )
        return of_file(job, path, regions is None and ignore is None) if path else job

    def of_scene(number: int | None, out: Path | None, monitor: Monitor) -> Result:
        opened = slide.open(number) if slide else as_image(image, axes, scene=number)
        described = as_image(opened, axes, channel)
        described = replace(described, pixel_size=size or described.pixel_size)
        described = as_in_project(described, path)
        return segment_image(described, job_for(described), monitor, out)

    destination, monitor = None if out is None else Path(out), monitor or Monitor()
    if slide is None or scene is not None or len(slide.scenes) == 1:
        return of_scene(scene, destination, monitor)
    if included is not None or ignored:
        raise InputError(f"{slide.name} has several scenes. Say which the polygons lie in: scene=.")
    share = 1 / len(slide.scenes)
    results = [
        of_scene(
            number,
            destination and _with_ending(destination, SCENE_ENDING.format(number)),
            monitor.part(index * share, share),
        )
        for index, number in enumerate(slide.numbers)
    ]
    return SceneSegmentations(results)


def _with_ending(out: Path, ending: str) -> Path:
    return out.with_name(stem_of(out) + ending + zarr_store.SUFFIX)


def segment_image(image: Image, job: Job, monitor: Monitor, out: Path | None = None) -> Result:
    """Run `job`, which is for the image's first plane, on every plane."""
    planes = math.prod(image.stack_shape)

    def of_plane(job: Job, out: Path | None, monitor: Monitor) -> Segmentation:
        if out or image.is_slide:
            return segment_to_disk(job, out or result_path(job.provenance), monitor, image.is_slide)
        _check_fits(job, planes)
        return segment_in_memory(job, monitor)

    if not image.stack_shape or (planes == 1 and (out or image.is_slide)):
        return of_plane(job, out, monitor)
    results = [
        of_plane(
            replace(job, source=plane),
            out and _with_ending(out, PLANE_ENDING.format(index)),
            monitor.part(index / planes, 1 / planes),
        )
        for index, plane in enumerate(image.planes())
    ]
    return StackSegmentation(results, image.stack_shape)


def _check_fits(job: Job, planes: int) -> None:
    if not job.fits_in_memory(planes):
        raise InputError(
            f"The result for {job.source.name} would pass the limit of {MAX_RESULT_PIXELS:,} "
            "pixels in memory. Check the pixel size, or write to "
            "disk (out= in Python, --format zarr on the command line)."
        )


@reporting_memory()
def segment_in_memory(job: Job, monitor: Monitor) -> Segmentation:
    _check_fits(job, 1)
    arrays = ResultArrays(job.grid.shape, engine.predictor_of(job).network.rate_stride)
    return _label_in_memory(job, arrays, _area(job, monitor, skip_glass=False), monitor)


@reporting_memory()
def segment_to_disk(
    job: Job,
    path: Path,
    monitor: Monitor,
    skip_glass: bool = True,
    started: Callable[[ZarrResult], None] = lambda arrays: None,
) -> Segmentation:
    """Reuses whatever an earlier run left at `path`. `started` gets the arrays as they fill."""
    path = path.expanduser().absolute()
    arrays = zarr_store.finished_result(path)
    if arrays is None or arrays.provenance.digest != job.provenance.digest:
        area = _area(job, monitor, skip_glass)
        stride = engine.predictor_of(job).network.rate_stride
        with zarr_store.producing(path, job.provenance, stride) as arrays:
            started(arrays)
            arrays.count = engine.run(job, arrays, area, monitor)
    return Segmentation(job.grid, arrays, arrays.count or 0, job)


def relabel(job: Job, arrays: ResultArrays, monitor: Monitor) -> Segmentation:
    if isinstance(arrays, ZarrResult):
        return segment_to_disk(job, arrays.path, monitor)
    have = cells_of(arrays.done, arrays.shape)
    area = replace(_area(job, monitor, skip_glass=False), wanted=have, allowed=have)
    return _label_in_memory(job, arrays.unlabelled(), area, monitor)


def _label_in_memory(job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> Segmentation:
    count = engine.run(job, arrays, area, monitor)
    with arrays.labels[0].editing(Box.of(arrays.shape)) as labels:
        renumber(labels, count)
    return Segmentation(job.grid, arrays, count, job)


def _area(job: Job, monitor: Monitor, skip_glass: bool) -> Area:
    if job.regions is not None:
        return area_of(job.regions, job.grid, job.ignored)
    area = tissue_area(job, monitor) if skip_glass else Area.whole(job.grid.shape)
    if job.ignored:
        rest = area_of(None, job.grid, job.ignored)
        return replace(rest, wanted=rest.wanted & area.wanted)
    return area
