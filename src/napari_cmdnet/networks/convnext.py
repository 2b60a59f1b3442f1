"""A ConvNeXt backbone (Liu, Mao, Wu, Feichtenhofer, Darrell and Xie, 2022)."""

import re
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.base import Backbone

EPSILON = 1e-6
_EXPANSION = 4
_INITIAL_GAIN = 0.1


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel, so that a pixel does not depend on its tile."""

    def __init__(self, width: int) -> None:
        super().__init__(width, EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    """A 7×7 depthwise convolution and a two-layer perceptron, added to the block's input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv_dw = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, EPSILON)
        self.fc1 = nn.Linear(width, _EXPANSION * width)
        self.fc2 = nn.Linear(_EXPANSION * width, width)
        self.gamma = nn.Parameter(torch.full((width,), _INITIAL_GAIN))

    def forward(self, x: Tensor) -> Tensor:
        mixed = self.conv_dw(x).permute(0, 2, 3, 1)
        hidden = F.gelu(self.fc1(self.norm(mixed)))
        change = self.fc2(hidden).permute(0, 3, 1, 2)
        return torch.addcmul(x, change, self.gamma.to(change.dtype).view(-1, 1, 1))


class ConvNeXt(Backbone):
    """At width 96, ConvNeXt-T has (3, 3, 9, 3) blocks. Its last stage may be left out."""

    finest_stride = 4
    has_normalised_outputs = False
    pretrained_sizes = "With width = 96, ConvNeXt-T fills up to blocks = [3, 3, 9, 3]."

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(self.width << level for level in range(len(self.blocks)))

    @property
    def floats_per_pixel(self) -> int:
        return max(self.width, 96) // 2

    def build_stages(self) -> list[nn.Module]:
        stages: list[nn.Module] = []
        for level, (count, width) in enumerate(zip(self.blocks, self.widths, strict=True)):
            if level == 0:
                downsample = nn.Sequential(nn.Conv2d(3, width, 4, 4), ChannelNorm(width))
            else:
                inputs = width // 2
                downsample = nn.Sequential(ChannelNorm(inputs), nn.Conv2d(inputs, width, 2, 2))
            blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(count)))
            stages.append(nn.Sequential(OrderedDict(downsample=downsample, blocks=blocks)))
        return stages

    def timm_name(self, name: str) -> str:
        name = re.sub(r"\.(fc\d)\.", r".mlp.\1.", f"stages.{name}")
        return name.replace("stages.0.downsample", "stem")

    def settled_parameters(self, stages: nn.ModuleList) -> list[nn.Parameter]:
        first, *later = stages
        blocks = [m for stage in later for m in stage.modules() if isinstance(m, ConvNeXtBlock)]
        return [*first.parameters(), *(p for block in blocks for p in block.conv_dw.parameters())]
