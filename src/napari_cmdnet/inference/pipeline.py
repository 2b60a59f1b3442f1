"""Fill the arrays of one plane's result: choose the area, run the engine, number the objects.

Each function returns the arrays and the number of objects, from which a `Segmentation` is made.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from napari_cmdnet.core.errors import reporting_memory
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.inference import engine
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.labeller import renumber
from napari_cmdnet.inference.regions import region_area
from napari_cmdnet.inference.tiling import Area, cell_mask, tissue_area
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult


def run_in_memory(job: Job, monitor: Monitor) -> tuple[ResultArrays, int]:
    """Run a job into new arrays in memory."""
    rate_stride = engine.predictor_of(job).network.rate_stride
    arrays = ResultArrays(job.grid.shape, rate_stride)
    area = _choose_area(job, monitor, skip_glass=False)
    return arrays, _run_and_renumber(job, arrays, area, monitor)


def run_to_disk(
    job: Job,
    path: Path,
    monitor: Monitor,
    skip_glass: bool = True,
    started: Callable[[ZarrResult], None] = lambda arrays: None,
) -> tuple[ZarrResult, int]:
    """Run a job into the OME-Zarr result at `path`, unless that is this job's result already.

    The arguments are those of `segment_to_disk`.
    """
    path = path.expanduser().absolute()
    arrays = zarr_store.finished_result(path)
    if arrays is None or arrays.provenance.digest != job.provenance.digest:
        area = _choose_area(job, monitor, skip_glass)
        rate_stride = engine.predictor_of(job).network.rate_stride
        with zarr_store.writing_result(path, job.provenance, rate_stride) as arrays:
            started(arrays)
            arrays.count = engine.run(job, arrays, area, monitor)
    return arrays, arrays.count or 0


def relabel(job: Job, arrays: ResultArrays, monitor: Monitor) -> tuple[ResultArrays, int]:
    """Label the maps in `arrays` again, with the job's thresholds.

    On disk the new labels replace the old. In memory they share the maps, and the old stay.
    """
    if isinstance(arrays, ZarrResult):
        with reporting_memory():
            return run_to_disk(job, arrays.path, monitor)
    has_maps = cell_mask(arrays.done, arrays.shape)
    area = _choose_area(job, monitor, skip_glass=False)
    area = replace(area, wanted=has_maps, allowed=has_maps)
    relabelled = arrays.unlabelled()
    return relabelled, _run_and_renumber(job, relabelled, area, monitor)


def _choose_area(job: Job, monitor: Monitor, skip_glass: bool) -> Area:
    """Return the job's regions, or else the tissue or the whole grid, less what it ignores."""
    if job.regions is not None:
        return region_area(job.regions, job.grid, job.ignored)
    area = tissue_area(job, monitor) if skip_glass else Area.whole(job.grid.shape)
    if not job.ignored:
        return area
    not_ignored = region_area(None, job.grid, job.ignored)
    return replace(not_ignored, wanted=not_ignored.wanted & area.wanted)


def _run_and_renumber(job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> int:
    """Fill arrays in memory, and number the objects in raster order. Return how many there are."""
    count = engine.run(job, arrays, area, monitor)
    with arrays.labels[0].editing(Box.from_shape(arrays.shape)) as labels:
        renumber(labels, count)
    return count
