"""The stages of training a new model: read, resume, train, save and score."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import Cancelled, InputError
from napari_cmdnet.core.geometry import round_up
from napari_cmdnet.evaluation.scores import Scores
from napari_cmdnet.models.card import Card, FixedShape, Score
from napari_cmdnet.models.model import Model, build_network, load_model, save_model
from napari_cmdnet.networks.cmdc_network import CMDCNetwork
from napari_cmdnet.training.crops import CropSampler
from napari_cmdnet.training.crowding import crowd
from napari_cmdnet.training.judging import predict, score_labels
from napari_cmdnet.training.loop import FitResult
from napari_cmdnet.training.memory import require_memory
from napari_cmdnet.training.new_class import card_for_new_kind, min_area_for
from napari_cmdnet.training.pretrained import load_encoder
from napari_cmdnet.training.recipe_run import RecipeRun
from napari_cmdnet.training.recipe_trainer import Datasets, RecipeTrainer
from napari_cmdnet.training.recipes import TrainingRecipe
from napari_cmdnet.training.samples import Sample
from napari_cmdnet.training.sources import DataSource, RunSetup

_ITEMS_TO_SIZE_BY = 32
_MIN_BYTES_PER_FLOAT = 6
"""Training takes at least this many bytes for each activation that inference holds at once, since
it keeps every layer's for the gradients."""


