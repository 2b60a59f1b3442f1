"""Adapt a trained network to samples: the recipes, and their steps in the one training loop."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from napari_cmdnet.core.geometry import Box, round_up
from napari_cmdnet.inference.devices import fastest_dtype
from napari_cmdnet.models.card import Card, FixedShape
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training.augment import recoloured
from napari_cmdnet.training.crops import Atlas, Batch
from napari_cmdnet.training.folding import folded, unfold
from napari_cmdnet.training.loop import Budget, Fitted, Group, fit
from napari_cmdnet.training.loss import segmentation_loss
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import Augmentation
from napari_cmdnet.training.samples import Sample

_SMALLEST_WEIGHT = 0.004
# Past what laboratories differ by: milder changes both learned less and forgot more.
_COLOUR_STRENGTH = 2.2
_BATCH = 6
_COMPLETE = 0.9
_GPU_BATCH_FACTOR = 2
_LARGEST_CROP = 256
_VALIDATION_SIDE = 384
_VALIDATION_CROPS = 16


@dataclass(frozen=True)
class Recipe:
    rate: float
    """A weight's peak learning rate, as a share of the size of its layer's weights."""
    bias_rate: float
    anchor: float
    """The share of the parent's weights that is blended back, against forgetting."""
    encoder_anchor: float
    """The same in the encoder, where a change costs more of the old skill than it adds new."""
    changes: Augmentation
    miss_weight: float
    """What a missed pixel of an object costs, where the background is annotated too."""
    inner_contour: float
    """How much "no contour" counts inside an object. Masks often merge objects that touch."""


SAME_KIND = Recipe(
    rate=8e-3,
    bias_rate=1e-3,
    anchor=0.4,
    encoder_anchor=0.75,
    changes=Augmentation(zoom=0.55, warp=4),
    miss_weight=3.0,
    inner_contour=0.3,
)
NEW_KIND = Recipe(
    rate=2e-2,
    bias_rate=3e-3,
    anchor=0.0,
    encoder_anchor=0.0,
    changes=Augmentation(zoom=0.5, warp=4),
    miss_weight=1.0,
    inner_contour=1.0,
)


