"""A pretend CUDA or MPS device, which computes real values on the CPU.

A tensor is on the device if its storage is marked so. Every call of torch passes through
`_Placement`, which answers questions about devices, marks results, and refuses what the real device
would refuse. It cannot show faults in a backend's own kernels, Triton launches or CUDA graphs, and
autocast follows the CPU's list of operations.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from napari_cmdnet.inference import devices, mps
from napari_cmdnet.networks.asc import cuda, dispatch

_MARK = "is_on_simulated_gpu"
_MOVES = {"to", "cpu", "cuda"}
_MAY_MIX_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__"}
_NEEDS_THE_HOST = {"numpy", "__array__"}
# A GPU sums these in float32. Most CPUs would also take minutes over them in half precision.
_PRODUCTS = {F.conv2d, F.conv_transpose2d, F.linear}
_HALVES = (torch.float16, torch.bfloat16)
# Torch has no MPS kernel for these before 2.8.
_MISSING_ON_MPS = {"index_copy", "index_copy_"}
# On MPS these crash or give wrong gradients for channels-last tensors: pytorch#175189 and #175190.
_FAULTY_ON_MPS = {
    "native_batch_norm_backward",
    "avg_pool2d_backward",
    "max_pool2d_with_indices_backward",
}
# They hold networks and findings by the name of the device.
_CACHES = {
    "inference.devices": "fault_of",
    "inference.embedding": "_encoder_for",
    "inference.outliner": "load_outliner",
    "inference.predictor": "predictor_for",
    "networks.asc.cuda": "works_on",
}


class SimulatedGpu:
    """What a test can set and see of the device."""

    def __init__(self, kind):
        self.device = torch.device(kind, 0)
        self.is_plugged_in = True
        self.needs_lock = True
        self.capability = (8, 6)
        self.has_broken_float16 = False
        """Whether convolutions in float16 give NaN, as on GTX 16xx cards."""
        self.largest_tensor = None
        """The number of elements above which a result runs out of memory."""
        self.ran_out_of_memory = False
        self.emptied = False
        """Whether torch was asked to give back its memory."""
        self.convolutions = Counter()
        """How many ran in each dtype."""
        self.callers = set()
        """The threads that have worked on the device."""
        self.timers = []
        """Those that were started meanwhile. They must not fire once the device is gone."""

    def holds(self, value):
        has_storage = isinstance(value, Tensor) and not value.is_mkldnn
        return has_storage and hasattr(value.untyped_storage(), _MARK)

    def claim(self, values):
        for tensor in _tensors_in(values):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("The MPS framework doesn't support float64.")
            if self.largest_tensor and tensor.numel() > self.largest_tensor:
                self.ran_out_of_memory = True
                if self.device.type == "cuda":
                    raise torch.OutOfMemoryError("CUDA out of memory.")
                raise RuntimeError("MPS backend out of memory")
            setattr(tensor.untyped_storage(), _MARK, True)
        return values

    def is_named_by(self, name):
        return name is not None and torch.device(name).type == self.device.type

    def begin_work(self):
        # Whether two threads would meet is a matter of luck, so any work without the lock fails.
        if self.device.type == "mps" and self.needs_lock and not mps._LOCK._is_owned():
            raise RuntimeError("MPS was used outside `mps.guarded`.")
        self.callers.add(threading.get_ident())

    def empty_cache(self):
        self.begin_work()
        self.emptied = True


class _Placement(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        name = getattr(func, "__name__", "")
        if not gpu.is_plugged_in or name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__get__":
            return self._attribute(func, *args)
        if name in _MOVES:
            return self._move(name, *args, **kwargs)

        tensors = _tensors_in((*args, *kwargs.values()))
        target = kwargs.get("device")
        if gpu.is_named_by(target):
            gpu.begin_work()
            _check_generator(kwargs)
            made = func(*args, **kwargs | {"device": "cpu"})
            is_copy_needed = name in ("as_tensor", "asarray") and not gpu.holds(made)
            return gpu.claim(made.clone() if is_copy_needed else made)
        if not any(map(gpu.holds, tensors)):
            return func(*args, **kwargs)

        gpu.begin_work()
        self._refuse_misuse(name, args, kwargs, tensors)
        if func in _PRODUCTS:
            return gpu.claim(self._product(func, *args, **kwargs))
        is_watched = gpu.device.type == "mps" and name in ("backward", "grad")
        with _MpsGradients() if is_watched else nullcontext():
            result = func(*args, **kwargs)
        return result if name == "copy_" or target else gpu.claim(result)

    def _attribute(self, getter, owner, *rest):
        gpu, value = self.gpu, getter(owner, *rest)
        if not gpu.holds(owner):
            return value
        answers = {"device": gpu.device, "is_cpu": False, f"is_{gpu.device.type}": True}
        name = getattr(getter.__self__, "__name__", "")
        return answers[name] if name in answers else gpu.claim(value)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        gpu = self.gpu
        if name != "to":
            args = (name,)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        is_leaving_from_gpu = gpu.holds(tensor)
        is_bound_for_gpu = is_leaving_from_gpu if device is None else gpu.is_named_by(device)
        if args and gpu.holds(args[0]):  # "like this other tensor"
            is_bound_for_gpu = True
        if is_leaving_from_gpu or is_bound_for_gpu:
            gpu.begin_work()
        moved = tensor.to(
            device="cpu" if is_bound_for_gpu else device,
            dtype=dtype,
            copy=copy or is_leaving_from_gpu != is_bound_for_gpu,
            memory_format=layout or torch.preserve_format,
        )
        return gpu.claim(moved) if is_bound_for_gpu else moved

    def _refuse_misuse(self, name, args, kwargs, tensors):
        gpu = self.gpu
        if name in _NEEDS_THE_HOST:
            raise TypeError(f"can't convert {gpu.device} device type tensor to numpy.")
        if gpu.device.type == "mps" and name in _MISSING_ON_MPS:
            raise NotImplementedError(f"{name} is not implemented for the MPS device.")
        _check_generator(kwargs)
        if name in _INDEXING and gpu.holds(args[0]):  # the indices may be anywhere
            return
        if name not in _MAY_MIX_DEVICES and any(one.ndim and not gpu.holds(one) for one in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")

    def _product(self, func, x, weight, bias=None, *args, **kwargs):
        is_autocast = torch.is_autocast_enabled("cpu")
        if x.dtype != weight.dtype and not is_autocast:
            raise RuntimeError(f"Input type ({x.dtype}) and weight type ({weight.dtype}) differ.")
        dtype = torch.get_autocast_dtype("cpu") if is_autocast else x.dtype
        if func is F.conv2d:
            self.gpu.convolutions[dtype] += 1
        if dtype not in _HALVES:
            return func(x, weight, bias, *args, **kwargs)
        rounded = [None if one is None else one.to(dtype).float() for one in (x, weight, bias)]
        with torch.autocast("cpu", enabled=False):
            result = func(*rounded, *args, **kwargs).to(dtype)
        is_broken = self.gpu.has_broken_float16 and dtype == torch.float16
        return result * torch.nan if is_broken else result


class _MpsGradients(TorchDispatchMode):
    """Sees the operations of a backward pass, which do not pass through Python otherwise."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # skipping it would import it, and Triton with it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in _FAULTY_ON_MPS:
            gradient, x = args[:2]
            if not (gradient.is_contiguous() and x.is_contiguous()):
                raise RuntimeError(f"{func} on MPS is wrong unless its tensors are contiguous.")
        return func(*args, **kwargs or {})


