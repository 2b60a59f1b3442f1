"""A residual backbone, as five stages that each halve the resolution."""

import re
from dataclasses import dataclass

from torch import Tensor, nn

from napari_cmdnet.networks.base import Backbone
from napari_cmdnet.networks.layers import MaxPool, Unit

_TIMM_RENAMES = (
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


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.first = Unit(inputs, outputs, 3, stride=stride, dilation=dilation)
        self.second = Unit(outputs, outputs, 3, dilation=dilation)
        self.shortcut = (
            Unit(inputs, outputs, 1, stride=stride, relu=False)
            if inputs != outputs
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x), self.shortcut(x))
        return y


@dataclass(frozen=True)
class ResNet(Backbone):
    """At width 64, ResNet-18 has (2, 2, 2, 2) blocks and ResNet-34 has (3, 4, 6, 3)."""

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
        return self.width, *(self.width << level for level in range(len(self.blocks)))

    @property
    def floats_per_pixel(self) -> int:
        return 45 * max(self.width, 64) // 64

    def build_stages(self) -> list[nn.Module]:
        stages: list[nn.Module] = [Unit(3, self.width, 7, stride=2)]
        for index, count in enumerate(self.blocks):
            inputs, outputs = self.widths[index : index + 2]
            dilation = 2 if self.dilated and index == len(self.blocks) - 1 else 1
            entry = (
                [ResidualBlock(inputs, outputs, 2 // dilation, dilation)]
                if index
                else [MaxPool(3), ResidualBlock(inputs, outputs)]
            )
            rest = [ResidualBlock(outputs, outputs, 1, dilation) for _ in range(count - 1)]
            stages.append(nn.Sequential(*entry, *rest))
        return stages

    def timm_name(self, name: str) -> str:
        for pattern, replacement in _TIMM_RENAMES:
            name = re.sub(pattern, replacement, name)
        return name

    def settled_parameters(self, stages: nn.ModuleList) -> list[nn.Parameter]:
        stem, *_, deepest = stages
        return [*stem.parameters(), *(p for p in deepest.parameters() if p.ndim > 1)]
