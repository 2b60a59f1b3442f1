"""U-Net, FCN-8s and DeepLabV3, each with optional dense connections and adaptive convolutions.

All take these arguments beside their sizes:

- `connections`: which dense connections to add;
- `contour`: whether to predict contours as well as objects;
- `adaptive`: the strides at which ASC replaces the 3×3 convolutions.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.backbones import ResNet
from napari_cmdnet.networks.cmdc_network import CMDCNetwork
from napari_cmdnet.networks.layers import ConvBlock, MaxPool, upsample

_UNET_LEVELS = 5
_VGG_WIDTH_FACTORS = (1, 2, 4, 8, 8)
_VGG_DEPTHS = (2, 2, 3, 3, 3)
_DEEPLAB_STRIDE = 16
_DEEPLAB_DILATIONS = (6, 12, 18)


def _make_head(width: int, contour: bool) -> ConvBlock:
    """Make the 1×1 convolution that turns features into logits."""
    return ConvBlock(width, 2 if contour else 1, 1, norm=False, relu=False)


class UNet(CMDCNetwork):
    """U-Net (Ronneberger, Fischer and Brox), with padded convolutions and batch norm."""

    def __init__(
        self, width: int, connections: cmdc.Connections, contour: bool, adaptive: Sequence[int]
    ) -> None:
        super().__init__(contour)
        self.floats_per_pixel = 16 + 9 * width
        widths = [width << level for level in range(_UNET_LEVELS)]
        stages = [_double_conv(3, width)]
        for inputs, outputs in pairwise(widths):
            stages.append(nn.Sequential(MaxPool(), *_double_conv(inputs, outputs)))
        self.encoder = cmdc.DenseEncoder(stages, widths, connections)
        design = cmdc.DecoderDesign(
            upsample=cmdc.transposed_conv, skip="direct", join="concatenate", block=_double_conv
        )
        self.decoder = cmdc.DenseDecoder(
            widths, dict(enumerate(widths)), finest_stride=1, design=design, connections=connections
        )
        self.head = _make_head(width, contour)
        parts = [*enumerate(self.encoder.stages), *enumerate(self.decoder)]
        self.make_adaptive(adaptive, ((1 << level, part) for level, part in parts))

    def compute_logits(self, image: Tensor) -> tuple[Tensor, None]:
        """Encode the image, and decode it up to its own resolution."""
        encoded = self.encoder(image)
        return self.head(self.decoder(encoded, encoded[-1])), None


def _double_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        ConvBlock(in_channels, out_channels, 3), ConvBlock(out_channels, out_channels, 3)
    )


class FCN8s(CMDCNetwork):
    """FCN-8s (Long, Shelhamer and Darrell) on VGG-16 with batch norm.

    `head_width` is the width of VGG's two fully connected layers. The score maps have
    `score_width` channels, more than there are outputs, so that CMDC has features to fuse.
    """

    def __init__(
        self,
        width: int,
        head_width: int,
        score_width: int,
        connections: cmdc.Connections,
        contour: bool,
        adaptive: Sequence[int],
    ) -> None:
        super().__init__(contour)
        self.floats_per_pixel = 16 + 3 * width
        widths = [width * factor for factor in _VGG_WIDTH_FACTORS]
        stages = [
            _vgg_stage(inputs, outputs, depth)
            for (inputs, outputs), depth in zip(pairwise([3, *widths]), _VGG_DEPTHS, strict=True)
        ]
        self.encoder = cmdc.DenseEncoder(stages, widths, connections)
        self.scores = nn.Sequential(
            ConvBlock(widths[-1], head_width, 7),
            ConvBlock(head_width, head_width, 1),
            ConvBlock(head_width, score_width, 1, norm=False, relu=False),
        )
        decoder_widths = dict.fromkeys((2, 3, 4), score_width)
        design = cmdc.DecoderDesign(
            upsample=cmdc.transposed_conv, skip="projected", join="add", block=nn.Identity
        )
        self.decoder = cmdc.DenseDecoder(
            widths, decoder_widths, finest_stride=2, design=design, connections=connections
        )
        self.head = _make_head(score_width, contour)
        self.make_adaptive(adaptive, ((1 << level, part) for level, part in enumerate(stages)))

    def compute_logits(self, image: Tensor) -> tuple[Tensor, None]:
        """Decode the score maps up to stride 8, and upsample their logits from there."""
        encoded = self.encoder(image)
        scores = self.decoder(encoded, self.scores(encoded[-1]))
        return upsample(self.head(scores), 8), None


def _vgg_stage(in_channels: int, out_channels: int, depth: int) -> nn.Sequential:
    first = ConvBlock(in_channels, out_channels, 3)
    rest = [ConvBlock(out_channels, out_channels, 3) for _ in range(depth - 1)]
    return nn.Sequential(first, *rest, MaxPool())


class DeepLabV3(CMDCNetwork):
    """DeepLabV3 (Chen, Papandreou, Schroff and Adam) on a ResNet, at output stride 16.

    It has no decoder but bilinear upsampling. CMDC acts on the first two doublings of that.
    """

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
        widths = self.backbone.widths
        stages = self.backbone.build_stages()
        self.encoder = cmdc.DenseEncoder(stages, widths, connections)
        self.pyramid = AtrousPyramid(widths[-1], head_width)
        has_decoder = connections.decoder or connections.cross or connections.attention
        levels = (1, 2, 3) if has_decoder else (3,)
        decoder_widths = dict.fromkeys(levels, head_width)
        design = cmdc.DecoderDesign(
            upsample=lambda *_: BilinearDoubling(), skip="none", join="add", block=nn.Identity
        )
        self.decoder = cmdc.DenseDecoder(
            widths, decoder_widths, finest_stride=2, design=design, connections=connections
        )
        self.head_stride = 2 << min(levels)
        self.head = _make_head(head_width, contour)
        parts = [*stages[1:], self.pyramid]
        self.make_adaptive(adaptive, zip((4, 8, 16, 16, 16), parts, strict=True))

    def compute_logits(self, image: Tensor) -> tuple[Tensor, None]:
        """Pool the deepest features at several scales, decode them, and upsample their logits."""
        encoded = self.encoder(image)
        features = self.decoder(encoded, self.pyramid(encoded[-1]))
        return upsample(self.head(features), self.head_stride), None


class AtrousPyramid(nn.Module):
    """DeepLab's atrous spatial pyramid pooling (ASPP).

    Its image-level branch pools over a fixed window, so that tiles agree.
    """

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.pooled = ConvBlock(in_channels, width, 1, norm=False)
        self.branches = nn.ModuleList([ConvBlock(in_channels, width, 1)])
        for dilation in _DEEPLAB_DILATIONS:
            self.branches.append(ConvBlock(in_channels, width, 3, dilation=dilation))
        # The pooled branch is one level coarser than the others.
        self.fuse = cmdc.Fuse([(width, 1), *[(width, 0)] * len(self.branches)], width)

    def forward(self, x: Tensor) -> Tensor:
        """Apply every branch to `x`, and fuse their outputs."""
        pooled = self.pooled(cmdc.window_mean(x, cmdc.ATTENTION_CELL // _DEEPLAB_STRIDE))
        return self.fuse(pooled, *(branch(x) for branch in self.branches))


class BilinearDoubling(nn.Module):
    """Bilinear upsampling by a factor of 2."""

    def forward(self, x: Tensor) -> Tensor:
        """Double the height and width of `x`."""
        return upsample(x, 2)
