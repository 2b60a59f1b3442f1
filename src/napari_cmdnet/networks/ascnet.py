"""ASCNet (Zhang, Zhao, Li, Zhang and Li), with batch norm and a contour output."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from napari_cmdnet.networks.base import Network, Output
from napari_cmdnet.networks.layers import AdaptiveUnit, RateNet, Unit


class ASCNet(Network):
    """ASCNet-7 has depth 7 and width 8; ASCNet-14 has depth 14 and width 32.

    With `dilations` it is the paper's dilated CNN or, if they are all 1, its classic CNN.
    """

    training_crop = 96
    contour_radius = 1
    object_diameter = 16
    gains_from_cpu_bfloat16 = False  # the CPU kernel of the ASC operator works in float32

    def __init__(
        self, depth: int, width: int, dilations: Sequence[int] | None = None, contour: bool = True
    ) -> None:
        super().__init__()
        self.floats_per_pixel, self.has_contour = 24 + 3 * width, contour
        self.rate = None if dilations else RateNet(3)
        self.rate_stride = None if dilations else 1
        self.units = nn.ModuleList()
        for index, (a, b) in enumerate(pairwise([3, *[width] * (depth - 1), 1 + contour])):
            inner = index < depth - 1
            self.units.append(
                Unit(a, b, 3, dilation=dilations[index], norm=inner, relu=inner, bias=True)
                if dilations
                else AdaptiveUnit(a, b, norm=inner, relu=inner, bias=True)
            )

    def describing_layer(self) -> nn.Module:
        return self.units[-2]

    def forward(self, image: Tensor) -> Output:
        rate = self.rate(image) if self.rate else None
        x = image
        for unit in self.units:
            x = unit(x) if rate is None else unit(x, rate)
        return self.output(x, rate)
