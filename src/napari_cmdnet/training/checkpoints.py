"""The state of a run in one safetensors file, so that it can go on. Nothing is pickled."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import replacing
from napari_cmdnet.training.loop import State

FORMAT_VERSION = 1
ENDING = ".checkpoint"
_KEY = "cmdnet_checkpoint"


def save_checkpoint(state: State, path: Path) -> None:
    score, best = state.best
    tensors = {str(i): t.detach().cpu().contiguous() for i, t in enumerate(state.tensors + best)}
    record = {
        "format_version": FORMAT_VERSION,
        "steps": state.steps,
        "done": state.done,
        "tensors": len(state.tensors),
        "best_tensors": len(best),
        "best_score": score,
    }
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, {_KEY: json.dumps(record)}))


def load_checkpoint(path: Path, device: torch.device) -> State:
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {})[_KEY])
            if record["format_version"] <= FORMAT_VERSION:
                count = record["tensors"]
                names = map(str, range(count + record["best_tensors"]))
                # Copies, so that the file is not held open while it is replaced.
                tensors = [file.get_tensor(name).to(device, copy=True) for name in names]
                best = record["best_score"], tensors[count:]
                return State(record["steps"], record["done"], tensors[:count], best)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"The checkpoint {path} is damaged ({error}). Delete it to start again."
        ) from None
    raise StorageError(f"{path} was saved by a newer napari-cmdnet. Upgrade to go on from it.")
