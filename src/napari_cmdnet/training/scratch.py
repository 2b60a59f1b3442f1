"""Train a new model by a recipe."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from napari_cmdnet.errors import InputError, StorageError, TrainingError
from napari_cmdnet.files import writing
from napari_cmdnet.inference.monitor import Monitor
from napari_cmdnet.models.model import SUFFIX, Model
from napari_cmdnet.training.items import Item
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
    target = _checked_target(Path(out or "."), recipe.name, overwrite)
    if not isinstance(monitor, TrainingMonitor):
        monitor = monitor or Monitor()
        monitor = TrainingMonitor(monitor.progress, monitor.cancel)
    return _train_on(sources, recipe, target, str(device), monitor, tell, restart)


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
    names = (f"{recipe.objects[:40]}-new-{number}" for number in count(1))
    name = next(name for name in names if not (folder / _file_name(name)).exists())
    target = _checked_target(folder / _file_name(name), name, overwrite=False)
    source = split_by_case("your annotations", items, Feed() if hold_out else Feed(validation=0))
    return _train_on([source], recipe.changed(name=name), target, device, monitor, tell, False)


def _train_on(
    sources: Sequence[Source],
    recipe: TrainingRecipe,
    target: Path,
    device: str,
    monitor: TrainingMonitor,
    tell: Callable[[str], object],
    restart: bool,
) -> Trained:
    from napari_cmdnet.inference.devices import is_out_of_memory
    from napari_cmdnet.training.scratch_run import ScratchRun

    try:
        run = ScratchRun(sources, recipe, device, monitor, tell)
        return Trained(*run.train(target, restart), run.seconds, tuple(run.notes))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    raise TrainingError(
        "Out of memory while training. Use a smaller batch, crop or network, or another device."
    )


def _file_name(name: str) -> str:
    return "".join(c if c.isalnum() or c in " _-" else "_" for c in name[:60]) + SUFFIX


def _checked_target(out: Path, name: str, overwrite: bool) -> Path:
    """A file that can be written, so that no training is spent in vain."""
    out = out.expanduser().absolute()
    with writing(out):
        is_folder = out.is_dir() or not (out.suffix or out.exists())
        target = out / _file_name(name) if is_folder else out
        if target.exists() and not overwrite:
            raise InputError(
                f"{target} exists. Give another name, or replace it (overwrite=True in Python, "
                "--overwrite on the command line)."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target.parent, os.W_OK):
        raise StorageError(f"Cannot write {target}: permission denied.")
    return target
