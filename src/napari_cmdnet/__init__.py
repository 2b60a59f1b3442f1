"""Gland and nucleus segmentation with CMD-Net and ASCNet.

The public names load on first use, so that importing the package does not import torch.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from napari_cmdnet.core.numba_cache import ensure_kernel_cache

if TYPE_CHECKING:
    from napari_cmdnet.core.errors import CmdnetError as CmdnetError
    from napari_cmdnet.core.progress import Monitor as Monitor
    from napari_cmdnet.evaluation.evaluate import evaluate as evaluate
    from napari_cmdnet.evaluation.scores import score as score
    from napari_cmdnet.formats.exports import export_labels as export_labels
    from napari_cmdnet.formats.imports import import_labels as import_labels
    from napari_cmdnet.inference.segment import segment as segment
    from napari_cmdnet.inference.segmentation import open_result as open_result
    from napari_cmdnet.measurement.measure import measure as measure
    from napari_cmdnet.models.bioimageio import export_model as export_model
    from napari_cmdnet.models.model import load_model as load_model
    from napari_cmdnet.training.fine_tune import fine_tune as fine_tune
    from napari_cmdnet.training.train import train as train

    __version__: str

# Torch's idle OpenMP threads would otherwise spin on the cores that our own kernels need next.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
ensure_kernel_cache()

_MODULES = {
    "CmdnetError": "core.errors",
    "Monitor": "core.progress",
    "evaluate": "evaluation.evaluate",
    "export_labels": "formats.exports",
    "export_model": "models.bioimageio",
    "fine_tune": "training.fine_tune",
    "import_labels": "formats.imports",
    "load_model": "models.model",
    "measure": "measurement.measure",
    "open_result": "inference.segmentation",
    "score": "evaluation.scores",
    "segment": "inference.segment",
    "train": "training.train",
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
