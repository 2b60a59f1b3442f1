"""The stages that all runs of `train` share, whichever kind of model their recipe makes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import torch

from napari_cmdnet.core.errors import PixelSizeNeeded
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.core.text import format_count
from napari_cmdnet.inference.devices import choose_device
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.checkpoints import (
    RunDigest,
    checkpointer,
    find_checkpoints,
    load_checkpoint,
)
from napari_cmdnet.training.datasets import TrainingItem, read_plane
from napari_cmdnet.training.loop import FitResult, LoopState
from napari_cmdnet.training.lumen_recipe import LumenRecipe
from napari_cmdnet.training.progress import TrainingMonitor
from napari_cmdnet.training.prompt_recipe import PromptRecipe
from napari_cmdnet.training.pseudo_labels import PseudoLabeller
from napari_cmdnet.training.recipes import TrainingRecipe
from napari_cmdnet.training.samples import Sample, to_sample
from napari_cmdnet.training.sources import DataSource, RunSetup

_Recipe = TypeVar("_Recipe", TrainingRecipe, PromptRecipe, LumenRecipe)

RunLoop = Callable[[TrainingMonitor, Callable[[LoopState], None], LoopState | None], FitResult]
"""Trains with a monitor, a callback for after each step, and any state to go on from."""


class RecipeRun(Generic[_Recipe]):
    """One call of `train`, after its recipe is read and its data is listed."""

    def __init__(self, recipe: _Recipe, setup: RunSetup) -> None:
        self._recipe: _Recipe = recipe
        self._sources = setup.sources
        self._destination = setup.destination
        self._device = choose_device(setup.device, recipe.architecture)
        self._monitor = setup.monitor
        self._cancel_only = Monitor(cancel=setup.monitor.cancel)
        self._tell = setup.tell
        self._restart = setup.restart
        self._start_time = time.monotonic()
        self._digest = RunDigest()
        self.notes = [note for source in setup.sources for note in source.notes]

    @property
    def seconds(self) -> float:
        """The time since the run began."""
        return time.monotonic() - self._start_time

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Let torch draw by the recipe's seed, without changing the caller's generator."""
        with torch.random.fork_rng([]):
            torch.manual_seed(self._recipe.training.seed)
            yield

    def _source_samples(self, source: DataSource, planned: Model) -> Iterator[Sample]:
        """Yield a source's training samples on the grid of `planned`, labelled by any teacher."""
        unlabelled = source.unlabelled
        if unlabelled is None:
            yield from self._annotated_samples(source.training, planned)
            return
        teacher = unlabelled.teacher
        results = self._destination.path.with_name(f"teacher-{teacher.sha256[:12]}") / source.name
        labeller = PseudoLabeller(teacher, results, str(self._device), self._cancel_only)
        for slide, corrections in unlabelled.slides.items():
            self._tell(f"Labelling {slide.name} with {teacher.card.name}…")
            image = read_plane(slide, slide.name, unlabelled.reading)
            for sample in labeller.samples(image, corrections, student=planned):
                self._digest.add_sample(image.identity, sample)
                yield sample
        self.notes.append(f"The teacher's results are in {results}, to look at or to delete.")

    def _annotated_samples(self, items: list[TrainingItem], planned: Model) -> Iterator[Sample]:
        for item in items:
            self._monitor.check()
            annotation = item.load()
            try:
                sample = to_sample(annotation, planned)
            except PixelSizeNeeded:
                raise PixelSizeNeeded(
                    f"{item.name} does not state its pixel size. Give it in µm, as pixel_size "
                    "under [[data]] in the recipe."
                ) from None
            self._digest.add_sample(annotation.image, sample)
            yield sample

    def _fit(self, run_loop: RunLoop, checkpoint: Path) -> FitResult:
        """Train, going on from this checkpoint if it exists, and saving to it now and then."""
        interval = self._recipe.training.checkpoint_seconds
        after_step = checkpointer(checkpoint, interval, self._monitor.cancel)
        monitor = self._monitor.for_loop(start=0, share=0.99)
        return run_loop(monitor, after_step, self._resume(checkpoint))

    def _resume(self, checkpoint: Path) -> LoopState | None:
        """Load this run's checkpoint if it has one, and say where training starts."""
        trained = format_count(sum(source.training_count for source in self._sources), "images")
        held_out = sum(len(source.validation) for source in self._sources)
        message = f"Training on {trained} ({held_out} held out), on {self._device}"
        if checkpoint.exists() and not self._restart:
            state = load_checkpoint(checkpoint, self._device)
            self._tell(f"{message}, going on from step {state.steps}…")
            self.notes.append(f"It went on from a checkpoint at step {state.steps}.")
            return state
        found = find_checkpoints(self._destination.path)
        others = sorted(path.name for path in found if path != checkpoint)
        if others:
            self.notes.append(f"Left alone, for other data or settings: {', '.join(others)}.")
            message += ", from the start: the checkpoint here is for other data or settings"
        self._tell(f"{message}…")
        return None

    @contextmanager
    def _saving(self, checkpoint: Path) -> Iterator[Path]:
        """Yield the path to save the model to, and delete the checkpoint once that is done."""
        with self._destination.claim(self.notes.append) as path:
            yield path
        checkpoint.unlink(missing_ok=True)
