"""U-Net (Ronneberger, Fischer and Brox), with padded convolutions and batch norm."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.cmdc_network import Host
from napari_cmdnet.networks.layers import MaxPool, Unit

LEVELS = 5


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Unit(inputs, outputs, 3), Unit(outputs, outputs, 3))


class UNet(Host):
    def __init__(
        self, width: int, connections: cmdc.Connections, contour: bool, adaptive: Sequence[int]
    ) -> None:
        super().__init__(contour)
        self.floats_per_pixel = 16 + 9 * width
        widths = [width << level for level in range(LEVELS)]
        deeper = (nn.Sequential(MaxPool(), *_block(a, b)) for a, b in pairwise(widths))
        self.encoder = cmdc.DenseEncoder([_block(3, width), *deeper], widths, connections)
        junction = cmdc.Junction(cmdc.transposed, "direct", "concatenate", _block)
        self.decoder = cmdc.DenseDecoder(widths, dict(enumerate(widths)), 1, junction, connections)
        self.head = Unit(width, 1 + contour, 1, norm=False, relu=False)
        parts = [*enumerate(self.encoder.stages), *enumerate(self.decoder)]
        self.make_adaptive(adaptive, ((1 << level, part) for level, part in parts))

    def logits_of(self, image: Tensor) -> tuple[Tensor, None]:
        encoded = self.encoder(image)
        return self.head(self.decoder(encoded, encoded[-1])), None
