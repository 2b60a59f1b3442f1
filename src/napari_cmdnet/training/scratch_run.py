"""The stages of training a new model: read, resume, train, save and score."""

import glob
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from napari_cmdnet.core.errors import Cancelled, InputError, PixelSizeNeeded
from napari_cmdnet.core.geometry import round_up
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import counted
from napari_cmdnet.evaluation.scores import Scores
from napari_cmdnet.inference.devices import choose_device
from napari_cmdnet.models.card import Card, FixedShape, Record, Score
from napari_cmdnet.models.model import Model, build_network, load_model, save_model
from napari_cmdnet.networks.cmdc_network import Host
from napari_cmdnet.training import checkpoints
from napari_cmdnet.training.crops import Atlas
from napari_cmdnet.training.crowding import crowd
from napari_cmdnet.training.datasets import Item, read_plane
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.holdout import scores_on
from napari_cmdnet.training.lessons import Lessons
from napari_cmdnet.training.loop import State
from napari_cmdnet.training.memory import require_memory
from napari_cmdnet.training.new_class import card_for_new_kind
from napari_cmdnet.training.pretrained import load_encoder
from napari_cmdnet.training.progress import Progress, TrainingMonitor
from napari_cmdnet.training.pseudo_labels import Teaching, pseudo_labelled_samples
from napari_cmdnet.training.recipes import Feed, TrainingRecipe
from napari_cmdnet.training.samples import Sample, sample_of
from napari_cmdnet.training.sources import Source, Unlabelled

_ITEMS_TO_SIZE_BY = 32
# Of those that inference holds at once. Training keeps every layer's, for the gradients.
_LEAST_BYTES_PER_FLOAT = 6
# Left out of a checkpoint's name at their defaults, so that older releases' checkpoints are found.
_LATER_KEYS = {"backbone", "parent", "anchor", "imitation", "frozen_stages"}
_LATER_KEYS |= {"odd_colours", "tears", "crowded", "frozen_depthwise"}


class ScratchRun:
    def __init__(
        self,
        sources: Sequence[Source],
        recipe: TrainingRecipe,
        device: str,
        monitor: TrainingMonitor,
        tell: Callable[[str], object],
    ) -> None:
        self._sources, self._recipe, self._monitor, self._tell = sources, recipe, monitor, tell
        self._device, self._began = choose_device(device), time.monotonic()
        self._digest = hashlib.sha256()
        self._areas: list[NDArray[np.int64]] = []
        """Of the training objects, in model pixels."""
        self.notes = [note for source in sources for note in source.notes]
        self._parent = _parent_of(recipe)
        with torch.random.fork_rng([]):
            torch.manual_seed(recipe.training.seed)
            self._network = self._parent.network() if self._parent else build_network(recipe.card())

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def train(self, target: Destination, restart: bool) -> tuple[Model, int]:
        """The model, and the steps that it took."""
        if source := self._recipe.training.pretrained:
            assert isinstance(self._network, Host)
            self._tell(f"Fetching {source}…")
            load_encoder(self._network, source)
        self._tell("Reading the annotations…")
        card = self._sized_card()
        feeds = [
            (source.feed, self._atlas(self._training_samples(source, card, target), card))
            for source in self._sources
        ]
        held_out = [
            (s.feed, self._atlas(self._samples(s.validation, card), card))
            for s in self._sources
            if s.validation
        ]
        card = self._with_smallest_area(card)
        path = target.path
        checkpoint = path.with_name(f"{path.stem}.{self._fingerprint()}{checkpoints.ENDING}")
        resumed = self._resumed(checkpoint, path, restart)
        fitted = Lessons(self._network, card, self._recipe, feeds, self._device).run(
            held_out, replace(self._monitor, report=self._report), self._keeper(checkpoint), resumed
        )
        del feeds, held_out
        fitted.network.round_to_half()
        card = card.changed(training_data=self._training_data(fitted.steps))
        if self._parent:
            card = card.changed(parent=self._parent.card.name, parent_sha256=self._parent.sha256)
        with target.claimed(self.notes.append) as path:  # before anything else can go wrong
            model = save_model(fitted.network, card, path)
        checkpoint.unlink(missing_ok=True)
        if fitted.is_earlier_state:
            self.notes.append("An earlier state did best on the held-out data, and was kept.")
        if scores := self._scores(model):
            model = save_model(fitted.network, card.changed(scores=scores), path)
        self._monitor.progress(1.0)
        return model, fitted.steps

    def _sized_card(self) -> Card:
        recipe, card = self._recipe, self._recipe.card()
        if recipe.sizing and recipe.normalisation:
            return card
        items = [item for source in self._sources for item in source.training]
        annotations = []
        for item in items[:: -(-len(items) // _ITEMS_TO_SIZE_BY)]:
            self._monitor.check()
            annotations.append(item.load())
        fitting = card_for_new_kind(annotations, card, self._network)
        card = card.changed(
            sizing=recipe.sizing or fitting.sizing,
            normalisation=recipe.normalisation or fitting.normalisation,
        )
        if not recipe.sizing:
            self.notes.append(f"From the size of the objects: {card.facts()['Input'].lower()}.")
        return card

    def _atlas(self, samples: Iterable[Sample], card: Card) -> Atlas:
        schedule, network = self._recipe.training, self._network
        whole = card.sizing.side if isinstance(card.sizing, FixedShape) else 0
        side = schedule.crop or (max(round_up(whole, 32), 64) if whole else network.training_crop)
        if self._device.type == "cpu":
            crops = sum(source.feed.batch for source in self._sources)
            require_memory(crops * side**2 * network.floats_per_pixel * _LEAST_BYTES_PER_FLOAT)
        radius = schedule.contour_radius or network.contour_radius
        return Atlas(samples, side, radius, self._device, side <= whole)

    def _training_samples(
        self, source: Source, card: Card, target: Destination
    ) -> Iterator[Sample]:
        if source.unlabelled:
            samples = self._taught_samples(source.name, source.unlabelled, card, target)
        else:
            samples = self._samples(source.training, card)
        for sample in samples:
            counts = np.bincount(sample.labels[sample.known])[1:]
            self._areas.append(counts[counts > 0])
            yield sample
            if source.feed.crowded and (crowded := crowd(sample)) is not None:
                yield crowded

    def _taught_samples(
        self, name: str, unlabelled: Unlabelled, card: Card, target: Destination
    ) -> Iterator[Sample]:
        teacher, student = unlabelled.teacher, Model(Path(), (0, 0), card)
        results = target.path.with_name(f"teacher-{teacher.sha256[:12]}") / name
        teaching = Teaching(
            teacher, results, str(self._device), Monitor(cancel=self._monitor.cancel)
        )
        for slide, corrections in unlabelled.slides.items():
            self._tell(f"Labelling {slide.name} with {teacher.card.name}…")
            source = read_plane(slide, slide.name, unlabelled.reading)
            for sample in pseudo_labelled_samples(source, corrections, student, teaching):
                self._note_in_digest(source.identity, sample)
                yield sample
        self.notes.append(f"The teacher's results are in {results}, to look at or to delete.")

    def _samples(self, items: list[Item], card: Card) -> Iterator[Sample]:
        planned = Model(Path(), (0, 0), card)
        for item in items:
            self._monitor.check()
            annotation = item.load()
            try:
                sample = sample_of(annotation, planned)
            except PixelSizeNeeded:
                raise PixelSizeNeeded(
                    f"{item.name} does not state its pixel size. Give it in µm, as pixel_size "
                    "under [[data]] in the recipe."
                ) from None
            self._note_in_digest(annotation.image, sample)
            yield sample

    def _note_in_digest(self, image_identity: str, sample: Sample) -> None:
        self._digest.update(image_identity.encode())
        self._digest.update(np.where(sample.known, sample.labels, -1).tobytes())

    def _with_smallest_area(self, card: Card) -> Card:
        if not len(areas := np.concatenate(self._areas)):
            raise InputError("The annotations are empty: no object is outlined in them.")
        if self._recipe.labelling:
            return card
        area = round(float(np.quantile(areas, 0.05)) / 2 * (card.pixel_size or 1) ** 2, 1)
        return card.changed(labelling=card.labelling.changed(min_area=area, min_core_area=area / 4))

    def _fingerprint(self) -> str:
        """Of all that steers the steps. Files may move, and the card's words may change."""
        recipe, digest = self._recipe, self._digest.copy()
        steering = {"architecture", "sizing", "normalisation", "training", "augmentation"}
        schedule = recipe.training.changed(
            checkpoint_seconds=0,
            cuda_graph=False,
            parent=self._parent and self._parent.sha256,
            pretrained=recipe.training.pretrained and Path(recipe.training.pretrained).name,
        )
        recipe = recipe.changed(training=schedule)
        tables = ("architecture", "training", "augmentation")
        unused = {table: _unused_later_keys(getattr(recipe, table)) for table in tables}
        digest.update(recipe.model_dump_json(include=steering, exclude=unused).encode())
        for source in self._sources:
            keys = set(Feed.model_fields) - _unused_later_keys(source.feed)
            digest.update(source.feed.model_dump_json(include=keys).encode())
        return digest.hexdigest()[:12]

    def _resumed(self, checkpoint: Path, target: Path, restart: bool) -> State | None:
        used = sum(source.training_count for source in self._sources)
        held = sum(len(source.validation) for source in self._sources)
        news = f"Training on {counted(used, 'images')} ({held} held out), on {self._device}"
        if checkpoint.exists() and not restart:
            state = checkpoints.load_checkpoint(checkpoint, self._device)
            self._tell(f"{news}, going on from step {state.steps}…")
            self.notes.append(f"It went on from a checkpoint at step {state.steps}.")
            return state
        others = target.parent.glob(f"{glob.escape(target.stem)}.*{checkpoints.ENDING}")
        if names := sorted(path.name for path in others if path != checkpoint):
            self.notes.append(f"Left alone, for other data or settings: {', '.join(names)}.")
            news += ", from the start: the checkpoint here is for other data or settings"
        self._tell(f"{news}…")
        return None

    def _keeper(self, checkpoint: Path) -> Callable[[State], None]:
        interval, saved = self._recipe.training.checkpoint_seconds, time.monotonic()

        def keep(state: State) -> None:
            nonlocal saved
            is_cancelled = self._monitor.cancel.is_set()
            if is_cancelled or state.done >= 1 or time.monotonic() - saved >= interval:
                checkpoints.save_checkpoint(state, checkpoint)
                saved = time.monotonic()
            if is_cancelled:
                raise Cancelled(
                    f"Paused at step {state.steps}. Train again with the same data and settings "
                    "to go on from there."
                )

        return keep

    def _report(self, progress: Progress) -> None:
        self._monitor.progress(0.99 * progress.done)
        self._monitor.report(progress)

    def _training_data(self, steps: int) -> str:
        schedule = self._recipe.training
        data = " and ".join(map(_described, self._sources))
        origin = f", from {Path(schedule.pretrained).name}" if schedule.pretrained else ""
        before = f". Before that: {self._parent.card.training_data}" if self._parent else ""
        return f"{data}{origin}; {steps} steps, seed {schedule.seed}{before}"

    def _scores(self, model: Model) -> tuple[Score, ...]:
        if not (sources := [source for source in self._sources if source.validation]):
            is_wished = any(source.feed.validation for source in self._sources)
            reason = "All images are of one case" if is_wished else "Nothing was held out"
            self.notes.append(f"{reason}, so it is not known how good the model is.")
            return ()
        self._tell("Scoring on what was held out…")
        try:
            return tuple(self._score(source, model) for source in sources)
        except Cancelled:
            self.notes.append("Scoring was cancelled.")
            return ()

    def _score(self, source: Source, model: Model) -> Score:
        quiet, device = Monitor(cancel=self._monitor.cancel), str(self._device)
        each = [scores_on(item.load(), model, device, quiet) for item in source.validation]
        pooled = sum(each, Scores())
        return Score(
            test_set=f"{len(each)} held out of {source.name}",
            f1=round(pooled.f1, 4),
            dice=round(pooled.dice, 4),
            pixel_dice=round(fmean(scores.pixel_dice for scores in each), 4),
        )


def _described(source: Source) -> str:
    labelled = " (model-labelled)" if source.unlabelled else ""
    return f"{counted(source.training_count, 'images')} of {source.name}{labelled}"


def _unused_later_keys(table: Record) -> set[str]:
    fields = type(table).model_fields
    return {key for key in _LATER_KEYS & set(fields) if getattr(table, key) == fields[key].default}


def _parent_of(recipe: TrainingRecipe) -> Model | None:
    if recipe.training.parent is None:
        return None
    parent = load_model(recipe.training.parent)
    if parent.card.architecture != recipe.architecture:
        settings = ", ".join(f"{key} = {value}" for key, value in parent.card.architecture)
        raise InputError(f"The recipe's architecture must be that of its parent: {settings}.")
    return parent
