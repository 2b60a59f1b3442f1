"""Load, list and save models. Reading a card does not import torch, and nothing is unpickled."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.files import replacing
from napari_cmdnet.models.card import FORMAT_VERSION, Card, HostLayout, first_fault

if TYPE_CHECKING:
    from napari_cmdnet.networks.base import Network

BUNDLED = Path(__file__).with_name("weights")
DEFAULT_MODEL = "glands"
SUFFIX = ".safetensors"
MAX_FILE_BYTES = 2 << 30
MAX_CARD_CHARACTERS = 1 << 20
MAX_PARAMETERS = 500_000_000
_CARD_KEY = "cmdnet_card"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Model:
    path: Path
    stamp: tuple[int, int] = field(repr=False)
    """The file's size and time of change, so that a replaced file is another model."""
    card: Card = field(compare=False, repr=False)

    @cached_property
    def sha256(self) -> str:
        with self._unchanged(), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Another file's weights must not pass for this card's."""
        try:
            if _stamp(self.path) != self.stamp:
                raise ModelError(f"{self.path} has been replaced. Choose the model again.")
            yield
        except OSError as error:
            raise ModelError(f"Cannot read the model {self.path}: {error.strerror}.") from None

    @property
    def reference(self) -> str:
        """What finds this model from another process: a bundled model's name, or the path."""
        return self.path.stem if self.path.parent == BUNDLED.resolve() else str(self.path)

    def network(self) -> "Network":
        """A new float32 network on the CPU with the model's weights, in evaluation mode."""
        from safetensors.torch import load_file

        network = build_network(self.card, self.stamp[0])
        try:
            with self._unchanged():
                network.load_state_dict(load_file(self.path))
        except (SafetensorError, RuntimeError) as error:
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
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib raises in a folder that is closed to us)
        raise ModelError(
            f"There is no model named '{model}' and no such file. "
            f"The bundled models are {', '.join(bundled_names())}."
        )
    stamp = _stamp(path)
    if stamp[0] > MAX_FILE_BYTES:
        raise ModelError(f"{path} is larger than the limit for a model, {MAX_FILE_BYTES >> 30} GB.")
    return _load(path.resolve(), stamp)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _card_text(path: Path) -> str | None:
    try:
        with path.open("rb") as raw:
            start = raw.read(4)
        with safe_open(path, "numpy") as file:
            text: str | None = (file.metadata() or {}).get(_CARD_KEY)
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        if start.startswith(_PICKLE_STARTS):
            raise ModelError(
                f"{path} is a pickle or a ZIP archive, not a safetensors file. Pickled checkpoints "
                "(.pt, .pth, .pkl) are never opened, because they can run code."
            ) from None
        raise ModelError(
            f"{path} is not a whole safetensors file ({error}). Copy or download it again."
        ) from None
    return text


@lru_cache(32)
def _load(path: Path, stamp: tuple[int, int]) -> Model:
    text = _card_text(path)
    if text is None:
        raise ModelError(f"{path} holds weights but no CMD-Net model card.")
    if len(text) > MAX_CARD_CHARACTERS:
        raise ModelError(f"The card of {path} is longer than the limit, 1 MB.")
    try:
        fields = json.loads(text)
        is_newer = fields["format_version"] > FORMAT_VERSION
        card = None if is_newer else Card.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        fault = first_fault(error) if isinstance(error, ValidationError) else error
        raise ModelError(f"The card of {path} is invalid: {fault}.") from None
    if card is None:
        raise ModelError(f"{path} was saved by a newer napari-cmdnet. Upgrade to use it.")
    return Model(path, stamp, card)


def build_network(card: Card, file_bytes: int | None = None) -> "Network":
    """Sizes that are each allowed can multiply to gigabytes, so those are counted first."""
    import torch

    if _may_be_huge(card):
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in _network(card).parameters())
        if count > MAX_PARAMETERS:
            raise ModelError(
                f"The network of '{card.name}' would have {count:,} parameters, past the limit of "
                f"{MAX_PARAMETERS:,}. Make it narrower or less deep."
            )
        if file_bytes is not None and count > file_bytes:
            raise ModelError(
                f"The weights of '{card.name}' do not fit its card, which needs {count:,}."
            )
    return _network(card)


def _may_be_huge(card: Card) -> bool:
    """Counting imports a second's worth of torch, which usual networks are spared."""
    layout = dict(card.architecture)
    is_deep = sum(layout.get("blocks", ())) > 16
    usual_width = 96 if layout.get("backbone") == "convnext" else 64
    return is_deep or layout["width"] > usual_width or layout.get("head_width", 0) > 1024


def _network(card: Card) -> "Network":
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

    card, tensors = card.changed(format_version=FORMAT_VERSION), {}
    for name, tensor in network.state_dict().items():
        tensor = tensor.detach().cpu().contiguous()
        lossless = tensor.is_floating_point() and tensor.half().float().equal(tensor.float())
        tensors[name] = tensor.half() if lossless else tensor
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, {_CARD_KEY: card.model_dump_json()}))
    return load_model(path)
