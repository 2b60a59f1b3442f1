"""Gland and nucleus segmentation with CMD-Net and ASCNet.

The public names are listed in `__init__.pyi`. They load on first use, so that importing the
package does not import torch.
"""

import os

import lazy_loader

from napari_cmdnet.core.numba_cache import ensure_kernel_cache

# Torch's idle OpenMP threads would otherwise spin on the cores that our own kernels need next.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
ensure_kernel_cache()

_load_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version  # slow to import, and seldom needed

        return version("napari-cmdnet")
    return _load_public_name(name)
