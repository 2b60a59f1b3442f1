"""The stages of one fine-tuning run, each within its share of the time."""

import copy
import math
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from napari_cmdnet.core.errors import InputError, PixelSizeNeeded
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.inference.devices import choose_device
from napari_cmdnet.models.card import Card, Score, without_image_names
from napari_cmdnet.models.model import Model, save_model
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training import holdout, new_class
from napari_cmdnet.training.datasets import MAX_ITEM_PIXELS, UNNAMED_OBJECTS, TrainingItem
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.holdout import Agreement, Split, Trial
from napari_cmdnet.training.loop import Budget
from napari_cmdnet.training.outcome import Comparison, FineTuneResult
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import NEW_KIND, SAME_KIND, FineTuneOptions
from napari_cmdnet.training.rehearsal import needs_rehearsal, rehearsal_samples, to_anchored_sample
from napari_cmdnet.training.samples import (
    Annotation,
    Sample,
    count_objects,
    job_for,
    split_into_parts,
    to_sample,
)
from napari_cmdnet.training.trainer import FineTuneTrainer

# Each stage before training may take its share of the budget, or these seconds if they are more.
_STAGE_SHARE = 0.07
_SAMPLING_SHARE = 0.25
_STAGE_SECONDS = 3.0

_MIN_TRAINING_SHARE = 0.3
_MAX_SCORING_SHARE = 0.2
_SAVING_SECONDS = 1.6  # with room for a command to start and to exit
_MAX_GRID_PIXELS = 1 << 26

_Element = TypeVar("_Element")


@dataclass(frozen=True)
class _UnsavedModel(Model):
    """A model that has no file yet, so that it can be scored before its card is written."""

    trained: Network = field(compare=False, repr=False)

    def network(self) -> Network:
        """Return a copy of the trained network."""
        return copy.deepcopy(self.trained)


class _Baseline(NamedTuple):
    """How the parent did on the held-out annotations."""

    held_out: list[Annotation]
    """Those that there was time to score."""
    trials: list[Trial] | None
    """None if the parent cannot run on them."""
    seconds: float
    """The time to set aside for scoring the new model on them."""


