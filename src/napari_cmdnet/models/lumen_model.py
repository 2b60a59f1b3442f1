"""The file of the network that finds lumens.

It needs the glands' outlines, so it has a card of its own and is not listed among the models.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.records import Record
from napari_cmdnet.models.model import BUNDLED, SUFFIX, fill_network, read_card, write_model_file

if TYPE_CHECKING:
    from napari_cmdnet.networks.base import Network
    from napari_cmdnet.networks.lumen_net import LumenNet

FORMAT_VERSION = 1
BUNDLED_LUMEN_MODEL = BUNDLED / "lumens" / f"lumens{SUFFIX}"
PIXEL_SIZE = 2.0
"""In µm. Most scanners store a level at or just under it, so slides are quick to read."""
_CARD_KEY = "cmdnet_lumen_card"

_Width = Annotated[int, Field(ge=4, le=256)]


class LumenArchitecture(Record):
    """The sizes of a `LumenNet`."""

    widths: tuple[_Width, _Width, _Width, _Width] = (16, 16, 32, 64)
    middle_blocks: int = Field(default=4, ge=0, le=16)

    def build(self) -> "LumenNet":
        """Make the network, with random weights."""
        from napari_cmdnet.networks.lumen_net import LumenNet

        return LumenNet(self.widths, self.middle_blocks)


class LumenCard(Record):
    """How to build a lumen model's network, and where its weights come from."""

    format_version: int = FORMAT_VERSION
    architecture: LumenArchitecture
    training_data: str
    terms: str
    """The terms of use of the weights."""


def save_lumen_model(network: "Network", card: LumenCard, path: Path) -> None:
    """Write a network, in half precision, and its card to one file."""
    weights = network.state_dict()
    tensors = {name: tensor.cpu().half().contiguous() for name, tensor in weights.items()}
    write_model_file(tensors, card, _CARD_KEY, path)


def load_lumen_model(path: Path) -> "LumenNet":
    """Read a lumen model's file into a float32 network on the CPU.

    Raises:
        ModelError: If the file cannot be read, or is not a lumen model.
    """
    from safetensors.torch import load_file

    card = read_card(LumenCard, _CARD_KEY, path)
    if card is None:
        raise ModelError(f"{path} is not a model that finds lumens.")
    network = card.architecture.build()
    fill_network(network, load_file(path), path)
    return network.eval()
