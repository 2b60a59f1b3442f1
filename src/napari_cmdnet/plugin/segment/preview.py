"""Segment the current view as the user pans."""

from collections.abc import Callable
from functools import partial
from typing import Any

from napari.layers import Labels
from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.job import Job
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.result_layers import LABEL_OPACITY, bright_colours, warm_up
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import Text, listen, single_shot
from napari_cmdnet.plugin.qt.tasks import Task, describe

MAX_PIXELS = 1 << 23
"""Of the model's grid. A wider view is better served by a run over the whole slide."""
_SETTLE_MS = 150


class LivePreview(QCheckBox):
    def __init__(
        self, workspace: Workspace, current_job: Callable[[], tuple[Frame, Job]], note: Text
    ) -> None:
        super().__init__("Live preview")
        self.setToolTip("Segment what is in view, and again whenever the view moves")
        self._workspace, self._current_job, self._note = workspace, current_job, note
        self.layer: Labels | None = None
        self._task: Task | None = None
        self._cache: dict[Any, Any] = {}
        self._timer = single_shot(self, self._start)
        viewer = workspace.viewer
        camera = viewer.scene.camera.events
        listen(self.refresh, camera.center, camera.zoom)
        listen(self.refresh, viewer.canvas.events.size, viewer.dims.events.point)
        self.toggled.connect(self._toggled)
        workspace.inputs_changed.connect(self._start_afresh)
        workspace.model_changed.connect(self._start_afresh)

    @property
    def is_idle(self) -> bool:
        return self._task is None and not self._timer.isActive()

    def refresh(self) -> None:
        if self._task:
            self._task.cancel()
        if self.isChecked():
            self._timer.start(_SETTLE_MS)

    def _start_afresh(self) -> None:
        self._cache = {}
        self.refresh()

    def _toggled(self) -> None:
        self._timer.stop()
        self._remove_layer()
        self._note.say("")
        self._start_afresh()

    def _start(self) -> None:
        if self._task:
            self._timer.start(20)
            return
        try:
            frame, job = self._current_job()
        except CmdnetError as error:
            self._remove_layer()
            self._note.say(str(error), is_error=True)
            return
        box = job.grid.covering(frame.view_box(self._workspace.viewer))
        self._note.say("Zoom in to see the preview." if box.area > MAX_PIXELS else "")
        if not 0 < box.area <= MAX_PIXELS:
            return
        for name in TRANSFORM_EVENTS:
            getattr(frame.layer.events, name).connect(self.refresh)
        key = frame, job.settings
        cache = self._cache = {key: self._cache[key]} if key in self._cache else {}

        def work(task: Task) -> Any:
            from napari_cmdnet.inference.preview import Preview

            warm_up()
            return cache.setdefault(key, Preview(job)).labels(box, job.labelling, task.monitor)

        self._task = Task(self, work, partial(self._show, frame, job, box), self._failed)

    def _show(self, frame: Frame, job: Job, box: Box, labels: Any) -> None:
        task, self._task, viewer = self._task, None, self._workspace.viewer
        if task is None or task.monitor.cancel.is_set():  # too late to stop, but outdated
            return
        labels, place = frame.shaped(labels), (job.grid.step, (box.top, box.left))
        if (
            self.layer is not None
            and self.layer in viewer.layers
            and self.layer.ndim == labels.ndim
        ):
            self.layer.data = labels
            frame.place(self.layer, *place)
        else:
            self._remove_layer()
            self.layer = Labels(
                labels,
                name="preview",
                colormap=bright_colours(),
                opacity=LABEL_OPACITY,
                metadata={OUTPUT: "preview"},
                **frame.transform(*place),
            )
            insert_unselected(viewer.layers, len(viewer.layers), self.layer)
        self.layer.editable = False

    def _failed(self, error: Exception) -> None:
        self._task = None
        if not isinstance(error, Cancelled):
            self._note.say(describe(error), is_error=True)

    def _remove_layer(self) -> None:
        layers, layer, self.layer = self._workspace.viewer.layers, self.layer, None
        if layer is not None and layer in layers:
            layers.remove(layer)
