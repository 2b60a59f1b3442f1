"""Name, save and load checkpoints, from which an interrupted run goes on.

A checkpoint is one safetensors file beside the model that is being made, and nothing is pickled.
Its name holds a digest of all that steers the steps, so only the same run finds it.
"""

import glob
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from napari_cmdnet.core.errors import Cancelled, StorageError
from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.core.records import Record
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.loop import LoopState
from napari_cmdnet.training.recipes import DatasetConfig, TrainingRecipe
from napari_cmdnet.training.samples import Sample

FORMAT_VERSION = 1
_SUFFIX = ".checkpoint"
_METADATA_KEY = "cmdnet_checkpoint"

_STEERING_TABLES = {"architecture", "sizing", "normalisation", "training", "augmentation"}
_LATER_KEYS = {
    "anchor",
    "backbone",
    "coarse",
    "crowded",
    "frozen_depthwise",
    "frozen_stages",
    "imitation",
    "odd_colours",
    "parent",
    "tears",
    "freezing",
    "pasting",
    "stochastic_depth",
    "texture",
}
"""Left out of the digest at their defaults, so that older releases' checkpoints are found."""


class RunDigest:
    """A digest of a run's data and settings. Files may move, and the card's words may change."""

    def __init__(self) -> None:
        self._of_samples = hashlib.sha256()

    def add_sample(self, image_identity: str, sample: Sample) -> None:
        """Include a sample's image and its known labels. The order of the samples matters."""
        self._of_samples.update(image_identity.encode())
        self._of_samples.update(np.where(sample.known, sample.labels, -1).tobytes())

    def checkpoint_path(
        self,
        model_path: Path,
        recipe: TrainingRecipe,
        parent: Model | None,
        configs: Iterable[DatasetConfig],
    ) -> Path:
        """Return the checkpoint's path for the samples so far, with these settings."""
        settings = _steering_json(recipe, parent)
        for config in configs:
            keys = set(DatasetConfig.model_fields) - _unused_later_keys(config)
            settings += config.model_dump_json(include=keys)
        return self.path_for(model_path, settings)

    def path_for(self, model_path: Path, settings: str) -> Path:
        """Return the checkpoint's path for the samples so far, with settings in any words."""
        digest = self._of_samples.copy()
        digest.update(settings.encode())
        return model_path.with_name(f"{model_path.stem}.{digest.hexdigest()[:12]}{_SUFFIX}")


def _steering_json(recipe: TrainingRecipe, parent: Model | None) -> str:
    """Return the settings that steer the steps, free of any file's place."""
    pretrained = recipe.training.pretrained
    schedule = recipe.training.changed(
        checkpoint_seconds=0,
        cuda_graph=False,
        parent=parent.sha256 if parent else None,
        pretrained=Path(pretrained).name if pretrained else None,
    )
    recipe = recipe.changed(training=schedule)
    unused = {
        "architecture": _unused_later_keys(recipe.architecture),
        "training": _unused_later_keys(recipe.training),
        "augmentation": _unused_later_keys(recipe.augmentation),
    }
    return recipe.model_dump_json(include=_STEERING_TABLES, exclude=unused)


def _unused_later_keys(table: Record) -> set[str]:
    fields = type(table).model_fields
    return {key for key in _LATER_KEYS & set(fields) if getattr(table, key) == fields[key].default}


def find_checkpoints(model_path: Path) -> list[Path]:
    """List the checkpoints of all runs that were to write this model."""
    return list(model_path.parent.glob(f"{glob.escape(model_path.stem)}.*{_SUFFIX}"))


def checkpointer(
    path: Path, interval: float, cancel: threading.Event
) -> Callable[[LoopState], None]:
    """Return a callback that saves now and then, at the end, and before it lets a run pause."""
    last_saved = time.monotonic()

    def after_step(state: LoopState) -> None:
        nonlocal last_saved
        is_cancelled = cancel.is_set()
        if is_cancelled or state.done >= 1 or time.monotonic() - last_saved >= interval:
            save_checkpoint(state, path)
            last_saved = time.monotonic()
        if is_cancelled:
            raise Cancelled(
                f"Paused at step {state.steps}. Train again with the same data and settings "
                "to go on from there."
            )

    return after_step


def save_checkpoint(state: LoopState, path: Path) -> None:
    """Write the loop's state atomically. Its tensors are named by their position."""
    tensors = {
        str(index): tensor.detach().cpu().contiguous()
        for index, tensor in enumerate(state.tensors + state.best_tensors)
    }
    record = {
        "format_version": FORMAT_VERSION,
        "steps": state.steps,
        "done": state.done,
        "tensors": len(state.tensors),
        "best_tensors": len(state.best_tensors),
        "best_score": state.best_score,
    }
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(tensors, {_METADATA_KEY: json.dumps(record)}))


def load_checkpoint(path: Path, device: torch.device) -> LoopState:
    """Read the loop's state onto a device. A damaged or newer file raises `StorageError`."""
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {})[_METADATA_KEY])
            if record["format_version"] <= FORMAT_VERSION:
                count = record["tensors"]
                names = map(str, range(count + record["best_tensors"]))
                # Copies, so that the file is not held open while it is replaced.
                tensors = [file.get_tensor(name).to(device, copy=True) for name in names]
                return LoopState(
                    steps=record["steps"],
                    done=record["done"],
                    tensors=tensors[:count],
                    best_score=record["best_score"],
                    best_tensors=tensors[count:],
                )
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise StorageError(
            f"The checkpoint {path} is damaged ({error}). Delete it to start again."
        ) from None
    raise StorageError(f"{path} was saved by a newer napari-cmdnet. Upgrade to go on from it.")
