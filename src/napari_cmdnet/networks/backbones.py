"""The encoders that can take pretrained weights, ResNet and ConvNeXt, behind one interface."""

import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.layers import ConvBlock, MaxPool

LAYER_NORM_EPSILON = 1e-6
_CONVNEXT_EXPANSION = 4
_CONVNEXT_INITIAL_GAIN = 0.1

# Substitutions that, in this order, turn the name of a ResNet's tensor into timm's name for it.
_RESNET_TIMM_RENAMES = (
    (r"\.adaptive\.", "."),
    (r"^0\.conv", "conv1"),
    (r"^0\.norm", "bn1"),
    (r"^1\.(\d+)", lambda match: f"1.{int(match[1]) - 1}"),  # ours begins with the pooling
    (r"^(\d)", r"layer\1"),
    (r"first\.conv", "conv1"),
    (r"first\.norm", "bn1"),
    (r"second\.conv", "conv2"),
    (r"second\.norm", "bn2"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
)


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
    """Whether the stages' outputs are normalised. If not, the decoder normalises each."""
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
    def fixed_parameters(self, stages: nn.ModuleList) -> list[nn.Parameter]:
        """List the parameters that fine-tuning leaves, because they cost time and gain little."""

    def level_at_stride(self, stride: int) -> int:
        """Return the index of the stage whose output has this stride."""
        return (stride // self.finest_stride).bit_length() - 1


class ResidualBlock(nn.Module):
    """ResNet's basic block: two 3×3 convolutions and a shortcut."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.first = ConvBlock(in_channels, out_channels, 3, stride=stride, dilation=dilation)
        self.second = ConvBlock(out_channels, out_channels, 3, dilation=dilation)
        self.stride = stride
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = ConvBlock(in_channels, out_channels, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block. Inference may write the output over `x`."""
        # The shortcut does not stride by itself: on few channels, oneDNN's gradient of a strided
        # 1×1 convolution writes past its buffer (uxlfoundation/oneDNN#6035).
        thinned = x if self.stride == 1 else x[:, :, :: self.stride, :: self.stride]
        return self.second(self.first(x), residual=self.shortcut(thinned))


@dataclass(frozen=True)
class ResNet(Backbone):
    """A residual backbone, whose stem counts as a stage before those of `blocks`.

    At width 64, ResNet-18 has (2, 2, 2, 2) blocks and ResNet-34 has (3, 4, 6, 3).
    """

    dilated: bool = False
    """Whether the last stage spreads its taps and keeps the resolution."""

    finest_stride = 2
    has_normalised_outputs = True
    pretrained_sizes = (
        "With width = 64, ResNet-18 fills up to blocks = [2, 2, 2, 2], and ResNet-34 up to "
        "[3, 4, 6, 3]."
    )

    @property
    def widths(self) -> tuple[int, ...]:
        """The stem's channels, and then those of the stages, which double from the same number."""
        return self.width, *(self.width << index for index in range(len(self.blocks)))

    @property
    def floats_per_pixel(self) -> int:
        """The live activations per input pixel, which grow with the width beyond 64."""
        return 45 * max(self.width, 64) // 64

    def build_stages(self) -> list[nn.Module]:
        """Make a 7×7 stem, and a stage of residual blocks for each number in `blocks`."""
        stages: list[nn.Module] = [ConvBlock(3, self.width, 7, stride=2)]
        for index, count in enumerate(self.blocks):
            inputs, outputs = self.widths[index : index + 2]
            is_dilated = self.dilated and index == len(self.blocks) - 1
            dilation = 2 if is_dilated else 1
            if index == 0:
                entry = [MaxPool(3), ResidualBlock(inputs, outputs)]
            else:
                stride = 1 if is_dilated else 2
                entry = [ResidualBlock(inputs, outputs, stride=stride, dilation=dilation)]
            rest = [ResidualBlock(outputs, outputs, dilation=dilation) for _ in range(count - 1)]
            stages.append(nn.Sequential(*entry, *rest))
        return stages

    def timm_name(self, name: str) -> str:
        """Translate a name such as "2.0.first.conv.weight" into "layer2.0.conv1.weight"."""
        for pattern, replacement in _RESNET_TIMM_RENAMES:
            name = re.sub(pattern, replacement, name)
        return name

    def fixed_parameters(self, stages: nn.ModuleList) -> list[nn.Parameter]:
        """List the stem's parameters and the deepest stage's kernels."""
        stem, *_, deepest = stages
        kernels = [parameter for parameter in deepest.parameters() if parameter.ndim > 1]
        return [*stem.parameters(), *kernels]


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel, so that a pixel does not depend on its tile."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=LAYER_NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise a tensor of (batch, channels, height, width)."""
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    """A 7×7 depthwise convolution and a two-layer perceptron, added to the block's input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=LAYER_NORM_EPSILON)
        self.fc1 = nn.Linear(width, _CONVNEXT_EXPANSION * width)
        self.fc2 = nn.Linear(_CONVNEXT_EXPANSION * width, width)
        self.gamma = nn.Parameter(torch.full((width,), _CONVNEXT_INITIAL_GAIN))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` plus the perceptron's output, scaled by a gain for each channel."""
        mixed = self.conv_dw(x).permute(0, 2, 3, 1)
        hidden = F.gelu(self.fc1(self.norm(mixed)))
        change = self.fc2(hidden).permute(0, 3, 1, 2)
        gain = self.gamma.to(change.dtype).view(-1, 1, 1)
        return torch.addcmul(x, change, gain)

    def folded_perceptron(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Return each linear layer's weight and bias, with all factors around them folded in.

        The norm's scale and shift go into the first layer, and the block's gain into the second.
        """
        first = self.fc1.weight * self.norm.weight, self.fc1(self.norm.bias)
        second = self.fc2.weight * self.gamma[:, None], self.fc2.bias * self.gamma
        return first, second


class ConvNeXt(Backbone):
    """A ConvNeXt backbone (Liu, Mao, Wu, Feichtenhofer, Darrell and Xie, 2022).

    At width 96, ConvNeXt-T has (3, 3, 9, 3) blocks. Its last stage may be left out.
    """

    finest_stride = 4
    has_normalised_outputs = False
    pretrained_sizes = "With width = 96, ConvNeXt-T fills up to blocks = [3, 3, 9, 3]."

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of the stages, which double from each to the next."""
        return tuple(self.width << level for level in range(len(self.blocks)))

    @property
    def floats_per_pixel(self) -> int:
        """The live activations per input pixel, which grow with the width beyond 96."""
        return max(self.width, 96) // 2

    def build_stages(self) -> list[nn.Module]:
        """Make each stage as a strided convolution and its blocks. The first includes the stem."""
        stages: list[nn.Module] = []
        for level, (count, width) in enumerate(zip(self.blocks, self.widths, strict=True)):
            if level == 0:
                stem = nn.Conv2d(3, width, kernel_size=4, stride=4)
                downsample = nn.Sequential(stem, ChannelNorm(width))
            else:
                halving = nn.Conv2d(width // 2, width, kernel_size=2, stride=2)
                downsample = nn.Sequential(ChannelNorm(width // 2), halving)
            blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(count)))
            stages.append(nn.Sequential(OrderedDict(downsample=downsample, blocks=blocks)))
        return stages

    def timm_name(self, name: str) -> str:
        """Translate a name such as "1.blocks.0.fc1.bias" into "stages.1.blocks.0.mlp.fc1.bias"."""
        name = re.sub(r"\.(fc\d)\.", r".mlp.\1.", f"stages.{name}")
        return name.replace("stages.0.downsample", "stem")

    def fixed_parameters(self, stages: nn.ModuleList) -> list[nn.Parameter]:
        """List the first stage's parameters, and those of the later depthwise convolutions."""
        first, *later = stages
        parameters = list(first.parameters())
        for stage in later:
            for module in stage.modules():
                if isinstance(module, ConvNeXtBlock):
                    parameters.extend(module.conv_dw.parameters())
        return parameters


BACKBONES: dict[str, type[Backbone]] = {"resnet": ResNet, "convnext": ConvNeXt}
"""The backbones, by the name that a model card gives them."""
