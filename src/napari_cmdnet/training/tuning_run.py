"""The stages of one fine-tuning run, each within its share of the time."""

import copy
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from napari_cmdnet.core.errors import InputError, PixelSizeNeeded
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import counted
from napari_cmdnet.inference.devices import choose_device
from napari_cmdnet.models.card import Card, Score, without_image_names
from napari_cmdnet.models.model import Model, save_model
from napari_cmdnet.networks.base import Network
from napari_cmdnet.training import holdout, new_class, rehearsal
from napari_cmdnet.training.adapting import NEW_KIND, SAME_KIND, Adapter
from napari_cmdnet.training.datasets import MAX_ITEM_PIXELS, UNNAMED_OBJECTS, Item
from napari_cmdnet.training.destination import Destination
from napari_cmdnet.training.holdout import Agreement, Split, Trial
from napari_cmdnet.training.loop import Budget
from napari_cmdnet.training.outcome import Comparison, Tuned
from napari_cmdnet.training.progress import Progress, TrainingMonitor
from napari_cmdnet.training.samples import (
    Annotation,
    Sample,
    anchored_sample_of,
    job_for,
    pieces_for,
    sample_of,
)

if TYPE_CHECKING:
    from napari_cmdnet.training.fine_tune import Wishes

# Each stage before training may take its share of the budget, or these seconds.
_STAGE_SHARE, _SAMPLING_SHARE, _STAGE_SECONDS = 0.07, 0.25, 3.0
_LEAST_TRAINING_SHARE = 0.3
_SAVING_SECONDS = 1.6  # with room for a command to start and to exit
_MOST_GRID_PIXELS = 1 << 26


@dataclass(frozen=True)
class _Unsaved(Model):
    trained: Network = field(compare=False, repr=False)

    def network(self) -> Network:
        return copy.deepcopy(self.trained)


