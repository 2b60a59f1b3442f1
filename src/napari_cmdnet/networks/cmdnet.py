"""CMD-Net: a residual encoder, dense connections, ASC context, and object and contour heads."""

from torch import Tensor, nn

from napari_cmdnet.networks import resnet
from napari_cmdnet.networks.base import Network, Output
from napari_cmdnet.networks.cmdc import DenseEncoder, Fuse, decoder_stages
from napari_cmdnet.networks.layers import AdaptiveUnit, RateNet, Unit

CONTEXT_LEVEL = 2
CONTEXT_DEPTH = 3
HEAD_WIDTH = 32


class ScaleContext(nn.Module):
    """Residual ASC layers that share one rate field, computed from their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rate = RateNet(width)
        self.units = nn.ModuleList(AdaptiveUnit(width, width) for _ in range(CONTEXT_DEPTH))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rate = self.rate(x)
        for unit in self.units:
            x = unit(x, rate, x)
        return x, rate


class CMDNet(Network):
    alignment = 32
    rate_stride = 2 << CONTEXT_LEVEL

    def __init__(
        self, blocks: tuple[int, ...] = (2, 2, 2, 2), widths: tuple[int, ...] = (32, 48, 64, 128)
    ) -> None:
        super().__init__()
        self.floats_per_pixel = 45 + 2 * widths[0]
        self.encoder = DenseEncoder(resnet.resnet_stages(blocks), resnet.WIDTHS)
        self.decoder = decoder_stages(resnet.WIDTHS, widths, finest_stride=2)
        self.context = ScaleContext(widths[CONTEXT_LEVEL])
        self.gather = Fuse([(widths[level], level) for level in (3, 2, 1, 0)], HEAD_WIDTH)
        # The object and contour branches are the two groups of these convolutions.
        self.heads = nn.Sequential(
            Unit(HEAD_WIDTH, HEAD_WIDTH, 3),
            Unit(HEAD_WIDTH, 8, 1, groups=2, norm=False, relu=False),
            nn.PixelShuffle(2),
        )

    def describing_layer(self) -> nn.Module:
        return self.encoder.stages[3]

    def encoder_parameters(self) -> list[nn.Parameter]:
        return list(self.encoder.parameters())

    def settled_parameters(self) -> list[nn.Parameter]:
        stem, *_, deepest = self.encoder.stages
        return [*stem.parameters(), *(p for p in deepest.parameters() if p.ndim > 1)]

    def forward(self, image: Tensor) -> Output:
        encoded = self.encoder(image)
        decoded = {4: encoded[4]}
        rate = None
        for level in (3, 2, 1, 0):
            decoded[level] = self.decoder[level](encoded, decoded)
            if level == CONTEXT_LEVEL:
                decoded[level], rate = self.context(decoded[level])
        del encoded
        return Output(self.heads(self.gather(*(decoded[level] for level in (3, 2, 1, 0)))), rate)
