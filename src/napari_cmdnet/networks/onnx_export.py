"""A portable network as an ONNX model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

OPSET = 18
"""The one that torch's exporter writes without converting."""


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
