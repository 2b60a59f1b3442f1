"""Train a new model by a recipe."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.files import writing
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.models.model import Model, load_model
from napari_cmdnet.training.datasets import Item
from napari_cmdnet.training.destination import Destination, file_in
from napari_cmdnet.training.memory import explaining_shortage
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipe_files import read_recipe
from napari_cmdnet.training.recipes import Feed, TrainingRecipe
from napari_cmdnet.training.sources import Source, source_of, split_by_case


@dataclass(frozen=True)
class Trained:
    """It stands for the new model's path, so `segment(image, model=trained)` works."""

    model: Model
    """Its card has the scores on what was held out."""
    steps: int
    seconds: float
    """Of this call, without those of a run that it resumed."""
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.model.path)

    def summary(self) -> str:
        card = self.model.card
        scores = [f"{score.test_set}: {card.facts()[score.test_set]}" for score in card.scores]
        return "\n".join([*scores, *self.notes])

    def as_dict(self) -> dict[str, Any]:
        return {
            "model": str(self.model.path),
            "validation": [score.model_dump() for score in self.model.card.scores],
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "notes": list(self.notes),
        }


def train(
    recipe: "str | os.PathLike[str] | TrainingRecipe",
    out: "str | os.PathLike[str] | None" = None,
    *,
    data: "str | os.PathLike[str] | None" = None,
    device: str = "auto",
    steps: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    restart: bool = False,
    overwrite: bool = False,
    monitor: Monitor | None = None,
    tell: Callable[[str], object] = lambda news: None,
) -> Trained:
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
    """
    if not isinstance(recipe, TrainingRecipe):
        recipe = read_recipe(Path(recipe).expanduser(), None if data is None else Path(data))
    changes: dict[str, Any] = {} if seed is None else {"seed": seed}
    if steps is not None or seconds is not None:
        changes |= {"steps": steps, "seconds": seconds}
    recipe = recipe.changed(training=recipe.training.changed(**changes))
    if not recipe.data:
        raise InputError('The recipe names no data. Add [[data]] with folder = "...".')
    sources = [source_of(part, recipe.objects) for part in recipe.data]
    path = Path(out or ".").expanduser()
    with writing(path):
        if path.is_dir() or not (path.suffix or path.exists()):
            path = file_in(path, recipe.name[:60])
    parent = load_model(recipe.training.parent) if recipe.training.parent else None
    target = Destination.checked(path, overwrite, parent)
    following = TrainingMonitor.around(monitor)
    return _train_on(sources, recipe, target, str(device), following, tell, restart)


def train_into(
    folder: Path,
    items: list[Item],
    recipe: TrainingRecipe,
    hold_out: bool,
    device: str,
    monitor: TrainingMonitor,
    tell: Callable[[str], object],
) -> Trained:
    """With `items` in place of the recipe's data, under the first name that is free."""
    if not items:
        raise InputError("There is nothing to learn from. Correct or approve some objects first.")
    target = Destination.numbered(folder, f"{recipe.objects[:40]}-new")
    recipe = recipe.changed(name=target.path.stem)
    source = split_by_case("your annotations", items, Feed() if hold_out else Feed(validation=0))
    return _train_on([source], recipe, target, device, monitor, tell, False)


def _train_on(
    sources: Sequence[Source],
    recipe: TrainingRecipe,
    target: Destination,
    device: str,
    monitor: TrainingMonitor,
    tell: Callable[[str], object],
    restart: bool,
) -> Trained:
    from napari_cmdnet.training.scratch_run import ScratchRun

    with explaining_shortage("Use a smaller batch, crop or network, or another device."):
        run = ScratchRun(sources, recipe, device, monitor, tell)
        return Trained(*run.train(target, restart), run.seconds, tuple(run.notes))
