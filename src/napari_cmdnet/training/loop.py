"""The one training loop: AdamW, warm-up and cosine decay over a budget, and averaged weights."""

import copy
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw  # the optimiser classes take a second to import torch._dynamo

from napari_cmdnet.core.errors import TrainingError
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training.memory import reusing_memory
from napari_cmdnet.training.progress import Progress

_WARM_UP = 0.05
_AVERAGED_SHARE = 0.1
_GRADIENT_LIMIT = 2.0
_MOST_VALIDATIONS = 10
_VALIDATION_TIME_SHARE = 0.04
_REPORT_SECONDS = 0.2
_SLOWEST_FIRST_STEP = 0.2
# A loss this many times the first ones' is not coming back.
_DIVERGED = 50


class Group(NamedTuple):
    parameters: list[nn.Parameter]
    rate: float
    """The peak learning rate."""
    decay: float = 0.0
    anchor: float = 0.0
    """The share of their first values that is blended back into the result."""


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever comes first. Only a budget of steps alone repeats exactly."""

    seconds: float = math.inf
    steps: float = math.inf


@dataclass(frozen=True)
class Fitted:
    network: Network
    steps: int
    is_earlier_state: bool
    """Whether the validation score chose a state from before the end."""


class State(NamedTuple):
    """All that a run needs to go on after one of its steps."""

    steps: int
    done: float
    tensors: list[Tensor]
    best: tuple[float, list[Tensor]]


class _Adam:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._means = [torch.zeros_like(p) for p in group.parameters]
        self._squares = [torch.zeros_like(p) for p in group.parameters]
        self._counts = [torch.zeros((), device=p.device) for p in group.parameters]
        self.tensors = [*self._means, *self._squares, *self._counts]

    def step(self, share_of_peak: float) -> None:
        parameters: list[Tensor] = list(self.group.parameters)
        # The fused kernel walks memory in order, so each gradient needs its parameter's strides.
        gradients = [
            torch.zeros_like(p) if p.grad is None
            else p.grad if p.grad.stride() == p.stride()
            else torch.empty_like(p).copy_(p.grad)
            for p in parameters
        ]  # fmt: skip
        adamw(
            parameters, gradients, self._means, self._squares, [], self._counts,
            fused=True, amsgrad=False, maximize=False, beta1=0.9, beta2=0.99, eps=1e-8,
            lr=self.group.rate * share_of_peak, weight_decay=self.group.decay,
        )  # fmt: skip


def fit(
    network: Network,
    batch_loss: Callable[[], Tensor],
    groups: Sequence[Group],
    budget: Budget,
    *,
    validate: Callable[[Network], float] | None = None,
    clear_lead: float = 0.02,
    report: Callable[[Progress], None] = lambda progress: None,
    stop: threading.Event | None = None,
    check: Callable[[], None] = lambda: None,
    keep: Callable[[State], None] = lambda state: None,
    resumed: State | None = None,
) -> Fitted:
    """Train `network` in place, and return a moving average of it in evaluation mode.

    Args:
        batch_loss: Draws a batch and runs `network` on it.
        validate: Scores a network on held-out data; higher is better.
        clear_lead: Scores are noisy, so an earlier state must lead the last by this to be kept.
        stop: Ends training early, with the best state so far.
        check: Called at each step; it may raise to abandon training.
        keep: Given the state after each step. Its tensors change with the next step.
        resumed: A state of an earlier run of the same network, groups and budget, to go on from.
    """
    average = _Average(network, groups)
    parameters = [parameter for group in groups for parameter in group.parameters]
    optimisers = [_Adam(group) for group in groups]
    best = _Best(average.network, average.tensors, validate)
    tensors = [*network.state_dict().values(), *average.tensors]
    tensors += [tensor for optimiser in optimisers for tensor in optimiser.tensors]
    steps, done, first_loss, losses = 0, 0.0, 0.0, []
    if resumed:
        steps, done, best.kept = resumed.steps, resumed.done, resumed.best
        for tensor, kept in zip(tensors, resumed.tensors, strict=True):
            tensor.copy_(kept)
    report(Progress(steps, done, None, best.score_now(done)))
    start = reported = time.monotonic()
    start -= done * budget.seconds if math.isfinite(budget.seconds) else 0
    with reusing_memory():
        while done < 1 and not (stop and stop.is_set()):
            check()
            loss = batch_loss()
            network.zero_grad()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(parameters, _GRADIENT_LIMIT, foreach=_batched(loss))
            losses.append(loss.item())
            first_loss = max(first_loss, losses[-1]) if steps < 3 else first_loss
            if not (losses[-1] <= _DIVERGED * max(first_loss, 1) and norm.isfinite()):
                raise TrainingError(
                    f"Training diverged at step {steps + 1}: the loss is {losses[-1]:.3g}. Nothing "
                    "was saved. Check the annotations and the pixel size, then try again."
                )
            steps, now, before = steps + 1, time.monotonic(), done
            if steps == 1 and now - start > _SLOWEST_FIRST_STEP * budget.seconds:
                start = now - _SLOWEST_FIRST_STEP * budget.seconds  # it compiled kernels
            done = min(max(steps / budget.steps, (now - start) / budget.seconds), 1.0)
            with torch.no_grad():
                for optimiser in optimisers:
                    optimiser.step(_schedule(steps, (before + done) / 2))
                average.update(min(max((done - before) / _AVERAGED_SHARE, 4 / (steps + 3)), 1.0))
            is_last = done >= 1 or bool(stop and stop.is_set())
            score = best.score_now(done) if is_last or best.is_due(done) else None
            if is_last or score is not None or now - reported > _REPORT_SECONDS:
                report(Progress(steps, done, sum(losses) / len(losses), score))
                reported, losses = now, []
            keep(State(steps, done, tensors, best.kept))
    return Fitted(average.network, steps, best.restore(clear_lead))


def _batched(like: Tensor) -> bool:
    return like.device.type != "mps"


def _schedule(steps: int, done: float) -> float:
    warmth = min(max(done / _WARM_UP, steps / 500), steps / 10, 1)
    return warmth * (1 + math.cos(math.pi * done)) / 2


class _Average:
    """A copy of a network that follows it slowly, held back towards its start by the anchors."""

    def __init__(self, live: Network, groups: Sequence[Group]) -> None:
        self.network = copy.deepcopy(live).eval().requires_grad_(False)
        anchors = {
            id(parameter): group.anchor for group in groups for parameter in group.parameters
        }
        anchors |= {id(buffer): 0.0 for buffer in live.buffers() if buffer.is_floating_point()}
        self._by_anchor: dict[float, tuple[list[Tensor], ...]] = defaultdict(lambda: ([], [], []))
        states = (network.state_dict(keep_vars=True).values() for network in (self.network, live))
        for slow, tensor in zip(*states, strict=True):
            if (anchor := anchors.get(id(tensor))) is not None:
                averages, followed, firsts = self._by_anchor[anchor]
                averages.append(slow)
                followed.append(tensor)
                firsts += [slow.clone()] if anchor else []
        self.tensors = [slow for averages, _, _ in self._by_anchor.values() for slow in averages]

    def update(self, pull: float) -> None:
        torch._foreach_mul_(self.tensors, 1 - pull)
        for anchor, (averages, followed, firsts) in self._by_anchor.items():
            torch._foreach_add_(averages, followed, alpha=pull * (1 - anchor))
            if anchor:
                torch._foreach_add_(averages, firsts, alpha=pull * anchor)


class _Best:
    """Validates now and then, and remembers the best trained state."""

    def __init__(
        self, network: Network, tensors: list[Tensor], validate: Callable[[Network], float] | None
    ) -> None:
        self._network, self._tensors, self._validate = network, tensors, validate
        self._state: list[Tensor] = []
        self._best = self._latest = -math.inf
        self._next_share = self._next_time = 0.0

    @property
    def kept(self) -> tuple[float, list[Tensor]]:
        return self._best, self._state

    @kept.setter
    def kept(self, kept: tuple[float, list[Tensor]]) -> None:
        self._best, self._state = kept

    def is_due(self, done: float) -> bool:
        return self._next_share <= done < 0.95 and time.monotonic() >= self._next_time

    def score_now(self, done: float) -> float | None:
        if self._validate is None:
            return None
        start = time.monotonic()
        with torch.no_grad():
            self._latest = self._validate(self._network)
        if done > 0 and self._latest > self._best:
            self._best, self._state = self._latest, [tensor.clone() for tensor in self._tensors]
        self._next_share = done + 1 / _MOST_VALIDATIONS
        # The first pass also compiles kernels, so it says little about the later ones.
        self._next_time = start + (time.monotonic() - start) / _VALIDATION_TIME_SHARE * (done > 0)
        return self._latest

    def restore(self, clear_lead: float) -> bool:
        if not self._state or self._best - self._latest <= clear_lead:
            return False
        for tensor, kept in zip(self._tensors, self._state, strict=True):
            tensor.copy_(kept)
        return True
