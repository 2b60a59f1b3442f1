"""Train a `PromptNet`: draw objects, simulate a user's prompts, and learn from the answers.

Later clicks depend on the network's own errors. So some objects of each step come back in the
next with one more click, which needs no pass of the network that is not learned from.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.models.card import IMAGENET_COLOURS
from napari_cmdnet.networks.prompt_net import PromptNet, Windows
from napari_cmdnet.training.augment import add_artifacts, jitter_colours
from napari_cmdnet.training.loop import FitResult, LoopState, ParameterGroup
from napari_cmdnet.training.object_crops import Framing, ObjectCrops, ObjectSampler, RandomPlanes
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.prompt_recipe import PromptRecipe
from napari_cmdnet.training.recipes import Augmentation
from napari_cmdnet.training.simulated_prompts import FirstPrompts, correct
from napari_cmdnet.training.synthetic_tissue import TEXTURES_PER_CROP, draw_synthetic
from napari_cmdnet.training.trainer import Trainer, budget_of, mixed_precision, tuned_cudnn

_ARTIFACTS = Augmentation(ink=0.03, blur=1.4)
_INVERTED_SHARE = 0.04
_NOISE = 0.12
_VALIDATION_BATCHES = 4


class PromptTrainer(Trainer[PromptNet]):
    """A trainer that follows a `PromptRecipe`."""

    def __init__(
        self, network: PromptNet, recipe: PromptRecipe, sampler: ObjectSampler, device: torch.device
    ) -> None:
        """`sampler` has a set for each of the recipe's tables, and then one for each's held out."""
        super().__init__(network.train(), device)
        self._schedule = recipe.training
        if recipe.training.pretrained or recipe.training.parent:
            for parameter in network.backbone.fixed_parameters(network.stages):
                parameter.requires_grad_(False)
        self._sampler = sampler
        batches = [table.batch for table in recipe.data]
        self._sets = np.repeat(np.arange(len(batches)), batches)
        held_out = self._sets + len(batches)
        self._held_out_sets = held_out[np.array(sampler.object_counts)[held_out] > 0]
        self._texture_sets = [index for index, table in enumerate(recipe.data) if table.texture]
        self._returning: tuple[Windows, Tensor] | None = None

    @property
    def has_held_out(self) -> bool:
        """Whether there are objects to validate on."""
        return len(self._held_out_sets) > 0

    def run(
        self,
        monitor: TrainingMonitor,
        after_step: Callable[[LoopState], None],
        resume_from: LoopState | None,
    ) -> FitResult:
        """Train for the recipe's budget."""
        with tuned_cudnn(self._device):
            return self._fit(
                budget_of(self._schedule),
                monitor,
                self.validate if self.has_held_out else None,
                after_step=after_step,
                resume_from=resume_from,
            )

    def batch(self, step: int) -> tuple[Windows, Tensor]:
        """Draw a step's new objects with their first prompts, and their true masks."""
        schedule = self._schedule
        random = np.random.default_rng([schedule.seed, step])
        real_count = schedule.labelled
        prompts = FirstPrompts(real_count + schedule.synthetic, random)
        real = Framing(*(values[:real_count] for values in prompts.framing))
        crops = self._sampler.draw(random.choice(self._sets, real_count), real, random)
        if schedule.synthetic:
            count = TEXTURES_PER_CROP * schedule.synthetic
            textures = self._sampler.draw_textures(self._texture_sets, count, random)
            textures = jitter_colours(textures, IMAGENET_COLOURS, random.random(count), random, 0.1)
            framing = Framing(*(values[real_count:] for values in prompts.framing))
            crops = ObjectCrops.concatenate([crops, draw_synthetic(textures, framing, random)])
        draw = self._random_planes(len(crops.pixels), random)
        crops = crops._replace(pixels=self._recolour(crops.pixels, draw))
        return prompts.give(crops, draw), crops.target

    def validate(self, network: nn.Module) -> float:
        """Return the mean Dice score of held-out objects after a first prompt."""
        random = np.random.default_rng(0)
        scores = []
        for _ in range(_VALIDATION_BATCHES):
            prompts = FirstPrompts(len(self._held_out_sets), random)
            crops = self._sampler.draw(self._held_out_sets, prompts.framing, random)
            windows = prompts.give(crops, self._random_planes(len(crops.pixels), random))
            with mixed_precision(self._device, PromptNet):
                overlap = _overlap((network(windows) > 0).float(), crops.target)
            scores.append(2 * overlap / (1 + overlap))
        return float(torch.cat(scores).mean())

    def _loss(self, step: int) -> Tensor:
        windows, target = self.batch(step)
        if self._returning:
            returning, their_target = self._returning
            windows = Windows(*map(torch.cat, zip(windows, returning, strict=True)))
            target = torch.cat((target, their_target))
        with mixed_precision(self._device, PromptNet):
            logits = self._network(windows)
        if self._schedule.corrected:
            self._returning = self._choose_returning(windows, (logits > 0).float(), target, step)

        # Each object counts about the same, however little of its window it fills.
        errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        cross_entropy = errors.mean((1, 2, 3)) / (target.mean((1, 2, 3)) + 0.1)
        return (0.5 * cross_entropy + 1 - _overlap(logits.sigmoid(), target)).mean()

    def _choose_returning(
        self, windows: Windows, predicted: Tensor, target: Tensor, step: int
    ) -> tuple[Windows, Tensor]:
        """Choose objects for the next step, the worse ones more often, and click their errors."""
        random = np.random.default_rng([self._schedule.seed, step, 1])
        luck = self._random_planes(len(target), random).uniform(0, 1).flatten()
        need = (1.02 - _overlap(predicted, target)).sqrt() * luck
        chosen = need.topk(min(self._schedule.corrected, len(target))).indices
        windows = Windows(*(part[chosen] for part in windows))
        draw = self._random_planes(len(chosen), random)
        corrected = correct(windows, predicted[chosen], target[chosen], draw)
        # Transposed, so that the network does not see the same picture twice.
        return corrected.transposed(), target[chosen].mT

    def _recolour(self, pixels: Tensor, draw: RandomPlanes) -> Tensor:
        """Change stain and sharpness, add noise, and invert a few crops, as in fluorescence."""
        schedule, random = self._schedule, draw.random
        strengths = schedule.colour * random.random(len(pixels))
        pixels = jitter_colours(pixels, IMAGENET_COLOURS, strengths, random, schedule.odd_colours)
        pixels = add_artifacts(pixels, IMAGENET_COLOURS, _ARTIFACTS, random)
        pixels = pixels + draw.field(draw.side) * draw.uniform(-_NOISE, _NOISE).relu()
        return pixels * (1 - 2 * draw.chance(_INVERTED_SHARE))

    def _random_planes(self, count: int, random: np.random.Generator) -> RandomPlanes:
        return RandomPlanes(count, self._network.side, self._device, random)

    def _parameter_groups(self) -> list[ParameterGroup]:
        schedule = self._schedule
        encoder = self._network.encoder_parameters()
        in_encoder = set(map(id, encoder))
        rest = [each for each in self._network.parameters() if id(each) not in in_encoder]
        encoder = [each for each in encoder if each.requires_grad]
        return [
            ParameterGroup(encoder, schedule.encoder_learning_rate, schedule.weight_decay),
            ParameterGroup(rest, schedule.learning_rate, schedule.weight_decay),
        ]


def _overlap(predicted: Tensor, target: Tensor) -> Tensor:
    """Return each crop's intersection over union, which is soft for probabilities."""
    shared = (predicted * target).sum((1, 2, 3))
    return (shared + 1) / ((predicted + target).sum((1, 2, 3)) - shared + 1)
