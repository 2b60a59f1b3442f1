"""ASCNet (Zhang, Zhao, Li, Zhang and Li), with batch norm and a contour output."""

from itertools import pairwise

from torch import Tensor, nn

from napari_cmdnet.networks.base import Network, Output
from napari_cmdnet.networks.layers import AdaptiveUnit, RateNet


class ASCNet(Network):
    """ASCNet-7 has depth 7 and width 8; ASCNet-14 has depth 14 and width 32."""

    rate_stride = 1
    training_crop = 96
    contour_radius = 1
    object_diameter = 16
    gains_from_cpu_bfloat16 = False  # the CPU kernel of the ASC operator works in float32

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        self.floats_per_pixel = 24 + 3 * width
        self.rate = RateNet(3)
        widths = pairwise([3, *[width] * (depth - 1)])
        self.units = nn.ModuleList(AdaptiveUnit(a, b, bias=True) for a, b in widths)
        self.units.append(AdaptiveUnit(width, 2, norm=False, relu=False))

    def describing_layer(self) -> nn.Module:
        return self.units[-2]

    def forward(self, image: Tensor) -> Output:
        rate = self.rate(image)
        x = image
        for unit in self.units:
            x = unit(x, rate)
        return Output(x, rate)
