"""What every network offers to inference and training, and what CMD-Net needs of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

# As a probability in eight bits this is zero, and a loss on it stays moderate.
_NO_CONTOUR = -8.0


class Output(NamedTuple):
    logits: Tensor
    """(batch, 2, height, width): object, then contour."""
    rate: Tensor | None
    """(batch, 1, height / rate_stride, width / rate_stride), in units of its own pixels."""


class Network(nn.Module):
    has_contour: bool = True
    """If not, the contour output says "no" everywhere."""
    alignment: ClassVar[int] = 1
    """The sides of an input are multiples of this."""
    rate_stride: int | None = None
    """Input pixels per pixel of the rate field; None if there is no rate field."""
    gains_from_cpu_bfloat16: ClassVar[bool] = True
    floats_per_pixel: int
    """About how many activations are alive at once, per input pixel. It sizes the tiles."""
    training_crop: ClassVar[int] = 160
    """The side of a crop that shows the network enough context to learn from."""
    contour_radius: ClassVar[int] = 2
    """How far to each side of an outline its contour output reaches."""
    object_diameter: ClassVar[int] = 32
    """The smallest size, in its own pixels, at which it tells touching objects apart well."""

    def output(self, logits: Tensor, rate: Tensor | None) -> Output:
        if not self.has_contour:
            logits = torch.cat((logits, torch.full_like(logits, _NO_CONTOUR)), 1)
        return Output(logits, rate)

    def round_to_half(self) -> None:
        """Round the kernels to what half precision holds, which halves the model's file."""
        for parameter in self.parameters():
            if parameter.ndim > 1 and (halved := parameter.data.half()).isfinite().all():
                parameter.data.copy_(halved)

    def describing_layer(self) -> nn.Module:
        """The layer whose mean output best describes a picture as a whole."""
        raise NotImplementedError

    def imitated_layers(self) -> list[nn.Module]:
        """Those whose outputs are worth learning from a teacher of the same architecture."""
        return [self.describing_layer()]

    def encoder_parameters(self) -> list[nn.Parameter]:
        return []

    def settled_parameters(self) -> list[nn.Parameter]:
        """Those that fine-tuning leaves, because they cost much time and gain little."""
        return []


@dataclass(frozen=True)
class Backbone(ABC):
    """The plan of an encoder: a list of stages, each at half the resolution of the one before."""

    blocks: Sequence[int]
    """How many blocks each stage has."""
    width: int
    """The channels of the first stage."""

    finest_stride: ClassVar[int]
    """Input pixels per pixel of the first stage's output."""
    has_normalised_outputs: ClassVar[bool]
    """If not, the decoder normalises each stage's output before it uses it."""
    pretrained_sizes: ClassVar[str]
    """A sentence on which sizes the published weights fit."""

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """The channels of each stage's output."""

    @property
    @abstractmethod
    def floats_per_pixel(self) -> int:
        """About how many of its activations are alive at once, per input pixel."""

    @abstractmethod
    def build_stages(self) -> list[nn.Module]:
        """Make the stages, with random weights."""

    @abstractmethod
    def timm_name(self, name: str) -> str:
        """Translate the name of one of the stages' tensors into the name that timm gives it."""

    @abstractmethod
    def settled_parameters(self, stages: nn.ModuleList) -> list[nn.Parameter]:
        """List the parameters that fine-tuning leaves, because they cost time and gain little."""

    def level_of(self, stride: int) -> int:
        """Return the index of the stage whose output has this stride."""
        return (stride // self.finest_stride).bit_length() - 1
