"""ImageNet weights for an encoder, with the tensor names of timm."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from napari_cmdnet.core.errors import ModelError
from napari_cmdnet.models.model import SUFFIX
from napari_cmdnet.networks.cmdc_network import Host


def load_encoder(network: Host, source: str) -> None:
    """Fill the encoder from a repository of the Hugging Face hub, or a .safetensors file.

    A stage with fewer blocks than the source's takes the first ones.
    """
    path = Path(source) if source.endswith(SUFFIX) else _downloaded(source)
    try:
        given = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot read the encoder's weights in {path}: {error}") from None
    backbone = network.backbone
    assert backbone is not None
    own = {backbone.timm_name(n): t for n, t in network.encoder.stages.state_dict().items()}
    theirs, ours = ({n: t.shape for n, t in state.items() if t.ndim} for state in (given, own))
    if unlike := sorted(ours.items() - theirs.items()):
        raise ModelError(
            f"{source} does not fit this encoder, at {unlike[0][0]}. {backbone.pretrained_sizes}"
        )
    for name in ours:
        own[name].copy_(given[name])


def _downloaded(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, f"model{SUFFIX}"))
    except Exception as error:  # the hub's client and its HTTP library each have their own
        raise ModelError(
            f"Cannot get {repository} from the Hugging Face hub: {str(error).strip()[:200]}\n"
            f"Check the name and the connection, give its {SUFFIX} file, or train without it."
        ) from None
