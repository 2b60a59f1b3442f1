"""Run the network and the labeller over an area, tile by tile: one engine for crops and slides.

The calling thread runs the network, while one pool reads ahead and another stores and labels
behind it. Few tiles are in flight at once, so memory does not grow with the image. Tiles whose
maps the result already has are only labelled: that is how runs resume and thresholds change.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import reporting_memory
from napari_cmdnet.core.geometry import Box, round_up
from napari_cmdnet.core.progress import Monitor, core_count
from napari_cmdnet.inference.glass import tissue_area
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.labeller import Labeller, renumber
from napari_cmdnet.inference.predictor import (
    Predictor,
    Window,
    canvas_for,
    extent_for,
    predictor_for,
)
from napari_cmdnet.inference.regions import region_area
from napari_cmdnet.inference.tiling import (
    CELL,
    Area,
    Cells,
    cell_mask,
    dilate_cells,
    halo_for,
    plan_tiles,
)
from napari_cmdnet.labels import zarr_store
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.models.card import PostProcessing

T = TypeVar("T")

# An object that leaves the planned tiles is followed this many cells in each round. Fewer would be
# mostly halo, and more would pass the end of most objects. A huge one is given ever more room.
_FOLLOW_CELLS = (6, 6, 6, 6, 8, 16, 32, 64)
# Labelling stored maps takes about this share of the time that making them does.
_STORED_COST = 0.1
_MAX_THREADS = 12
_POLL_SECONDS = 0.05

# Once a preview has maps of more grid pixels than this, it drops them all.
_MAX_PREVIEW_PIXELS = 1 << 26
# So far around the view is segmented with it, so that the holes of objects at its edge close.
_PREVIEW_MARGIN_CELLS = 6


def predictor_of(job: Job) -> Predictor:
    """Return the shared predictor for a job's model, device and precision."""
    return predictor_for(job.model, job.settings.device, job.settings.precision == "float32")


def run_in_memory(job: Job, monitor: Monitor) -> tuple[ResultArrays, int]:
    """Run a job into new arrays in memory. Return them, and the number of objects."""
    rate_stride = predictor_of(job).network.rate_stride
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
        rate_stride = predictor_of(job).network.rate_stride
        with zarr_store.writing_result(path, job.provenance, rate_stride) as arrays:
            started(arrays)
            arrays.count = run(job, arrays, area, monitor)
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
    area = Area.whole(job.grid.shape)
    if skip_glass:
        area = tissue_area(job, predictor_of(job), monitor)
    if not job.ignored:
        return area
    not_ignored = region_area(None, job.grid, job.ignored)
    return replace(not_ignored, wanted=not_ignored.wanted & area.wanted)


