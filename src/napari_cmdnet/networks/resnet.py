"""A residual backbone, as five stages that each halve the resolution."""

from torch import Tensor, nn

from napari_cmdnet.networks.layers import Unit, max_pool

WIDTHS = (64, 64, 128, 256, 512)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first = Unit(inputs, outputs, 3, stride=stride)
        self.second = Unit(outputs, outputs, 3)
        self.shortcut = (
            Unit(inputs, outputs, 1, stride=stride, relu=False) if stride > 1 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x), self.shortcut(x))
        return y


class OverlappingPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, 3, 2)


def resnet_stages(blocks: tuple[int, ...]) -> list[nn.Module]:
    """ResNet-18 for (2, 2, 2, 2) blocks, ResNet-34 for (3, 4, 6, 3)."""
    stages: list[nn.Module] = [Unit(3, WIDTHS[0], 7, stride=2)]
    for index, count in enumerate(blocks):
        inputs, outputs = WIDTHS[index : index + 2]
        entry = (
            [ResidualBlock(inputs, outputs, 2)]
            if index
            else [OverlappingPool(), ResidualBlock(inputs, outputs)]
        )
        rest = [ResidualBlock(outputs, outputs) for _ in range(count - 1)]
        stages.append(nn.Sequential(*entry, *rest))
    return stages
