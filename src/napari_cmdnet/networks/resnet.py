"""A residual backbone, as five stages that each halve the resolution."""

from collections.abc import Sequence

from torch import Tensor, nn

from napari_cmdnet.networks.layers import MaxPool, Unit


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


def resnet_widths(width: int) -> tuple[int, ...]:
    return width, width, 2 * width, 4 * width, 8 * width


def resnet_stages(blocks: Sequence[int], width: int, dilated: bool = False) -> list[nn.Module]:
    """At width 64, ResNet-18 for (2, 2, 2, 2) blocks and ResNet-34 for (3, 4, 6, 3).

    If `dilated`, the last stage spreads its taps and keeps the resolution.
    """
    stages: list[nn.Module] = [Unit(3, width, 7, stride=2)]
    for index, count in enumerate(blocks):
        inputs, outputs = resnet_widths(width)[index : index + 2]
        dilation = 2 if dilated and index == len(blocks) - 1 else 1
        entry = (
            [ResidualBlock(inputs, outputs, 2 // dilation, dilation)]
            if index
            else [MaxPool(3), ResidualBlock(inputs, outputs)]
        )
        rest = [ResidualBlock(outputs, outputs, 1, dilation) for _ in range(count - 1)]
        stages.append(nn.Sequential(*entry, *rest))
    return stages
