"""Choose a device, its fastest precision, and how much it can take at once."""

import os

import psutil
import torch

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.torch_compat import cpu_has_bfloat16

DEVICE_VARIABLE = "CMDNET_DEVICE"
"""The environment variable that says which device "auto" stands for."""

# Larger tiles save little halo, and on the CPU they would break the promise of flat, small memory.
_CPU_BYTES = 1200 << 20
_GPU_BYTES = 12 << 30
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "alloc_failed",
    "bad_alloc",
)


def available_devices() -> list[str]:
    """Return the names of this computer's devices, fastest first."""
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        devices.append("mps")
    return [*devices, "cpu"]


def choose_device(name: str) -> torch.device:
    """Return the device that a user names: "auto", "gpu", "cuda", or an available one.

    "auto" is what `DEVICE_VARIABLE` says, or else the fastest.
    """
    if name.lower() == "auto":
        name = os.environ.get(DEVICE_VARIABLE) or name
    devices = available_devices()
    aliases = {"auto": devices[0], "cuda": "cuda:0"}
    if devices[0] != "cpu":
        aliases["gpu"] = devices[0]
    chosen = aliases.get(name.lower(), name.lower())
    if chosen not in devices:
        raise InputError(f"There is no device '{name}' here. Choose auto, {', '.join(devices)}.")
    return torch.device(chosen)


def fastest_dtype(device: torch.device, network: type[Network]) -> torch.dtype:
    """Return the precision in which this kind of network runs fastest on a device.

    That is half precision only where the hardware has it: emulation is slower than float32.
    """
    if device.type == "cuda":
        has_float16 = torch.cuda.get_device_capability(device) >= (7, 0)
        return torch.float16 if has_float16 else torch.float32
    if device.type == "mps":
        return torch.float16
    if network.gains_from_cpu_bfloat16 and cpu_has_bfloat16():
        return torch.bfloat16
    return torch.float32


def working_memory(device: torch.device) -> int:
    """Return how many bytes one pass of a network may take.

    It follows total memory and not free memory, so that runs repeat exactly.
    """
    if device.type == "cuda":
        return min(int(torch.cuda.get_device_properties(device).total_memory) // 3, _GPU_BYTES)
    return min(int(psutil.virtual_memory().total) // 6, _CPU_BYTES)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out.

    Torch has a class for it on CUDA only. Elsewhere the message has to tell.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error).lower()
    return any(part in message for part in _OUT_OF_MEMORY_MESSAGES)
