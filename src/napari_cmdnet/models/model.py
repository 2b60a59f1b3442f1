"""Load, list and save models. Reading a card does not import torch, and nothing is unpickled."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from napari_cmdnet.errors import ModelError
from napari_cmdnet.files import replacing
from napari_cmdnet.models.card import FORMAT_VERSION, Card, HostLayout, first_fault

if TYPE_CHECKING:
    from napari_cmdnet.networks.base import Network

BUNDLED = Path(__file__).with_name("weights")
DEFAULT_MODEL = "glands"
SUFFIX = ".safetensors"
MAX_FILE_BYTES = 2 << 30
_CARD_KEY = "cmdnet_card"


@dataclass(frozen=True)
class Model:
    path: Path
    stamp: tuple[int, int] = field(repr=False)
    """The file's size and time of change, so that a replaced file is another model."""
    card: Card = field(compare=False, repr=False)

    @cached_property
    def sha256(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @property
    def reference(self) -> str:
        """What finds this model from another process: a bundled model's name, or the path."""
        return self.path.stem if self.path.parent == BUNDLED.resolve() else str(self.path)

    def network(self) -> "Network":
        """A new float32 network on the CPU with the model's weights, in evaluation mode."""
        from safetensors.torch import load_file

        network = build_network(self.card)
        try:
            network.load_state_dict(load_file(self.path))
        except (OSError, SafetensorError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:300]
            raise ModelError(f"The weights in {self.path} do not fit its card: {reason}") from None
        return network.eval()


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob(f"*{SUFFIX}"))


def load_model(model: "str | os.PathLike[str] | Model" = DEFAULT_MODEL) -> Model:
    """A bundled model by its name, or a model file by its path."""
    if isinstance(model, Model):
        return model
    path = BUNDLED / f"{model}{SUFFIX}" if model in bundled_names() else Path(model).expanduser()
    if not path.is_file():
        raise ModelError(
            f"There is no model named '{model}' and no such file. "
            f"The bundled models are {', '.join(bundled_names())}."
        )
    status = path.stat()
    if status.st_size > MAX_FILE_BYTES:
        raise ModelError(f"{path} is larger than the limit for a model, {MAX_FILE_BYTES >> 30} GB.")
    return _load(path.resolve(), (status.st_size, status.st_mtime_ns))


@lru_cache(32)
def _load(path: Path, stamp: tuple[int, int]) -> Model:
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_CARD_KEY)
    except (OSError, SafetensorError) as error:
        raise ModelError(
            f"{path} is not a whole safetensors file ({error}). "
            "Pickled checkpoints (.pt, .pth, .pkl) are never opened, because they can run code."
        ) from None
    if text is None:
        raise ModelError(f"{path} holds weights but no CMD-Net model card.")
    try:
        fields = json.loads(text)
        is_newer = fields["format_version"] > FORMAT_VERSION
        card = None if is_newer else Card.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        fault = first_fault(error) if isinstance(error, ValidationError) else error
        raise ModelError(f"The card of {path} is invalid: {fault}.") from None
    if card is None:
        raise ModelError(f"{path} was saved by a newer napari-cmdnet. Upgrade to use it.")
    return Model(path, stamp, card)


def build_network(card: Card) -> "Network":
    from napari_cmdnet.networks.ascnet import ASCNet
    from napari_cmdnet.networks.cmdc import Connections
    from napari_cmdnet.networks.cmdnet import CMDNet
    from napari_cmdnet.networks.deeplab import DeepLabV3
    from napari_cmdnet.networks.fcn import FCN8s
    from napari_cmdnet.networks.unet import UNet

    settings = dict(card.architecture)
    kind = settings.pop("kind")
    if not isinstance(card.architecture, HostLayout):
        return ASCNet(**settings)
    connections = Connections(*(settings.pop(name) for name in Connections._fields))
    hosts = {"cmdnet": CMDNet, "unet": UNet, "fcn8s": FCN8s, "deeplabv3": DeepLabV3}
    network: Network = hosts[kind](connections=connections, **settings)
    return network


def save_model(network: "Network", card: Card, path: Path) -> Model:
    """Write one file, with each tensor in half precision where that loses nothing."""
    from safetensors.torch import save

    tensors = {}
    for name, tensor in network.state_dict().items():
        tensor = tensor.detach().cpu().contiguous()
        lossless = tensor.is_floating_point() and tensor.half().float().equal(tensor.float())
        tensors[name] = tensor.half() if lossless else tensor
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, {_CARD_KEY: card.model_dump_json()}))
    return load_model(path)
