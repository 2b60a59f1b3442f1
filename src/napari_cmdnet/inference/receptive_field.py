"""Where the adaptive convolution samples, and which pixels a prediction rests on.

Points are (row, column), with pixel centres at whole numbers.
"""

from functools import lru_cache
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.tiling import CELL
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.models.model import Model

if TYPE_CHECKING:
    from napari_cmdnet.networks.base import Network

_OFFSETS = np.array(list(product((-1, 0, 1), repeat=2)))
_MAX_REACH = 256


class Kernel(NamedTuple):
    taps: NDArray[np.float64]
    """The nine places in the order of the kernel's weights, in the rate field's own pixels."""
    spacing: float
    """In image pixels."""


def kernel_at(arrays: ResultArrays, grid: Grid, point: ArrayLike) -> Kernel | None:
    """At a point in the rate field's own pixels. None where the network has not been."""
    if not (arrays.rate and arrays.rate_stride):
        return None
    stride, (row, column) = arrays.rate_stride, np.floor(np.add(point, 0.5)).astype(int).tolist()
    cell = Box(row, column, row + 1, column + 1)
    if not (cell & arrays.rate[0].box).area:
        return None
    spacing = float(arrays.rate[0].read(cell)[0, 0])
    if not spacing and not any((cell.finer(stride) & box).area for box in arrays.done):
        return None
    return Kernel((row, column) + _OFFSETS * spacing / (stride * np.mean(grid.step)), spacing)


class ReceptiveField(NamedTuple):
    box: Box
    """Of the model's grid."""
    influence: NDArray[np.float32]
    """The size of the object logit's gradient by each pixel of the box."""
    radius: float
    """Of the circle that holds half of the influence, in image pixels."""


@lru_cache(2)
def _network(model: Model) -> "Network":
    """Not the predictor's, whose fused layers have no gradients."""
    return model.network().requires_grad_(False)


def receptive_field(job: Job, pixel: ArrayLike, monitor: Monitor | None = None) -> ReceptiveField:
    """The effective receptive field of a pixel of the image."""
    import torch

    from napari_cmdnet.inference.predictor import extent_for

    monitor, grid, card = monitor or Monitor(), job.grid, job.model.card
    row, column = np.floor(np.add(pixel, 0.5) / grid.step).astype(int).tolist()
    here, whole, network = (
        Box(row, column, row + 1, column + 1),
        Box.of(grid.shape),
        _network(job.model),
    )
    if not (here & whole).area:
        raise InputError("That point is outside the image.")
    canvas = whole.coarser(network.alignment).finer(network.alignment).grown(card.mirror)
    extent = extent_for(here, min(max(2 * card.halo, CELL), _MAX_REACH), canvas)
    monitor.check()
    pixels = torch.from_numpy(job.read(extent)).requires_grad_()
    logit = network(pixels.permute(2, 0, 1)[None]).logits[0, 0][here.within(extent)]
    monitor.check()
    (gradient,) = torch.autograd.grad(logit.sum(), pixels)
    box = extent & whole
    influence = gradient.norm(dim=2).numpy()[box.within(extent)]
    rows, columns = np.ogrid[box.slices]
    distances = np.hypot((rows - row) * grid.step[0], (columns - column) * grid.step[1]).ravel()
    order = np.argsort(distances)
    running = np.cumsum(influence.ravel()[order], dtype=np.float64)
    radius = distances[order[np.searchsorted(running, running[-1] / 2)]]
    return ReceptiveField(box, influence, max(float(radius), min(grid.step) / 2))
