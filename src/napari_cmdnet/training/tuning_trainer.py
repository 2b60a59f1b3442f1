"""Fine-tune a trained network on a few samples, without letting it forget what it knew."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from napari_cmdnet.core.geometry import round_up
from napari_cmdnet.models.card import Card, FixedShape
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training.augment import (
    jitter_colours,
)
from napari_cmdnet.training.crops import Batch, CropSampler, central_crop
from napari_cmdnet.training.distillation import Teacher, record_features
from napari_cmdnet.training.folding import fold_batch_norm, unfold_batch_norm
from napari_cmdnet.training.loop import (
    Budget,
    LoopState,
    Milestone,
    ParameterGroup,
)
from napari_cmdnet.training.loss import contour_weight, segmentation_loss
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import (
    FineTunePreset,
)
from napari_cmdnet.training.retention import ProtectedDirections
from napari_cmdnet.training.samples import Sample
from napari_cmdnet.training.trainer import SegmentationTrainer

_BATCH_SIZE = 6
_GPU_BATCH_FACTOR = 2
_LARGEST_CROP = 256
_SMALLEST_WEIGHT = 0.004
_COLOUR_STRENGTH = 2.2
"""Past what laboratories differ by: milder changes both learned less and forgot more."""
_FULLY_ANNOTATED_SHARE = 0.9
_VALIDATION_SIDE = 384
_VALIDATION_CROPS = 16
_JUDGING_SHARE = 0.65
"""After this share of the budget the network is set aside to be judged, and nothing is held out.

The learning rates decay only from then on, so that what was held out is still learned.
"""
_HELD_OUT_CROP_SHARE = 0.4
"""From then on. It is more than their share of the data, as they have been left out so far."""
_LABELLED_PER_FAMILIAR = 4
"""With the teacher's work, so many labelled crops and one familiar one cost a whole batch."""
_FAMILIAR_COLOUR_STRENGTH = 1.2
_CROPS_FOR_DIRECTIONS = 24
_STEPS_PER_RESTORE = 3


class Tuned(NamedTuple):
    """What fine-tuning made."""

    network: Network
    judged: Network | None
    """The network before it learned from the held-out samples. None if it never did."""
    steps: int
    is_earlier_state: bool
    """Whether the validation score chose a state from before the end."""


