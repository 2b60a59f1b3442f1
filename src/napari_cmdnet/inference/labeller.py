"""Turn tiles of probabilities into painted objects, on many threads and in a repeatable order."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from napari_cmdnet.errors import Cancelled
from napari_cmdnet.geometry import Box
from napari_cmdnet.inference.foreground import Foreground
from napari_cmdnet.inference.objects import find_objects
from napari_cmdnet.inference.painting import Painter
from napari_cmdnet.inference.stitching import Stitcher
from napari_cmdnet.inference.tiling import Area
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.storage.result import Maps, ResultArrays


class Labeller:
    """Tiles are numbered from 0 by the caller, who must start them in that order."""

    def __init__(self, arrays: ResultArrays, area: Area, labelling: Labelling, unit: float) -> None:
        self.stitcher = Stitcher(area)
        self.painter = Painter(arrays.labels)
        self._area, self._labelling, self._unit, self._shape = area, labelling, unit, arrays.shape
        self._stitching, self._numbering = _Turns(), _Turns()

    def add(self, turn: int, box: Box, maps: Maps) -> None:
        foreground = Foreground.of(box, maps, self._labelling)
        with self._stitching.take(turn):
            whole = self.stitcher.add(box, foreground)
        self._paint(turn, whole)

    def finish(self, turn: int) -> int:
        """Paint what still waits for a tile that will not come, and count the objects."""
        self._paint(turn, self.stitcher.rest())
        return self.painter.count

    def abandon(self) -> None:
        """Release the threads that wait for a tile that failed."""
        self._stitching.abandon()
        self._numbering.abandon()

    def _paint(self, turn: int, whole: Foreground) -> None:
        objects = find_objects(whole, self._labelling, self._unit, self._shape)
        if self._area.touches:
            objects = objects.keep(np.bincount(objects.owner, self._area.touches(objects.runs)) > 0)
        with self._numbering.take(turn):
            labels = self.painter.number(objects)
        self.painter.paint(objects.runs, labels)


class _Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next = 0
        self._abandoned = False

    @contextmanager
    def take(self, turn: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._abandoned or self._next == turn)
            if self._abandoned:
                raise Cancelled
            yield
            self._next += 1
            self._changed.notify_all()

    def abandon(self) -> None:
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()
