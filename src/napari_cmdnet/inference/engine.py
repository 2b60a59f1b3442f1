"""The one engine, for a crop and for a slide.

The calling thread runs the network, while one pool reads ahead and another stores and labels
behind it. Few tiles are in flight at once, so memory does not grow with the image. Tiles whose
maps the result already has are only labelled: that is how runs resume and thresholds change.
"""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import chain, repeat
from typing import TypeVar

import numpy as np

from napari_cmdnet.core.geometry import Box, round_up
from napari_cmdnet.core.progress import Monitor, core_count
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.labeller import Labeller
from napari_cmdnet.inference.predictor import Predictor, Window, extent_for, predictor_for
from napari_cmdnet.inference.tiling import CELL, Area, Cells, cells_of, cover, dilated, halo_for
from napari_cmdnet.labels.result import Maps, ResultArrays

T = TypeVar("T")

# An object that leaves the planned tiles is followed this many cells in each round. Thin strips
# cost mostly halo, so one that goes on is given much more room.
_FOLLOW_CELLS = (6, 18, 54)
# Labelling stored maps takes about this share of the time that making them does.
_STORED_COST = 0.1
_MOST_THREADS = 12


def predictor_of(job: Job) -> Predictor:
    return predictor_for(job.model, job.settings.device, job.settings.precision == "float32")


def run(job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> int:
    """Fill `arrays`, whose labels are empty, over `area`. Returns the number of objects."""
    return 0 if job.is_blank else _Run(job, arrays, area, monitor).run()


class _Run:
    def __init__(self, job: Job, arrays: ResultArrays, area: Area, monitor: Monitor) -> None:
        self.job, self.arrays, self.area, self.monitor = job, arrays, area, monitor
        self.predictor = predictor_of(job)
        self.labeller = Labeller(arrays, area, job.labelling, job.model.card.pixel_size or 1)
        self.tile_size = round_up(job.settings.tile_size or self.predictor.tile_size, CELL)
        self.halo = halo_for(self.tile_size, job.model.card.halo)
        on_cpu = self.predictor.device.type == "cpu"
        self.depth = 1 if on_cpu else min(core_count(), _MOST_THREADS)
        self.readers = ThreadPoolExecutor(self.depth, "cmdnet-read")
        self.finishers = ThreadPoolExecutor(self.depth + 1, "cmdnet-label")
        self.finishing: deque[Future[None]] = deque()
        self.failures: list[BaseException] = []
        self.turn = 0
        self.work = self.work_done = self.share_told = 0.0
        self.telling = threading.Lock()

    def run(self) -> int:
        try:
            taken = np.zeros_like(self.area.wanted)
            wanted, reaches = self.area.wanted, chain(_FOLLOW_CELLS, repeat(_FOLLOW_CELLS[-1]))
            while wanted.any():
                taken |= self._round(wanted, taken)
                wanted = dilated(self.labeller.stitcher.awaited(), next(reaches))
                wanted &= self.area.allowed & ~taken
            count = self.labeller.finish(self.turn)
        finally:
            self.labeller.abandon()
            self.readers.shutdown(cancel_futures=True)
            self.finishers.shutdown()  # what the network has made is stored, even after a fault
            self.predictor.rest()
        self.monitor.progress(1.0)
        return count

    def _round(self, wanted: Cells, taken: Cells) -> Cells:
        """Segment the wanted cells, and return those that were covered."""
        shape = self.arrays.shape
        have = cells_of(self.arrays.done, shape)
        stored, new = (
            [box & Box.of(shape) for box in boxes]
            for boxes in (
                cover(wanted, taken | ~have, self.predictor.tile_size, 0),
                cover(wanted, taken | have, self.tile_size, self.halo),
            )
        )
        self.work += sum(box.area for box in new) + _STORED_COST * sum(box.area for box in stored)
        for box in self._nearest_first(stored):
            self._finish_later(box, None)
        for windows in self._batches(new):
            predicted = self.predictor.predict(windows, self.job.settings.tta, self._check)
            for window, maps in zip(windows, predicted, strict=True):
                self._finish_later(window.box, maps)
        self._drain(0)
        return cells_of(stored + new, shape)

    def _nearest_first(self, boxes: list[Box]) -> Iterator[Box]:
        centres = np.array([box.centre for box in boxes]).reshape(-1, 2) * self.job.grid.step
        remaining, focus = deque(range(len(boxes))), None
        while remaining:
            if self.monitor.focus not in (None, focus):
                focus = self.monitor.focus
                distances = np.abs(centres - focus).max(1)
                remaining = deque(sorted(remaining, key=distances.__getitem__))
            yield boxes[remaining.popleft()]

    def _batches(self, boxes: list[Box]) -> Iterator[list[Window]]:
        reading: deque[Future[Window]] = deque()
        upcoming = self._nearest_first(boxes)
        batch: list[Window] = []

        def read_ahead() -> None:
            while len(reading) < self.depth and (box := next(upcoming, None)):
                reading.append(self.readers.submit(self._read, box))

        read_ahead()
        while reading:
            batch.append(self._result(reading.popleft()))
            read_ahead()
            is_full = (len(batch) + 1) * batch[0].extent.area > self.predictor.batch_pixels
            if is_full or not reading or not reading[0].done():
                yield batch
                batch = []

    def _read(self, box: Box) -> Window:
        card, alignment = self.job.model.card, self.predictor.network.alignment
        canvas = Box.of(self.arrays.shape).coarser(alignment).finer(alignment).grown(card.mirror)
        extent = extent_for(box, self.halo, canvas)
        return Window(box, extent, self.job.read(extent))

    def _finish_later(self, box: Box, maps: Maps | None) -> None:
        self.finishing.append(self.finishers.submit(self._finish, self.turn, box, maps))
        self.turn += 1
        self._drain(self.depth + 1)

    def _finish(self, turn: int, box: Box, maps: Maps | None) -> None:
        try:
            cost = _STORED_COST if maps is None else 1
            if maps is None:
                maps = self.arrays.read_probabilities(box)
            else:
                if maps.rate is not None:
                    maps = maps._replace(rate=maps.rate * np.float32(np.mean(self.job.grid.step)))
                self.arrays.write_maps(box, maps)
            self.labeller.add(turn, box, maps)
            with self.telling:
                self.work_done += cost * box.area
                self.share_told = max(self.share_told, min(self.work_done / self.work, 0.999))
                self.monitor.progress(self.share_told)
        except BaseException as error:
            self.failures.append(error)
            self.labeller.abandon()

    def _drain(self, keep: int) -> None:
        while len(self.finishing) > keep:
            self._result(self.finishing.popleft())
        self._check()

    def _result(self, future: Future[T]) -> T:
        while not wait([future], 0.05).done:
            self._check()
        return future.result()

    def _check(self) -> None:
        if self.failures:
            raise self.failures[0]
        self.monitor.check()
