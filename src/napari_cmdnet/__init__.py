"""Gland and nucleus segmentation with CMD-Net and ASCNet.

The public names load on first use, so that importing the package does not import torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from napari_cmdnet.kernel_cache import ensure_kernel_cache

if TYPE_CHECKING:
    from napari_cmdnet.analysis.scores import score as score
    from napari_cmdnet.bioimageio_package import export_model as export_model
    from napari_cmdnet.errors import CmdnetError as CmdnetError
    from napari_cmdnet.evaluation import evaluate as evaluate
    from napari_cmdnet.exports import export_labels as export_labels
    from napari_cmdnet.imports import import_labels as import_labels
    from napari_cmdnet.inference.monitor import Monitor as Monitor
    from napari_cmdnet.inference.segmentation import open_result as open_result
    from napari_cmdnet.inference.segmenting import segment as segment
    from napari_cmdnet.measuring.measure import measure as measure
    from napari_cmdnet.models.model import load_model as load_model
    from napari_cmdnet.training.finetuning import fine_tune as fine_tune
    from napari_cmdnet.training.scratch import train as train

    __version__: str

# Torch's idle OpenMP threads would otherwise spin on the cores that our own kernels need next.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
ensure_kernel_cache()

_MODULES = {
    "CmdnetError": "errors",
    "Monitor": "inference.monitor",
    "evaluate": "evaluation",
    "export_labels": "exports",
    "export_model": "bioimageio_package",
    "fine_tune": "training.finetuning",
    "import_labels": "imports",
    "load_model": "models.model",
    "measure": "measuring.measure",
    "open_result": "inference.segmentation",
    "score": "analysis.scores",
    "segment": "inference.segmenting",
    "train": "training.scratch",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("napari-cmdnet")
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
