"""ImageNet weights for a ResNet encoder, with the tensor names of timm and torchvision."""

import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from napari_cmdnet.errors import ModelError
from napari_cmdnet.models.model import SUFFIX
from napari_cmdnet.networks.host import Host

_RENAMES = (
    (r"\.adaptive\.", "."),
    (r"^0\.conv", "conv1"),
    (r"^0\.norm", "bn1"),
    (r"^1\.(\d+)", lambda match: f"1.{int(match[1]) - 1}"),  # ours begins with the pooling
    (r"^(\d)", r"layer\1"),
    (r"first\.conv", "conv1"),
    (r"first\.norm", "bn1"),
    (r"second\.conv", "conv2"),
    (r"second\.norm", "bn2"),
    (r"shortcut\.conv", "downsample.0"),
    (r"shortcut\.norm", "downsample.1"),
)


def load_encoder(network: Host, source: str) -> None:
    """`source` is a repository of the Hugging Face hub, or a .safetensors file.

    A stage with fewer blocks than the source's takes the first ones.
    """
    path = Path(source) if source.endswith(SUFFIX) else _downloaded(source)
    try:
        given = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the encoder's weights in {path}: {error}") from None
    own = {_their_name(n): t for n, t in network.encoder.stages.state_dict().items()}
    theirs, ours = ({n: t.shape for n, t in state.items() if t.ndim} for state in (given, own))
    if unlike := sorted(ours.items() - theirs.items()):
        raise ModelError(
            f"{source} does not fit this encoder, at {unlike[0][0]}. With width = 64, ResNet-18 "
            "fills up to blocks = [2, 2, 2, 2], and ResNet-34 up to [3, 4, 6, 3]."
        )
    for name in ours:
        own[name].copy_(given[name])


def _their_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _downloaded(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, f"model{SUFFIX}"))
    except Exception as error:  # the hub's client and its HTTP library each have their own
        raise ModelError(
            f"Cannot get {repository} from the Hugging Face hub: {str(error).strip()[:200]}\n"
            f"Check the name and the connection, give its {SUFFIX} file, or train without it."
        ) from None