class FineTuneTrainer(SegmentationTrainer):
    """A trainer that adapts a trained network to a few samples, with its batch norm folded away."""

    def __init__(
        self,
        network: Network,
        card: Card,
        preset: FineTunePreset,
        samples: Iterable[Sample],
        device: torch.device,
        seed: int,
    ) -> None:
        self._unfolded = network
        self._preset = preset
        self._random = np.random.default_rng(seed)
        self._crop_side, self._batch_size = _crop_side_and_batch_size(network, card, device)
        self._contour_radius = card.contour_radius or network.contour_radius
        super().__init__(fold_batch_norm(network), card, device)
        for parameter in self._network.fixed_parameters():
            parameter.requires_grad_(False)
        self._sampler = self._make_sampler(samples)
        self._released: CropSampler | None = None
        """Draws from the held-out samples, once the network has been set aside to be judged."""
        self._rehearsal: CropSampler | None = None
        self._familiar: tuple[CropSampler, Teacher] | None = None
        self._protected = ProtectedDirections(self._network, preset.protected_share)

    def rehearse(self, samples: list[Sample]) -> None:
        """Draw half of each batch from these samples of the parent's own outlines."""
        if samples:
            self._rehearsal = self._make_sampler(samples)

    def retain(self, pictures: list[Sample]) -> None:
        """Keep what the network makes of pictures like these. Their labels are not used."""
        if not pictures:
            return
        sampler = self._make_sampler(pictures)
        self._familiar = sampler, Teacher(self._unfolded, self._device)
        self._batch_size = _LABELLED_PER_FAMILIAR * self._batch_size // _BATCH_SIZE
        with torch.no_grad(), self._protected.recording():
            self._forward(self._draw_familiar(sampler, _CROPS_FOR_DIRECTIONS))

    def run(self, held_out: list[Sample], budget: Budget, monitor: TrainingMonitor) -> Tuned:
        """Train, and write weights that half precision can hold into the network that was given.

        The held-out samples are validated on at first, and trained on in the last part.
        """
        held_out = [sample for sample in held_out if sample.known.any()]
        crops = self._validation_crops(held_out)
        judged = None

        def validation() -> Iterator[Batch]:
            for crop in crops:
                monitor.check()
                yield crop

        def release(average: Network) -> None:
            nonlocal judged
            judged = copy.deepcopy(average)
            self._released = self._make_sampler(held_out)

        def after_step(state: LoopState) -> None:
            if state.steps % _STEPS_PER_RESTORE == 0:
                self._protected.restore()

        fitted = self._fit(
            replace(budget, plateau=_JUDGING_SHARE),
            monitor,
            self._scorer(validation) if held_out else None,
            milestone=Milestone(_JUDGING_SHARE, release) if held_out else None,
            before_step=monitor.check,
            after_step=after_step,
        )
        unfold_batch_norm(fitted.network, self._unfolded)
        self._unfolded.round_to_half()
        return Tuned(self._unfolded, judged, fitted.steps, fitted.is_earlier_state)

    def _make_sampler(self, samples: Iterable[Sample]) -> CropSampler:
        return CropSampler(samples, self._crop_side, self._contour_radius, self._device)

    def _draw(self) -> Batch:
        """Draw the labelled crops of a batch."""
        rehearsed = self._batch_size // 2 if self._rehearsal else 0
        annotated = self._batch_size - rehearsed
        released = self._random.binomial(annotated, _HELD_OUT_CROP_SHARE) if self._released else 0
        sources = (
            (self._sampler, annotated - released),
            (self._released, released),
            (self._rehearsal, rehearsed),
        )
        return Batch.concatenate(
            [
                sampler.draw(count, self._preset.augmentation, self._random)
                for sampler, count in sources
                if sampler and count
            ]
        )

    def _draw_familiar(self, sampler: CropSampler, count: int) -> Tensor:
        pixels = sampler.draw(count, self._preset.augmentation, self._random).pixels
        return self._restain(pixels, _FAMILIAR_COLOUR_STRENGTH)

    def _restain(self, pixels: Tensor, strength: float) -> Tensor:
        strengths = strength * self._random.random(len(pixels))
        return jitter_colours(pixels, self._colours, strengths, self._random)

    def _loss(self, step: int) -> Tensor:
        """Draw the next batch from the run's one generator, since fine-tuning is never resumed."""
        batch = self._draw()
        pixels = self._restain(batch.pixels, _COLOUR_STRENGTH)
        if self._familiar is None:
            return self._label_loss(self._forward(pixels), batch)
        sampler, teacher = self._familiar
        familiar = self._draw_familiar(sampler, max(len(pixels) // _LABELLED_PER_FAMILIAR, 1))
        count = len(pixels)
        with record_features(self._network, first=count) as features:
            logits = self._forward(torch.cat((pixels, familiar)))
        imitation = teacher.imitation_loss(familiar, logits[count:], features)
        return self._label_loss(logits[:count], batch) + imitation

    def _label_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        _, target, weight = batch
        known_share = weight.clamp(max=1).mean((1, 2, 3), keepdim=True)
        is_fully_annotated = known_share > _FULLY_ANNOTATED_SHARE
        for_object = 1 + (self._preset.miss_weight - 1) * target[:, :1] * is_fully_annotated
        for_contour = contour_weight(target, self._preset.inner_contour_weight)
        return segmentation_loss(logits, target, weight * torch.cat((for_object, for_contour), 1))

    def _parameter_groups(self) -> list[ParameterGroup]:
        """Scale each rate by the size of its layer's weights, which folding leaves very unequal."""
        preset = self._preset
        in_encoder = {id(parameter) for parameter in self._network.encoder_parameters()}
        groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
        for parameter in self._network.parameters():
            if not parameter.requires_grad:
                continue
            if parameter.ndim > 1:
                size = max(float(parameter.detach().square().mean().sqrt()), _SMALLEST_WEIGHT)
                rate = preset.relative_rate * 2.0 ** round(math.log2(size))
            else:
                rate = preset.bias_rate
            anchor = preset.encoder_anchor if id(parameter) in in_encoder else preset.anchor
            groups[rate, anchor].append(parameter)
        return [
            ParameterGroup(members, rate, anchor=anchor)
            for (rate, anchor), members in groups.items()
        ]

    def _validation_crops(self, held_out: Iterable[Sample]) -> list[Batch]:
        """Crop as much of the held-out data as can be scored in a few steps' time."""
        crops = []
        pixels_left = _VALIDATION_CROPS * self._network.training_crop**2
        for sample in held_out:
            crop = central_crop(sample, _VALIDATION_SIDE, self._network.alignment, self._device)
            crops.append(crop)
            pixels_left -= crop.weight.numel()
            if pixels_left <= 0:
                break
        return crops


def _crop_side_and_batch_size(
    network: Network, card: Card, device: torch.device
) -> tuple[int, int]:
    """Size the batches for fine-tuning, to about as many pixels whatever the side of a crop."""
    side = network.training_crop
    batch_size = _BATCH_SIZE
    if isinstance(card.sizing, FixedShape):  # such a model has only ever seen whole pictures
        side = round_up(min(card.sizing.side, _LARGEST_CROP), network.alignment)
        batch_size = max(_BATCH_SIZE * network.training_crop**2 // side**2, 1)
    if device.type != "cpu":
        batch_size *= _GPU_BATCH_FACTOR
    return side, batch_size
