"""Random turned, zoomed and warped crops of samples, made on the training device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box
from napari_cmdnet.training.loss import targets_of
from napari_cmdnet.training.samples import Sample

_CENTRES_PER_SAMPLE = 2048
_WARP_CELLS = 5
_WARP_PIXELS = 4.0
_STRETCH = 0.1
_PRESUMED_WEIGHT = 0.1


class Batch(NamedTuple):
    pixels: Tensor
    """(batch, 3, side, side), normalised."""
    target: Tensor
    """(batch, 2, side, side): object and contour."""
    weight: Tensor
    """(batch, 1, side, side), 0 where nothing is known."""


def crop_centres(
    known: np.ndarray,
    shape: tuple[int, int],
    margin: np.ndarray,
    count: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Rows and columns drawn from the flat indices `known`, kept `margin` from the edge."""
    places = np.unravel_index(random.choice(known, count), shape)
    return np.stack(places, 1).clip(margin, shape - margin)


def shares_of(areas: list[int]) -> np.ndarray:
    """Between equal shares and equal density, so that one large sample cannot drown the rest."""
    shares = np.array(areas, float) ** 0.75
    return shares / shares.sum()


class Crops:
    """Crops lie around known pixels, and are mirrored past a sample's edge."""

    def __init__(
        self,
        samples: Iterable[Sample],
        side: int,
        contour_radius: int,
        device: torch.device,
        random: np.random.Generator,
    ) -> None:
        self.side, self._device, self._random = side, device, random
        self._planes, self._centres, areas = [], [], []
        for sample in samples:
            if not len(known := np.flatnonzero(sample.known)):
                continue
            trust = sample.known.astype(np.float32)
            if sample.presumed is not None:
                trust[sample.presumed] = _PRESUMED_WEIGHT
            targets = targets_of(sample.labels, trust, contour_radius)
            planes = torch.from_numpy(np.dstack((sample.pixels, *targets)))
            self._planes.append(planes.to(device, torch.float16))
            margin = np.minimum(np.array(sample.shape) / 2, side / 3)
            self._centres.append(
                crop_centres(known, sample.shape, margin, _CENTRES_PER_SAMPLE, random)
            )
            areas.append(len(known))
        if not areas:
            raise InputError(
                "What is annotated is smaller than one pixel of the model. Check the pixel size."
            )
        self._shares = shares_of(areas)
        self._position = random.random()

    def draw(self, count: int, zoom: float) -> Batch:
        """`zoom` is the greatest change of size, as a natural logarithm."""
        planes = torch.cat([self._crop(self._next_sample(), zoom) for _ in range(count)])
        return Batch(planes[:, :3], planes[:, 3:5], planes[:, 5:])

    def _next_sample(self) -> int:
        """Golden-ratio steps visit the samples more evenly than chance would."""
        self._position = (self._position + (5**0.5 - 1) / 2) % 1
        return int(np.searchsorted(self._shares.cumsum()[:-1], self._position))

    def _crop(self, index: int, zoom: float) -> Tensor:
        random, planes = self._random, self._planes[index]
        row, column = self._centres[index][random.integers(_CENTRES_PER_SAMPLE)]
        angle = random.uniform(0, 2 * math.pi)
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        sizes = np.exp(random.uniform(-zoom, zoom) + random.uniform(-_STRETCH, _STRETCH, 2))
        sizes[0] *= random.choice((-1, 1))
        axis = np.linspace(-0.5, 0.5, _WARP_CELLS) * (self.side - 1)
        lattice = np.stack(np.meshgrid(axis, axis), -1) * sizes @ turn
        lattice += random.normal(0, random.uniform(0, _WARP_PIXELS), lattice.shape)
        reach = math.ceil(np.abs(lattice).max()) + 2
        box = Box(int(row), int(column), int(row), int(column)).grown(reach) & Box.of(planes.shape)
        lattice = (lattice + np.array([column - box.left, row - box.top])) / box.shape[::-1]
        coarse = torch.from_numpy((2 * lattice - 1).astype(np.float32)).to(self._device)
        grid = F.interpolate(
            coarse.permute(2, 0, 1)[None], self.side, mode="bilinear", align_corners=True
        )
        window = planes[box.slices].float().permute(2, 0, 1)[None]
        return F.grid_sample(
            window, grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False
        )
