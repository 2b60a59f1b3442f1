"""DeepLabV3 (Chen, Papandreou, Schroff and Adam) on a residual backbone, at output stride 16.

It has no decoder but bilinear enlarging. CMDC acts on the first two doublings of that.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.cmdc_network import Host
from napari_cmdnet.networks.layers import Unit, add_enlarged
from napari_cmdnet.networks.resnet import ResNet

_STRIDE = 16
_DILATIONS = (6, 12, 18)


class AtrousPyramid(nn.Module):
    """ASPP. Its image-level branch pools over a fixed window, so that tiles agree."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.pooled = Unit(inputs, width, 1, norm=False)
        self.branches = nn.ModuleList(
            [Unit(inputs, width, 1), *(Unit(inputs, width, 3, dilation=d) for d in _DILATIONS)]
        )
        self.fuse = cmdc.Fuse([(width, 1), *[(width, 0)] * len(self.branches)], width)

    def forward(self, x: Tensor) -> Tensor:
        pooled = self.pooled(cmdc.window_mean(x, cmdc.ATTENTION_CELL // _STRIDE))
        y: Tensor = self.fuse(pooled, *(branch(x) for branch in self.branches))
        return y


class Doubling(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return add_enlarged(None, x, 2)


class DeepLabV3(Host):
    def __init__(
        self,
        blocks: Sequence[int],
        width: int,
        head_width: int,
        connections: cmdc.Connections,
        contour: bool,
        adaptive: Sequence[int],
    ) -> None:
        super().__init__(contour)
        self.floats_per_pixel = 16 + width + head_width // 3
        self.backbone = ResNet(blocks, width, dilated=True)
        widths, stages = self.backbone.widths, self.backbone.build_stages()
        self.encoder = cmdc.DenseEncoder(stages, widths, connections)
        self.pyramid = AtrousPyramid(widths[-1], head_width)
        decodes = connections.decoder or connections.cross or connections.attention
        decoded = dict.fromkeys((1, 2, 3) if decodes else (3,), head_width)
        junction = cmdc.Junction(lambda *_: Doubling(), "none", "add", nn.Identity)
        self.decoder = cmdc.DenseDecoder(widths, decoded, 2, junction, connections)
        self.stride = 2 << min(decoded)
        self.head = Unit(head_width, 1 + contour, 1, norm=False, relu=False)
        parts = [*stages[1:], self.pyramid]
        self.make_adaptive(adaptive, zip((4, 8, 16, 16, 16), parts, strict=True))

    def logits_of(self, image: Tensor) -> tuple[Tensor, None]:
        encoded = self.encoder(image)
        features = self.decoder(encoded, self.pyramid(encoded[-1]))
        return add_enlarged(None, self.head(features), self.stride), None
