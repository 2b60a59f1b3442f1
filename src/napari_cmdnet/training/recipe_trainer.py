"""Train a segmentation network by a recipe: what a batch holds, and how fast each part learns.

The order of the random draws is part of what a seed means: a recipe must go on reproducing the
weights that it made.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.models.card import Card
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.cmdc_network import CMDCNetwork
from napari_cmdnet.networks.layers import RateNet
from napari_cmdnet.training.augment import (
    add_artifacts,
    add_blank_areas,
    jitter_colours,
    jitter_texture,
    paste_neighbours,
)
from napari_cmdnet.training.crops import Batch, CropSampler
from napari_cmdnet.training.distillation import Teacher, record_features
from napari_cmdnet.training.loop import (
    FitResult,
    LoopState,
    ParameterGroup,
)
from napari_cmdnet.training.loss import contour_weight, segmentation_loss
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import (
    Augmentation,
    DatasetConfig,
    Schedule,
    TrainingRecipe,
)
from napari_cmdnet.training.stochastic_depth import StochasticDepth
from napari_cmdnet.training.trainer import SegmentationTrainer, budget_of, tuned_cudnn

_MERGED_CONTOUR_WEIGHT = 0.3
_NO_AUGMENTATION = Augmentation(zoom=0, stretch=0, warp=0)
_VALIDATION_BATCHES = 4

Datasets = Sequence[tuple[DatasetConfig, CropSampler]]
"""The crops of each of a recipe's data sets, with how they are used."""


class RecipeTrainer(SegmentationTrainer):
    """A trainer that follows a recipe. A batch depends only on the seed and the step's number."""

    def __init__(
        self,
        network: Network,
        card: Card,
        recipe: TrainingRecipe,
        datasets: Datasets,
        device: torch.device,
    ) -> None:
        self._schedule = recipe.training
        self._augmentation = recipe.augmentation
        self._datasets = datasets
        inner_weights = [
            _MERGED_CONTOUR_WEIGHT if config.merged else 1.0
            for config, _ in datasets
            for _ in range(config.batch)
        ]
        self._inner_contour_weights = torch.tensor(inner_weights, device=device).view(-1, 1, 1, 1)
        self._teacher = Teacher(network, device) if self._schedule.imitation else None
        super().__init__(network, card, device)
        network.train()
        _freeze_layers(network, self._schedule)
        self._stochastic_depth = StochasticDepth(
            network, self._schedule.stochastic_depth, len(inner_weights), device
        )

    def run(
        self,
        held_out: Datasets,
        monitor: TrainingMonitor,
        after_step: Callable[[LoopState], None],
        resume_from: LoopState | None,
    ) -> FitResult:
        """Train for the recipe's budget.

        Cancelling is left to `after_step`, which can save a checkpoint first.
        """

        def validation() -> Iterator[Batch]:
            random = np.random.default_rng(0)
            for config, sampler in list(held_out) * _VALIDATION_BATCHES:
                yield sampler.draw(config.batch, _NO_AUGMENTATION, random)

        schedule = self._schedule
        with tuned_cudnn(self._device):
            if self._device.type == "cuda" and schedule.cuda_graph:
                example = self.batch(0).pixels.contiguous(memory_format=torch.channels_last)
                graphed = torch.cuda.make_graphed_callables(
                    self._forward, (example,), allow_unused_input=True
                )
                self._forward = cast("Callable[..., Tensor]", graphed)
            return self._fit(
                budget_of(schedule),
                monitor,
                self._scorer(validation) if held_out else None,
                after_step=after_step,
                resume_from=resume_from,
            )

    def batch(self, step: int) -> Batch:
        """Draw a step's batch, still without ink and blur. Its weight has a plane per output."""
        random = np.random.default_rng([self._schedule.seed, step])
        augmentation = self._augmentation
        crops = Batch.concatenate(
            [sampler.draw(config.batch, augmentation, random) for config, sampler in self._datasets]
        )
        crops = paste_neighbours(crops, augmentation.pasting, random)
        pixels, target, weight = add_blank_areas(crops, self._colours, augmentation, random)
        for_contour = contour_weight(target, self._inner_contour_weights)
        weight = torch.cat((weight, weight * for_contour), 1)
        if augmentation.colour:
            strengths = augmentation.colour * random.random(len(pixels))
            pixels = jitter_colours(
                pixels, self._colours, strengths, random, augmentation.odd_colours
            )
        pixels = jitter_texture(pixels, self._colours, augmentation.texture, random)
        return Batch(pixels, target, weight)

    def _loss(self, step: int) -> Tensor:
        """Add ink and blur to the batch. A teacher, if there is one, sees it without them."""
        batch = self.batch(step)
        random = np.random.default_rng([self._schedule.seed, step, 1])
        pixels = add_artifacts(batch.pixels, self._colours, self._augmentation, random)
        self._stochastic_depth.draw(random)
        if self._teacher is None:
            return self._label_loss(self._forward(pixels), batch)
        with record_features(self._network) as features:
            loss = self._label_loss(self._forward(pixels), batch)
        return loss + self._schedule.imitation * self._teacher.distance(batch.pixels, features)

    def _label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Compute the recipe's loss on the outputs that the network really has."""
        outputs = 2 if self._network.has_contour else 1
        logits = logits[:, :outputs]
        target = batch.target[:, :outputs]
        weight = batch.weight[:, :outputs]
        if self._schedule.loss == "cross-entropy":
            return F.binary_cross_entropy_with_logits(logits, target, weight.clamp(max=1))
        return segmentation_loss(logits, target, weight)

    def _parameter_groups(self) -> list[ParameterGroup]:
        """Give the encoder and the rate networks their own rates, where the recipe has them."""
        schedule = self._schedule
        network = self._network
        groups: list[ParameterGroup] = []

        def add(parameters: Iterable[nn.Parameter], rate: float, weight_decay: float) -> None:
            learning = [parameter for parameter in parameters if parameter.requires_grad]
            if learning:
                groups.append(ParameterGroup(learning, rate, weight_decay, schedule.anchor))

        if schedule.encoder_learning_rate:
            add(network.encoder_parameters(), schedule.encoder_learning_rate, schedule.weight_decay)
        if schedule.rate_learning_rate:
            rate_nets = [module for module in network.modules() if isinstance(module, RateNet)]
            in_rate_nets = [parameter for net in rate_nets for parameter in net.parameters()]
            add(in_rate_nets, schedule.rate_learning_rate, weight_decay=0.0)
        grouped = {id(parameter) for group in groups for parameter in group.parameters}
        rest = [parameter for parameter in network.parameters() if id(parameter) not in grouped]
        add(rest, schedule.learning_rate, schedule.weight_decay)
        return groups


def _freeze_layers(network: Network, schedule: Schedule) -> None:
    """Take what the schedule freezes out of training."""
    if schedule.parent:  # its statistics are from larger batches, and are kept
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
    if not isinstance(network, CMDCNetwork):
        return
    stages = network.encoder.stages
    stages[: schedule.frozen_stages].requires_grad_(False).eval()
    if schedule.frozen_depthwise:
        for module in stages.modules():
            if isinstance(module, nn.Conv2d) and 1 < module.groups == module.in_channels:
                module.requires_grad_(False)
