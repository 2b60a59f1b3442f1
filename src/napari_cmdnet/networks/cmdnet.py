"""CMD-Net: a pretrained encoder, dense connections, ASC context, and object and contour heads."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.backbones import BACKBONES, Backbone
from napari_cmdnet.networks.cmdc_network import CMDCNetwork
from napari_cmdnet.networks.layers import AdaptiveConvBlock, ConvBlock, RateNet

_CONTEXT_STRIDE = 8
_CONTEXT_DEPTH = 3
_BRANCH_WIDTH = 16
_DECODER = cmdc.DecoderDesign(
    upsample=cmdc.transposed_conv,
    skip="projected",
    join="fuse",
    block=partial(ConvBlock, kernel_size=3),
)


class ScaleContext(nn.Module):
    """Residual ASC layers that share one rate field, computed from their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.rate = RateNet(width)
        self.units = nn.ModuleList(AdaptiveConvBlock(width, width) for _ in range(_CONTEXT_DEPTH))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the refined features and their rate field."""
        rate = self.rate(x)
        for block in self.units:
            x = block(x, rate, residual=x)
        return x, rate


class CMDNet(CMDCNetwork):
    """The paper's own network, on either backbone. Level 0 is the backbone's first stage.

    Args:
        backbone: "resnet" or "convnext".
        blocks: How many blocks each of the backbone's stages has.
        width: The channels of the backbone's first stage.
        widths: The decoder's channels at each of the encoder's levels but the coarsest.
        connections: Which dense connections it has.
        context: Whether the decoder has a `ScaleContext` at stride 8.
        contour: Whether to predict contours as well as objects.
        adaptive: The strides at which ASC replaces the 3×3 convolutions.
    """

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
        self.backbone = BACKBONES[backbone](blocks, width)
        stride = self.backbone.finest_stride
        encoder_widths = self.backbone.widths
        self.floats_per_pixel = self.backbone.floats_per_pixel + 8 * widths[0] // stride**2

        self.encoder = cmdc.DenseEncoder(self.backbone.build_stages(), encoder_widths, connections)
        self.norms = nn.ModuleList(
            nn.Identity() if self.backbone.has_normalised_outputs else nn.BatchNorm2d(channels)
            for channels in encoder_widths
        )

        decoder_widths = dict(enumerate([*widths, encoder_widths[-1]]))
        self.decoder = cmdc.DenseDecoder(
            encoder_widths, decoder_widths, stride, _DECODER, connections
        )
        self._decoding_order = list(reversed(range(len(widths))))
        self._context_level = self.backbone.level_at_stride(_CONTEXT_STRIDE)
        self.context = ScaleContext(widths[self._context_level]) if context else None
        self.rate_stride = _CONTEXT_STRIDE if context else None

        decoded = [(widths[level], level) for level in self._decoding_order]
        self.gather = cmdc.Fuse(decoded, 2 * _BRANCH_WIDTH)
        self.heads = _make_heads(stride, contour)

        parts = [*enumerate(self.encoder.stages), *enumerate(self.decoder), (0, self.heads)]
        self.make_adaptive(adaptive, ((stride << level, part) for level, part in parts))

    def embedding_layer(self) -> nn.Module:
        """Return the encoder's stage at stride 16."""
        return self._encoder_stage(16)

    def distillation_layers(self) -> list[nn.Module]:
        """Return the encoder's stages at strides 8 and 16, and every stage of the decoder."""
        return [self._encoder_stage(8), self._encoder_stage(16), *self.decoder]

    def _encoder_stage(self, stride: int) -> nn.Module:
        return self.encoder.stages[self.backbone.level_at_stride(stride)]

    def fixed_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the backbone wants left as they are."""
        return self.backbone.fixed_parameters(self.encoder.stages)

    def compute_logits(self, image: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits from all of the decoder's levels, and the context's rate field."""
        encoded = [norm(x) for norm, x in zip(self.norms, self.encoder(image), strict=True)]
        decoded = {len(encoded) - 1: encoded[-1]}
        rate = None
        for level in self._decoding_order:
            decoded[level] = self.decoder[level](encoded, decoded)
            if self.context and level == self._context_level:
                decoded[level], rate = self.context(decoded[level])
        del encoded  # the heads can reuse its memory
        levels = [decoded[level] for level in self._decoding_order]
        return self.heads(self.gather(*levels)), rate


def _make_heads(stride: int, contour: bool) -> nn.Sequential:
    """Make the layers that turn features at `stride` into logits at the input's resolution."""
    branches = 2 if contour else 1
    # The object and contour branches are the two groups of the second convolution.
    heads = nn.Sequential(
        ConvBlock(2 * _BRANCH_WIDTH, branches * _BRANCH_WIDTH, 3),
        ConvBlock(
            branches * _BRANCH_WIDTH, 4 * branches, 1, groups=branches, norm=False, relu=False
        ),
        nn.PixelShuffle(2),
    )
    if stride > 2:
        heads.append(nn.Upsample(scale_factor=stride // 2, mode="bilinear"))
    return heads
