"""Train a `LumenNet`: draw crops of glands, and learn their lumens."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.lumen_net import CELL, gland_features
from napari_cmdnet.training import lumen_crops
from napari_cmdnet.training.crops import to_device
from napari_cmdnet.training.loop import FitResult, LoopState, ParameterGroup
from napari_cmdnet.training.lumen_crops import LARGE_SIDE, SMALL_SIDE, Crops, StoredGland
from napari_cmdnet.training.lumen_recipe import LumenSchedule
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.trainer import Trainer, budget_of

_SMALL_CROPS_PER_LARGE = 2
_OVERLAP_SMOOTHING = 10
"""In pixels. A lumen of a few pixels, whose label is a guess, then counts for little."""


class LumenTrainer(Trainer[Network]):
    """A trainer that follows a lumen recipe's schedule."""

    def __init__(self, network: Network, schedule: LumenSchedule, device: torch.device) -> None:
        super().__init__(network, device)
        self._schedule = schedule
        self._pools: dict[int, list[tuple[list[Tensor], int]]] = {SMALL_SIDE: [], LARGE_SIDE: []}
        """For each side of crop: each table's glands of that size, and how many a step takes."""
        self._held_out: list[Tensor] = []

    @property
    def has_held_out(self) -> bool:
        """Whether there are glands to validate on."""
        return bool(self._held_out)

    def add(self, glands: list[StoredGland], held_out: list[StoredGland], batch: int) -> None:
        """Load one table's glands onto the device. A step takes `batch` large crops of them."""
        for side, count in ((SMALL_SIDE, _SMALL_CROPS_PER_LARGE), (LARGE_SIDE, 1)):
            fitting = [one for one in glands if lumen_crops.is_small(one) == (side == SMALL_SIDE)]
            # A size that is rare in this table would be learned by heart.
            if len(fitting) >= len(glands) / 5:
                self._pools[side].append((self._to_device(fitting), count * batch))
        self._held_out += self._to_device(held_out)

    def run(
        self,
        monitor: TrainingMonitor,
        after_step: Callable[[LoopState], None],
        resume_from: LoopState | None,
    ) -> FitResult:
        """Train for the schedule's budget."""
        return self._fit(
            budget_of(self._schedule),
            monitor,
            self.validate if self.has_held_out else None,
            after_step=after_step,
            resume_from=resume_from,
        )

    @torch.no_grad()
    def validate(self, network: nn.Module) -> float:
        """Return the mean Dice score of the lumens of held-out glands."""
        scores = []
        for gland in self._held_out:
            crops = lumen_crops.as_they_are(gland)
            height, width = crops.depth.shape[2:]
            crops = Crops(*(F.pad(one, (0, -width % CELL, 0, -height % CELL)) for one in crops))
            scores.append(_dice((_logits(network, crops) > 0).float(), crops))
        return float(torch.cat(scores).mean())

    def _to_device(self, glands: list[StoredGland]) -> list[Tensor]:
        return [torch.from_numpy(gland).to(self._device) for gland in glands]

    def _loss(self, step: int) -> Tensor:
        schedule = self._schedule
        random = np.random.default_rng([schedule.seed, step])
        losses = []
        for side, pools in self._pools.items():
            glands = [
                pool[i] for pool, count in pools for i in random.integers(0, len(pool), count)
            ]
            if glands:
                crops = lumen_crops.draw_crops(glands, side, schedule, random)
                losses.append(_crop_loss(_logits(self._network, crops), crops))
        return torch.cat(losses).mean()

    def _parameter_groups(self) -> list[ParameterGroup]:
        schedule = self._schedule
        parameters = list(self._network.parameters())
        return [ParameterGroup(parameters, schedule.learning_rate, schedule.weight_decay)]


def _logits(network: nn.Module, crops: Crops) -> Tensor:
    planes = torch.cat((255 * crops.colours, crops.depth), 1).permute(0, 2, 3, 1).cpu().numpy()
    features = np.stack([gland_features(gland[..., :3], gland[..., 3]) for gland in planes])
    logits: Tensor = network(to_device(features, crops.depth.device).permute(0, 3, 1, 2))
    return logits


def _crop_loss(logits: Tensor, crops: Crops) -> Tensor:
    """Return each crop's cross-entropy plus Dice loss, inside its gland."""
    mask = crops.depth > 0
    errors = F.binary_cross_entropy_with_logits(logits, crops.lumen, reduction="none")
    cross_entropy = (errors * mask).sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp(min=100)
    return 2 * cross_entropy + 1 - _dice(logits.sigmoid(), crops)


def _dice(predicted: Tensor, crops: Crops) -> Tensor:
    """Return each crop's Dice score. With squares, a soft edge is best matched by itself."""
    mask = crops.depth > 0
    shared = (predicted * crops.lumen * mask).sum((1, 2, 3))
    total = ((predicted.square() + crops.lumen.square()) * mask).sum((1, 2, 3))
    return (2 * shared + _OVERLAP_SMOOTHING) / (total + _OVERLAP_SMOOTHING)
