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
from typing import TypeVar

import numpy as np

from napari_cmdnet.core.errors import InputError, PixelSizeNeeded
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.inference.devices import choose_device
from napari_cmdnet.inference.segment import segment_in_memory
from napari_cmdnet.inference.segmentation import Segmentation
from napari_cmdnet.models.card import Card, Score, without_image_names
from napari_cmdnet.models.model import Model, save_model
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training import holdout, judging, new_class
from napari_cmdnet.training.before_and_after import draw_before_and_after
from napari_cmdnet.training.datasets import MAX_ITEM_PIXELS, UNNAMED_OBJECTS, TrainingItem
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.holdout import Split
from napari_cmdnet.training.loop import Budget
from napari_cmdnet.training.outcome import Comparison, FineTuneResult
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.recipes import NEW_KIND, NEW_TISSUE, SAME_KIND, FineTuneOptions
from napari_cmdnet.training.rehearsal import (
    MIN_RELIABILITY,
    needs_rehearsal,
    rehearsal_samples,
    to_anchored_sample,
)
from napari_cmdnet.training.retention import familiar_pictures
from napari_cmdnet.training.samples import (
    Annotation,
    Sample,
    count_objects,
    job_for,
    split_into_parts,
    to_sample,
)
from napari_cmdnet.training.tuning_trainer import FineTuneTrainer, Tuned

# Each stage before training may take its share of the budget, or these seconds if they are more.
_STAGE_SHARE = 0.07
_SAMPLING_SHARE = 0.25
_STAGE_SECONDS = 3.0

_MIN_TRAINING_SHARE = 0.3
_MAX_SCORING_SHARE = 0.2
_SAVING_SECONDS = 2.4  # with room for the picture, and for a command to start and to exit
_PREPARING_SECONDS = 0.2  # for a new network, before it can segment
_MAX_GRID_PIXELS = 1 << 26
_MIN_USUAL_STEPS = 30
"""A run that was stopped before so many steps has not learned what fine-tuning usually does."""

_Element = TypeVar("_Element")


