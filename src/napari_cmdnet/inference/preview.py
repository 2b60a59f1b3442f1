"""Segment what is on screen, and keep the network's maps for when the view comes back."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.inference import engine
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.labeller import renumber
from napari_cmdnet.inference.tiling import Area, cells_of, dilated
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.models.card import Labelling

_KEPT_PIXELS = 1 << 26
# An object that leaves the view is followed this far, so that its holes close.
_REACH_CELLS = 6


class Preview:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._arrays: ResultArrays | None = None

    def labels(self, box: Box, labelling: Labelling, monitor: Monitor) -> NDArray[np.uint32]:
        """The objects in `box` of the grid."""
        job, shape = replace(self.job, labelling=labelling), self.job.grid.shape
        if self._arrays is None or sum(done.area for done in self._arrays.done) > _KEPT_PIXELS:
            stride = engine.predictor_of(job).network.rate_stride
            self._arrays = ResultArrays(shape, stride, sparse=True)
        arrays, wanted = self._arrays.unlabelled(), cells_of([box], shape)
        count = engine.run(job, arrays, Area(wanted, dilated(wanted, _REACH_CELLS)), monitor)
        labels = arrays.labels[0].read(box)
        renumber(labels, count)
        return labels
