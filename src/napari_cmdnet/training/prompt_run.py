"""The stages of training a prompt model: read, resume, train and save."""

from collections.abc import Iterator
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.models.model import Model, bundled_names, load_model
from napari_cmdnet.models.prompt_model import PromptCard, load_prompt_model, save_prompt_model
from napari_cmdnet.networks.prompt_net import PromptNet
from napari_cmdnet.training.crowding import crowd
from napari_cmdnet.training.object_crops import ObjectSampler, halve
from napari_cmdnet.training.pretrained import copy_weights, load_stages
from napari_cmdnet.training.prompt_recipe import PromptRecipe
from napari_cmdnet.training.prompt_trainer import PromptTrainer
from napari_cmdnet.training.recipe_run import RecipeRun
from napari_cmdnet.training.recipes import TrainingRecipe
from napari_cmdnet.training.samples import Sample
from napari_cmdnet.training.sources import DataSource

_AS_THEY_ARE = Model(Path(), (0, 0), TrainingRecipe(name="prompts").card())
"""Stands for a model that takes images pixel for pixel, in ImageNet's normalisation."""


class PromptRun(RecipeRun[PromptRecipe]):
    """A run that makes a prompt model."""

    def train(self) -> tuple[Path, int, float | None]:
        """Go through all stages. Return the saved file, the steps, and any held-out Dice score."""
        schedule = self._recipe.training
        with self._seeded():
            network = self._recipe.architecture.build()
        if schedule.parent:
            copy_weights(load_prompt_model(Path(schedule.parent)), network, schedule.parent)
        elif schedule.pretrained in bundled_names():
            _copy_encoder(load_model(schedule.pretrained), network)
        elif schedule.pretrained:
            self._tell(f"Fetching {schedule.pretrained}…")
            load_stages(network.stages, network.backbone, schedule.pretrained)
        trainer = PromptTrainer(network, self._recipe, self._read(), self._device)

        checkpoint = self._digest.path_for(self._destination.path, self._steering_json())
        fitted = self._fit(trainer.run, checkpoint)
        with self._saving(checkpoint) as path:
            save_prompt_model(fitted.network, self._card(fitted.steps), path)
        dice = trainer.validate(fitted.network) if trainer.has_held_out else None
        self._monitor.progress(1.0)
        return path, fitted.steps, dice

    def _read(self) -> ObjectSampler:
        """Load each source's training samples onto the device, and then those held out."""
        self._tell("Reading the annotations…")
        sources = self._sources
        sets = [(self._training_samples(source), source.config.merged) for source in sources]
        for source in sources:
            held_out = self._annotated_samples(source.validation, _AS_THEY_ARE)
            sets.append((held_out, source.config.merged))
        sampler = ObjectSampler(sets, self._recipe.architecture.side, self._device)
        for source, count in zip(sources, sampler.object_counts, strict=False):
            if source.config.batch and not count:
                raise InputError(
                    f"{source.name} has no object to learn from. Give it batch = 0 if it is only "
                    "there for its texture."
                )
            self._tell(f"{source.name}: {count:,} objects")
        return sampler

    def _training_samples(self, source: DataSource) -> Iterator[Sample]:
        for sample in self._source_samples(source, _AS_THEY_ARE):
            if source.unlabelled and not sample.labels.any():
                continue  # most of a slide has no object
            yield sample
            # At half the resolution, wider gaps are closed.
            crowded = crowd(halve(sample)) if source.config.crowded else None
            if crowded is not None:
                yield crowded

    def _steering_json(self) -> str:
        """Return the settings that steer the steps, free of any file's place."""
        places = {"folder", "validation_folder", "teacher", "corrections"}
        return self._recipe.model_dump_json(
            include={"architecture", "training", "data"},
            exclude={
                "training": {"pretrained", "parent", "checkpoint_seconds"},
                "data": {"__all__": places},
            },
        )

    def _card(self, steps: int) -> PromptCard:
        recipe = self._recipe
        text = " and ".join(source.describe() for source in self._sources)
        if recipe.training.synthetic:
            text += " and synthetic objects"
        if start := recipe.training.pretrained or recipe.training.parent:
            text += f", from {Path(start).name}"
        text += f"; {steps} steps, seed {recipe.training.seed}"
        return PromptCard(architecture=recipe.architecture, training_data=text, terms=recipe.terms)


def _copy_encoder(model: Model, network: PromptNet) -> None:
    """Fill the network's stages with the first blocks of those of a segmentation model."""
    theirs = model.network().state_dict()
    for name, tensor in network.stages.state_dict().items():
        source = theirs.get(f"encoder.stages.{name}")
        if source is None or source.shape != tensor.shape:
            raise InputError(f"The encoder of {model.card.name} does not fit this one, at {name}.")
        tensor.copy_(source)