class _Generator(torch.Generator):
    """It draws on the CPU, and remembers which device it was made for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_for_gpu = torch.device(device).type != "cpu"


def _check_generator(kwargs):
    generator = kwargs.get("generator")
    if generator is not None and not getattr(generator, "is_for_gpu", False):
        raise RuntimeError("Expected a generator for the GPU, but found one for the CPU.")


def _tensors_in(value):
    if isinstance(value, tuple | list):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


@contextmanager
def simulated_gpu(kind):
    """Makes this a computer whose only GPU is of this kind: "cuda" or "mps"."""
    gpu = SimulatedGpu(kind)
    _clear_caches()
    with pytest.MonkeyPatch.context() as patch, _Placement(gpu):
        patch.delenv(devices.DEVICE_VARIABLE, raising=False)
        _answer_questions(patch, gpu)
        _follow_into_threads(patch, gpu)
        _follow_into_the_asc_operator(patch, gpu)
        _autocast_on_the_cpu(patch, gpu)
        try:
            yield gpu
        finally:
            gpu.is_plugged_in = False  # for threads that outlive the test
            for timer in gpu.timers:
                timer.cancel()
            _clear_caches()


def _clear_caches():
    for module, name in _CACHES.items():
        if imported := sys.modules.get(f"napari_cmdnet.{module}"):
            getattr(imported, name).cache_clear()


def _answer_questions(patch, gpu):
    is_cuda = gpu.device.type == "cuda"
    answers = {
        "device_count": lambda: int(is_cuda),
        "device": lambda device: nullcontext(),
        "get_device_capability": lambda device: gpu.capability,
        "get_device_name": lambda device: "Simulated card",
        "get_device_properties": lambda device: SimpleNamespace(total_memory=8 << 30),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, answer)
    patch.setattr(torch.backends.mps, "is_available", lambda: not is_cuda)
    patch.setattr(getattr(torch, gpu.device.type), "empty_cache", gpu.empty_cache)
    patch.setattr(torch, "Generator", _Generator)
    patch.setattr(Tensor, "pin_memory", lambda tensor: tensor)


def _follow_into_threads(patch, gpu):
    """Each thread has its own modes, and starts with none."""
    start = threading.Thread.start

    def start_placed(thread):
        run = thread.run

        def run_placed():
            with _Placement(gpu):
                run()

        thread.run = run_placed
        if isinstance(thread, threading.Timer):
            gpu.timers.append(thread)
        start(thread)

    patch.setattr(threading.Thread, "start", start_placed)


def _follow_into_the_asc_operator(patch, gpu):
    """Torch calls an operator's kernels with the modes taken off. Triton is missing here."""
    choose = dispatch._implementation

    def placed(kernel):
        def call(*arguments):
            with _Placement(gpu):
                return kernel(*arguments)

        return call

    def choose_placed(x, weight, is_backward):
        if not gpu.holds(x):
            return choose(x, weight, is_backward)
        kernels = placed(choose)(x, weight, is_backward)
        return SimpleNamespace(
            forward=placed(kernels.forward),
            backward=lambda grad, *rest: placed(kernels.backward)(gpu.claim(grad), *rest),
        )

    def load_triton():
        raise ImportError("No module named 'triton'")

    patch.setattr(dispatch, "_implementation", choose_placed)
    patch.setattr(cuda, "load_triton", load_triton)


def _autocast_on_the_cpu(patch, gpu):
    initialise = torch.autocast.__init__

    def on_the_cpu(self, device_type, *args, **kwargs):
        initialise(self, "cpu" if device_type == gpu.device.type else device_type, *args, **kwargs)

    patch.setattr(torch.autocast, "__init__", on_the_cpu)