def _run_and_renumber(job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> int:
    """Fill arrays in memory, and number the objects in raster order. Return how many there are."""
    count = run(job, arrays, area, monitor)
    with arrays.labels[0].editing(Box.from_shape(arrays.shape)) as labels:
        renumber(labels, count)
    return count


def run(job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> int:
    """Fill `arrays`, whose labels are empty, over `area`. Return the number of objects."""
    if job.is_blank:
        return 0
    return _Engine(job, arrays, area, monitor).run()


class _Engine:
    """The threads and the progress of one call of `run`."""

    def __init__(self, job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> None:
        self.job = job
        self.arrays = arrays
        self.area = area
        self.monitor = monitor
        self.predictor = predictor_of(job)
        self.labeller = Labeller(arrays, area, job.labelling, job.labelling_unit)
        self.tile_size = round_up(job.settings.tile_size or self.predictor.tile_size, CELL)
        self.halo = halo_for(self.tile_size, job.model.card.halo)

        on_cpu = self.predictor.device.type == "cpu"
        self.prefetch = 1 if on_cpu else min(core_count(), _MAX_THREADS)
        """How many tiles are read ahead of the network. One more may be labelled behind it."""
        self.readers = ThreadPoolExecutor(self.prefetch, "cmdnet-read")
        self.finishers = ThreadPoolExecutor(self.prefetch + 1, "cmdnet-label")
        self.finishing: deque[Future[None]] = deque()
        self.failures: list[BaseException] = []
        self.next_turn = 0

        self.work_planned = 0.0
        self.work_done = 0.0
        self.share_reported = 0.0
        self.progress_lock = threading.Lock()

    def run(self) -> int:
        """Segment the wanted cells, and then those into which objects go on, until none does."""
        try:
            needed = wanted = self.area.wanted
            covered = np.zeros_like(wanted)
            follow_cells = chain(_FOLLOW_CELLS, repeat(_FOLLOW_CELLS[-1]))
            while needed.any():
                covered |= self._segment_cells(needed, wanted, covered)
                needed = self.labeller.awaited_cells()
                wanted = dilate_cells(needed, next(follow_cells)) & self.area.allowed
            count = self.labeller.finish(self.next_turn)
        finally:
            self.labeller.abandon()
            self.readers.shutdown(cancel_futures=True)
            self.finishers.shutdown()  # what the network has made is stored, even after a fault
            self.predictor.end_run()
        self.monitor.progress(1.0)
        return count

    def _segment_cells(self, needed: Cells, wanted: Cells, covered: Cells) -> Cells:
        """Segment the needed cells, and return the cells of the tiles.

        Args:
            needed: The cells that must be segmented now.
            wanted: Those and the ones around them, which are taken along if they share a tile.
                On their own they would be thin strips, which cost mostly halo.
            covered: The cells of earlier rounds, which no tile may overlap.
        """
        shape = self.arrays.shape
        whole = Box.from_shape(shape)
        has_maps = cell_mask(self.arrays.done, shape)
        stored_tiles = plan_tiles(wanted, covered | ~has_maps, self.predictor.tile_size, halo=0)
        stored_tiles = [tile & whole for tile in stored_tiles]
        new_tiles = plan_tiles(wanted, covered | has_maps, self.tile_size, self.halo)
        new_tiles = [tile & whole for tile in new_tiles if needed[tile.coarser(CELL).slices].any()]
        stored_work = _STORED_COST * sum(tile.area for tile in stored_tiles)
        self.work_planned += sum(tile.area for tile in new_tiles) + stored_work

        for tile in self._nearest_first(stored_tiles):
            self._finish_later(tile, maps=None)
        for windows in self._batches(new_tiles):
            predicted = self.predictor.predict(windows, self.job.settings.tta, self._check)
            for window, maps in zip(windows, predicted, strict=True):
                self._finish_later(window.box, maps)
        self._wait_for_finishers(leave=0)
        return cell_mask(stored_tiles + new_tiles, shape)

    def _nearest_first(self, tiles: list[Box]) -> Iterator[Box]:
        """Yield tiles by their distance from the monitor's focus, sorting anew when that moves."""
        centres = np.array([tile.centre for tile in tiles]).reshape(-1, 2) * self.job.grid.step
        remaining = deque(range(len(tiles)))
        focus = None
        while remaining:
            if self.monitor.focus not in (None, focus):
                focus = self.monitor.focus
                distances = np.abs(centres - focus).max(1)
                remaining = deque(sorted(remaining, key=distances.__getitem__))
            yield tiles[remaining.popleft()]

    def _batches(self, tiles: list[Box]) -> Iterator[list[Window]]:
        """Read tiles ahead, and yield them in batches. A batch does not wait to become full."""
        reading: deque[Future[Window]] = deque()
        upcoming = self._nearest_first(tiles)

        def read_ahead() -> None:
            while len(reading) < self.prefetch and (tile := next(upcoming, None)):
                reading.append(self.readers.submit(self._read, tile))

        read_ahead()
        batch: list[Window] = []
        while reading:
            batch.append(self._wait_for(reading.popleft()))
            read_ahead()
            is_full = (len(batch) + 1) * batch[0].extent.area > self.predictor.batch_pixels
            if is_full or not reading or not reading[0].done():
                yield batch
                batch = []

    def _read(self, tile: Box) -> Window:
        alignment = self.predictor.network.alignment
        canvas = canvas_for(self.arrays.shape, alignment, self.job.model.card.mirror)
        extent = extent_for(tile, self.halo, canvas)
        return Window(tile, extent, self.job.read(extent))

    def _finish_later(self, tile: Box, maps: Maps | None) -> None:
        """Hand a tile to the finishers, and wait if too many are with them."""
        self.finishing.append(self.finishers.submit(self._finish, self.next_turn, tile, maps))
        self.next_turn += 1
        self._wait_for_finishers(leave=self.prefetch + 1)

    def _finish(self, turn: int, tile: Box, maps: Maps | None) -> None:
        """Store a tile's maps, or read them if they are None, and label the tile."""
        try:
            if maps is None:
                maps = self.arrays.read_probabilities(tile)
                work = _STORED_COST * tile.area
            else:
                maps = self._with_rates_in_image_pixels(maps)
                self.arrays.write_maps(tile, maps)
                work = tile.area
            self.labeller.add(turn, tile, maps)
            self._report(work)
        except BaseException as error:
            self.failures.append(error)
            self.labeller.abandon()

    def _with_rates_in_image_pixels(self, maps: Maps) -> Maps:
        if maps.rate is None:
            return maps
        return maps._replace(rate=maps.rate * np.float32(np.mean(self.job.grid.step)))

    def _report(self, work: float) -> None:
        """Add to the progress. Later rounds may plan more work, so it neither ends nor falls."""
        with self.progress_lock:
            self.work_done += work
            share = min(self.work_done / self.work_planned, 0.999)
            self.share_reported = max(self.share_reported, share)
            self.monitor.progress(self.share_reported)

    def _wait_for_finishers(self, leave: int) -> None:
        """Wait until at most `leave` tiles are unfinished."""
        while len(self.finishing) > leave:
            self._wait_for(self.finishing.popleft())
        self._check()

    def _wait_for(self, future: Future[T]) -> T:
        """Return a future's result, watching for a failure or a cancel meanwhile."""
        while not wait([future], _POLL_SECONDS).done:
            self._check()
        return future.result()

    def _check(self) -> None:
        """Raise if a finisher has failed or the run is cancelled."""
        if self.failures:
            raise self.failures[0]
        self.monitor.check()


class Preview:
    """A job that is run on one view at a time, with a cache of its maps."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._arrays: ResultArrays | None = None

    def labels(self, box: Box, labelling: PostProcessing, monitor: Monitor) -> NDArray[np.uint32]:
        """Return the labels in `box` of the grid, running the network only where it is needed."""
        job = replace(self.job, labelling=labelling)
        shape = job.grid.shape
        if (
            self._arrays is None
            or sum(done.area for done in self._arrays.done) > _MAX_PREVIEW_PIXELS
        ):
            rate_stride = predictor_of(job).network.rate_stride
            self._arrays = ResultArrays(shape, rate_stride, sparse=True)
        arrays = self._arrays.unlabelled()
        around_view = dilate_cells(cell_mask([box], shape), _PREVIEW_MARGIN_CELLS)
        area = Area(wanted=around_view, allowed=around_view)
        count = run(job, arrays, area, monitor)
        labels = arrays.labels[0].read(box)
        renumber(labels, count)
        return labels
