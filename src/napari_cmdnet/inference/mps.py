"""Keep torch's backend for Apple GPUs away from its known faults.

Two threads that use MPS at once kill the process (pytorch#197805), as a preview during fine-tuning
would. And the gradients of batch norm and pooling crash or come out wrong for channels-last tensors
(pytorch#175189 and #175190).
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LOCK = threading.RLock()
_NEED_CONTIGUOUS_GRADIENTS = (F.batch_norm, F.avg_pool2d, F.max_pool2d)


def guarded(device: torch.device) -> AbstractContextManager[object]:
    """Return the context in which a thread must do all its work on a device.

    On MPS, threads then take turns call by call, so a long run does not hold up a short one.
    Other devices need nothing.
    """
    return _Guard() if device.type == "mps" else nullcontext()


def empty_cache() -> None:
    """Give back the memory that torch keeps for reuse. `guarded` does not see this call."""
    with _LOCK:
        torch.mps.empty_cache()


class _Guard(TorchFunctionMode):
    """A mode through which every call of torch in one thread passes."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with _LOCK:
            if func not in _NEED_CONTIGUOUS_GRADIENTS or not torch.is_grad_enabled():
                return func(*args, **kwargs)
            output = func(args[0].contiguous(), *args[1:], **kwargs)
            if output.requires_grad:
                output.register_hook(Tensor.contiguous)
            return output