class TuningRun:
    """One call of `fine_tune`, after its arguments are checked.

    In its methods, `planned` is the parent's weights with the card that the new model will have,
    which may give another grid.
    """

    def __init__(
        self, parent: Model, options: FineTuneOptions, monitor: TrainingMonitor, start_time: float
    ) -> None:
        """Prepare a run whose budget began at `start_time`, by `time.monotonic`."""
        self._parent = parent
        self._options = options
        self._monitor = monitor
        self._start_time = start_time
        self._device = choose_device(options.device)
        self._cancel_only = Monitor(cancel=monitor.cancel)
        self._trained_on: list[Annotation] = []
        self.notes: list[str] = []

    def tune(self, items: list[TrainingItem], destination: Destination) -> FineTuneResult:
        """Read the items, score the parent, train, score the new model, and save it."""
        annotations = self._read(items)
        network = self._parent.network()
        card, is_new_kind = self._plan_card(annotations, network)
        planned = replace(self._parent, card=card)
        parts = [part for whole in annotations for part in split_into_parts(whole, planned)]
        del annotations  # the parts have their own pixels
        split = holdout.split(parts) if self._options.hold_out else Split(parts, [])
        baseline = self._score_parent(split.held_out, planned)

        trainer = self._make_trainer(network, planned, split, is_new_kind)
        fitted = trainer.run(
            held_out=(to_sample(annotation, planned) for annotation in baseline.held_out),
            budget=self._training_budget(reserve=baseline.seconds + _SAVING_SECONDS),
            clear_lead=holdout.dice_noise(baseline.held_out),
            monitor=self._monitor.for_loop(start=0.02, share=0.95),
        )
        del trainer  # its samples take much of the device's memory

        comparison = None
        if baseline.held_out:
            unique_stamp = (id(self), time.monotonic_ns())
            unsaved = _UnsavedModel(Path(), unique_stamp, card, fitted.network)
            comparison = self._compare(unsaved, baseline, split.is_by_image, is_new_kind)
        self._note_caveats(comparison, fitted.is_earlier_state)
        self._monitor.check()
        with destination.claim(self.notes.append) as path:
            model = save_model(fitted.network, self._final_card(card, path, comparison), path)
        self._monitor.progress(1.0)
        return FineTuneResult(
            model=model,
            steps=fitted.steps,
            seconds=time.monotonic() - self._start_time,
            notes=tuple(self.notes),
            parent=self._parent,
            comparison=comparison,
        )

    def _read(self, items: list[TrainingItem]) -> list[Annotation]:
        """Load as many items as time and memory allow. Refuse them if no object is outlined."""
        annotations = []
        read_count = 0
        pixels = 0
        for item in self._while_time_allows(_interleave_images(items)):
            annotation = item.load()
            read_count += 1
            if annotation.known_pixels:
                annotations.append(annotation)
                pixels += annotation.known.size
                if pixels > MAX_ITEM_PIXELS:
                    break
        if read_count < len(items):
            self.notes.append(
                f"Time and memory allowed {read_count} of the {len(items)} items to be read."
            )
        if any(annotation.count for annotation in annotations):
            return annotations
        is_from_project = any(item.objects for item in items)
        if annotations and is_from_project:
            raise InputError(
                "No object is outlined yet: so far you have only deleted objects or approved "
                "background. From that alone the model would learn to find nothing. Approve or "
                "correct some real ones too, or approve a region that holds some."
            )
        raise InputError("The annotations are empty: no object is outlined in them.")

    def _plan_card(self, annotations: list[Annotation], network: Network) -> tuple[Card, bool]:
        """Return the card that the new model will work by, and whether its objects are new."""
        card = self._parent.card
        named_objects = self._options.objects
        if named_objects:
            is_new_kind = named_objects.casefold() != card.objects.casefold()
        else:
            is_new_kind = new_class.is_new_kind(
                annotations, self._parent, self._options.device, self._cancel_only
            )
        if not is_new_kind:
            return card, False
        card = new_class.card_for_new_kind(annotations, card, network)
        unit = "µm²" if card.pixel_size else "model pixels"
        self.notes.append(
            f"These are new to the model '{card.name}', so the new model is for their kind "
            f"alone. From the annotations: {card.facts()['Input'].lower()}, smallest area "
            f"{card.labelling.min_area:g} {unit}."
        )
        return card.changed(objects=named_objects or UNNAMED_OBJECTS), True

    def _score_parent(self, held_out: list[Annotation], planned: Model) -> _Baseline:
        """Score the parent on as much as time allows, beginning with the most objects."""
        held_out = sorted(held_out, key=lambda annotation: -annotation.count)
        start = time.monotonic()
        try:
            trials = self._run_trials(self._while_time_allows(held_out), self._parent)
            parent_trials = trials
        except PixelSizeNeeded:  # a new kind, so the parent at the new scale only tells the time
            trials = self._run_trials(self._while_time_allows(held_out), planned)
            parent_trials = None
        seconds = time.monotonic() - start
        held_out = held_out[: len(trials)]
        if parent_trials:  # a finer grid will take longer
            old_rows = job_for(held_out[0], self._parent).grid.shape[0]
            new_rows = job_for(held_out[0], planned).grid.shape[0]
            seconds *= max(new_rows / old_rows, 1) ** 2
        seconds = min(seconds, _MAX_SCORING_SHARE * self._options.budget_seconds)
        return _Baseline(held_out, parent_trials, seconds)

    def _make_trainer(
        self, network: Network, planned: Model, split: Split, is_new_kind: bool
    ) -> FineTuneTrainer:
        preset = NEW_KIND if is_new_kind else SAME_KIND
        seed = self._options.seed
        samples = self._training_samples(split.training, planned, is_new_kind)
        if is_new_kind or not needs_rehearsal(split.training):
            return FineTuneTrainer(network, planned.card, preset, samples, self._device, seed)
        anchored = list(samples)
        trainer = FineTuneTrainer(network, planned.card, preset, anchored, self._device, seed)
        images = {annotation.image for annotation in (*split.training, *split.held_out)}
        trainer.rehearse(
            rehearsal_samples(anchored, images, planned, self._options.device, self._cancel_only)
        )
        return trainer

    def _training_samples(
        self, annotations: list[Annotation], planned: Model, is_new_kind: bool
    ) -> Iterator[Sample]:
        """Yield as many samples as time and memory allow, and record what they came from."""
        device = self._options.device
        pixels = 0
        for annotation in self._while_time_allows(annotations, _SAMPLING_SHARE):
            self._trained_on.append(annotation)
            if is_new_kind:
                sample = to_sample(annotation, planned)
            else:
                sample = to_anchored_sample(annotation, planned, device, self._cancel_only)
            yield sample
            pixels += sample.known.size
            if pixels > _MAX_GRID_PIXELS:
                break
        used = len(self._trained_on)
        if used < len(annotations):
            self.notes.append(f"Time and memory allowed {used} of the {len(annotations)} regions.")

    def _training_budget(self, reserve: float) -> Budget:
        """Return what is left of the budget, less `reserve` seconds for the later stages."""
        whole = self._options.budget_seconds
        left = whole - (time.monotonic() - self._start_time) - reserve
        return Budget(
            seconds=max(left, _MIN_TRAINING_SHARE * whole), steps=self._options.steps or math.inf
        )

    def _compare(
        self, model: Model, baseline: _Baseline, is_by_image: bool, is_new_kind: bool
    ) -> Comparison:
        """Score the new model on what the parent was scored on."""
        held_out = baseline.held_out
        before = baseline.trials
        after = self._run_trials(held_out, model)
        overturned = 0.0  # a model of a new kind is meant to differ everywhere
        if before and not is_new_kind:
            overturned = holdout.overturned_share(held_out, before, after)
        return Comparison(
            before=Agreement.from_trials(before) if before else None,
            after=Agreement.from_trials(after),
            objects=count_objects(held_out),
            images=_count_images(held_out) if is_by_image else 0,
            overturned=overturned,
        )

    def _note_caveats(self, comparison: Comparison | None, is_earlier_state: bool) -> None:
        if comparison is None:
            if self._options.hold_out:
                reason = "There is too little to hold out"
            else:
                reason = "Nothing was held out"
            self.notes.insert(0, f"{reason}, so it is not known whether the new model is better.")
        if is_earlier_state:
            self.notes.append(
                "An earlier state did best and was kept. The held-out data chose it, so its scores "
                "may flatter it."
            )

    def _final_card(self, card: Card, path: Path, comparison: Comparison | None) -> Card:
        """Add the new model's name, parent, training data and scores to its card."""
        parent = self._parent.card
        scores = []
        if comparison:
            scores.append(
                Score(
                    test_set=f"{format_count(comparison.objects, card.objects)} held out",
                    dice=round(comparison.after.object_dice, 3),
                    pixel_dice=round(comparison.after.pixel_dice, 3),
                )
            )
        objects = format_count(count_objects(self._trained_on), card.objects)
        images = format_count(_count_images(self._trained_on), "images")
        earlier_data = without_image_names(parent.training_data)
        return card.changed(
            name=path.stem[:200] or path.name,
            summary=f"{card.objects.capitalize()}, fine-tuned from {parent.name}",
            parent=parent.name,
            parent_sha256=self._parent.sha256,
            training_data=f"{objects} in {images}. Before that: {earlier_data}",
            scores=tuple(scores),
        )

    def _run_trials(self, annotations: Iterable[Annotation], model: Model) -> list[Trial]:
        return [
            holdout.run_trial(annotation, model, self._options.device, self._cancel_only)
            for annotation in annotations
        ]

    def _while_time_allows(
        self, elements: Iterable[_Element], share: float = _STAGE_SHARE
    ) -> Iterator[_Element]:
        """Yield elements until the work on them has taken this share of the budget.

        The work on the first may compile kernels, and is not timed.
        """
        allowed = max(share * self._options.budget_seconds, _STAGE_SECONDS)
        start = None
        for element in elements:
            self._monitor.check()
            if start is not None and time.monotonic() - start > allowed:
                return
            yield element
            if start is None:
                start = time.monotonic()


def _count_images(annotations: list[Annotation]) -> int:
    return len({annotation.image for annotation in annotations})


def _interleave_images(items: list[TrainingItem]) -> list[TrainingItem]:
    """Take from each image in turn, in a scrambled order, so that any first few stand for all."""
    by_image = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(os.fsencode(item.name))):
        by_image[item.image].append(item)
    return [item for turn in zip_longest(*by_image.values()) for item in turn if item]