class ScratchRun(RecipeRun[TrainingRecipe]):
    """A run that makes a segmentation model."""

    def __init__(self, recipe: TrainingRecipe, setup: RunSetup) -> None:
        super().__init__(recipe, setup)
        self._object_areas: list[NDArray[np.int64]] = []
        """For each training sample, in model pixels."""
        self._parent = _load_parent(recipe)
        with self._seeded():
            self._network = self._parent.network() if self._parent else build_network(recipe.card())

    def train(self) -> tuple[Model, int]:
        """Go through all stages. Return the saved model, and the steps that it took."""
        self._load_pretrained_encoder()
        self._tell("Reading the annotations…")
        card = self._card_with_sizing()
        training, held_out = self._read_datasets(card)
        card = self._card_with_min_area(card)

        configs = [source.config for source in self._sources]
        checkpoint = self._digest.checkpoint_path(
            self._destination.path, self._recipe, self._parent, configs
        )
        trainer = RecipeTrainer(self._network, card, self._recipe, training, self._device)
        fitted = self._fit(partial(trainer.run, held_out), checkpoint)
        del trainer, training, held_out  # the samples take much of the device's memory

        model = self._save_and_score(fitted, card, checkpoint)
        self._monitor.progress(1.0)
        return model, fitted.steps

    def _load_pretrained_encoder(self) -> None:
        weights = self._recipe.training.pretrained
        if weights:
            assert isinstance(self._network, CMDCNetwork)
            self._tell(f"Fetching {weights}…")
            load_encoder(self._network, weights)

    def _card_with_sizing(self) -> Card:
        """Return the recipe's card, with any sizing or normalisation that it leaves to the data."""
        recipe = self._recipe
        card = recipe.card()
        if recipe.sizing and recipe.normalisation:
            return card
        items = [item for source in self._sources for item in source.training]
        stride = math.ceil(len(items) / _ITEMS_TO_SIZE_BY)
        annotations = []
        for item in items[::stride]:
            self._monitor.check()
            annotations.append(item.load())
        from_data = card_for_new_kind(annotations, card, self._network)
        card = card.changed(
            sizing=recipe.sizing or from_data.sizing,
            normalisation=recipe.normalisation or from_data.normalisation,
        )
        if not recipe.sizing:
            self.notes.append(f"From the size of the objects: {card.facts()['Input'].lower()}.")
        return card

    def _read_datasets(self, card: Card) -> tuple[Datasets, Datasets]:
        """Load the samples to train on, and those that are held out, onto the device."""
        # Resampling needs a model only for its card.
        planned = Model(Path(), (0, 0), card)
        training = []
        for source in self._sources:
            samples = self._training_samples(source, planned)
            training.append((source.config, self._make_sampler(samples, card)))
        held_out = []
        for source in self._sources:
            if source.validation:
                samples = self._annotated_samples(source.validation, planned)
                held_out.append((source.config, self._make_sampler(samples, card)))
        return training, held_out

    def _make_sampler(self, samples: Iterable[Sample], card: Card) -> CropSampler:
        """Choose the side of the crops, and refuse a batch that memory cannot hold."""
        schedule = self._recipe.training
        network = self._network
        if isinstance(card.sizing, FixedShape):
            side = schedule.crop or max(round_up(card.sizing.side, 32), 64)
            whole = side <= card.sizing.side
        else:
            side = schedule.crop or network.training_crop
            whole = False
        if self._device.type == "cpu":
            crops = sum(source.config.batch for source in self._sources)
            require_memory(crops * side**2 * network.floats_per_pixel * _MIN_BYTES_PER_FLOAT)
        radius = schedule.contour_radius or network.contour_radius
        return CropSampler(samples, side, radius, self._device, whole)

    def _training_samples(self, source: DataSource, planned: Model) -> Iterator[Sample]:
        """Yield a source's samples and any crowded copies, and record their objects' areas."""
        for sample in self._source_samples(source, planned):
            areas = np.bincount(sample.labels[sample.known])[1:]
            self._object_areas.append(areas[areas > 0])
            yield sample
            crowded = crowd(sample) if source.config.crowded else None
            if crowded is not None:
                yield crowded

    def _card_with_min_area(self, card: Card) -> Card:
        """Set the smallest area from the training objects, unless the recipe sets its own."""
        areas = np.concatenate(self._object_areas)
        if not len(areas):
            raise InputError("The annotations are empty: no object is outlined in them.")
        if self._recipe.labelling:
            return card
        min_area = min_area_for(areas, pixel_side=card.pixel_size or 1)
        labelling = card.labelling.changed(min_area=min_area, min_core_area=min_area / 4)
        return card.changed(labelling=labelling)

    def _save_and_score(self, fitted: FitResult, card: Card, checkpoint: Path) -> Model:
        """Save the model before anything else can go wrong, and then again with its scores."""
        fitted.network.round_to_half()
        card = card.changed(training_data=self._describe_training(fitted.steps))
        if self._parent:
            card = card.changed(parent=self._parent.card.name, parent_sha256=self._parent.sha256)
        with self._saving(checkpoint) as path:
            model = save_model(fitted.network, card, path)
        if fitted.is_earlier_state:
            self.notes.append("An earlier state did best on the held-out data, and was kept.")
        scores = self._score_held_out(model)
        if scores:
            model = save_model(fitted.network, card.changed(scores=scores), path)
        return model

    def _describe_training(self, steps: int) -> str:
        """Return the card's account of the training data."""
        schedule = self._recipe.training
        text = " and ".join(source.describe() for source in self._sources)
        if schedule.pretrained:
            text += f", from {Path(schedule.pretrained).name}"
        text += f"; {steps} steps, seed {schedule.seed}"
        if self._parent:
            text += f". Before that: {self._parent.card.training_data}"
        return text

    def _score_held_out(self, model: Model) -> tuple[Score, ...]:
        """Score the model on each source's held-out images, or note why that was not done."""
        sources = [source for source in self._sources if source.validation]
        if not sources:
            was_asked_for = any(source.config.validation for source in self._sources)
            reason = "All images are of one case" if was_asked_for else "Nothing was held out"
            self.notes.append(f"{reason}, so it is not known how good the model is.")
            return ()
        self._tell("Scoring on what was held out…")
        try:
            return tuple(self._score(source, model) for source in sources)
        except Cancelled:
            self.notes.append("Scoring was cancelled.")
            return ()

    def _score(self, source: DataSource, model: Model) -> Score:
        per_image = [
            score_labels(checked, predict(checked, model, str(self._device), self._cancel_only))
            for checked in (item.load() for item in source.validation)
        ]
        pooled = sum(per_image, Scores())
        return Score(
            test_set=f"{len(per_image)} held out of {source.name}",
            f1=round(pooled.f1, 4),
            dice=round(pooled.dice, 4),
            pixel_dice=round(fmean(scores.pixel_dice for scores in per_image), 4),
        )


def _load_parent(recipe: TrainingRecipe) -> Model | None:
    """Load the model that the recipe goes on from, which must have the recipe's architecture."""
    if recipe.training.parent is None:
        return None
    parent = load_model(recipe.training.parent)
    if parent.card.architecture != recipe.architecture:
        settings = ", ".join(f"{key} = {value}" for key, value in parent.card.architecture)
        raise InputError(f"The recipe's architecture must be that of its parent: {settings}.")
    return parent
