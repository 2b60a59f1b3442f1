"""Whole batches of turned, zoomed and warped crops, in a few kernels on the training device.

A batch depends on nothing but its random generator, so a resumed run draws what it would have.
"""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.training.loss import targets_of
from napari_cmdnet.training.memory import require_memory
from napari_cmdnet.training.recipes import Augmentation
from napari_cmdnet.training.samples import Sample

LATTICE = 6
_CENTRES_PER_SAMPLE = 1024
_PRESUMED_WEIGHT = 0.1


class Batch(NamedTuple):
    pixels: Tensor
    """(batch, 3, side, side), normalised."""
    target: Tensor
    """(batch, 2, side, side): object and contour."""
    weight: Tensor
    """(batch, 1, side, side), 0 where nothing is known."""


class Atlas:
    """All samples, end to end in one tensor on the device: 12 bytes for each of their pixels."""

    def __init__(
        self,
        samples: Iterable[Sample],
        side: int,
        contour_radius: int,
        device: torch.device,
        whole: bool = False,
    ) -> None:
        """Crops lie around a sample's focus or, if `whole`, around its middle."""
        self._side, self._device = side, device
        random, held = np.random.default_rng(0), 0
        planes, shapes, centres, areas = [], [], [], []
        for sample in samples:
            focus = np.flatnonzero(sample.known if sample.focus is None else sample.focus)
            if not len(focus):
                continue
            trust = sample.known.astype(np.float32)
            if sample.presumed is not None:
                trust[sample.presumed] = _PRESUMED_WEIGHT
            targets = targets_of(sample.labels, trust, contour_radius)
            planes.append(torch.from_numpy(np.dstack((sample.pixels, *targets))).half())
            shape = np.array(sample.shape)
            margin = 0.45 * shape if whole else np.minimum(shape / 2, side / 3)
            places = np.unravel_index(random.choice(focus, _CENTRES_PER_SAMPLE), sample.shape)
            centres.append(np.stack(places, 1).clip(margin, shape - margin))
            shapes.append(shape)
            areas.append(len(focus))
            require_memory(2 * (held := held + planes[-1].nbytes))  # they are copied once
        if not planes:
            raise InputError(
                "What is annotated is smaller than one pixel of the model. Check the pixel size."
            )
        self._planes = torch.cat([plane.flatten(0, 1) for plane in planes]).to(device)
        self._centres, sizes = np.stack(centres), np.prod(shapes, 1)
        self._places = np.column_stack((np.cumsum(sizes) - sizes, shapes))
        # Between equal shares and equal density, so that one large sample cannot drown the rest.
        shares = np.cumsum(np.array(areas, float) ** 0.75)
        self._limits = shares[:-1] / shares[-1]

    def draw(self, count: int, changes: Augmentation, random: np.random.Generator) -> Batch:
        # One from each equal part of the samples, which is more even than chance.
        chosen = np.searchsorted(self._limits, (np.arange(count) + random.random(count)) / count)
        centres = self._centres[chosen, random.integers(_CENTRES_PER_SAMPLE, size=count)]
        lattice = self._lattice(count, changes, random) + centres[:, :, None, None]
        places = torch.from_numpy(self._places[chosen]).to(self._device)[:, :, None, None]
        start, width, last = places[:, 0], places[:, 2], places[:, 1:] - 1
        points = smooth_field(lattice, self._side, self._device)
        points = last - (points.remainder((2 * last).clamp(min=1)) - last).abs()  # mirrored
        below = points.clamp_(min=0).long()
        corners, beyond = (below, torch.minimum(below + 1, last)), points - below
        shares = 1 - beyond, beyond
        planes = torch.zeros(count, self._side, self._side, 6, device=self._device)
        for y, x in product((0, 1), repeat=2):
            index = start + corners[y][:, 0] * width + corners[x][:, 1]
            values = self._planes.index_select(0, index.flatten()).view_as(planes)
            planes.addcmul_(values, (shares[y][:, 0] * shares[x][:, 1])[..., None])
        planes = planes.permute(0, 3, 1, 2)
        return Batch(planes[:, :3], planes[:, 3:5], planes[:, 5:])

    def _lattice(
        self, count: int, changes: Augmentation, random: np.random.Generator
    ) -> NDArray[np.float64]:
        """(crop, row or column, LATTICE, LATTICE), around zero."""
        angle = random.uniform(0, 2 * math.pi, count)
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        sizes = np.exp(random.uniform(-changes.zoom, changes.zoom, count)) * np.ones((2, 1))
        sizes[0] *= np.exp(random.uniform(-changes.stretch, changes.stretch, count))
        sizes[0] *= random.choice((-1, 1), count)
        square = (np.indices((LATTICE, LATTICE)) / (LATTICE - 1) - 0.5) * (self._side - 1)
        lattice = np.einsum("ijb,jb,jyx->biyx", turn, sizes, square)
        return random.normal(lattice, random.uniform(0, changes.warp, (count, 1, 1, 1)))


def on_device(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(device)


def smooth_field(lattice: NDArray[np.float64], side: int, device: torch.device) -> Tensor:
    return F.interpolate(on_device(lattice, device), side, mode="bilinear", align_corners=True)
