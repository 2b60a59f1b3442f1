"""Run a segmentation in the background and put its layers on screen."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from napari.layers import Layer
from qtpy.QtCore import QObject, QTimer, Signal

from napari_cmdnet.core.errors import Cancelled, CmdnetError, StorageError
from napari_cmdnet.core.text import format_count
from napari_cmdnet.inference.job import Job
from napari_cmdnet.inference.segmentation import Segmentation, StackSegmentation
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.models.card import PostProcessing
from napari_cmdnet.plugin.model.image_layers import ImageInput
from napari_cmdnet.plugin.model.managed_layer import set_visible
from napari_cmdnet.plugin.model.outputs import SegmentationLayers
from napari_cmdnet.plugin.model.result_layers import (
    LABELS,
    RATE,
    LayerContent,
    layer_contents,
    lazy_layer_contents,
    warm_up,
)
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import OTHER_PROJECT, Workspace
from napari_cmdnet.plugin.napari_compat import reread_lazy_layer
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import StepQueue, Task, describe
from napari_cmdnet.project.folder import result_path

_REFRESH_MS = 500
_LAYERS_SECONDS = 0.8
"""How long a slide's run waits, at most, for its empty layers to be added."""

_Result = Segmentation | StackSegmentation


class Runner(QObject):
    """A widget's runs of a model: each is computed on a worker, then shown a step at a time.

    A run reuses the unedited layers of an earlier one of the same image, plane and model.
    """

    idle_changed = Signal()
    labelled = Signal(object)
    """The output, in the turn in which other widgets first learn of its finished labels."""
    finished = Signal(object)
    """The output, once all its layers are displayed."""

    def __init__(self, workspace: Workspace, bar: JobBar) -> None:
        super().__init__(bar)
        self._workspace = workspace
        self._bar = bar
        self._output: SegmentationLayers | None = None
        """The output of the run in progress."""
        self._stop_reason = ""
        """Why that run is no longer wanted."""
        self._share_shown = 0.0
        self.steps = StepQueue(self)
        self._watcher = QTimer(self)
        self.steps.idle_changed.connect(self.idle_changed)
        bar.busy_changed.connect(self.idle_changed)
        self._watcher.timeout.connect(self._watch)
        workspace.input_changed.connect(bar.forget)
        workspace.inputs_changed.connect(self._stop_if_removed)
        workspace.pixels_replaced.connect(self._stop_if_replaced)

    @property
    def is_idle(self) -> bool:
        """Whether no job is running and no layers are waiting to be shown."""
        return not self._bar.is_busy and self.steps.is_idle

    def segment(self, chosen: ImageInput, frame: Frame, job: Job) -> None:
        """Start segmenting an image. Do nothing unless idle.

        Args:
            chosen: The image.
            frame: One of its planes, or all.
            job: The job for that plane, or for the first.
        """
        if not self.is_idle:
            return
        image = chosen.image()
        workspace = self._workspace
        path_of = workspace.choose_result_path or partial(result_path, project=workspace.project)
        output = self._output_for(chosen, frame, job)
        if output.is_being_made:
            message = "Another widget is segmenting this image. Wait for it."
            self._bar.message.show_message(message, is_error=True)
            return

        def work(task: Task) -> _Result:
            from napari_cmdnet.inference import segment as segmenting

            warm_up()

            def started(arrays: ZarrResult) -> None:
                unfinished = lazy_layer_contents(job.grid, arrays, job.model.card.objects)
                task.post(self.steps.add, self._show_in_steps(job, None, unfinished))
                # Adding layers while the network has every core would stall the window.
                shown = threading.Event()
                task.post(self.steps.call, shown.set)
                shown.wait(_LAYERS_SECONDS)

            if frame.index is None:
                return segmenting.segment_image(image, job, task.monitor)
            if not image.is_slide:
                return segmenting.segment_in_memory(job, task.monitor)
            path = path_of(job.provenance)
            return segmenting.segment_to_disk(job, path, task.monitor, started=started)

        self._start(f"Segmenting {chosen.layer.name}…", output, job, work, maps=True)

    def relabel(self, output: SegmentationLayers, labelling: PostProcessing) -> None:
        """Label a finished output again with other thresholds. Do nothing unless idle."""
        result = output.result
        if self.is_idle and result:
            self._start(
                "Relabelling…",
                output,
                replace(output.job, labelling=labelling),
                lambda task: result.relabel(task.monitor, **dict(labelling)),
                maps=False,
            )

    def _output_for(self, chosen: ImageInput, frame: Frame, job: Job) -> SegmentationLayers:
        """Return the newest output that this run repeats, or a new one."""
        own = [output for output in reversed(self._workspace.outputs) if output.input == chosen]
        for output in own:
            if output.is_repeated_by(chosen, frame, job):
                return output
        has_other_model = any(output.job.model != job.model for output in own)
        tag = f" · {job.model.card.name}" if has_other_model else ""
        return SegmentationLayers(chosen, frame, job, tag=tag)

    def _start(
        self,
        title: str,
        output: SegmentationLayers,
        job: Job,
        work: Callable[[Task], _Result],
        maps: bool,
    ) -> None:
        start_time = time.monotonic()
        objects = job.model.card.objects

        def prepare(task: Task) -> tuple[_Result, dict[str, LayerContent]]:
            result = work(task)
            prepared = layer_contents(result, objects, maps)
            output.notice_edits()
            # Both digest the image's planes, which the window's thread would otherwise have to do.
            _ = job.source.identity
            result.label_planes()
            task.monitor.check()
            return result, prepared

        def done(outcome: tuple[_Result, dict[str, LayerContent]]) -> None:
            result, prepared = outcome
            seconds = time.monotonic() - start_time
            self._bar.message.show_message(
                f"{format_count(result.count, objects)} in {seconds:.1f} s"
            )
            self.steps.add(self._show_in_steps(job, result, prepared))
            self._end_soon(has_result=True)

        def failed(error: Exception) -> None:
            if isinstance(error, Cancelled) and output.layers and output.result is None:
                self._bar.message.show_message("Stopped. Segment again to go on from here.")
            elif isinstance(error, StorageError):
                self._bar.add_advice(OTHER_PROJECT)
            self._end_soon(has_result=False)

        self._output = output
        self._stop_reason = ""
        self._share_shown = 0.0
        self._bar.start(title, prepare, done, failed)
        output.task = self._bar.task
        self._watch()
        self._watcher.start(_REFRESH_MS)

    def _end_soon(self, has_result: bool) -> None:
        """End the run once the steps that are queued have shown its layers."""

        def end() -> None:
            output = self._output
            self._output = None
            if self._stop_reason:
                self._bar.message.show_message(self._stop_reason)
            if output in self._workspace.outputs:
                self._workspace.outputs_changed.emit()
                if has_result and not self._stop_reason:
                    self.finished.emit(output)

        self._watcher.stop()
        self.steps.call(end)

    def _show_in_steps(
        self, job: Job, result: _Result | None, prepared: dict[str, LayerContent]
    ) -> Iterator[None]:
        """Fill the run's layers. `result` is None for a slide that has only just started."""
        output = self._output
        if output is None or self._stop_reason:
            return
        if output.edited:
            output = output.successor()
            self._output = output
        output.job = job
        output.result = result
        try:
            if RATE in prepared:
                self._hide_other_rates(output, prepared[RATE])
            for role, content in prepared.items():
                must_register = role == LABELS
                for _ in output.show_in_steps(self._workspace.viewer, role, content):
                    # Before any other widget sees the layer, or it would take it for a stranger's.
                    if must_register and role in output.layers:
                        must_register = False
                        self._workspace.add_output(output)
                        if result:
                            self.labelled.emit(output)
                    yield
                    if self._stop_reason:
                        return
        except (MemoryError, CmdnetError) as error:
            self._bar.message.show_message(describe(error), is_error=True)

    def _hide_other_rates(self, output: SegmentationLayers, rate: LayerContent) -> None:
        """Hide the plane's other rate fields, and show this one only if one of them was shown.

        Two rate fields on one plane would hide the tissue and each other.
        """
        others = [
            other.layers[RATE]
            for other in self._workspace.outputs
            if other.frame == output.frame and other is not output and RATE in other.layers
        ]
        if not others:
            return
        is_wanted = any(layer.visible for layer in others)
        for layer in others:
            set_visible(layer, False)
        rate.style["visible"] = is_wanted
        if is_wanted and RATE in output.layers:
            set_visible(output.layers[RATE], True)

    def _watch(self) -> None:
        """Steer the run to where the user looks, and show what has been added to a slide."""
        output = self._output
        task = self._bar.task
        if output is None or task is None or self._stop_reason:
            return
        row, column = output.frame.view(self._workspace.viewer).mean(0)
        task.monitor.focus = (row, column) if output.input.image().is_slide else None
        if output.result is None and task.share > self._share_shown:
            self._share_shown = task.share
            for layer in output.layers.values():
                self.steps.call(partial(reread_lazy_layer, layer))

    def _stop_if_removed(self) -> None:
        if self._output and self._output.input not in self._workspace.inputs:
            self._stop("Stopped, because the image was closed.")

    def _stop_if_replaced(self, layer: Layer) -> None:
        if self._output and layer in self._output.input.layers:
            self._stop("Stopped, because the image's pixels were replaced. Segment it again.")

    def _stop(self, reason: str) -> None:
        self._stop_reason = reason
        self._bar.cancel()
