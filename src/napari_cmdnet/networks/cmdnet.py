"""CMD-Net: a pretrained encoder, dense connections, ASC context, and object and contour heads."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.base import Backbone
from napari_cmdnet.networks.cmdc_network import Host
from napari_cmdnet.networks.convnext import ConvNeXt
from napari_cmdnet.networks.layers import AdaptiveUnit, RateNet, Unit
from napari_cmdnet.networks.resnet import ResNet

BACKBONES: dict[str, type[Backbone]] = {"resnet": ResNet, "convnext": ConvNeXt}
CONTEXT_STRIDE = 8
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
    """The paper's own network, on either backbone. Level 0 is the backbone's first stage."""

    backbone: Backbone

    def __init__(
        self,
        backbone: str,
        blocks: Sequence[int],
        width: int,
        widths: Sequence[int],
        connections: cmdc.Connections,
        context: bool,
        contour: bool,
        adaptive: Sequence[int],
    ) -> None:
        super().__init__(contour)
        self.backbone = plan = BACKBONES[backbone](blocks, width)
        stride, branches = plan.finest_stride, 1 + contour
        self.floats_per_pixel = plan.floats_per_pixel + 8 * widths[0] // stride**2
        self.encoder = cmdc.DenseEncoder(plan.build_stages(), plan.widths, connections)
        self.norms = nn.ModuleList(
            nn.Identity() if plan.has_normalised_outputs else nn.BatchNorm2d(channels)
            for channels in plan.widths
        )
        decoded = dict(enumerate([*widths, plan.widths[-1]]))
        self.decoder = cmdc.DenseDecoder(plan.widths, decoded, stride, _JUNCTION, connections)
        self._levels = list(reversed(range(len(widths))))
        self._context_level = plan.level_of(CONTEXT_STRIDE)
        self.context = ScaleContext(widths[self._context_level]) if context else None
        self.rate_stride = CONTEXT_STRIDE if context else None
        self.gather = cmdc.Fuse([(widths[n], n) for n in self._levels], 2 * BRANCH_WIDTH)
        # The object and contour branches are the two groups of these convolutions.
        self.heads = nn.Sequential(
            Unit(2 * BRANCH_WIDTH, branches * BRANCH_WIDTH, 3),
            Unit(branches * BRANCH_WIDTH, 4 * branches, 1, groups=branches, norm=False, relu=False),
            nn.PixelShuffle(2),
        )
        if stride > 2:
            self.heads.append(nn.Upsample(scale_factor=stride // 2, mode="bilinear"))
        parts = [*enumerate(self.encoder.stages), *enumerate(self.decoder), (0, self.heads)]
        self.make_adaptive(adaptive, ((stride << level, part) for level, part in parts))

    def describing_layer(self) -> nn.Module:
        return self.encoder.stages[self.backbone.level_of(16)]

    def imitated_layers(self) -> list[nn.Module]:
        stages = [self.encoder.stages[self.backbone.level_of(stride)] for stride in (8, 16)]
        return [*stages, *self.decoder]

    def settled_parameters(self) -> list[nn.Parameter]:
        return self.backbone.settled_parameters(self.encoder.stages)

    def logits_of(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        encoded = [norm(x) for norm, x in zip(self.norms, self.encoder(image), strict=True)]
        decoded = {len(encoded) - 1: encoded[-1]}
        rate = None
        for level in self._levels:
            decoded[level] = self.decoder[level](encoded, decoded)
            if self.context and level == self._context_level:
                decoded[level], rate = self.context(decoded[level])
        del encoded
        return self.heads(self.gather(*(decoded[level] for level in self._levels))), rate
