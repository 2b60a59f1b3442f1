"""FCN-8s (Long, Shelhamer and Darrell) on VGG-16 with batch norm.

Its score maps have more channels than there are outputs, so that CMDC has features to fuse.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from napari_cmdnet.networks import cmdc
from napari_cmdnet.networks.cmdc_network import Host
from napari_cmdnet.networks.layers import MaxPool, Unit, add_enlarged

_CONVOLUTIONS = (2, 2, 3, 3, 3)
_JUNCTION = cmdc.Junction(cmdc.transposed, "projected", "add", nn.Identity)


class FCN8s(Host):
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
        widths = [width * factor for factor in (1, 2, 4, 8, 8)]
        stages = [
            nn.Sequential(Unit(a, b, 3), *(Unit(b, b, 3) for _ in range(count - 1)), MaxPool())
            for (a, b), count in zip(pairwise([3, *widths]), _CONVOLUTIONS, strict=True)
        ]
        self.encoder = cmdc.DenseEncoder(stages, widths, connections)
        self.scores = nn.Sequential(
            Unit(widths[-1], head_width, 7),
            Unit(head_width, head_width, 1),
            Unit(head_width, score_width, 1, norm=False, relu=False),
        )
        decoded = dict.fromkeys((2, 3, 4), score_width)
        self.decoder = cmdc.DenseDecoder(widths, decoded, 2, _JUNCTION, connections)
        self.head = Unit(score_width, 1 + contour, 1, norm=False, relu=False)
        self.make_adaptive(adaptive, ((1 << level, part) for level, part in enumerate(stages)))

    def logits_of(self, image: Tensor) -> tuple[Tensor, None]:
        encoded = self.encoder(image)
        scores = self.decoder(encoded, self.scores(encoded[-1]))
        return add_enlarged(None, self.head(scores), 8), None