class Adapter:
    def __init__(
        self,
        network: Network,
        card: Card,
        recipe: Recipe,
        samples: Iterable[Sample],
        device: torch.device,
        seed: int,
    ) -> None:
        self._network, self._card, self._recipe, self._device = network, card, recipe, device
        self._random = np.random.default_rng(seed)
        side, self._count = network.training_crop, _BATCH
        if isinstance(card.sizing, FixedShape):  # such a model has only ever seen whole pictures
            side = round_up(min(card.sizing.side, _LARGEST_CROP), network.alignment)
            self._count = max(self._count * network.training_crop**2 // side**2, 1)
        self._count *= 1 if device.type == "cpu" else _GPU_BATCH_FACTOR
        self._atlas = Atlas(samples, side, network.contour_radius, device)
        self._side = side
        self._rehearsed: Atlas | None = None
        self._live = folded(network).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for parameter in self._live.settled_parameters():
            parameter.requires_grad_(False)

    def rehearse(self, samples: list[Sample]) -> None:
        """Draw half of each batch from these samples of the parent's own outlines."""
        if samples:
            self._rehearsed = Atlas(samples, self._side, self._network.contour_radius, self._device)

    def run(
        self,
        held_out: Iterable[Sample],
        budget: Budget,
        clear_lead: float,
        monitor: TrainingMonitor,
    ) -> Fitted:
        """Changes the network that was given, to weights that half precision can hold."""
        fitted = fit(
            self._live,
            self._batch_loss,
            self._groups(),
            budget,
            validate=self._validator(held_out, monitor),
            clear_lead=clear_lead,
            report=monitor.report,
            stop=monitor.stop,
            check=monitor.check,
        )
        unfold(fitted.network, self._network)
        self._network.round_to_half()
        return Fitted(self._network, fitted.steps, fitted.is_earlier_state)

    def _groups(self) -> list[Group]:
        """Folding leaves layers of very different sizes, so each rate follows its layer's."""
        recipe, in_encoder = self._recipe, set(map(id, self._live.encoder_parameters()))
        groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
        for parameter in self._live.parameters():
            if parameter.requires_grad:
                size = max(float(parameter.detach().square().mean().sqrt()), _SMALLEST_WEIGHT)
                rate = recipe.rate * 2.0 ** round(math.log2(size))
                anchor = recipe.encoder_anchor if id(parameter) in in_encoder else recipe.anchor
                groups[rate if parameter.ndim > 1 else recipe.bias_rate, anchor].append(parameter)
        return [Group(members, rate, anchor=anchor) for (rate, anchor), members in groups.items()]

    def _draw(self) -> Batch:
        changes, random = self._recipe.changes, self._random
        if self._rehearsed is None:
            return self._atlas.draw(self._count, changes, random)
        half = max(self._count // 2, 1)
        parts = [atlas.draw(half, changes, random) for atlas in (self._atlas, self._rehearsed)]
        return Batch(*map(torch.cat, zip(*parts, strict=True)))

    def _batch_loss(self) -> Tensor:
        recipe, random = self._recipe, self._random
        pixels, target, weight = self._draw()
        strengths = _COLOUR_STRENGTH * random.random(len(pixels))
        pixels = recoloured(pixels, self._card.normalisation, strengths, random)
        inner = target[:, :1] * (1 - target[:, 1:])
        is_complete = weight.clamp(max=1).mean((1, 2, 3), keepdim=True) > _COMPLETE
        for_object = 1 + (recipe.miss_weight - 1) * target[:, :1] * is_complete
        weight = weight * torch.cat((for_object, 1 - (1 - recipe.inner_contour) * inner), 1)
        return segmentation_loss(self._logits(self._live, pixels), target, weight)

    def _logits(self, network: Network, pixels: Tensor) -> Tensor:
        with mixed_precision(self._device, type(network)):
            logits: Tensor = network(pixels.contiguous(memory_format=torch.channels_last)).logits
        return logits.float()

    def _validator(
        self, held_out: Iterable[Sample], monitor: TrainingMonitor
    ) -> Callable[[Network], float] | None:
        """Pixel Dice on as much of the held-out data as a few steps' time allows."""
        views, room = [], _VALIDATION_CROPS * self._network.training_crop**2
        for sample in held_out:
            if sample.known.any():
                views.append(_view_of(sample, self._network.alignment, self._device))
                if (room := room - views[-1].weight.numel()) <= 0:
                    break

        def validate(network: Network) -> float:
            shared = total = 0.0
            for pixels, target, known in views:
                monitor.check()
                found = (self._logits(network, pixels)[:, :1] > 0) * known
                shared += float((found * target).sum())
                total += float((found + target * known).sum())
            return 2 * shared / total if total else 1.0

        return validate if views else None


def mixed_precision(device: torch.device, network: type[Network]) -> AbstractContextManager[object]:
    """bfloat16 where the hardware has it. float16 would need its loss scaled, so it is not used."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = fastest_dtype(device, network) == torch.bfloat16
    return torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16, is_native)


def _view_of(sample: Sample, alignment: int, device: torch.device) -> Batch:
    """The part of a sample around the middle one of its known pixels."""
    known = np.argwhere(sample.known)
    middle = known[np.abs(known - known.mean(0)).sum(1).argmin()]
    room = np.maximum(np.array(sample.shape) - _VALIDATION_SIDE, 0)
    top, left = (middle - _VALIDATION_SIDE // 2).clip(0, room).tolist()
    box = Box(top, left, top + _VALIDATION_SIDE, left + _VALIDATION_SIDE) & Box.of(sample.shape)
    padding = [(0, round_up(side, alignment) - side) for side in box.shape]
    pixels = np.pad(sample.pixels[box.slices], [*padding, (0, 0)], "reflect")
    masks = (np.pad(mask[box.slices], padding) for mask in (sample.labels > 0, sample.known))
    planes = torch.from_numpy(np.dstack((pixels, *masks))).to(device).permute(2, 0, 1)[None]
    return Batch(planes[:, :3], planes[:, 3:4], planes[:, 4:])
