"""Give a network its first weights: a parent's, or ImageNet's with the tensor names of timm."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Size, Tensor, nn

from napari_cmdnet.core.errors import InputError, ModelError
from napari_cmdnet.models.model import SUFFIX
from napari_cmdnet.networks.backbones import Backbone
from napari_cmdnet.networks.cmdc_network import CMDCNetwork


def load_encoder(network: CMDCNetwork, source: str) -> None:
    """Fill a network's encoder, as `load_stages` does."""
    assert network.backbone is not None
    load_stages(network.encoder.stages, network.backbone, source)


def load_stages(stages: nn.ModuleList, backbone: Backbone, source: str) -> None:
    """Fill an encoder's stages from a repository of the Hugging Face hub, or a .safetensors file.

    A stage with fewer blocks than the source's takes the first ones.
    """
    path = Path(source) if source.endswith(SUFFIX) else _download(source)
    try:
        pretrained = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the encoder's weights in {path}: {error}") from None
    state = stages.state_dict()
    encoder = {backbone.timm_name(name): tensor for name, tensor in state.items()}
    needed = _shapes(encoder)
    mismatches = sorted(needed.items() - _shapes(pretrained).items())
    if mismatches:
        name, _ = mismatches[0]
        raise ModelError(
            f"{source} does not fit this encoder, at {name}. {backbone.pretrained_sizes}"
        )
    for name in needed:
        encoder[name].copy_(pretrained[name])


def copy_weights(parent: nn.Module, network: nn.Module, name: str) -> None:
    """Fill a whole network with the weights of its parent, which is called `name`."""
    if _shapes(parent.state_dict()) != _shapes(network.state_dict()):
        raise InputError(f"{name} has another architecture than the recipe.")
    network.load_state_dict(parent.state_dict())


def _shapes(tensors: dict[str, Tensor]) -> dict[str, Size]:
    """Return the shape of each tensor, leaving out scalars such as batch norm's counters."""
    return {name: tensor.shape for name, tensor in tensors.items() if tensor.ndim}


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, f"model{SUFFIX}"))
    except Exception as error:  # the hub's client and its HTTP library each have their own
        raise ModelError(
            f"Cannot get {repository} from the Hugging Face hub: {str(error).strip()[:200]}\n"
            f"Check the name and the connection, give its {SUFFIX} file, or train without it."
        ) from None
