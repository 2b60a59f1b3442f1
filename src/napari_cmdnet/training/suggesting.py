"""Suggest where to annotate next.

This is suggestive annotation (Yang et al., 2017): of the regions that the model is least sure of,
offer those that together look most like all the rest.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, round_up
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.editing.approved import ApprovedRegion
from napari_cmdnet.formats.datasets import find_images
from napari_cmdnet.images import pixel_size as pixel_sizes
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import as_image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference import devices
from napari_cmdnet.inference.fast_network import FastNetwork
from napari_cmdnet.inference.glass import tissue_cells
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.tiling import CELL
from napari_cmdnet.models.model import Model
from napari_cmdnet.networks.base import Network

SUGGESTIONS = 8
SECONDS = 15.0
_SIDE = 320
"""Of a region, in pixels of the model: a few minutes' work to correct."""
_UNCERTAIN_PER_SUGGESTION = 3
_MIN_TISSUE_SHARE = 0.5
"""Relative to the region that has the most tissue."""
_APPROVED_SHARE = 0.5
_REGIONS_PER_TURN = 24


@dataclass(frozen=True)
class Place:
    """A region of an image."""

    name: str
    path: Path | None
    """None for an image that was not given as a file."""
    box: Box
    """In image pixels."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A region that the model has looked at."""

    place: Place
    uncertainty: float
    """From 0 if every probability is 0 or 1, to 1 if all are one half."""
    features: NDArray[np.float32]
    """The network's features, averaged over the region."""
    is_approved: bool = False


@dataclass(frozen=True)
class Suggestions:
    """The regions to annotate next, and how many they were chosen from."""

    places: list[Place]
    """The most useful first."""
    examined: int
    is_complete: bool
    """Whether there was time to examine every region."""


def suggest(
    images: ImageSource | Path | list[Path],
    model: Model,
    *,
    pixel_size: float | Sequence[float] | None = None,
    approved: Sequence[ApprovedRegion] = (),
    count: int = SUGGESTIONS,
    seconds: float = SECONDS,
    device: str = "auto",
    monitor: Monitor | None = None,
) -> Suggestions:
    """Find the regions whose annotation would teach a model most.

    Args:
        images: One image, a file or folder of them, or a list of files.
        model: The model that is to be fine-tuned.
        pixel_size: Micrometres per pixel, or (y, x), for images that state none.
        approved: Regions that mostly lie in these are not offered, and neither are their
            look-alikes while others are left.
        count: The most regions to offer.
        seconds: How long to examine regions for.
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        monitor: For progress and cancelling.
    """
    size = None if pixel_size is None else pixel_sizes.check_pixel_size(pixel_size)
    candidates, is_complete = examine_regions(
        images, model, size, approved, seconds, device, monitor or Monitor()
    )
    places = [candidate.place for candidate in select_candidates(candidates, count)]
    return Suggestions(places, examined=len(candidates), is_complete=is_complete)


