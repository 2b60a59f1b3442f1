"""ASCNet (Zhang, Zhao, Li, Zhang and Li), with batch norm and a contour output."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from napari_cmdnet.networks.base import Network, NetworkOutput
from napari_cmdnet.networks.layers import AdaptiveConvBlock, ConvBlock, RateNet


class ASCNet(Network):
    """A stack of 3×3 adaptive-scale convolutions at full resolution, which share one rate field.

    ASCNet-7 has depth 7 and width 8; ASCNet-14 has depth 14 and width 32.

    Args:
        depth: The number of layers.
        width: The channels between layers.
        dilations: A fixed rate for each layer, in place of the rate field. This gives the paper's
            dilated CNN or, if they are all 1, its classic CNN.
        contour: Whether to predict contours as well as objects.
    """

    training_crop = 96
    contour_radius = 1
    object_diameter = 16
    gains_from_cpu_bfloat16 = False  # the CPU kernel of the ASC operator works in float32

    def __init__(
        self, depth: int, width: int, dilations: Sequence[int] | None = None, contour: bool = True
    ) -> None:
        super().__init__()
        self.floats_per_pixel = 24 + 3 * width
        self.has_contour = contour
        self.rate = None if dilations else RateNet(3)
        self.rate_stride = None if dilations else 1
        self.units = nn.ModuleList()
        widths = [3, *[width] * (depth - 1), 2 if contour else 1]
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            is_hidden = index < depth - 1
            options = {"norm": is_hidden, "relu": is_hidden, "bias": True}
            if dilations:
                self.units.append(
                    ConvBlock(inputs, outputs, 3, dilation=dilations[index], **options)
                )
            else:
                self.units.append(AdaptiveConvBlock(inputs, outputs, **options))

    def embedding_layer(self) -> nn.Module:
        """Return the last hidden layer."""
        return self.units[-2]

    def forward(self, image: Tensor) -> NetworkOutput:
        """Compute the rate field from the image, and apply each layer with it."""
        rate = self.rate(image) if self.rate else None
        x = image
        for block in self.units:
            x = block(x) if rate is None else block(x, rate)
        return self._make_output(x, rate)
