"""Choose a device, its fastest precision, and how much it can take at once."""

import os

import psutil
import torch

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.networks.base import Network

# Larger tiles save little halo, and on the CPU they would break the promise of flat, small memory.
_CPU_BYTES = 1200 << 20
_GPU_BYTES = 12 << 30
DEVICE_VARIABLE = "CMDNET_DEVICE"


def available_devices() -> list[str]:
    """Fastest first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"]


def choose_device(name: str) -> torch.device:
    """The environment may say what "auto" stands for."""
    if name.lower() == "auto":
        name = os.environ.get(DEVICE_VARIABLE) or name
    devices = available_devices()
    wanted = {"auto": devices[0], "gpu": devices[0].replace("cpu", ""), "cuda": "cuda:0"}
    if (chosen := wanted.get(name.lower(), name.lower())) not in devices:
        raise InputError(f"There is no device '{name}' here. Choose auto, {', '.join(devices)}.")
    return torch.device(chosen)


def fastest_dtype(device: torch.device, network: type[Network]) -> torch.dtype:
    """Half precision only where the hardware has it: emulation is slower than float32."""
    if device.type == "cuda":
        return (
            torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
        )
    if device.type == "mps":
        return torch.float16
    native = (
        torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        and torch.cpu._is_avx512_bf16_supported()
    )
    return torch.bfloat16 if native and network.gains_from_cpu_bfloat16 else torch.float32


def working_memory(device: torch.device) -> int:
    """Bytes for one pass of a network. It follows total memory, so that runs repeat exactly."""
    if device.type == "cuda":
        return min(int(torch.cuda.get_device_properties(device).total_memory) // 3, _GPU_BYTES)
    return min(int(psutil.virtual_memory().total) // 6, _CPU_BYTES)


def is_out_of_memory(error: BaseException) -> bool:
    """Torch has a class for it on CUDA only."""
    signs = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "alloc_failed",
        "bad_alloc",
    )
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )
