"""Fine-tune a model on annotations, within a time budget."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.datasets import training_pairs, unpaired_warnings
from napari_cmdnet.models.model import DEFAULT_MODEL, Model, load_model
from napari_cmdnet.project.folder import is_project, models_folder
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.memory import explain_out_of_memory
from napari_cmdnet.training.outcome import FineTuneResult
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import FineTuneOptions

if TYPE_CHECKING:
    from napari_cmdnet.training.datasets import TrainingData


def fine_tune(
    data: "TrainingData",
    model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
    out: str | os.PathLike[str] | None = None,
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
) -> FineTuneResult:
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
        hold_out: Compare the models on about a quarter of the data, before learning from it too.
        steps: Stop after this many steps. Without `seconds`, a run on the CPU repeats exactly.
        channel: Use only this channel of each image.
        seed: For the choice of crops and their changes.
        overwrite: Let `out` replace a file, unless that is the parent.
        monitor: For progress and cancelling; a `TrainingMonitor` also follows the curves and stops.

    Returns:
        The new model with its comparison. It is saved even if it is no better, so use `best`.
    """
    start_time = time.monotonic()
    # The slow imports count towards the budget, and torch's comes only after the input is checked.
    from napari_cmdnet.training.datasets import ReadOptions, filter_by_kind, list_items

    options = FineTuneOptions().changed(
        seconds=seconds,
        steps=steps,
        device=str(device),
        objects=objects,
        hold_out=hold_out,
        seed=seed,
    )
    parent = load_model(model)
    reading = ReadOptions(pixel_size=pixel_size, channel=channel, partial=partial)
    destination = _choose_destination(out, data, parent, overwrite)
    all_items = list_items(data, reading)
    items, kind = filter_by_kind(all_items, objects or parent.card.objects)
    if not items:
        raise InputError("There is nothing to learn from. Correct or approve some objects first.")

    from napari_cmdnet.inference.devices import working_on
    from napari_cmdnet.training.tuning_run import TuningRun

    options = options.changed(objects=objects or kind)
    advice = "Close other programs, use fewer or smaller annotations, or choose another device."
    with explain_out_of_memory(advice), working_on(options.device):
        run = TuningRun(parent, options, TrainingMonitor.from_monitor(monitor), start_time)
        run.notes += unpaired_files(data)
        left_out = len(all_items) - len(items)
        if left_out:
            run.notes.append(f"Regions with other kinds of object were left out: {left_out}.")
        return run.tune(items, destination)


def unpaired_files(data: "TrainingData") -> list[str]:
    """Return sentences that name the files of labelled folders which have no partner."""
    if isinstance(data, list):
        return [sentence for part in data for sentence in unpaired_files(part)]
    if not isinstance(data, str | os.PathLike):
        return []
    folder = Path(data).expanduser()
    return [] if is_project(folder) else unpaired_warnings(training_pairs(folder))


def _choose_destination(
    out: str | os.PathLike[str] | None, data: "TrainingData", parent: Model, overwrite: bool
) -> Destination:
    """Return `out` if it names a file, else a free name in it or in the folder of models."""
    project = None
    if isinstance(data, str | os.PathLike) and is_project(Path(data).expanduser()):
        project = Path(data)
    default_folder = models_folder(project)
    path = Path(default_folder if out is None else out).expanduser()
    with reporting_write_errors(path):
        if out is not None and not path.is_dir():
            return Destination.from_file(path, overwrite, parent)
    first_ancestor = parent.card.name.partition("-tuned-")[0][:80]
    return Destination.from_folder(path, f"{first_ancestor}-tuned")
