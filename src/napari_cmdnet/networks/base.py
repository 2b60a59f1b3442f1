"""The interface that every network offers to inference and training."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

# As a probability in eight bits this is zero, and a loss on it stays moderate.
_NO_CONTOUR_LOGIT = -8.0


class NetworkOutput(NamedTuple):
    """What a network returns for a batch of images."""

    logits: Tensor
    """(batch, 2, height, width): object, then contour."""
    rate: Tensor | None
    """(batch, 1, height / rate_stride, width / rate_stride), in units of its own pixels."""


class Network(nn.Module):
    """A module that maps normalised images (batch, 3, height, width) to logits and a rate field.

    The rate field gives each pixel the spacing of the taps of the adaptive-scale convolution (ASC).
    """

    has_contour: bool = True
    """Whether it predicts contours. If not, the contour output says "no" everywhere."""
    alignment: ClassVar[int] = 1
    """The sides of an input are multiples of this."""
    rate_stride: int | None = None
    """Input pixels per pixel of the rate field; None if there is no rate field."""
    gains_from_cpu_bfloat16: ClassVar[bool] = True
    """Whether bfloat16 makes it faster on a CPU that supports the type."""
    floats_per_pixel: int
    """About how many activations are alive at once, per input pixel. It sizes the tiles."""
    training_crop: ClassVar[int] = 160
    """The side of a crop that shows the network enough context to learn from."""
    contour_radius: ClassVar[int] = 2
    """How far to each side of an outline its contour output reaches."""
    object_diameter: ClassVar[int] = 32
    """The smallest size, in its own pixels, at which it tells touching objects apart well."""

    def _make_output(self, logits: Tensor, rate: Tensor | None) -> NetworkOutput:
        """Bundle the results, adding an empty contour channel if the network predicts none."""
        if not self.has_contour:
            no_contour = torch.full_like(logits, _NO_CONTOUR_LOGIT)
            logits = torch.cat((logits, no_contour), dim=1)
        return NetworkOutput(logits, rate)

    def round_to_half(self) -> None:
        """Round the kernels to what half precision holds, which halves the model's file."""
        for parameter in self.parameters():
            if parameter.ndim > 1:
                rounded = parameter.data.half()
                if rounded.isfinite().all():
                    parameter.data.copy_(rounded)

    def embedding_layer(self) -> nn.Module:
        """Return the layer whose mean output best describes a picture as a whole."""
        raise NotImplementedError

    def distillation_layers(self) -> list[nn.Module]:
        """Return the layers whose outputs are distilled from a teacher of the same architecture."""
        return [self.embedding_layer()]

    def encoder_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the encoder, or none if the network has no encoder."""
        return []

    def fixed_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that fine-tuning leaves, as they cost much time and gain little."""
        return []
