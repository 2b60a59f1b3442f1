"""The stages of training a lumen model: read, resume, train and save."""

import hashlib
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.models.lumen_model import LumenCard, load_lumen_model, save_lumen_model
from napari_cmdnet.training import lumen_crops
from napari_cmdnet.training.datasets import TrainingItem
from napari_cmdnet.training.lumen_crops import StoredGland
from napari_cmdnet.training.lumen_recipe import LumenData, LumenRecipe, read_outlined_glands
from napari_cmdnet.training.lumen_trainer import LumenTrainer
from napari_cmdnet.training.pretrained import copy_weights
from napari_cmdnet.training.recipe_run import RecipeRun
from napari_cmdnet.training.sources import DataSource, RunSetup


class LumenRun(RecipeRun[LumenRecipe]):
    """A run that makes a lumen model."""

    def __init__(self, recipe: LumenRecipe, setup: RunSetup) -> None:
        super().__init__(recipe, setup)
        self._of_glands = hashlib.sha256()

    def train(self) -> tuple[Path, int, float | None]:
        """Go through all stages. Return the saved file, the steps, and any held-out Dice score."""
        recipe = self._recipe
        schedule = recipe.training
        with self._seeded():
            network = recipe.architecture.build()
        if parent := schedule.parent:
            copy_weights(load_lumen_model(Path(parent)), network, parent)
        trainer = LumenTrainer(network, schedule, self._device)
        tables = zip(recipe.data, self._sources, strict=True)
        counts = [self._read(table, source, trainer) for table, source in tables]

        settings = recipe.model_dump_json(include={"architecture", "training"})
        settings += self._of_glands.hexdigest() + repr([table.batch for table in recipe.data])
        checkpoint = self._digest.path_for(self._destination.path, settings)
        fitted = self._fit(trainer.run, checkpoint)

        text = f"{' and '.join(counts)}; {fitted.steps} steps, seed {schedule.seed}"
        if parent:
            text += f", from {Path(parent).name}"
        card = LumenCard(architecture=recipe.architecture, training_data=text, terms=recipe.terms)
        with self._saving(checkpoint) as path:
            save_lumen_model(fitted.network, card, path)
        dice = trainer.validate(fitted.network) if trainer.has_held_out else None
        self._monitor.progress(1.0)
        return path, fitted.steps, dice

    def _read(self, table: LumenData, source: DataSource, trainer: LumenTrainer) -> str:
        """Give a table's glands to the trainer, and describe them for the card."""
        glands = self._store(table, source.training)
        if not glands:
            raise InputError(f"{source.name} has no gland with known lumens to learn from.")
        trainer.add(glands, self._store(table, source.validation), table.batch)
        description = f"{len(glands)} glands of {source.name}"
        self._tell(description)
        return description

    def _store(self, table: LumenData, items: list[TrainingItem]) -> list[StoredGland]:
        outlined = read_outlined_glands(Path(table.lumens)) if table.lumens else None
        glands: list[StoredGland] = []
        for item in items:
            self._monitor.check()
            stem = Path(item.image).stem
            own = None if outlined is None else [one for one in outlined if one.image == stem]
            if own is None or own:
                glands += lumen_crops.store_glands(item.load(), own)
        for gland in glands:
            self._of_glands.update(gland.tobytes())
        return glands
