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
from napari_cmdnet.networks.layers import AdaptiveUnit

OPSET = 18
"""The one that torch's exporter writes without converting."""


class Mapper(nn.Module):
    """Normalised pixels to probabilities and tap spacings, both of the input's size."""

    def __init__(self, network: Network, mirror: int) -> None:
        super().__init__()
        self.network, self.mirror = network, mirror

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        logits, rate = self.network(F.pad(image, [self.mirror] * 4, "reflect"))
        maps = [logits.sigmoid()]
        if stride := self.network.rate_stride:
            maps.append(F.interpolate(rate * stride, scale_factor=stride, mode="bilinear"))
        return tuple(F.pad(values, [-self.mirror] * 4) for values in maps)


def portable(network: Network) -> Network:
    """A copy without the ASC operator."""
    network = copy.deepcopy(network)
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, AdaptiveUnit):
                setattr(parent, name, _SampledUnit(child))
    return network.eval()


class _SampledUnit(nn.Module):
    def __init__(self, unit: AdaptiveUnit) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = unit.conv, unit.norm, unit.relu

    def forward(self, x: Tensor, rate: Tensor, residual: Tensor | None = None) -> Tensor:
        # Sizes and places come from tensors, or the trace would keep this input's size and device.
        rate, ones = rate[:, 0], torch.ones_like(rate[:, 0])
        rows, columns = ones.cumsum(1) - 0.5, ones.cumsum(2) - 0.5
        height, width = ones.sum(1, keepdim=True), ones.sum(2, keepdim=True)
        y = F.conv2d(x, self.conv.weight[:, :, 1:2, 1:2], self.conv.bias)
        for i, j in product(range(3), repeat=2):
            if (i, j) != (1, 1):
                places = ((columns + (j - 1) * rate) / width, (rows + (i - 1) * rate) / height)
                taps = F.grid_sample(x, torch.stack(places, -1) * 2 - 1, align_corners=False)
                y = y + F.conv2d(taps, self.conv.weight[:, :, i : i + 1, j : j + 1])
        y = self.norm(y) if residual is None else self.norm(y) + residual
        return y.relu() if self.relu else y


def to_onnx(
    module: nn.Module, image: Tensor, outputs: list[str], side_step: int | None = None
) -> bytes:
    """Trace a module on an example image. The model takes batches of any size.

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
    with _quiet():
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
def _quiet() -> Iterator[None]:
    """The exporter warns of its own deprecations, and that torchvision is not installed."""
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
