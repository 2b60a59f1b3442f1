"""Choose a device, its fastest precision, and how much it can take at once."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import psutil
import torch
import torch.nn.functional as F

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.records import Record
from napari_cmdnet.inference import mps
from napari_cmdnet.models.card import ASCNetArchitecture
from napari_cmdnet.networks import asc
from napari_cmdnet.networks.base import Network
from napari_cmdnet.networks.torch_compat import cpu_has_bfloat16

DEVICE_VARIABLE = "CMDNET_DEVICE"
"""The environment variable that says which device "auto" stands for."""
INSTALL_FOR_CUDA = (
    "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu130"
)
"""The command that replaces a build of torch for the CPU alone, which is what Windows gets."""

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
    """Return the names of this computer's devices, fastest first. They have not been tried."""
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        devices.append("mps")
    return [*devices, "cpu"]


def choose_device(name: str, architecture: Record | None = None) -> torch.device:
    """Return the device that a user names: "auto", "gpu", "cuda", or an available one.

    "auto" is what `DEVICE_VARIABLE` says, or else the fastest that works for the architecture.
    """
    name = _with_variable(name)
    devices = available_devices()
    if name.lower() == "auto":
        working = (device for device in map(torch.device, devices) if not fault_of(device))
        return next(device for device in working if _suits(device, architecture))
    aliases = {"cuda": "cuda:0"}
    if devices[0] != "cpu":
        aliases["gpu"] = devices[0]
    chosen = aliases.get(name.lower(), name.lower())
    if chosen not in devices:
        message = f"There is no device '{name}' here. Choose auto, {', '.join(devices)}."
        raise InputError(f"{message} {_advice_on_torch()}".strip())
    device = torch.device(chosen)
    fault = fault_of(device)
    if fault:
        raise InputError(f"The device {device} cannot be used: {fault} Choose auto or cpu.")
    return device


def working_on(name: str) -> AbstractContextManager[object]:
    """Return the context in which a thread must do all its work on the device of this name."""
    return mps.guarded(choose_device(name))


def explain_choice(name: str, architecture: Record | None = None) -> str:
    """Return sentences on which device a name stands for, and why."""
    device = choose_device(name, architecture)
    start = f"Models run on {title_of(device)}"
    if name.lower() != "auto":
        return f"{start}, as you chose."
    if _with_variable(name).lower() != "auto":
        return f"{start}, as {DEVICE_VARIABLE} says."
    usual = choose_device(name)
    if device != usual:
        return (
            f"This model runs on {title_of(device)}, because {title_of(usual)} has no fast code "
            "for its adaptive-scale convolutions."
        )
    advice = unused_gpu_advice()
    if advice:
        return f"{start}. {advice}"
    if device.type == "cpu":
        return f"{start}, because no GPU was found."
    return f"{start}, the fastest device here."


def unused_gpu_advice() -> str:
    """Return sentences on a GPU that is here but cannot be used, or "" if the first one works."""
    first = torch.device(available_devices()[0])
    fault = fault_of(first)
    if fault:
        return f"The GPU {first} cannot be used: {fault}"
    return _advice_on_torch()


def title_of(device: torch.device) -> str:
    """Return what a sentence calls a device."""
    if device.type == "cuda" and not fault_of(device):
        return f"the {torch.cuda.get_device_name(device)} ({device})"
    return {"cpu": "the CPU", "mps": "the Apple GPU"}.get(device.type, f"the GPU {device}")


@cache
def fault_of(device: torch.device) -> str:
    """Try a tiny convolution on a device, and return a sentence on its failure, or "".

    Torch also lists cards that it has no code for, and those whose driver is too old for it.
    """
    if device.type == "cpu":
        return ""
    try:
        with mps.guarded(device):
            ones = torch.ones(1, 1, 3, 3, device=device)
            total = F.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        first_line, _, _ = str(error).strip().partition("\n")
        return f"{first_line.rstrip('.')}."
    return "" if total == 3 * 3 else "It computes wrong results."


def _suits(device: torch.device, architecture: Record | None) -> bool:
    """Return whether a device is fit for an architecture.

    Every layer of an ASCNet is an ASC at full resolution. In plain torch, they move hundreds of
    gigabytes for each megapixel, so a laptop's GPU is probably slower than the CPU's kernels.
    """
    needs_kernels = isinstance(architecture, ASCNetArchitecture) and not architecture.dilations
    return not needs_kernels or asc.has_kernels(device)


def _with_variable(name: str) -> str:
    """Return what `DEVICE_VARIABLE` says in place of "auto", if it is set."""
    if name.lower() != "auto":
        return name
    return os.environ.get(DEVICE_VARIABLE) or name


def _advice_on_torch() -> str:
    """Say how to install torch for CUDA, if NVIDIA's driver is here and this torch lacks it."""
    if torch.backends.cuda.is_built() or not shutil.which("nvidia-smi"):
        return ""
    return (
        "This computer has an NVIDIA card, but its PyTorch is built for the CPU alone. To use the "
        f"card, close napari and run: {INSTALL_FOR_CUDA}"
    )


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


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Make convolutions in float32 keep all its bits. By default, CUDA keeps those of float16."""
    if device.type != "cuda":
        yield
        return
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def release_memory(device: torch.device) -> None:
    """Give the GPU memory that torch keeps for reuse back to other programs."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        mps.empty_cache()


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
