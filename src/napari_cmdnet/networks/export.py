"""Rewrite a network in plain torch operations, and export it as ONNX."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.layers import AdaptiveConvBlock

OPSET = 18
"""The ONNX opset that torch's exporter writes without converting."""


class ProbabilityMapper(nn.Module):
    """A network with the steps around it that an exported model needs.

    Args:
        network: Takes normalised pixels.
        mirror: Pixels by which the image is mirrored past its edge.
    """

    def __init__(self, network: Network, mirror: int) -> None:
        super().__init__()
        self.network = network
        self.mirror = mirror

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Return the probabilities and, if there is one, the rate field in input pixels.

        Both have the image's height and width.
        """
        logits, rate = self.network(F.pad(image, [self.mirror] * 4, "reflect"))
        maps = [logits.sigmoid()]
        stride = self.network.rate_stride
        if stride:
            maps.append(F.interpolate(rate * stride, scale_factor=stride, mode="bilinear"))
        return tuple(F.pad(values, [-self.mirror] * 4) for values in maps)


def to_plain_torch(network: Network) -> Network:
    """Return a copy in evaluation mode that uses `grid_sample` in place of the ASC operator."""
    network = copy.deepcopy(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, AdaptiveConvBlock):
                setattr(parent, name, _GridSampleBlock(child))
    return network.eval()


class _GridSampleBlock(nn.Module):
    """An `AdaptiveConvBlock` as one resampling and one 1×1 convolution for each tap."""

    def __init__(self, block: AdaptiveConvBlock) -> None:
        super().__init__()
        self.conv = block.conv
        self.norm = block.norm
        self.relu = block.relu

    def forward(self, x: Tensor, rate: Tensor, residual: Tensor | None = None) -> Tensor:
        # Sizes and places come from tensors, or the trace would keep this input's size and device.
        rate = rate[:, 0]
        ones = torch.ones_like(rate)
        rows = ones.cumsum(1) - 0.5
        columns = ones.cumsum(2) - 0.5
        height = ones.sum(1, keepdim=True)
        width = ones.sum(2, keepdim=True)
        y = F.conv2d(x, self.conv.weight[:, :, 1:2, 1:2], self.conv.bias)
        for i, j in product(range(3), repeat=2):
            if (i, j) == (1, 1):
                continue
            across = (columns + (j - 1) * rate) / width
            down = (rows + (i - 1) * rate) / height
            grid = torch.stack((across, down), dim=-1) * 2 - 1
            taps = F.grid_sample(x, grid, align_corners=False)
            y = y + F.conv2d(taps, self.conv.weight[:, :, i : i + 1, j : j + 1])
        y = self.norm(y)
        if residual is not None:
            y = y + residual
        return y.relu() if self.relu else y


def to_onnx(
    module: nn.Module, image: Tensor, outputs: list[str], side_step: int | None = None
) -> bytes:
    """Trace a module on an example image, and return an ONNX file that takes any batch size.

    Args:
        module: Of plain torch operations, in evaluation mode.
        image: (1, channels, height, width).
        outputs: A name for each of the module's outputs. The input is named "image".
        side_step: If given, height and width may be any multiples of this.
    """
    sizes = {0: torch.export.Dim("batch")}
    if side_step:
        sizes[2] = side_step * torch.export.Dim("rows", min=4, max=4096)
        sizes[3] = side_step * torch.export.Dim("columns", min=4, max=4096)
    pair = torch.cat((image, image))  # a size of 1 would be taken for a constant
    with _silence_exporter():
        program = torch.onnx.export(
            module,
            (pair,),
            input_names=["image"],
            output_names=outputs,
            opset_version=OPSET,
            dynamo=True,
            dynamic_shapes=(sizes,),
            optimize=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # Each node notes the lines that made it, with the paths of our files in the user's folders.
    for graph in (model.graph, *model.functions):
        for part in (graph, *graph.node):
            part.ClearField("metadata_props")
            part.ClearField("doc_string")
    return bytes(model.SerializeToString())


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings of its own deprecations, and that torchvision is missing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)
