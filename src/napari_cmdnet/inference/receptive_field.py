"""Find where the adaptive convolution samples, and which pixels a prediction rests on.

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

_TAP_OFFSETS = np.array(list(product((-1, 0, 1), repeat=2)))
# How far from a pixel its receptive field is sought, in grid pixels.
_MAX_REACH = 256


class Kernel(NamedTuple):
    """The places that the adaptive convolution samples for one pixel."""

    taps: NDArray[np.float64]
    """The nine places in the order of the kernel's weights, in the rate field's own pixels."""
    spacing: float
    """The distance between neighbouring taps, in image pixels."""


def kernel_at(arrays: ResultArrays, grid: Grid, point: ArrayLike) -> Kernel | None:
    """Return the kernel at a point that is given in the rate field's own pixels.

    It is None where the network has not been, and for a model without a rate field.
    """
    if not (arrays.rate and arrays.rate_stride):
        return None
    rates = arrays.rate[0]
    stride = arrays.rate_stride
    row, column = np.floor(np.add(point, 0.5)).astype(int).tolist()
    pixel = Box(row, column, row + 1, column + 1)
    if not (pixel & rates.box).area:
        return None
    spacing = float(rates.read(pixel)[0, 0])
    if not spacing and not any((pixel.finer(stride) & tile).area for tile in arrays.done):
        return None
    image_pixels_per_rate = stride * np.mean(grid.step)
    return Kernel((row, column) + _TAP_OFFSETS * spacing / image_pixels_per_rate, spacing)


class ReceptiveField(NamedTuple):
    """How much the pixels around one pixel bear on its prediction."""

    box: Box
    """The part of the model's grid that was examined."""
    influence: NDArray[np.float32]
    """The size of the object logit's gradient by each pixel of the box."""
    radius: float
    """The radius of the circle that holds half of the influence, in image pixels."""


def receptive_field(job: Job, pixel: ArrayLike, monitor: Monitor | None = None) -> ReceptiveField:
    """Return the effective receptive field of a pixel of the image."""
    import torch

    from napari_cmdnet.inference.predictor import canvas_for, extent_for

    monitor = monitor or Monitor()
    grid = job.grid
    card = job.model.card
    row, column = np.floor(np.add(pixel, 0.5) / grid.step).astype(int).tolist()
    centre = Box(row, column, row + 1, column + 1)
    whole = Box.from_shape(grid.shape)
    if not (centre & whole).area:
        raise InputError("That point is outside the image.")

    network = _differentiable_network(job.model)
    reach = min(max(2 * card.halo, CELL), _MAX_REACH)
    extent = extent_for(centre, reach, canvas_for(grid.shape, network.alignment, card.mirror))
    monitor.check()
    pixels = torch.from_numpy(job.read(extent)).requires_grad_()
    object_logits = network(pixels.permute(2, 0, 1)[None]).logits[0, 0]
    monitor.check()
    (gradient,) = torch.autograd.grad(object_logits[centre.within(extent)].sum(), pixels)

    box = extent & whole
    influence = gradient.norm(dim=2).numpy()[box.within(extent)]
    rows, columns = np.ogrid[box.slices]
    distances = np.hypot((rows - row) * grid.step[0], (columns - column) * grid.step[1])
    radius = _weighted_median(distances.ravel(), influence.ravel())
    return ReceptiveField(box, influence, radius=max(radius, min(grid.step) / 2))


@lru_cache(2)
def _differentiable_network(model: Model) -> "Network":
    """Return a plain network, because the predictor's fused layers have no gradients."""
    return model.network().requires_grad_(False)


def _weighted_median(values: NDArray[np.float64], weights: NDArray[np.float32]) -> float:
    order = np.argsort(values)
    running = np.cumsum(weights[order], dtype=np.float64)
    return float(values[order[np.searchsorted(running, running[-1] / 2)]])
