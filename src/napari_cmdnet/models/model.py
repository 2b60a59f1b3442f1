"""Load, list and save models. Reading a card does not import torch, and nothing is unpickled."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from safetensors import SafetensorError, safe_open

from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.records import Record, parse_record
from napari_cmdnet.models.card import FORMAT_VERSION, Card, CMDCArchitecture

if TYPE_CHECKING:
    from torch import Tensor

    from napari_cmdnet.networks.base import Network

BUNDLED = Path(__file__).with_name("weights")
"""The folder of the models that come with the package."""
DEFAULT_MODEL = "glands"
NUCLEI_MODEL = "nuclei-he"
"""The default for the nuclei inside glands."""
SUFFIX = ".safetensors"
MAX_FILE_BYTES = 2 << 30
MAX_CARD_CHARACTERS = 1 << 20
MAX_PARAMETERS = 500_000_000
_CARD_KEY = "cmdnet_card"
# A checkpoint of torch is a ZIP archive, or a bare pickle of protocol 2 to 5.
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

_Card = TypeVar("_Card", bound=Record)


@dataclass(frozen=True)
class Model:
    """A model file and its card. The weights are read only when `network` is called."""

    path: Path
    stamp: tuple[int, int] = field(repr=False)
    """The file's size and time of change, so that a replaced file is another model."""
    card: Card = field(compare=False, repr=False)

    @cached_property
    def sha256(self) -> str:
        """The file's SHA-256 digest, in hexadecimal."""
        with self._reading(), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @property
    def reference(self) -> str:
        """What finds this model from another process: a bundled model's name, or the path."""
        is_bundled = self.path.parent == BUNDLED.resolve()
        return self.path.stem if is_bundled else str(self.path)

    def network(self) -> "Network":
        """Build a new float32 network on the CPU with the model's weights, in evaluation mode."""
        from safetensors.torch import load_file

        file_bytes, _ = self.stamp
        network = build_network(self.card, file_bytes)
        with self._reading():
            fill_network(network, load_file(self.path), self.path)
        return network.eval()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Raise a `ModelError` if the file cannot be read, or has been replaced.

        Another file's weights must not pass for this card's.
        """
        try:
            if _read_stamp(self.path) != self.stamp:
                raise ModelError(f"{self.path} has been replaced. Choose the model again.")
            yield
        except OSError as error:
            raise ModelError(f"Cannot read the model {self.path}: {error.strerror}.") from None
        except SafetensorError as error:
            raise ModelError(f"Cannot read the model {self.path}: {error}.") from None


def bundled_names() -> list[str]:
    """Return the names of the models that come with the package, sorted."""
    return sorted(path.stem for path in BUNDLED.glob(f"*{SUFFIX}"))


def load_model(model: "str | os.PathLike[str] | Model" = DEFAULT_MODEL) -> Model:
    """Open a model and read its card, without reading its weights.

    Args:
        model: A bundled model's name, a model file, or a `Model`, which is returned as it is.

    Raises:
        ModelError: If there is no such model, or its file or card is not valid.
    """
    if isinstance(model, Model):
        return model
    path = BUNDLED / f"{model}{SUFFIX}" if model in bundled_names() else Path(model).expanduser()
    if not os.path.isfile(path):  # noqa: PTH113  (pathlib raises in a folder that is closed to us)
        raise ModelError(
            f"There is no model named '{model}' and no such file. "
            f"The bundled models are {', '.join(bundled_names())}."
        )
    stamp = _read_stamp(path)
    file_bytes, _ = stamp
    if file_bytes > MAX_FILE_BYTES:
        raise ModelError(f"{path} is larger than the limit for a model, {MAX_FILE_BYTES >> 30} GB.")
    return _load_cached(path.resolve(), stamp)


def save_model(network: "Network", card: Card, path: Path) -> Model:
    """Write a network and its card to one file, and return that file as a `Model`.

    Each tensor is stored in half precision where that loses nothing.
    """
    card = card.changed(format_version=FORMAT_VERSION)
    tensors = {}
    for name, tensor in network.state_dict().items():
        tensor = tensor.detach().cpu().contiguous()
        fits_half = tensor.is_floating_point() and tensor.half().float().equal(tensor.float())
        tensors[name] = tensor.half() if fits_half else tensor
    write_model_file(tensors, card, _CARD_KEY, path)
    return load_model(path)


def write_model_file(tensors: "dict[str, Tensor]", card: Record, key: str, path: Path) -> None:
    """Write tensors to a safetensors file, with the card in its metadata under `key`."""
    from safetensors.torch import save

    with atomic_write(path) as temporary:
        temporary.write_bytes(save(tensors, metadata={key: card.model_dump_json()}))


def fill_network(network: "Network", tensors: "dict[str, Tensor]", path: Path) -> None:
    """Load the tensors of the model file at `path` into a network, or raise `ModelError`."""
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"The weights in {path} do not fit its card: {reason}") from None


def _read_stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@lru_cache(32)
def _load_cached(path: Path, stamp: tuple[int, int]) -> Model:
    """Read and check a file's card. The stamp keeps a replaced file from hitting the cache."""
    card = read_card(Card, _CARD_KEY, path)
    if card is None:
        raise ModelError(f"{path} holds weights but no CMD-Net model card.")
    return Model(path, stamp, card)


