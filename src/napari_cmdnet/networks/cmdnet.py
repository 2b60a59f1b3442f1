"""CMD-Net: a residual encoder, dense connections, ASC context, and object and contour heads."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.host import Host
from napari_cmdnet.networks.layers import AdaptiveUnit, RateNet, Unit
from napari_cmdnet.networks.resnet import resnet_stages, resnet_widths

CONTEXT_LEVEL = 2
CONTEXT_DEPTH = 3
BRANCH_WIDTH = 16
_JUNCTION = cmdc.Junction(cmdc.transposed, "projected", "fuse", partial(Unit, kernel=3))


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


class CMDNet(Host):
    def __init__(
        self,
        blocks: Sequence[int],
        width: int,
        widths: Sequence[int],
        connections: cmdc.Connections,
        context: bool,
        contour: bool,
        adaptive: Sequence[int],
    ) -> None:
        super().__init__(contour)
        self.floats_per_pixel = 45 * max(width, 64) // 64 + 2 * widths[0]
        encoded, branches = resnet_widths(width), 1 + contour
        self.encoder = cmdc.DenseEncoder(resnet_stages(blocks, width), encoded, connections)
        decoded = dict(enumerate([*widths, encoded[-1]]))
        self.decoder = cmdc.DenseDecoder(encoded, decoded, 2, _JUNCTION, connections)
        self.context = ScaleContext(widths[CONTEXT_LEVEL]) if context else None
        self.rate_stride = 2 << CONTEXT_LEVEL if context else None
        self.gather = cmdc.Fuse([(widths[n], n) for n in (3, 2, 1, 0)], 2 * BRANCH_WIDTH)
        # The object and contour branches are the two groups of these convolutions.
        self.heads = nn.Sequential(
            Unit(2 * BRANCH_WIDTH, branches * BRANCH_WIDTH, 3),
            Unit(branches * BRANCH_WIDTH, 4 * branches, 1, groups=branches, norm=False, relu=False),
            nn.PixelShuffle(2),
        )
        parts = [*enumerate(self.encoder.stages), *enumerate(self.decoder), (0, self.heads)]
        self.make_adaptive(adaptive, ((2 << level, part) for level, part in parts))

    def settled_parameters(self) -> list[nn.Parameter]:
        stem, *_, deepest = self.encoder.stages
        return [*stem.parameters(), *(p for p in deepest.parameters() if p.ndim > 1)]

    def logits_of(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        encoded = self.encoder(image)
        decoded = {4: encoded[4]}
        rate = None
        for level in (3, 2, 1, 0):
            decoded[level] = self.decoder[level](encoded, decoded)
            if self.context and level == CONTEXT_LEVEL:
                decoded[level], rate = self.context(decoded[level])
        del encoded
        return self.heads(self.gather(*(decoded[level] for level in (3, 2, 1, 0)))), rate
