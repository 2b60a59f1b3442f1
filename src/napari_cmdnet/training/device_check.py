"""Test a device: whether it segments and learns as the CPU does in float32, and how fast it is.

Drivers and torch's own kernels have faults that give wrong numbers without any error, and only a
user's own computer can show them.
"""

import platform
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from napari_cmdnet.core.progress import core_count
from napari_cmdnet.evaluation.scores import score
from napari_cmdnet.images.sample import ESTIMATED_PIXEL_SIZE, sample_image
from napari_cmdnet.inference import devices, mps
from napari_cmdnet.inference.segment import segment
from napari_cmdnet.models.model import load_model
from napari_cmdnet.networks import asc
from napari_cmdnet.training.loss import segmentation_loss

_LEAST_DICE = 0.98
_LARGEST_ERROR = 0.01
"""Relative to the norm of the right result. Rounding gives far less, and known faults give more."""
_CROP = 128
_TIMED_COPIES = 4
"""The timed image has this many copies of the sample along each side."""
_PACKAGES = ("napari-cmdnet", "torch", "numba", "numpy")
_CPU = torch.device("cpu")


class Finding(NamedTuple):
    """The outcome of one test of a device."""

    is_ok: bool
    text: str


def describe_computer() -> list[str]:
    """Return lines on the versions, the computer and its default device. They name no one."""
    memory = psutil.virtual_memory().total / 1e9
    return [
        ", ".join(f"{package} {version(package)}" for package in _PACKAGES),
        f"Python {platform.python_version()} on {platform.platform()}",
        f"{core_count()} cores, {memory:.0f} GB of memory",
        devices.explain_choice("auto"),
    ]


def check_devices() -> Iterator[tuple[str, Iterator[Finding]]]:
    """Yield the title of each device with its findings, which are made as they are read."""
    for name in devices.available_devices():
        device = torch.device(name)
        yield devices.title_of(device), _check(device)


def _check(device: torch.device) -> Iterator[Finding]:
    fault = devices.fault_of(device)
    if fault:
        yield Finding(False, f"It cannot be used: {fault}")
        return
    tests: dict[str, Callable[[torch.device], Finding]] = {
        "Segmenting": _test_segmenting,
        "ASC operator": _test_operator,
        "Training step": _test_training_step,
        "Speed": _measure_speed,
    }
    for title, test in tests.items():
        try:
            with mps.guarded(device):
                is_ok, text = test(device)
        except Exception as error:  # whatever a driver raises is what the report is for
            is_ok = False
            text = f"{type(error).__name__}: {error}"
        yield Finding(is_ok, f"{title}: {text}")


def _test_segmenting(device: torch.device) -> Finding:
    dice = score(_sample_labels(device, "auto"), _sample_labels(_CPU, "float32"), False).dice
    return Finding(dice >= _LEAST_DICE, f"object Dice {dice:.4f} with the CPU in float32")


@cache
def _sample_labels(device: torch.device, precision: str) -> NDArray[np.uint32]:
    return np.asarray(segment(sample_image(), device=str(device), precision=precision).labels)


def _test_operator(device: torch.device) -> Finding:
    """Compare the operator's output and gradients with those of its plain form in float64."""
    found = _operator_results(device, torch.float32)
    wanted = _operator_results(_CPU, torch.float64)
    error = max(map(_relative_error, found, wanted))
    kernels = "its own kernels" if asc.has_kernels(device) else "plain torch"
    return Finding(error <= _LARGEST_ERROR, f"relative error {error:.1e}, in {kernels}")


def _operator_results(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 16, 40, 56, generator=generator)
    rate = 8 * torch.rand(2, 1, 40, 56, generator=generator)
    weight = torch.randn(16, 16, 3, 3, generator=generator)
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in (x, rate, weight)]
    output = asc.adaptive_conv(inputs[0], inputs[1], inputs[2])
    return [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]


def _test_training_step(device: torch.device) -> Finding:
    gradient = _gradient(device)
    if device == _CPU:  # it is the standard for the others
        is_finite = bool(gradient.isfinite().all())
        return Finding(is_finite, f"the gradient is {'finite' if is_finite else 'not finite'}")
    error = _relative_error(gradient, _gradient(_CPU))
    return Finding(error <= _LARGEST_ERROR, f"relative error {error:.1e} in the gradient")


@cache
def _gradient(device: torch.device) -> Tensor:
    """Return the default model's gradient on two crops of the sample, with made-up targets."""
    network = load_model().network().train()
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    picture = torch.tensor(np.asarray(sample_image().levels[0])).permute(2, 0, 1)[None] / 255
    crop = F.interpolate(picture, _CROP, mode="area")
    crops = torch.cat((crop, crop.flip(2))).to(device, memory_format=torch.channels_last)
    target = (crops[:, :2] < 0.6).float()
    with devices.exact_float32(device):
        logits = network(4 * crops - 2).logits
        segmentation_loss(logits, target, torch.ones_like(target)).backward()
    gradients = [parameter.grad for parameter in network.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None]).cpu()


def _measure_speed(device: torch.device) -> Finding:
    """Time the second of two runs on a mosaic of the sample: the first compiles kernels."""
    image = np.tile(np.asarray(sample_image().levels[0]), (_TIMED_COPIES, _TIMED_COPIES, 1))
    for _ in range(2):
        start = time.perf_counter()
        segment(image, pixel_size=ESTIMATED_PIXEL_SIZE, device=str(device))
        seconds = time.perf_counter() - start
    area = image[..., 0].size * (ESTIMATED_PIXEL_SIZE / 1000) ** 2
    return Finding(True, f"{area / seconds:.1f} mm² of tissue a second, on {area:.1f} mm²")


def _relative_error(found: Tensor, wanted: Tensor) -> float:
    """Return the norm of the difference as a share of the norm of `wanted`; infinite for NaN."""
    difference = found.cpu().double() - wanted.double()
    return float((difference.norm() / wanted.norm()).nan_to_num(torch.inf))
