"""Suggestive annotation (Yang et al., 2017): of the regions that the model is least sure of, offer
those that together look most like all the rest."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, round_up
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing.approved import ApprovedRegion
from napari_cmdnet.formats.datasets import find_images
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.image import as_image
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference import devices
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.tiling import CELL, tissue_area
from napari_cmdnet.models.model import Model
from napari_cmdnet.networks.frozen import freeze

SUGGESTIONS = 8
SECONDS = 15.0
_SIDE = 320
"""Of a region, in pixels of the model: a few minutes' work to correct."""
_UNCERTAIN_PER_SUGGESTION = 3
_LEAST_TISSUE = 0.5
_DONE_SHARE = 0.5
_REGIONS_PER_TURN = 24


@dataclass(frozen=True)
class Place:
    name: str
    path: Path | None
    box: Box
    """In image pixels."""


@dataclass(frozen=True, eq=False)
class Candidate:
    place: Place
    doubt: float
    look: NDArray[np.float32]
    """The network's features, averaged over the region."""
    is_approved: bool = False


@dataclass(frozen=True)
class Suggestions:
    places: list[Place]
    """The most useful first."""
    examined: int
    is_complete: bool
    """Whether there was time to examine every region."""


def suggest(
    images: ImageSource | Path,
    model: Model,
    *,
    pixel_size: float | Sequence[float] | None = None,
    approved: Sequence[ApprovedRegion] = (),
    count: int = SUGGESTIONS,
    seconds: float = SECONDS,
    device: str = "auto",
    monitor: Monitor | None = None,
) -> Suggestions:
    """Where to annotate next in one image, or in a file or folder of them.

    `pixel_size` is for images that state none. Regions that are mostly `approved` are not offered,
    and neither are their look-alikes while others are left.
    """
    size = None if pixel_size is None else pixel_sizes.given(pixel_size)
    candidates, is_complete = examine(
        images, model, size, approved, seconds, device, monitor or Monitor()
    )
    return Suggestions([c.place for c in choose(candidates, count)], len(candidates), is_complete)


def choose(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Greedy maximum cover: each pick adds most to the sum of every region's best likeness."""
    if not candidates:
        return []
    looks = np.array([candidate.look for candidate in candidates])
    looks -= looks.mean(0)  # features are never negative, so uncentred they are all alike
    looks /= np.linalg.norm(looks, axis=1, keepdims=True) + 1e-12
    is_approved = np.array([candidate.is_approved for candidate in candidates])
    by_doubt = np.argsort([-candidate.doubt for candidate in candidates], kind="stable")
    pool = by_doubt[~is_approved[by_doubt]][: _UNCERTAIN_PER_SUGGESTION * count].tolist()
    covered = (looks[is_approved] @ looks.T).max(0, initial=-1)
    chosen: list[Candidate] = []
    while pool and len(chosen) < count:
        with_each = np.maximum(looks[pool] @ looks.T, covered)
        best = int(with_each.sum(1).argmax())
        covered = with_each[best]
        chosen.append(candidates[pool.pop(best)])
    return chosen


def examine(
    images: ImageSource | Path,
    model: Model,
    pixel_size: PixelSize | None,
    approved: Sequence[ApprovedRegion],
    seconds: float,
    device: str,
    monitor: Monitor,
) -> tuple[list[Candidate], bool]:
    """Regions in a scrambled order until time is up, and whether those were all."""
    paths: list[Path | None] = [*find_images([images])] if isinstance(images, Path) else [None]
    random = np.random.default_rng(0)
    critic, candidates = _Critic(model, device), list[Candidate]()

    def regions(path: Path | None) -> Iterator[Callable[[], Candidate]]:
        source = next(as_image(path).planes()) if path else images
        assert isinstance(source, ImageSource)
        source = replace(source, pixel_size=source.pixel_size or pixel_size)
        job = Job(source, model, model.card.labelling)
        done = [r for r in approved if r.subject.identity == source.identity]
        boxes = _boxes(job, monitor)
        for index in random.permutation(len(boxes)):
            yield partial(critic.judge, job, boxes[index], path, done)

    # Images take turns, so that one slide of a folder cannot use up the time.
    waiting = [regions(paths[index]) for index in random.permutation(len(paths))][::-1]
    start = None
    while waiting:
        turn = waiting.pop()
        for count, judge in enumerate(turn, 1):
            monitor.check()
            if start and time.monotonic() - start > seconds:
                return candidates, False
            candidates.append(judge())
            start = start or time.monotonic()
            monitor.progress(min((time.monotonic() - start) / seconds, 1))
            if count == _REGIONS_PER_TURN:
                waiting.insert(0, turn)
                break
    return candidates, True


def _boxes(job: Job, monitor: Monitor) -> list[Box]:
    """Equal regions of the grid, less those that are mostly glass."""
    if job.is_blank:
        return []
    whole = Box.of(job.grid.shape)
    steps = (round_up(-(-side // max(round(side / _SIDE), 1)), CELL) for side in whole.shape)
    boxes = [tile & whole for tile in whole.tiles(*steps)]
    if len(boxes) == 1:
        return boxes
    tissue = tissue_area(job, monitor).wanted
    shares = np.array([tissue[box.coarser(CELL).slices].mean() for box in boxes])
    least = _LEAST_TISSUE * shares.max()
    return [box for box, share in zip(boxes, shares, strict=True) if share > least]


class _Critic:
    """The paper's doubt is the variance of several networks. One network on two views stands in."""

    def __init__(self, model: Model, device: str) -> None:
        network = model.network()
        self._device = devices.choose_device(device)
        self._dtype = devices.fastest_dtype(self._device, type(network))
        self._network = freeze(network, self._device, self._dtype)
        looks: list[torch.Tensor] = []
        self._looks = looks
        self._network.describing_layer().register_forward_hook(
            lambda layer, inputs, output: looks.append(output.float().mean((0, 2, 3)))
        )

    @torch.inference_mode()
    def judge(self, job: Job, box: Box, path: Path | None, done: list[ApprovedRegion]) -> Candidate:
        extent = box.coarser(self._network.alignment).finer(self._network.alignment)
        x = torch.from_numpy(job.read(extent)).to(self._device, self._dtype).permute(2, 0, 1)
        views = torch.stack((x, x.flip(1, 2))).contiguous(memory_format=torch.channels_last)
        first, second = self._network(views).logits.float().sigmoid()
        both = torch.stack((first, second.flip(1, 2)))[:, :, *box.within(extent)].mean(0)
        doubt = float((4 * both * (1 - both)).mean())
        look = self._looks.pop().cpu().numpy()
        if not (np.isfinite(doubt) and np.isfinite(look).all()):
            raise InputError(
                f"{job.model.card.name} gives values that are NaN on {job.source.name}."
            )
        in_image = Grid(job.grid.shape, job.grid.image_shape).covering(box)
        place = Place(job.source.name, path, in_image)
        return Candidate(place, doubt, look, _approved_share(in_image, done) >= _DONE_SHARE)


def _approved_share(box: Box, regions: list[ApprovedRegion]) -> float:
    share = 0.0
    for region in regions:
        grid = region.state.grid
        own = grid.covering(box)
        if (both := own & region.box).area:
            share += np.count_nonzero(region.known[both.within(region.box)]) / own.area
    return share