def read_card(kind: type[_Card], key: str, path: Path) -> _Card | None:
    """Read and check the card that a model file has under `key`. Return None if it has none."""
    text = _read_metadata(path).get(key)
    if text is None:
        return None
    if len(text) > MAX_CARD_CHARACTERS:
        raise ModelError(f"The card of {path} is longer than the limit, 1 MB.")
    try:
        fields = json.loads(text)
        if not isinstance(fields["format_version"], int):
            raise TypeError("format_version is not a whole number")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"The card of {path} is invalid: {error}.") from None
    return parse_record(kind, fields, path, error_class=ModelError)


def _read_metadata(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file, or say why the file is not one."""
    try:
        with path.open("rb") as raw:
            first_bytes = raw.read(4)
        with safe_open(path, "numpy") as file:
            metadata: dict[str, str] = file.metadata() or {}
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        if first_bytes.startswith(_PICKLE_STARTS):
            raise ModelError(
                f"{path} is a pickle or a ZIP archive, not a safetensors file. Pickled checkpoints "
                "(.pt, .pth, .pkl) are never opened, because they can run code."
            ) from None
        raise ModelError(
            f"{path} is not a whole safetensors file ({error}). Copy or download it again."
        ) from None
    return metadata


def build_network(card: Card, file_bytes: int | None = None) -> "Network":
    """Build the network that a card describes, with random weights.

    Sizes that are each allowed can multiply to gigabytes, so a large network's parameters are
    counted before any is allocated.

    Args:
        card: Gives the architecture.
        file_bytes: The size of the file that is to fill the network, if there is one.

    Raises:
        ModelError: If there would be more parameters than the limit, or than the file can hold.
    """
    import torch

    if _may_be_huge(card):
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in _instantiate(card).parameters())
        if count > MAX_PARAMETERS:
            raise ModelError(
                f"The network of '{card.name}' would have {count:,} parameters, past the limit of "
                f"{MAX_PARAMETERS:,}. Make it narrower or less deep."
            )
        if file_bytes is not None and count > file_bytes:
            raise ModelError(
                f"The weights of '{card.name}' do not fit its card, which needs {count:,}."
            )
    return _instantiate(card)


def _may_be_huge(card: Card) -> bool:
    """Return whether the network is deeper or wider than usual.

    Counting parameters imports a second's worth of torch, which usual networks are spared.
    """
    sizes = dict(card.architecture)
    usual_width = 96 if sizes.get("backbone") == "convnext" else 64
    is_deep = sum(sizes.get("blocks", ())) > 16
    is_wide = sizes["width"] > usual_width or sizes.get("head_width", 0) > 1024
    return is_deep or is_wide


def _instantiate(card: Card) -> "Network":
    """Call the network's class, with the architecture's fields as its arguments."""
    from napari_cmdnet.networks.ascnet import ASCNet
    from napari_cmdnet.networks.baselines import DeepLabV3, FCN8s, UNet
    from napari_cmdnet.networks.cmdc import Connections
    from napari_cmdnet.networks.cmdnet import CMDNet

    arguments = dict(card.architecture)
    kind = arguments.pop("kind")
    if not isinstance(card.architecture, CMDCArchitecture):
        return ASCNet(**arguments)
    connections = Connections(*(arguments.pop(name) for name in Connections._fields))
    classes = {"cmdnet": CMDNet, "unet": UNet, "fcn8s": FCN8s, "deeplabv3": DeepLabV3}
    return classes[kind](connections=connections, **arguments)
