"""The file of the network that outlines objects from prompts.

It cannot segment an image by itself, so it has a card of its own and is not listed among the
models. Its kernels are stored in eight bits, which halves the file.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.records import Record
from napari_cmdnet.models.card import Blocks
from napari_cmdnet.models.model import BUNDLED, SUFFIX, fill_network, read_card, write_model_file

if TYPE_CHECKING:
    from torch import Tensor, nn

    from napari_cmdnet.networks.prompt_net import PromptNet

FORMAT_VERSION = 1
BUNDLED_PROMPT_MODEL = BUNDLED / "prompts" / f"prompts{SUFFIX}"
_CARD_KEY = "cmdnet_prompt_card"
_SCALE_ENDING = ".scale"
_LEAST_QUANTISED = 1 << 14
"""Smaller tensors take little room, and lose more by rounding."""


class PromptArchitecture(Record):
    """The sizes of a `PromptNet`."""

    side: int = Field(default=128, ge=32, le=512, multiple_of=16)
    """Of the window that it sees, in its own pixels."""
    blocks: tuple[Blocks, Blocks, Blocks] = (3, 3, 4)
    width: int = Field(default=96, ge=16, le=128, multiple_of=16)
    attention_blocks: int = Field(default=3, ge=0, le=12)

    def build(self) -> "PromptNet":
        """Make the network, with random weights."""
        from napari_cmdnet.networks.prompt_net import PromptNet

        return PromptNet(**dict(self))


class PromptCard(Record):
    """How to build a prompt model's network, and where its weights come from."""

    format_version: int = FORMAT_VERSION
    architecture: PromptArchitecture
    training_data: str
    terms: str
    """The terms of use of the weights."""


def save_prompt_model(network: "nn.Module", card: PromptCard, path: Path) -> None:
    """Write a network and its card to one file."""
    tensors = {}
    for name, tensor in network.state_dict().items():
        tensor = tensor.detach().cpu().contiguous()
        if tensor.ndim > 1 and tensor.numel() >= _LEAST_QUANTISED:
            tensors[name], tensors[name + _SCALE_ENDING] = _quantise(tensor)
        else:
            tensors[name] = tensor
    write_model_file(tensors, card, _CARD_KEY, path)


def load_prompt_model(path: Path) -> "PromptNet":
    """Read a prompt model's file into a float32 network on the CPU, in evaluation mode.

    Raises:
        ModelError: If the file cannot be read, or is not a prompt model.
    """
    from safetensors.torch import load_file

    card = read_card(PromptCard, _CARD_KEY, path)
    if card is None:
        raise ModelError(f"{path} is not a model that outlines objects from prompts.")
    tensors = load_file(path)
    for name in list(tensors):
        if name + _SCALE_ENDING in tensors:
            tensors[name] = tensors[name] * tensors.pop(name + _SCALE_ENDING)
    network = card.architecture.build()
    fill_network(network, tensors, path)
    return network.eval()


def _quantise(kernel: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Split a kernel into signed bytes, and a scale for each of its output channels."""
    inputs = tuple(range(1, kernel.ndim))
    scale = kernel.abs().amax(inputs, keepdim=True).clamp(min=1e-12) / 127
    return (kernel / scale).round().char(), scale
