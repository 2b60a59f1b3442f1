"""Run a segmentation in the background and put its layers on screen."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from qtpy.QtCore import QObject, QTimer, Signal

from napari_cmdnet.core.errors import Cancelled, CmdnetError, StorageError
from napari_cmdnet.core.text import counted
from napari_cmdnet.inference.job import Job
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.plugin.model.image_layers import Input
from napari_cmdnet.plugin.model.layer_list import set_visible
from napari_cmdnet.plugin.model.outputs import Output
from napari_cmdnet.plugin.model.result_layers import (
    LABELS,
    RATE,
    Content,
    contents,
    lazy_contents,
    warm_up,
)
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import OTHER_PROJECT, Workspace
from napari_cmdnet.plugin.napari_compat import read_again
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Steps, Task, describe
from napari_cmdnet.project.folder import result_path

_REFRESH_MS = 500
_LAYERS_SECONDS = 0.8


class Runner(QObject):
    """A run takes the unedited layers of an earlier one of the same image, plane and model."""

    idle_changed = Signal()
    labelled = Signal(object)
    """The `Output`, in the turn in which other widgets first learn of its finished labels."""
    finished = Signal(object)
    """The `Output`, once all its layers are on show."""

    def __init__(self, workspace: Workspace, bar: JobBar) -> None:
        super().__init__(bar)
        self._workspace, self._bar = workspace, bar
        self._output: Output | None = None
        """Of the run in progress."""
        self._objection = ""
        """Why that run is no longer wanted."""
        self._share_shown = 0.0
        self.steps, self._watcher = Steps(self), QTimer(self)
        self.steps.idle_changed.connect(self.idle_changed)
        bar.busy_changed.connect(self.idle_changed)
        self._watcher.timeout.connect(self._watch)
        workspace.input_changed.connect(bar.forget)
        workspace.inputs_changed.connect(self._stop_if_removed)
        workspace.pixels_replaced.connect(self._stop_if_replaced)

    @property
    def is_idle(self) -> bool:
        return not self._bar.is_busy and self.steps.is_idle

    def segment(self, chosen: Input, frame: Frame, job: Job) -> None:
        """`job` is for the frame's plane, or its first."""
        if not self.is_idle:
            return
        image, project = chosen.image(), self._workspace.project
        output = self._output_for(chosen, frame, job)
        if output.is_being_made:
            self._bar.message.say("Another widget is segmenting this image. Wait for it.", True)
            return

        def work(task: Task) -> Any:
            from napari_cmdnet.inference import segment as segmenting

            warm_up()

            def started(arrays: Any) -> None:
                unfinished = lazy_contents(job.grid, arrays, job.model.card.objects)
                task.post(self.steps.add, self._showing(job, None, unfinished))
                # Adding layers while the network has every core would stall the window.
                task.post(self.steps.call, (shown := threading.Event()).set)
                shown.wait(_LAYERS_SECONDS)

            if frame.index is None:
                return segmenting.segment_image(image, job, task.monitor)
            if not image.is_slide:
                return segmenting.segment_in_memory(job, task.monitor)
            path = result_path(job.provenance, project)
            return segmenting.segment_to_disk(job, path, task.monitor, started=started)

        self._start(f"Segmenting {chosen.layer.name}…", output, job, work, maps=True)

    def relabel(self, output: Output, labelling: Labelling) -> None:
        if self.is_idle and (result := output.result):
            self._start(
                "Relabelling…",
                output,
                replace(output.job, labelling=labelling),
                lambda task: result.relabel(task.monitor, **dict(labelling)),
                maps=False,
            )

    def _output_for(self, chosen: Input, frame: Frame, job: Job) -> Output:
        own = [output for output in reversed(self._workspace.outputs) if output.input == chosen]
        tag = f" · {job.model.card.name}" * any(output.job.model != job.model for output in own)
        earlier = (output for output in own if output.is_repeated_by(chosen, frame, job))
        return next(earlier, None) or Output(chosen, frame, job, tag=tag)

    def _start(
        self, title: str, output: Output, job: Job, work: Callable[[Task], Any], maps: bool
    ) -> None:
        began, objects = time.monotonic(), job.model.card.objects

        def prepare(task: Task) -> tuple[Any, dict[str, Content]]:
            result = work(task)
            prepared = contents(result, objects, maps)
            output.notice_edits()
            _ = job.source.identity  # or the window's thread would digest the image, for Correct
            task.monitor.check()
            return result, prepared

        def done(outcome: tuple[Any, dict[str, Content]]) -> None:
            seconds = time.monotonic() - began
            self._bar.message.say(f"{counted(outcome[0].count, objects)} in {seconds:.1f} s")
            self.steps.add(self._showing(job, *outcome))
            self._end_soon(has_result=True)

        def failed(error: Exception) -> None:
            if isinstance(error, Cancelled) and output.layers and output.result is None:
                self._bar.message.say("Stopped. Segment again to go on from here.")
            elif isinstance(error, StorageError):
                self._bar.advise(OTHER_PROJECT)
            self._end_soon(has_result=False)

        self._output, self._objection, self._share_shown = output, "", 0.0
        self._bar.start(title, prepare, done, failed)
        output.task = self._bar.task
        self._watch()
        self._watcher.start(_REFRESH_MS)

    def _end_soon(self, has_result: bool) -> None:
        def end() -> None:
            output, self._output = self._output, None
            if self._objection:
                self._bar.message.say(self._objection)
            if output in self._workspace.outputs:
                self._workspace.outputs_changed.emit()
                if has_result and not self._objection:
                    self.finished.emit(output)

        self._watcher.stop()
        self.steps.call(end)

    def _showing(self, job: Job, result: Any, prepared: dict[str, Content]) -> Iterator[None]:
        output, workspace = self._output, self._workspace
        if output is None or self._objection:
            return
        if output.edited:
            output = self._output = output.successor()
        output.job, output.result = job, result
        try:
            if RATE in prepared:
                self._take_the_view(output, prepared)
            for role, content in prepared.items():
                is_known = role != LABELS
                for _ in output.showing(workspace.viewer, role, content):
                    # Before any other widget sees a layer, or it would take it for a stranger's.
                    if not is_known and role in output.layers:
                        is_known = True
                        workspace.add_output(output)
                        if result:
                            self.labelled.emit(output)
                    yield
                    if self._objection:
                        return
        except (MemoryError, CmdnetError) as error:
            self._bar.message.say(describe(error), is_error=True)

    def _take_the_view(self, output: Output, prepared: dict[str, Content]) -> None:
        """Two rate fields on one plane would hide the tissue and each other."""
        others = (o for o in self._workspace.outputs if o.frame == output.frame and o is not output)
        if rates := [other.layers[RATE] for other in others if RATE in other.layers]:
            is_wanted = any(layer.visible for layer in rates)
            for layer in rates:
                set_visible(layer, False)
            prepared[RATE].style["visible"] = is_wanted
            if is_wanted and RATE in output.layers:
                set_visible(output.layers[RATE], True)

    def _watch(self) -> None:
        """Steer the run to where the user looks, and show what has been added to a slide."""
        output, task = self._output, self._bar.task
        if output and task and not self._objection:
            row, column = output.frame.view(self._workspace.viewer).mean(0)
            task.monitor.focus = (row, column) if output.input.image().is_slide else None
            if output.result is None and task.share > self._share_shown:
                self._share_shown = task.share
                for layer in output.layers.values():
                    self.steps.call(partial(read_again, layer))

    def _stop_if_removed(self) -> None:
        if self._output and self._output.input not in self._workspace.inputs:
            self._stop("Stopped, because the image was closed.")

    def _stop_if_replaced(self, layer: object) -> None:
        if self._output and layer in self._output.input.layers:
            self._stop("Stopped, because the image's pixels were replaced. Segment it again.")

    def _stop(self, objection: str) -> None:
        self._objection = objection
        self._bar.cancel()
