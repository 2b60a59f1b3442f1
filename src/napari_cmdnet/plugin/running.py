"""Run a segmentation in the background and put its layers on screen."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
from napari.layers import Labels
from qtpy.QtCore import QObject, QTimer, Signal

from napari_cmdnet.errors import Cancelled
from napari_cmdnet.inference.job import Job
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.plugin.controls import JobBar
from napari_cmdnet.plugin.inputs import Input
from napari_cmdnet.plugin.outputs import Output
from napari_cmdnet.plugin.placement import Frame
from napari_cmdnet.plugin.result_layers import LABELS, Content, contents, dress, lazy_contents
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage.locations import result_path

_REFRESH_MS = 500
_LAYERS_SECONDS = 0.8


class Runner(QObject):
    """A run takes the unedited layers of an earlier one of the same image, plane and model."""

    idle_changed = Signal()
    """Layers have begun to be shown, or all are. The bar tells when it is busy."""

    def __init__(self, workspace: Workspace, bar: JobBar) -> None:
        super().__init__(bar)
        self._workspace, self._bar = workspace, bar
        self._output: Output | None = None
        """Of the run in progress."""
        self._share_shown = 0.0
        self._steps: deque[Callable[[], object]] = deque()
        self._stepper, self._watcher = QTimer(self), QTimer(self)
        self._stepper.timeout.connect(self._step)
        self._watcher.timeout.connect(self._watch)
        workspace.inputs_changed.connect(self._stop_if_removed)

    @property
    def is_idle(self) -> bool:
        return not self._bar.is_busy and not self._steps

    def segment(
        self,
        chosen: Input,
        frame: Frame,
        job: Job,
        then: Callable[[Output], object] = lambda output: None,
    ) -> None:
        """`job` is for the frame's plane, or its first. `then` gets the output once it is shown."""
        if not self.is_idle:
            return
        image, project = chosen.image(), self._workspace.project
        earlier = (
            o for o in reversed(self._workspace.outputs) if o.is_repeated_by(chosen, frame, job)
        )
        self._output = next(earlier, None) or Output(chosen, frame, job)
        objects = job.model.card.objects

        def work(task: Task) -> Any:
            from napari_cmdnet.inference import segmenting

            _warm_up_labels()

            def started(arrays: Any) -> None:
                task.post(self._show, job, None, lazy_contents(job.grid, arrays, objects))
                # Adding layers while the network has every core would stall the window.
                task.post(self._later, (shown := threading.Event()).set)
                shown.wait(_LAYERS_SECONDS)

            if frame.index is None:
                return segmenting.segment_image(image, job, task.monitor)
            if not image.is_slide:
                return segmenting.segment_in_memory(job, task.monitor)
            path = result_path(job.provenance, project)
            return segmenting.segment_to_disk(job, path, task.monitor, started=started)

        self._start(f"Segmenting {chosen.layer.name}…", job, work, then, maps=True)

    def relabel(self, output: Output, labelling: Labelling) -> None:
        if self.is_idle and (result := output.result):
            self._output = output
            self._start(
                "Relabelling…",
                replace(output.job, labelling=labelling),
                lambda task: result.relabel(task.monitor, **dict(labelling)),
                lambda output: None,
                maps=False,
            )

    def _start(
        self,
        title: str,
        job: Job,
        work: Callable[[Task], Any],
        then: Callable[[Output], object],
        maps: bool,
    ) -> None:
        output, began = self._output, time.monotonic()
        assert output is not None

        def prepare(task: Task) -> tuple[Any, dict[str, Content]]:
            result = work(task)
            prepared = contents(result, job.model.card.objects, maps)
            output.notice_edits()
            task.monitor.check()
            return result, prepared

        def done(outcome: tuple[Any, dict[str, Content]]) -> None:
            self._watcher.stop()
            count, seconds = outcome[0].count, time.monotonic() - began
            self._bar.message.say(f"{count:,} {job.model.card.objects} in {seconds:.1f} s")
            self._show(job, *outcome)
            self._later(partial(self._end, then))

        self._bar.start(title, prepare, done, self._failed)
        self._share_shown = 0.0
        self._watch()
        self._watcher.start(_REFRESH_MS)

    def _failed(self, error: Exception) -> None:
        self._watcher.stop()
        output = self._output
        if output and output.layers and output.result is None and isinstance(error, Cancelled):
            self._bar.message.say("Stopped. Segment again to go on from here.")
        self._later(partial(self._end, lambda output: None))

    def _end(self, then: Callable[[Output], object]) -> None:
        output, self._output = self._output, None
        if output and output in self._workspace.outputs:
            self._workspace.outputs_changed.emit()
            then(output)

    def _show(self, job: Job, result: Any, prepared: dict[str, Content]) -> None:
        def parts() -> Iterator[None]:
            output, workspace = self._output, self._workspace
            assert output is not None
            if output.edited:
                output = self._output = output.successor()
            output.job, output.result = job, result
            for role, content in prepared.items():
                for _ in output.showing(workspace.viewer, role, content):
                    # Before any other widget sees a layer, or it would take it for a stranger's.
                    if role in output.layers and output not in workspace.outputs:
                        workspace.add_output(output)
                    yield
                if role == LABELS:
                    workspace.add_output(output)
                yield

        def advance(remaining: Iterator[None]) -> None:
            if self._output and self._output.input in self._workspace.inputs:
                for _ in islice(remaining, 1):
                    self._steps.appendleft(partial(advance, remaining))

        self._later(partial(advance, parts()))

    def _later(self, step: Callable[[], object]) -> None:
        """One step for each turn of the event loop, so that the window never stalls."""
        self._steps.append(step)
        if not self._stepper.isActive():
            self._stepper.start(10)
            self.idle_changed.emit()

    def _step(self) -> None:
        try:
            self._steps.popleft()()
        finally:
            if not self._steps:
                self._stepper.stop()
                self.idle_changed.emit()

    def _watch(self) -> None:
        """Steer the run to where the user looks, and show what has been added to a slide."""
        output, task = self._output, self._bar.task
        if output and task and output.input in self._workspace.inputs:
            row, column = output.frame.view(self._workspace.viewer).mean(0)
            task.monitor.focus = (row, column) if output.input.image().is_slide else None
            if output.result is None and task.share > self._share_shown:
                self._share_shown = task.share
                for layer in output.layers.values():
                    if layer.visible:
                        self._later(partial(layer.refresh, extent=False, thumbnail=False))

    def _stop_if_removed(self) -> None:
        if self._output and self._output.input not in self._workspace.inputs:
            self._bar.cancel()


@cache
def _warm_up_labels() -> None:
    """napari loads a compiled kernel for its first Labels layer. Let that not stall the window."""
    dress(Labels(np.eye(4, dtype=np.uint32)), LABELS)
