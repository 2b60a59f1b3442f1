"""Constrained multi-scale dense connections (Zhang, Zhang, Zhu and Xu, 2020).

Only nearby scales are fused. Nothing here knows the backbone: it is any list of stages that
each halve the resolution, with their widths. Equation numbers are the paper's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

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


class Connections(NamedTuple):
    encoder: bool = True
    decoder: bool = True
    cross: bool = True
    range: int = 1
    attention: bool = True


class Junction(NamedTuple):
    """What a host network's decoder does at each level by itself. Layers go from width to width."""

    up: Callable[[int, int], nn.Module]
    skip: Literal["direct", "projected", "none"]
    join: Literal["fuse", "concatenate", "add"]
    block: Callable[[int, int], nn.Module]


def transposed(inputs: int, outputs: int) -> nn.Module:
    return nn.ConvTranspose2d(inputs, outputs, 2, 2)


def window_mean(x: Tensor, cell: int) -> Tensor:
    """One value a cell. It stands in for global pooling, which would depend on the tile."""
    return F.avg_pool2d(
        F.avg_pool2d(x, cell),
        ATTENTION_WINDOW,
        stride=1,
        padding=ATTENTION_WINDOW // 2,
        count_include_pad=False,
    )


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
        mean = window_mean(x, self.cell)
        peak = max_pool(max_pool(x, self.cell, self.cell), ATTENTION_WINDOW, 1)
        return multiply_by_enlarged(x, torch.sigmoid(self.mix(mean) + self.mix(peak)), self.cell)


class DenseEncoder(nn.Module):
    """Equation 1: from the third stage on, each also sees the outputs before its usual input."""

    def __init__(
        self, stages: Sequence[nn.Module], widths: Sequence[int], connections: Connections
    ) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.links = nn.ModuleList()
        self.range = connections.range
        for level in range(1, len(widths) - 1) if connections.encoder else ():
            seen = range(max(level - self.range, 0), level + 1)
            link = Fuse([(widths[n], n - level) for n in seen], widths[level], linear=True)
            # It starts as the identity, so that a pretrained backbone's features survive.
            for parameter in link.parameters():
                nn.init.zeros_(parameter)
            nn.init.dirac_(link.units()[-1].conv.weight)
            self.links.append(link)

    def forward(self, x: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for index, stage in enumerate(self.stages):
            if self.links and index >= 2:
                x = self.links[index - 2](*features[-1 - self.range :])
            features.append(x := stage(x))
        return features


class DecoderStage(nn.Module):
    """Equations 2 to 5 at one level, between the host's own enlarging and its own block.

    `encoded` and `decoded` give each level's width or, in `forward`, its features.
    """

    def __init__(
        self,
        level: int,
        stride: int,
        encoded: Mapping[int, int],
        decoded: Mapping[int, int],
        host: Junction,
        connections: Connections,
    ) -> None:
        super().__init__()
        width, steps = decoded[level], range(connections.range, 0, -1)
        self.level, self.concatenates = level, host.join == "concatenate"
        self.up = host.up(decoded[level + 1], width)

        self.skips = [] if host.skip == "none" else [level]
        if connections.cross:
            nearby = [*(level + n for n in steps), *(level - n for n in steps), level]
            self.skips = [n for n in nearby if n in encoded]
        self.cross = None
        if connections.cross or host.skip == "projected":
            inputs = [(encoded[n], n - level) for n in self.skips]
            self.cross = Fuse(inputs, width, linear=host.join == "add")

        coarser = [level + 1 + n for n in steps if connections.decoder]
        self.coarser = [n for n in coarser if n in decoded]
        inputs = [(decoded[n], n - level) for n in self.coarser]
        self.dense = Fuse([*inputs, (width, 0)], width) if inputs else None

        count, joined = 1 + bool(self.skips) + bool(inputs), width * (1 + self.concatenates)
        merges = count > 1 and (connections.decoder or host.join == "fuse")
        self.merge = Fuse([(width, 0)] * count, joined) if merges else None
        self.attention = (
            ChannelAttention(joined, stride) if connections.attention else nn.Identity()
        )
        self.conv = host.block(joined, width)

    def forward(self, encoded: Sequence[Tensor], decoded: Mapping[int, Tensor]) -> Tensor:
        y: Tensor = self.conv(self.attention(self._joined(encoded, decoded)))
        return y

    def _joined(self, encoded: Sequence[Tensor], decoded: Mapping[int, Tensor]) -> Tensor:
        up = self.up(decoded[self.level + 1])
        skips = [encoded[n] for n in self.skips]
        inputs = [self.cross(*skips), up] if self.cross else [*skips, up]
        if self.dense:
            inputs.append(self.dense(*(decoded[n] for n in self.coarser), up))
        if self.merge:
            merged: Tensor = self.merge(*inputs)
            return merged
        return torch.cat(inputs, 1) if self.concatenates else sum(inputs[1:], inputs[0])


class DenseDecoder(nn.ModuleList):
    """One stage for each level of `decoded` but its coarsest, finest first."""

    def __init__(
        self,
        encoder_widths: Sequence[int],
        decoded: Mapping[int, int],
        finest_stride: int,
        host: Junction,
        connections: Connections,
    ) -> None:
        *levels, coarsest = sorted(decoded)
        encoded = dict(enumerate(encoder_widths[: coarsest + 1]))
        super().__init__(
            DecoderStage(level, finest_stride << level, encoded, decoded, host, connections)
            for level in levels
        )
        self.levels, self.coarsest = levels, coarsest

    def forward(self, encoded: Sequence[Tensor], deepest: Tensor) -> Tensor:
        """The finest level's features."""
        decoded = {self.coarsest: deepest}
        for level, stage in reversed(list(zip(self.levels, self, strict=True))):
            decoded[level] = stage(encoded, decoded)
        return decoded[min(decoded)]
