"""Segment what is on screen, and keep the network's maps for when the view comes back."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.inference import engine
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.labeller import renumber
from napari_cmdnet.inference.tiling import Area, cell_mask, dilate_cells
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.models.card import PostProcessing

# Once maps of more grid pixels than this are kept, they are all dropped.
_KEPT_PIXELS = 1 << 26
# An object that leaves the view is followed this far, so that its holes close.
_FOLLOW_CELLS = 6


class Preview:
    """A job that is run on one view at a time, with a cache of its maps."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._arrays: ResultArrays | None = None

    def labels(self, box: Box, labelling: PostProcessing, monitor: Monitor) -> NDArray[np.uint32]:
        """Return the labels in `box` of the grid, running the network only where it is needed."""
        job = replace(self.job, labelling=labelling)
        shape = job.grid.shape
        if self._arrays is None or sum(done.area for done in self._arrays.done) > _KEPT_PIXELS:
            rate_stride = engine.predictor_of(job).network.rate_stride
            self._arrays = ResultArrays(shape, rate_stride, sparse=True)
        arrays = self._arrays.unlabelled()
        in_view = cell_mask([box], shape)
        area = Area(wanted=in_view, allowed=dilate_cells(in_view, _FOLLOW_CELLS))
        count = engine.run(job, arrays, area, monitor)
        labels = arrays.labels[0].read(box)
        renumber(labels, count)
        return labels
