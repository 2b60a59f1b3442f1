"""The steps of a recipe, in the one training loop."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.models.card import Card
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.cmdc_network import Host
from napari_cmdnet.networks.layers import RateNet
from napari_cmdnet.training.adapting import mixed_precision
from napari_cmdnet.training.augment import blanked, recoloured, spoilt
from napari_cmdnet.training.crops import Atlas, Batch
from napari_cmdnet.training.distillation import Teacher, recording
from napari_cmdnet.training.loop import Budget, Fitted, Group, State, fit
from napari_cmdnet.training.loss import segmentation_loss
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import Augmentation, Feed, Schedule, TrainingRecipe

_MERGED_CONTOUR_WEIGHT = 0.3
_UNCHANGED = Augmentation(zoom=0, stretch=0, warp=0)
_VALIDATION_BATCHES = 4


class Lessons:
    def __init__(
        self,
        network: Network,
        card: Card,
        recipe: TrainingRecipe,
        feeds: Sequence[tuple[Feed, Atlas]],
        device: torch.device,
    ) -> None:
        self._card, self._recipe, self._feeds, self._device = card, recipe, feeds, device
        self._teacher = Teacher(network, device) if recipe.training.imitation else None
        self._network = network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if recipe.training.parent:  # its statistics are from larger batches, and are kept
            for module in network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        if isinstance(network, Host):
            _freeze(network.encoder.stages, recipe.training)
        self._logits: Callable[..., Any] = _Logits(network)

    def run(
        self,
        held_out: Sequence[tuple[Feed, Atlas]],
        monitor: TrainingMonitor,
        keep: Callable[[State], None],
        resumed: State | None,
    ) -> Fitted:
        schedule, on_cuda = self._recipe.training, self._device.type == "cuda"
        steps = count(resumed.steps if resumed else 0)
        with (
            torch.cuda.device(self._device) if on_cuda else nullcontext(),
            torch.backends.cudnn.flags(True, benchmark=True) if on_cuda else nullcontext(),
        ):
            if on_cuda and schedule.cuda_graph:
                example = self.batch(0).pixels.contiguous(memory_format=torch.channels_last)
                self._logits = torch.cuda.make_graphed_callables(self._logits, (example,))
            return fit(
                self._network,
                lambda: self._loss(next(steps)),
                self._groups(),
                Budget(schedule.seconds or math.inf, schedule.most_steps or math.inf),
                validate=partial(_pixel_dice, held_out) if held_out else None,
                report=monitor.report,
                stop=monitor.stop,
                keep=keep,
                resumed=resumed,
            )

    def batch(self, step: int) -> Batch:
        """Before ink and blur. Its weight has one plane for each output."""
        random = np.random.default_rng([self._recipe.training.seed, step])
        changes, colours, parts = self._recipe.augmentation, self._card.normalisation, []
        for feed, atlas in self._feeds:
            crops = atlas.draw(feed.batch, changes, random)
            pixels, target, weight = blanked(crops, colours, changes, random)
            inner = target[:, :1] * (1 - target[:, 1:])
            doubt = feed.merged * (1 - _MERGED_CONTOUR_WEIGHT) * inner
            parts.append((pixels, target, torch.cat((weight, weight * (1 - doubt)), 1)))
        pixels, target, weight = map(torch.cat, zip(*parts, strict=True))
        if changes.colour:
            strengths = changes.colour * random.random(len(pixels))
            pixels = recoloured(pixels, colours, strengths, random, changes.odd_colours)
        return Batch(pixels, target, weight)

    def _loss(self, step: int) -> Tensor:
        recipe, batch = self._recipe, self.batch(step)
        random = np.random.default_rng([recipe.training.seed, step, 1])
        pixels = spoilt(batch.pixels, self._card.normalisation, recipe.augmentation, random)
        if self._teacher is None:
            return self._label_loss(self._logits(pixels), batch)
        with recording(self._network) as features:
            loss = self._label_loss(self._logits(pixels), batch)
        return loss + recipe.training.imitation * self._teacher.distance(batch.pixels, features)

    def _label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        logits, target, weight = (
            planes[:, : 1 + self._network.has_contour]
            for planes in (logits, batch.target, batch.weight)
        )
        if self._recipe.training.loss == "cross-entropy":
            return F.binary_cross_entropy_with_logits(logits, target, weight.clamp(max=1))
        return segmentation_loss(logits, target, weight)

    def _groups(self) -> list[Group]:
        schedule, network, groups = self._recipe.training, self._network, []
        if rate := schedule.encoder_learning_rate:
            groups.append(Group(network.encoder_parameters(), rate, schedule.weight_decay))
        if rate := schedule.rate_learning_rate:
            nets = [module for module in network.modules() if isinstance(module, RateNet)]
            groups.append(Group([p for net in nets for p in net.parameters()], rate))
        taken = {id(parameter) for group in groups for parameter in group.parameters}
        rest = [parameter for parameter in network.parameters() if id(parameter) not in taken]
        groups.append(Group(rest, schedule.learning_rate, schedule.weight_decay))
        learning = (
            group._replace(
                parameters=[parameter for parameter in group.parameters if parameter.requires_grad],
                anchor=schedule.anchor,
            )
            for group in groups
        )
        return [group for group in learning if group.parameters]


def _freeze(stages: nn.ModuleList, schedule: Schedule) -> None:
    """Take the parts of an encoder that the schedule freezes out of training."""
    stages[: schedule.frozen_stages].requires_grad_(False).eval()
    if schedule.frozen_depthwise:
        for module in stages.modules():
            if isinstance(module, nn.Conv2d) and 1 < module.groups == module.in_channels:
                module.requires_grad_(False)


class _Logits(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        with mixed_precision(pixels.device, type(self.network)):
            output = self.network(pixels.contiguous(memory_format=torch.channels_last))
        logits: Tensor = output.logits.float()
        return logits


def _pixel_dice(held_out: Sequence[tuple[Feed, Atlas]], network: Network) -> float:
    """On the same few crops each time."""
    random, shared, total = np.random.default_rng(0), 0.0, 0.0
    for feed, atlas in list(held_out) * _VALIDATION_BATCHES:
        pixels, target, weight = atlas.draw(feed.batch, _UNCHANGED, random)
        known = weight > 0.5
        found, true = (_Logits(network)(pixels)[:, :1] > 0) & known, (target[:, :1] > 0.5) & known
        shared += float((found & true).sum())
        total += float(found.sum() + true.sum())
    return 2 * shared / total if total else 1.0