class TuningRun:
    def __init__(
        self, parent: Model, wishes: "Wishes", monitor: TrainingMonitor, began: float
    ) -> None:
        self._parent, self._wishes, self._monitor, self._began = parent, wishes, monitor, began
        self._device = choose_device(wishes.device)
        self._quiet = Monitor(cancel=monitor.cancel)
        self.notes: list[str] = []
        self._used: list[Annotation] = []

    def tune(self, items: list[Item], target: Destination) -> Tuned:
        annotations, network = self._read(items), self._parent.network()
        card, is_new_kind = self._card_for(annotations, network)
        planned = replace(self._parent, card=card)
        pieces = [piece for annotation in annotations for piece in pieces_for(annotation, planned)]
        del annotations
        split = holdout.split(pieces) if self._wishes.hold_out else Split(pieces, [])
        held_out, before, scoring_seconds = self._score_parent(split.held_out, planned)
        adapter = self._adapter(network, planned, split, is_new_kind)
        fitted = adapter.run(
            (sample_of(annotation, planned) for annotation in held_out),
            self._training_budget(scoring_seconds + _SAVING_SECONDS),
            holdout.noise_of(held_out),
            replace(self._monitor, report=self._report),
        )
        del adapter
        comparison = None
        if held_out:
            unsaved = _Unsaved(Path(), (id(self), time.monotonic_ns()), card, fitted.network)
            after = [self._trial(annotation, unsaved) for annotation in held_out]
            overturned = 0.0  # a model of a new kind is meant to differ everywhere
            if before and not is_new_kind:
                overturned = holdout.overturned(held_out, before, after)
            comparison = Comparison(
                before=_agreement(before) if before else None,
                after=_agreement(after),
                objects=sum(annotation.count for annotation in held_out),
                images=len({annotation.image for annotation in held_out}) * split.is_by_image,
                overturned=overturned,
            )
        self._explain(comparison, fitted.is_earlier_state)
        self._monitor.check()
        with target.claimed(self.notes.append) as path:
            model = save_model(fitted.network, self._described(card, path, comparison), path)
        self._monitor.progress(1.0)
        seconds = time.monotonic() - self._began
        return Tuned(model, self._parent, comparison, fitted.steps, seconds, tuple(self.notes))

    def _adapter(
        self, network: Network, planned: Model, split: Split, is_new_kind: bool
    ) -> Adapter:
        recipe, seed = NEW_KIND if is_new_kind else SAME_KIND, self._wishes.seed
        samples = self._samples(split.training, planned, is_new_kind)
        if is_new_kind or not rehearsal.needs_rehearsal(split.training):
            return Adapter(network, planned.card, recipe, samples, self._device, seed)
        anchored = list(samples)
        adapter = Adapter(network, planned.card, recipe, anchored, self._device, seed)
        images = {annotation.image for annotation in (*split.training, *split.held_out)}
        adapter.rehearse(
            rehearsal.rehearsal_samples(anchored, images, planned, self._wishes.device, self._quiet)
        )
        return adapter

    def _in_time(self, annotations: Iterable[object], share: float = _STAGE_SHARE) -> Iterator[int]:
        """Indices, while one stage has time. The first may compile kernels, and is not timed."""
        allowed, start = max(share * self._wishes.budget, _STAGE_SECONDS), 0.0
        for index, _ in enumerate(annotations):
            self._monitor.check()
            if index and time.monotonic() - start > allowed:
                return
            yield index
            start = start or time.monotonic()

    def _read(self, items: list[Item]) -> list[Annotation]:
        items, annotations, pixels, count = _mixed(items), [], 0, 0
        for index in self._in_time(items):
            count, annotation = count + 1, items[index].load()
            if annotation.known_pixels:
                annotations.append(annotation)
                if (pixels := pixels + annotation.known.size) > MAX_ITEM_PIXELS:
                    break
        if count < len(items):
            self.notes.append(
                f"Time and memory allowed {count} of the {len(items)} items to be read."
            )
        if any(annotation.count for annotation in annotations):
            return annotations
        if annotations and any(item.objects for item in items):  # of a project
            raise InputError(
                "No object is outlined yet: so far you have only deleted objects or approved "
                "background. From that alone the model would learn to find nothing. Approve or "
                "correct some real ones too, or approve a region that holds some."
            )
        raise InputError("The annotations are empty: no object is outlined in them.")

    def _card_for(self, annotations: list[Annotation], network: Network) -> tuple[Card, bool]:
        card, named = self._parent.card, self._wishes.objects
        if named:
            is_new = named.casefold() != card.objects.casefold()
        else:
            is_new = new_class.is_new_kind(
                annotations, self._parent, self._wishes.device, self._quiet
            )
        if not is_new:
            return card, False
        card = new_class.card_for_new_kind(annotations, card, network)
        self.notes.append(
            f"These are new to the model '{card.name}', so the new model is for their kind "
            f"alone. From the annotations: {card.facts()['Input'].lower()}, smallest area "
            f"{card.labelling.min_area:g} {'µm²' if card.pixel_size else 'model pixels'}."
        )
        return card.changed(objects=named or UNNAMED_OBJECTS), True

    def _trial(self, annotation: Annotation, model: Model) -> Trial:
        return holdout.trial_on(annotation, model, self._wishes.device, self._quiet)

    def _score_parent(
        self, held_out: list[Annotation], planned: Model
    ) -> tuple[list[Annotation], list[Trial] | None, float]:
        """What there is time to score, the parent's scores, and the new model's time for it."""
        held_out = sorted(held_out, key=lambda annotation: -annotation.count)
        start = time.monotonic()
        try:
            trials = [self._trial(held_out[i], self._parent) for i in self._in_time(held_out)]
            before = trials
        except PixelSizeNeeded:  # a new kind, so the parent at the new scale only tells the time
            trials = [self._trial(held_out[i], planned) for i in self._in_time(held_out)]
            before = None
        held_out, seconds = held_out[: len(trials)], time.monotonic() - start
        if held_out and before:
            old, new = (job_for(held_out[0], model).grid.shape for model in (self._parent, planned))
            seconds *= max(new[0] / old[0], 1) ** 2
        return held_out, before, min(seconds, 0.2 * self._wishes.budget)

    def _samples(
        self, annotations: list[Annotation], planned: Model, is_new_kind: bool
    ) -> Iterator[Sample]:
        pixels = 0
        for index in self._in_time(annotations, _SAMPLING_SHARE):
            self._used.append(annotation := annotations[index])
            if is_new_kind:
                sample = sample_of(annotation, planned)
            else:
                sample = anchored_sample_of(annotation, planned, self._wishes.device, self._quiet)
            yield sample
            if (pixels := pixels + sample.known.size) > _MOST_GRID_PIXELS:
                break
        if len(self._used) < len(annotations):
            self.notes.append(
                f"Time and memory allowed {len(self._used)} of the {len(annotations)} regions."
            )

    def _training_budget(self, reserve: float) -> Budget:
        whole = self._wishes.budget
        left = whole - (time.monotonic() - self._began) - reserve
        return Budget(max(left, _LEAST_TRAINING_SHARE * whole), self._wishes.steps or Budget.steps)

    def _report(self, progress: Progress) -> None:
        self._monitor.progress(0.02 + 0.95 * progress.done)
        self._monitor.report(progress)

    def _explain(self, comparison: Comparison | None, is_earlier_state: bool) -> None:
        if comparison is None:
            reason = (
                "There is too little to hold out"
                if self._wishes.hold_out
                else "Nothing was held out"
            )
            self.notes.insert(0, f"{reason}, so it is not known whether the new model is better.")
        if is_earlier_state:
            self.notes.append(
                "An earlier state did best and was kept. The held-out data chose it, so its scores "
                "may flatter it."
            )

    def _described(self, card: Card, path: Path, comparison: Comparison | None) -> Card:
        parent, used = self._parent.card, self._used
        images = len({annotation.image for annotation in used})
        scores = []
        if comparison:
            scores.append(
                Score(
                    test_set=f"{counted(comparison.objects, card.objects)} held out",
                    dice=round(comparison.after.object_dice, 3),
                    pixel_dice=round(comparison.after.pixel_dice, 3),
                )
            )
        return card.changed(
            name=path.stem[:200] or path.name,
            summary=f"{card.objects.capitalize()}, fine-tuned from {parent.name}",
            parent=parent.name,
            parent_sha256=self._parent.sha256,
            training_data=(
                f"{counted(sum(annotation.count for annotation in used), card.objects)} in "
                f"{counted(images, 'images')}. "
                f"Before that: {without_image_names(parent.training_data)}"
            ),
            scores=tuple(scores),
        )


def _agreement(trials: list[Trial]) -> Agreement:
    return Agreement.of([trial.scores for trial in trials])


def _mixed(items: list[Item]) -> list[Item]:
    """Each image in turn, in a scrambled order, so that any first few stand for all."""
    images = defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(os.fsencode(item.name))):
        images[item.image].append(item)
    return [item for turn in zip_longest(*images.values()) for item in turn if item]
