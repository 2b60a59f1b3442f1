"""Train a new model by a recipe."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.models.model import load_model
from napari_cmdnet.training.datasets import TrainingItem
from napari_cmdnet.training.destination import Destination, model_file_in
from napari_cmdnet.training.lumen_recipe import LumenRecipe
from napari_cmdnet.training.memory import explain_out_of_memory
from napari_cmdnet.training.outcome import NewModel
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.prompt_recipe import PromptRecipe
from napari_cmdnet.training.recipe_files import AnyRecipe, read_any_recipe
from napari_cmdnet.training.recipes import DatasetConfig, TrainingRecipe
from napari_cmdnet.training.sources import RunSetup, list_data_source, split_by_case

_MEMORY_ADVICE = "Use a smaller batch, crop or network, or another device."


@dataclass(frozen=True)
class TrainResult(NewModel):
    """What `train` returns: the new model, whose card has its scores on what was held out."""

    def summary(self) -> str:
        """Return the scores and the notes, one to a line."""
        card = self.model.card
        facts = card.facts()
        scores = [f"{score.test_set}: {facts[score.test_set]}" for score in card.scores]
        return "\n".join([*scores, *self.notes])

    def as_dict(self) -> dict[str, JsonValue]:
        """Return what `cmdnet train --json` prints."""
        return {
            "model": str(self.path),
            "validation": [score.model_dump() for score in self.model.card.scores],
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "notes": list(self.notes),
        }


@dataclass(frozen=True)
class AuxiliaryTrainResult:
    """What `train` returns for a prompt or lumen model, which cannot segment by itself."""

    path: Path
    """The new model's file."""
    steps: int
    held_out_dice: float | None
    """Of objects after one prompt, or of glands' lumens. None if nothing was held out."""
    seconds: float
    notes: tuple[str, ...]

    def summary(self) -> str:
        """Return the score and the notes, one to a line."""
        score = "Nothing was held out, so it is not known how good the model is."
        if self.held_out_dice is not None:
            score = f"Mean Dice of what was held out: {self.held_out_dice:.3f}"
        return "\n".join([score, *self.notes])

    def as_dict(self) -> dict[str, JsonValue]:
        """Return what `cmdnet train --json` prints."""
        return {
            "model": str(self.path),
            "held_out_dice": self.held_out_dice,
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "notes": list(self.notes),
        }


def train(
    recipe: str | os.PathLike[str] | TrainingRecipe,
    out: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    device: str = "auto",
    steps: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    restart: bool = False,
    overwrite: bool = False,
    monitor: Monitor | None = None,
    tell: Callable[[str], object] = lambda message: None,
) -> TrainResult | AuxiliaryTrainResult:
    """Train a new model, score it on what was held out, and save it.

    An interrupted run leaves a checkpoint beside `out`, and the same call goes on from it.

    Args:
        recipe: A TOML file, or what `read_recipe` returns.
        out: A new file, or a folder for one. By default, the current folder.
        data: Where a recipe file's relative folders start. By default, beside the recipe.
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        steps: In place of the recipe's budget.
        seconds: In place of the recipe's budget. Reading and scoring come on top.
        seed: In place of the recipe's.
        restart: Start again, even if there is a checkpoint.
        overwrite: Let `out` replace a file.
        monitor: For progress and cancelling; a `TrainingMonitor` also follows the curves and stops.
        tell: Given a sentence at each stage.

    Returns:
        The saved model, with the steps and seconds that it took. A recipe whose `kind` is
        "prompts" or "lumens" gives an `AuxiliaryTrainResult`.
    """
    plan: AnyRecipe
    if isinstance(recipe, TrainingRecipe):
        plan = recipe
    else:
        plan = read_any_recipe(Path(recipe).expanduser(), None if data is None else Path(data))
    plan = plan.changed(training=plan.training.changed(**_overrides(steps, seconds, seed)))
    if not plan.data:
        raise InputError('The recipe names no data. Add [[data]] with folder = "...".')
    objects = plan.objects if isinstance(plan, TrainingRecipe) else "glands"
    parent = plan.training.parent if isinstance(plan, TrainingRecipe) else None
    setup = RunSetup(
        sources=[list_data_source(table, objects) for table in plan.data],
        destination=_choose_destination(out, plan.name, overwrite, parent),
        device=str(device),
        monitor=TrainingMonitor.from_monitor(monitor),
        tell=tell,
        restart=restart,
    )
    if isinstance(plan, TrainingRecipe):
        return _train_segmentation_model(plan, setup)
    return _train_auxiliary_model(plan, setup)


def train_into(
    folder: Path,
    items: list[TrainingItem],
    recipe: TrainingRecipe,
    hold_out: bool,
    device: str,
    monitor: TrainingMonitor,
    tell: Callable[[str], object],
) -> TrainResult:
    """Train on `items` in place of the recipe's data, and save under a free name in `folder`."""
    if not items:
        raise InputError("There is nothing to learn from. Correct or approve some objects first.")
    destination = Destination.from_folder(folder, f"{recipe.objects[:40]}-new")
    recipe = recipe.changed(name=destination.path.stem)
    config = DatasetConfig() if hold_out else DatasetConfig(validation=0)
    source = split_by_case("your annotations", items, config)
    setup = RunSetup([source], destination, device, monitor, tell, restart=False)
    return _train_segmentation_model(recipe, setup)


def _overrides(
    steps: int | None, seconds: float | None, seed: int | None
) -> dict[str, float | None]:
    """Return a caller's changes to a schedule. Either limit replaces both of the recipe's."""
    changes: dict[str, float | None] = {}
    if seed is not None:
        changes["seed"] = seed
    if steps is not None or seconds is not None:
        changes["steps"] = steps
        changes["seconds"] = seconds
    return changes


def _choose_destination(
    out: str | os.PathLike[str] | None, name: str, overwrite: bool, parent: str | None
) -> Destination:
    """Return `out` if it names a file, else the file in it that has the recipe's name."""
    path = Path(out or ".").expanduser()
    with reporting_write_errors(path):
        is_folder = path.is_dir() or not (path.suffix or path.exists())
    if is_folder:
        path = model_file_in(path, name[:60])
    return Destination.from_file(path, overwrite, load_model(parent) if parent else None)


def _train_segmentation_model(recipe: TrainingRecipe, setup: RunSetup) -> TrainResult:
    # Importing torch is slow, so a faulty recipe is reported before it.
    from napari_cmdnet.inference.devices import working_on
    from napari_cmdnet.training.scratch_run import ScratchRun

    with explain_out_of_memory(_MEMORY_ADVICE), working_on(setup.device):
        run = ScratchRun(recipe, setup)
        model, steps = run.train()
    return TrainResult(model=model, steps=steps, seconds=run.seconds, notes=tuple(run.notes))


def _train_auxiliary_model(
    recipe: PromptRecipe | LumenRecipe, setup: RunSetup
) -> AuxiliaryTrainResult:
    from napari_cmdnet.inference.devices import working_on
    from napari_cmdnet.training.lumen_run import LumenRun
    from napari_cmdnet.training.prompt_run import PromptRun

    with explain_out_of_memory(_MEMORY_ADVICE), working_on(setup.device):
        run: PromptRun | LumenRun
        if isinstance(recipe, PromptRecipe):
            run = PromptRun(recipe, setup)
        else:
            run = LumenRun(recipe, setup)
        path, steps, dice = run.train()
    return AuxiliaryTrainResult(path, steps, dice, run.seconds, tuple(run.notes))
