"""Fine-tune a model on annotations, within a time budget."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import writing
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.datasets import left_out_beside, training_pairs
from napari_cmdnet.models.card import Record
from napari_cmdnet.models.model import DEFAULT_MODEL, Model, load_model
from napari_cmdnet.project.folder import is_project, models_folder
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.memory import explaining_shortage
from napari_cmdnet.training.outcome import Tuned
from napari_cmdnet.training.progress import DEFAULT_SECONDS, MAX_SECONDS, TrainingMonitor


class Wishes(Record):
    seconds: float | None = Field(default=None, gt=0, le=MAX_SECONDS)
    steps: int | None = Field(default=None, ge=1, le=10_000_000)
    device: str = "auto"
    objects: str | None = Field(default=None, min_length=1, max_length=60)
    hold_out: bool = True
    seed: int = Field(default=0, ge=0)

    @property
    def budget(self) -> float:
        return self.seconds or (math.inf if self.steps else DEFAULT_SECONDS)


def fine_tune(
    data: Any,
    model: "str | os.PathLike[str] | Model" = DEFAULT_MODEL,
    out: "str | os.PathLike[str] | None" = None,
    pixel_size: float | Sequence[float] | None = None,
    seconds: float | None = None,
    device: str = "auto",
    *,
    partial: bool = False,
    objects: str | None = None,
    hold_out: bool = True,
    steps: int | None = None,
    channel: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
    monitor: Monitor | None = None,
) -> Tuned:
    """Train a copy of a model on annotations, compare it with its parent, and save it.

    Args:
        data: A project folder, a labelled folder, (image, labels), (image, labels, known), or a
            list of any of these. Nothing is learned from pixels where the mask `known` is false.
        model: The parent: a bundled model's name, a model file, or what `load_model` returns.
        out: A new file, or a folder for one. By default, the project's folder of models.
        pixel_size: Micrometres per pixel, or (y, x). By default, what each file states.
        seconds: For the whole call, with reading, comparing and saving. 45 unless `steps` is given.
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        partial: Only some objects are labelled, so unlabelled pixels are not background.
        objects: What is outlined, in the plural. If it is not what the parent finds, scale and
            minimum area are taken from the annotations. By default the annotations decide.
        hold_out: Keep about a fifth of the data from training, to compare the models on.
        steps: Stop after this many steps. Without `seconds`, a run on the CPU repeats exactly.
        channel: Use only this channel of each image.
        seed: For the choice of crops and their changes.
        overwrite: Let `out` replace a file, unless that is the parent.
        monitor: For progress and cancelling; a `TrainingMonitor` also follows the curves and stops.
    """
    began = time.monotonic()
    # Importing is a part of the wait.
    from napari_cmdnet.training.datasets import Reading, items_of, of_kind

    wishes = Wishes().changed(
        seconds=seconds,
        steps=steps,
        device=str(device),
        objects=objects,
        hold_out=hold_out,
        seed=seed,
    )
    parent, reading = load_model(model), Reading(pixel_size, channel, partial)
    target = _destination(out, data, parent, overwrite)
    offered = items_of(data, reading)
    items, kind = of_kind(offered, objects or parent.card.objects)
    if not items:
        raise InputError("There is nothing to learn from. Correct or approve some objects first.")

    from napari_cmdnet.training.tuning_run import TuningRun

    wishes = wishes.changed(objects=objects or kind)
    with explaining_shortage(
        "Close other programs, use fewer or smaller annotations, or choose another device."
    ):
        run = TuningRun(parent, wishes, TrainingMonitor.around(monitor), began)
        run.notes += unpaired_files(data)
        if others := len(offered) - len(items):
            run.notes.append(f"Regions with other kinds of object were left out: {others}.")
        return run.tune(items, target)


def unpaired_files(data: Any) -> list[str]:
    """Return sentences that name the files of labelled folders which have no partner."""
    if isinstance(data, list):
        return [sentence for part in data for sentence in unpaired_files(part)]
    if not isinstance(data, str | os.PathLike) or is_project(folder := Path(data).expanduser()):
        return []
    return left_out_beside(training_pairs(folder))


def _destination(
    out: "str | os.PathLike[str] | None", data: Any, parent: Model, overwrite: bool
) -> Destination:
    is_in_project = isinstance(data, str | os.PathLike) and is_project(Path(data).expanduser())
    folder = models_folder(Path(data) if is_in_project else None)
    path = Path(folder if out is None else out).expanduser()
    with writing(path):
        if out is not None and not path.is_dir():
            return Destination.checked(path, overwrite, parent)
    family = parent.card.name.partition("-tuned-")[0][:80]
    return Destination.numbered(path, f"{family}-tuned")
