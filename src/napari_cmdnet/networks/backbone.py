"""What CMD-Net needs of an encoder that can start from pretrained weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import nn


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