@dataclass(frozen=True)
class _UnsavedModel(Model):
    """A model that has no file yet, so that it can be scored before its card is written."""

    trained: Network = field(compare=False, repr=False)

    @classmethod
    def of(cls, network: Network, card: Card) -> "_UnsavedModel":
        """Wrap a network, with a stamp by which no cache takes it for another."""
        return cls(Path(), (id(network), time.monotonic_ns()), card, network)

    def network(self) -> Network:
        """Return a copy of the trained network."""
        return copy.deepcopy(self.trained)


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
        self._device = choose_device(options.device, parent.card.architecture)
        self._cancel_only = Monitor(cancel=monitor.cancel)
        self._trained_on: list[Annotation] = []
        self._parent_results: dict[int, Segmentation] = {}
        """By the id of each picture's source, which the parts of one annotation share."""
        self._predictions: dict[Annotation, judging.Labels] = {}
        """The parent's labels on the annotations that there was time for before they were split."""
        self._can_run_parent = True
        self._reliability = 0.0
        self._seconds_per_pixel = 0.0
        """What segmenting takes, for each pixel of a model's grid."""
        self.notes: list[str] = []

    def tune(self, items: list[TrainingItem], destination: Destination) -> FineTuneResult:
        """Read the items, score the parent, train, score the new model, and save it."""
        annotations = self._read(items)
        network = self._parent.network()
        card, is_new_kind = self._plan_card(annotations, network)
        planned = replace(self._parent, card=card)
        parts = [part for whole in annotations for part in split_into_parts(whole, planned)]
        del annotations  # the parts have their own pixels
        self._run_parent(parts, planned)
        split = self._split(parts)

        trainer = self._make_trainer(network, planned, split, is_new_kind)
        held_out = list(self._samples(split.held_out, planned, is_new_kind, _STAGE_SHARE))
        judged_on = split.held_out[: len(held_out)]
        tuned = trainer.run(
            held_out,
            budget=self._training_budget(self._judging_seconds(judged_on, planned)),
            monitor=self._monitor.for_loop(start=0.02, share=0.95),
        )
        del trainer, held_out  # their samples take much of the device's memory
        if tuned.judged is None:  # it was stopped before it came to them
            self._trained_on = [part for part in self._trained_on if part not in judged_on]
        self._note_caveats(split, tuned)

        comparison = picture = None
        if judged_on:
            trials = self._run_trials(judged_on, tuned, card)
            images = _count_images(judged_on) if split.is_by_image else 0
            # A model of a new kind is meant to differ from its parent everywhere.
            reliability = 0 if is_new_kind else self._reliability
            # In a new tissue, a single held-out object shows whether anything was learned.
            is_usual_run = reliability >= MIN_RELIABILITY and tuned.steps >= _MIN_USUAL_STEPS
            comparison = judging.compare(trials, images, reliability, is_usual_run)
            picture = draw_before_and_after(trials, planned)
        self._monitor.check()
        with destination.claim(self.notes.append) as path:
            model = save_model(tuned.network, self._final_card(card, path, comparison), path)
        self._monitor.progress(1.0)
        return FineTuneResult(
            model=model,
            steps=tuned.steps,
            seconds=time.monotonic() - self._start_time,
            notes=tuple(self.notes),
            parent=self._parent,
            comparison=comparison,
            picture=picture,
        )

    def _read(self, items: list[TrainingItem]) -> list[Annotation]:
        """Load as many items as time and memory allow. Refuse them if they teach nothing."""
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
        if is_from_project and holdout.count_marks(annotations) >= holdout.MIN_MARKS:
            return annotations
        if annotations and is_from_project:
            raise InputError(
                "No object is outlined yet, and you have only deleted or approved a few places "
                "without any. That is too little to learn from. Delete more false objects, or "
                "approve or correct some real ones too."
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
                annotations, self._parent, network, self._options.device, self._cancel_only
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

    def _run_parent(self, parts: list[Annotation], planned: Model) -> None:
        """Segment as many parts with the parent as time allows, to see where it is wrong."""
        try:
            for part in parts:
                _grid_pixels(part, self._parent)
        except PixelSizeNeeded:  # a new kind, so the parent at the new scale only tells the time
            self._can_run_parent = False
        rates = []
        for part in self._while_time_allows(parts if self._can_run_parent else parts[:2]):
            start = time.monotonic()
            if self._can_run_parent:
                self._predictions[part] = np.asarray(self._parent_result(part).labels)
            else:
                self._predict(part, planned)
            model = self._parent if self._can_run_parent else planned
            rates.append((time.monotonic() - start) / _grid_pixels(part, model))
        self._seconds_per_pixel = float(np.median(rates[1:] or rates))
        self._reliability = judging.reliability(self._predictions)

    @property
    def _is_new_tissue(self) -> bool:
        return self._reliability < MIN_RELIABILITY

    def _parent_result(self, annotation: Annotation) -> Segmentation:
        key = id(annotation.source)
        if key not in self._parent_results:
            job = job_for(annotation, self._parent, self._options.device)
            self._parent_results[key] = segment_in_memory(job, self._cancel_only)
        return self._parent_results[key]

    def _split(self, parts: list[Annotation]) -> Split:
        if not self._options.hold_out:
            return Split(parts, [])
        wrong = {
            part: judging.wrong_pixels(part, found) for part, found in self._predictions.items()
        }
        return holdout.split(parts, wrong, self._is_new_tissue)

    def _make_trainer(
        self, network: Network, planned: Model, split: Split, is_new_kind: bool
    ) -> FineTuneTrainer:
        preset = NEW_TISSUE if self._is_new_tissue else SAME_KIND
        if is_new_kind:
            preset = NEW_KIND
        samples = list(self._samples(split.training, planned, is_new_kind, _SAMPLING_SHARE))
        seed = self._options.seed
        trainer = FineTuneTrainer(network, planned.card, preset, samples, self._device, seed)
        if not is_new_kind:
            if needs_rehearsal(split.training):
                trainer.rehearse(rehearsal_samples(samples))
            images = {annotation.image for annotation in (*split.training, *split.held_out)}
            trainer.retain(familiar_pictures(planned, images))
        return trainer

    def _samples(
        self, annotations: list[Annotation], planned: Model, is_new_kind: bool, share: float
    ) -> Iterator[Sample]:
        """Yield as many samples as memory and this share of the time allow, and record them."""
        pixels = 0
        for annotation in self._while_time_allows(annotations, share):
            self._trained_on.append(annotation)
            if is_new_kind or annotation.verified.all():
                sample = to_sample(annotation, planned)
            else:
                result = self._parent_result(annotation)
                sample = to_anchored_sample(annotation, planned, result, self._reliability)
            yield sample
            pixels += sample.known.size
            if pixels > _MAX_GRID_PIXELS:
                break

    def _judging_seconds(self, held_out: list[Annotation], planned: Model) -> float:
        """Estimate the time that `_run_trials` will take."""
        pixels = 0
        for annotation in held_out:
            passes = 1 if annotation.verified.all() else 2
            if self._can_run_parent and id(annotation.source) not in self._parent_results:
                passes += 1
            pixels += passes * _grid_pixels(annotation, planned)
        seconds = pixels * self._seconds_per_pixel + _PREPARING_SECONDS * bool(held_out)
        return min(seconds, _MAX_SCORING_SHARE * self._options.budget_seconds)

    def _training_budget(self, judging_seconds: float) -> Budget:
        """Return what is left of the budget, less the time for judging and saving."""
        whole = self._options.budget_seconds
        left = whole - (time.monotonic() - self._start_time) - judging_seconds - _SAVING_SECONDS
        return Budget(
            seconds=max(left, _MIN_TRAINING_SHARE * whole), steps=self._options.steps or math.inf
        )

    def _run_trials(
        self, held_out: list[Annotation], tuned: Tuned, card: Card
    ) -> list[judging.Trial]:
        """Segment the held-out pictures with the parent, and with the new model at both stages."""
        final = _UnsavedModel.of(tuned.network, card)
        judged = _UnsavedModel.of(tuned.judged, card) if tuned.judged else final
        trials = []
        for annotation in held_out:
            before = None
            if self._can_run_parent:
                before = np.asarray(self._parent_result(annotation).labels)
            after = last = self._predict(annotation, judged)
            if judged is not final and not annotation.verified.all():
                last = self._predict(annotation, final)
            trials.append(judging.Trial(annotation, before, after, last))
        return trials

    def _predict(self, annotation: Annotation, model: Model) -> judging.Labels:
        return judging.predict(annotation, model, self._options.device, self._cancel_only)

    def _note_caveats(self, split: Split, tuned: Tuned) -> None:
        if self._options.hold_out and not split.held_out:
            self.notes.insert(0, "There is too little to hold out. Correct or approve some more.")
        used = len(set(split.training).intersection(self._trained_on))
        if used < len(split.training):
            self.notes.append(
                f"Time and memory allowed {used} of the {len(split.training)} regions."
            )
        if tuned.is_earlier_state:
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


def _grid_pixels(annotation: Annotation, model: Model) -> int:
    return math.prod(job_for(annotation, model).grid.shape)


def _count_images(annotations: list[Annotation]) -> int:
    return len({annotation.image for annotation in annotations})


def _interleave_images(items: list[TrainingItem]) -> list[TrainingItem]:
    """Take from each image in turn, in a scrambled order, so that any first few stand for all."""
    by_image = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(os.fsencode(item.name))):
        by_image[item.image].append(item)
    return [item for turn in zip_longest(*by_image.values()) for item in turn if item]
