"""Constrained multi-scale dense connections (Zhang, Zhang, Zhu and Xu, 2020).

Only adjacent scales are fused. Nothing here knows the backbone: it is any list of stages that
each halve the resolution, with their widths. Equation numbers are the paper's.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.layers import (
    Unit,
    add_enlarged,
    affine_of,
    max_pool,
    multiply_by_enlarged,
)

ATTENTION_CELL = 32
ATTENTION_WINDOW = 7


class Fuse(nn.Module):
    """The paper's H: concatenation and a 1×1 convolution, here with batch norm and ReLU.

    Each input has its own share of the convolution, so nothing is concatenated and a coarse input
    is narrowed before it is enlarged. An input is (width, levels coarser than the output), and -1
    is one level finer. The last input is at the output's level.
    """

    def __init__(
        self, inputs: Sequence[tuple[int, int]], outputs: int, linear: bool = False
    ) -> None:
        super().__init__()
        self.levels = [level for _, level in inputs]
        self.parts = nn.ModuleList(
            Unit(width, outputs, 1, norm=False, relu=False, bias=linear and index == len(inputs))
            for index, (width, _) in enumerate(inputs, 1)
        )
        self.finish = nn.Sequential(*(() if linear else (nn.BatchNorm2d(outputs), nn.ReLU(True))))

    def forward(self, *inputs: Tensor) -> Tensor:
        total = None
        for x, part, level in zip(inputs, self.parts, self.levels, strict=True):
            if level > 0:
                total = add_enlarged(total, part(x), 2**level)
            else:
                total = part(max_pool(x, 2**-level, 2**-level) if level else x, total)
        fused: Tensor = self.finish(total)
        return fused

    def units(self) -> list[Unit]:
        return [part for part in self.parts if isinstance(part, Unit)]

    def fold(self) -> None:
        if self.finish and isinstance(norm := self.finish[0], nn.BatchNorm2d):
            scale, shift = affine_of(norm)
            *others, last = self.units()
            for part in others:
                part.absorb(scale, None)
            last.absorb(scale, shift)
            last.relu = True
            self.finish = nn.Sequential()


class ChannelAttention(nn.Module):
    """Equation 5, pooled over a fixed window so that a pixel does not depend on its tile's size."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.cell = ATTENTION_CELL // stride
        self.mix = nn.Sequential(
            Unit(width, width // 4, 1, norm=False),
            Unit(width // 4, width, 1, norm=False, relu=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        mean = F.avg_pool2d(
            F.avg_pool2d(x, self.cell),
            ATTENTION_WINDOW,
            stride=1,
            padding=ATTENTION_WINDOW // 2,
            count_include_pad=False,
        )
        peak = max_pool(max_pool(x, self.cell, self.cell), ATTENTION_WINDOW, 1)
        return multiply_by_enlarged(x, torch.sigmoid(self.mix(mean) + self.mix(peak)), self.cell)


class DenseEncoder(nn.Module):
    """Equation 1: from the third stage on, each also sees the output from two stages back."""

    def __init__(self, stages: Sequence[nn.Module], widths: Sequence[int]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.links = nn.ModuleList()
        for finer, width in pairwise(widths[:-1]):
            link = Fuse([(finer, -1), (width, 0)], width, linear=True)
            # It starts as the identity, so that a pretrained backbone's features survive.
            for parameter in link.parameters():
                nn.init.zeros_(parameter)
            nn.init.dirac_(link.units()[-1].conv.weight)
            self.links.append(link)

    def forward(self, x: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for index, stage in enumerate(self.stages):
            x = stage(self.links[index - 2](*features[-2:]) if index >= 2 else x)
            features.append(x)
        return features


class DecoderStage(nn.Module):
    """Equations 2 to 5 at one level, then a 3×3 convolution.

    `encoded` and `decoded` give each level's width or, in `forward`, its features.
    """

    def __init__(
        self, level: int, stride: int, encoded: Mapping[int, int], decoded: Mapping[int, int]
    ) -> None:
        super().__init__()
        width = decoded[level]
        self.level = level
        self.skips = [n for n in (level + 1, level - 1, level) if n in encoded]
        self.up = nn.ConvTranspose2d(decoded[level + 1], width, 2, 2)
        self.cross = Fuse([(encoded[n], n - level) for n in self.skips], width)
        self.dense = (
            Fuse([(decoded[level + 2], 2), (width, 0)], width) if level + 2 in decoded else None
        )
        self.merge = Fuse([(width, 0)] * (3 if self.dense else 2), width)
        self.attention = ChannelAttention(width, stride)
        self.conv = Unit(width, width, 3)

    def forward(self, encoded: Sequence[Tensor], decoded: Mapping[int, Tensor]) -> Tensor:
        up = self.up(decoded[self.level + 1])
        inputs = [self.cross(*(encoded[n] for n in self.skips)), up]
        if self.dense:
            inputs.append(self.dense(decoded[self.level + 2], up))
        merged = self.merge(*inputs)
        del up, inputs  # at the finest level these set the peak of memory
        y: Tensor = self.conv(self.attention(merged))
        return y


def decoder_stages(
    encoder_widths: Sequence[int], widths: Sequence[int], finest_stride: int
) -> nn.ModuleList:
    """One stage for each level but the encoder's coarsest, finest first."""
    encoded = dict(enumerate(encoder_widths))
    decoded = dict(enumerate([*widths, encoder_widths[-1]]))
    return nn.ModuleList(
        DecoderStage(level, finest_stride << level, encoded, decoded)
        for level in range(len(widths))
    )
