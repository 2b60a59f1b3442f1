"""What all trainers share: a network on its device, mixed precision, and the call of the loop.

A subclass says what a batch holds, what its loss is, and how fast each parameter learns.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from napari_cmdnet.inference.devices import fastest_dtype
from napari_cmdnet.models.card import Card
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training.crops import Batch
from napari_cmdnet.training.loop import (
    Budget,
    FitResult,
    LoopState,
    Milestone,
    ParameterGroup,
    fit,
)
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import (
    AuxiliarySchedule,
    Schedule,
)

_Network = TypeVar("_Network", bound=Network)


class Trainer(ABC, Generic[_Network]):
    """A network on its training device, with the loss and learning rates to train it by."""

    def __init__(self, network: _Network, device: torch.device) -> None:
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network = network
        self._device = device

    @abstractmethod
    def _loss(self, step: int) -> Tensor:
        """Draw the batch for a step, counted from 0, and return the network's loss on it."""

    @abstractmethod
    def _parameter_groups(self) -> list[ParameterGroup]:
        """Return the parameters that learn, with their learning rates."""

    def _fit(
        self,
        budget: Budget,
        monitor: TrainingMonitor,
        validate: Callable[[Network], float] | None,
        *,
        milestone: Milestone | None = None,
        before_step: Callable[[], None] = lambda: None,
        after_step: Callable[[LoopState], None] = lambda state: None,
        resume_from: LoopState | None = None,
    ) -> FitResult:
        """Run the loop, with the arguments of `fit`."""
        steps = itertools.count(resume_from.steps if resume_from else 0)
        return fit(
            self._network,
            lambda: self._loss(next(steps)),
            self._parameter_groups(),
            budget,
            validate=validate,
            milestone=milestone,
            report=monitor.report,
            stop=monitor.stop,
            before_step=before_step,
            after_step=after_step,
            resume_from=resume_from,
        )


class SegmentationTrainer(Trainer[Network]):
    """A trainer of a network that maps pixels to object and contour logits."""

    def __init__(self, network: Network, card: Card, device: torch.device) -> None:
        super().__init__(network, device)
        self._colours = card.normalisation
        self._forward: Callable[..., Tensor] = _MixedPrecisionForward(network)

    @staticmethod
    def _scorer(held_out: Callable[[], Iterable[Batch]]) -> Callable[[Network], float]:
        """Return what scores a network by pixel Dice. `held_out` gives the same at each call."""
        return lambda network: _pixel_dice(network, held_out())


def budget_of(schedule: Schedule | AuxiliarySchedule) -> Budget:
    """Return the seconds and steps that a recipe's `[training]` table allows."""
    return Budget(seconds=schedule.seconds or math.inf, steps=schedule.max_steps or math.inf)


class _MixedPrecisionForward(nn.Module):
    """A network's forward pass in mixed precision, which gives float32 logits.

    It is a module so that a CUDA graph can be captured from it.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the logits for a batch of normalised pixels."""
        with mixed_precision(pixels.device, type(self.network)):
            output = self.network(pixels.contiguous(memory_format=torch.channels_last))
        logits: Tensor = output.logits.float()
        return logits


def mixed_precision(device: torch.device, network: type[Network]) -> AbstractContextManager[object]:
    """Use bfloat16 where the hardware has it. float16 would need its loss scaled."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.autocast("cuda", torch.bfloat16, enabled=is_native)
    is_native = fastest_dtype(device, network) == torch.bfloat16
    return torch.autocast("cpu", torch.bfloat16, enabled=is_native)


@contextmanager
def tuned_cudnn(device: torch.device) -> Iterator[None]:
    """Make a CUDA device the current one, and let cuDNN time its algorithms on it."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.backends.cudnn.flags(True, benchmark=True):
        yield


def _pixel_dice(network: Network, batches: Iterable[Batch]) -> float:
    """Compute the Dice score of the object output, pooled over the batches' known pixels."""
    forward = _MixedPrecisionForward(network)
    overlap = total = 0.0
    for pixels, target, weight in batches:
        known = weight > 0.5
        predicted = (forward(pixels)[:, :1] > 0) & known
        true = (target[:, :1] > 0.5) & known
        overlap += float((predicted & true).sum())
        total += float(predicted.sum() + true.sum())
    return 2 * overlap / total if total else 1.0