def select_candidates(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """Pick up to `count` uncertain candidates that together resemble all the others.

    This is greedy maximum cover: each pick adds most to the sum, over all candidates, of the
    cosine similarity to the nearest one that is picked or approved.
    """
    if not candidates:
        return []
    features = np.array([candidate.features for candidate in candidates])
    features -= features.mean(0)  # they are never negative, so uncentred they are all alike
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-12
    is_approved = np.array([candidate.is_approved for candidate in candidates])
    order = np.argsort([-candidate.uncertainty for candidate in candidates], kind="stable")
    pool = order[~is_approved[order]][: _UNCERTAIN_PER_SUGGESTION * count].tolist()
    coverage = (features[is_approved] @ features.T).max(0, initial=-1)
    chosen: list[Candidate] = []
    while pool and len(chosen) < count:
        coverage_with_each = np.maximum(features[pool] @ features.T, coverage)
        best = int(coverage_with_each.sum(1).argmax())
        coverage = coverage_with_each[best]
        chosen.append(candidates[pool.pop(best)])
    return chosen


def examine_regions(
    images: ImageSource | Path | list[Path],
    model: Model,
    pixel_size: PixelSize | None,
    approved: Sequence[ApprovedRegion],
    seconds: float,
    device: str,
    monitor: Monitor,
) -> tuple[list[Candidate], bool]:
    """Run the model on regions in a scrambled order until time is up.

    The arguments are as in `suggest`. The first region may compile kernels, and is not timed.

    Returns:
        The regions that were examined, and whether those were all.
    """
    paths: list[Path | None] = [None]
    if not isinstance(images, ImageSource):
        paths = [*find_images([images] if isinstance(images, Path) else images)]
    random = np.random.default_rng(0)
    scorer = _RegionScorer(model, device)

    def pending_regions(path: Path | None) -> Iterator[Callable[[], Candidate]]:
        """Open an image when its first turn comes, and yield the scoring of each region."""
        source = next(as_image(path).planes()) if path else images
        assert isinstance(source, ImageSource)
        source = replace(source, pixel_size=source.pixel_size or pixel_size)
        job = Job(source, model, model.card.labelling)
        approved_here = [
            region for region in approved if region.subject.identity == source.identity
        ]
        boxes = _tissue_boxes(job, monitor)
        for index in random.permutation(len(boxes)):
            yield partial(scorer.score, job, boxes[index], path, approved_here)

    # Images take turns, so that one slide of a folder cannot use up the time.
    queue = deque(pending_regions(paths[index]) for index in random.permutation(len(paths)))
    candidates: list[Candidate] = []
    start = None
    while queue:
        regions = queue.popleft()
        for count, score_region in enumerate(regions, 1):
            monitor.check()
            if start is not None and time.monotonic() - start > seconds:
                return candidates, False
            candidates.append(score_region())
            if start is None:
                start = time.monotonic()
            monitor.progress(min((time.monotonic() - start) / seconds, 1))
            if count == _REGIONS_PER_TURN:
                queue.append(regions)
                break
    return candidates, True


def _tissue_boxes(job: Job, monitor: Monitor) -> list[Box]:
    """Divide the grid into equal regions, and leave out those that are mostly glass."""
    if job.is_blank:
        return []
    whole = Box.from_shape(job.grid.shape)
    tile_shape = [_region_side(length) for length in whole.shape]
    boxes = [tile & whole for tile in whole.tiles(*tile_shape)]
    if len(boxes) == 1:
        return boxes
    tissue = tissue_cells(job, monitor)
    shares = np.array([tissue[box.coarser(CELL).slices].mean() for box in boxes])
    min_share = _MIN_TISSUE_SHARE * shares.max()
    return [box for box, share in zip(boxes, shares, strict=True) if share > min_share]


def _region_side(length: int) -> int:
    """Return a side near `_SIDE`, in whole cells, that divides `length` about evenly."""
    count = max(round(length / _SIDE), 1)
    return round_up(math.ceil(length / count), CELL)


class _RegionScorer:
    """A model that measures its uncertainty and its features in regions.

    The paper's uncertainty is the variance of several networks. One network on two views stands in.
    """

    def __init__(self, model: Model, device: str) -> None:
        network = model.network()
        self._alignment = network.alignment
        self._network = FastNetwork(network, devices.choose_device(device, model.card.architecture))

    def score(
        self, job: Job, box: Box, path: Path | None, approved: list[ApprovedRegion]
    ) -> Candidate:
        """Examine one box of the job's grid, upright and turned by 180°."""
        aligned = box.coarser(self._alignment).finer(self._alignment)
        pixels = torch.from_numpy(job.read(aligned)).permute(2, 0, 1)
        views = torch.stack((pixels, pixels.flip(1, 2)))
        (upright, turned), mean_features = self._network.run(_probabilities_and_features, views)
        probability = torch.stack((upright, turned.flip(1, 2)))[:, :, *box.within(aligned)].mean(0)
        uncertainty = float((4 * probability * (1 - probability)).mean())
        features = mean_features.numpy()
        if not (np.isfinite(uncertainty) and np.isfinite(features).all()):
            raise InputError(
                f"{job.model.card.name} gives values that are NaN on {job.source.name}."
            )
        image_box = Grid(job.grid.shape, job.grid.image_shape).covering(box)
        return Candidate(
            place=Place(job.source.name, path, image_box),
            uncertainty=uncertainty,
            features=features,
            is_approved=_approved_share(image_box, approved) >= _APPROVED_SHARE,
        )


def _probabilities_and_features(network: Network, views: Tensor) -> tuple[Tensor, Tensor]:
    """Return each view's probabilities, and the mean features of all, on the CPU."""
    features: list[Tensor] = []
    with network.embedding_layer().register_forward_hook(
        lambda layer, inputs, output: features.append(output.float().mean((0, 2, 3)))
    ):
        probabilities = network(views).logits.float().sigmoid()
    return probabilities.cpu(), features.pop().cpu()


def _approved_share(image_box: Box, regions: list[ApprovedRegion]) -> float:
    """Return the share of a box, in image pixels, whose labels these regions know."""
    share = 0.0
    for region in regions:
        box = region.state.grid.covering(image_box)
        overlap = box & region.box
        if overlap.area:
            share += np.count_nonzero(region.known[overlap.within(region.box)]) / box.area
    return share
