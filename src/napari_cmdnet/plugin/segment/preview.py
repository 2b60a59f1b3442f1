"""Segment the current view as the user pans."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray
from qtpy.QtWidgets import QCheckBox

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.result_layers import LABEL_OPACITY, label_colormap, warm_up
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.controls import Text, listen, single_shot
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.inference.preview import Preview

MAX_PIXELS = 1 << 23
"""The largest view, on the model's grid. A wider one is better served by a whole run."""
_SETTLE_MS = 150
_RETRY_MS = 20


class LivePreview(QCheckBox):
    """A check box that, while ticked, keeps a layer with the segmentation of the view.

    Args:
        workspace: The viewer's workspace.
        current_job: Returns the displayed plane and its job, or raises `CmdnetError`.
        note: Where to say why there is no preview.
    """

    def __init__(
        self, workspace: Workspace, current_job: Callable[[], tuple[Frame, Job]], note: Text
    ) -> None:
        super().__init__("Live preview")
        self.setToolTip("Segment what is in view, and again whenever the view moves")
        self._workspace = workspace
        self._current_job = current_job
        self._note = note
        self.layer: Labels | None = None
        self._task: Task | None = None
        self._cache: dict[tuple[Frame, Settings], Preview] = {}
        """The maps that were computed so far, for at most one plane and settings."""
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
        """Whether no preview is being computed or about to be."""
        return self._task is None and not self._timer.isActive()

    def refresh(self) -> None:
        """Cancel the preview in progress, and start another once the view has settled."""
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
        self._note.show_message("")
        self._start_afresh()

    def _start(self) -> None:
        if self._task:  # cancelled, but not yet stopped
            self._timer.start(_RETRY_MS)
            return
        try:
            frame, job = self._current_job()
        except CmdnetError as error:
            self._remove_layer()
            self._note.show_message(str(error), is_error=True)
            return
        box = job.grid.covering(frame.view_box(self._workspace.viewer))
        self._note.show_message("Zoom in to see the preview." if box.area > MAX_PIXELS else "")
        if not 0 < box.area <= MAX_PIXELS:
            return
        for name in TRANSFORM_EVENTS:
            getattr(frame.layer.events, name).connect(self.refresh)
        key = frame, job.settings
        cache = {key: self._cache[key]} if key in self._cache else {}
        self._cache = cache

        def work(task: Task) -> NDArray[np.uint32]:
            from napari_cmdnet.inference.preview import Preview

            warm_up()
            preview = cache.setdefault(key, Preview(job))
            return preview.labels(box, job.labelling, task.monitor)

        self._task = Task(self, work, partial(self._show, frame, job, box), self._failed)

    def _show(self, frame: Frame, job: Job, box: Box, labels: NDArray[np.uint32]) -> None:
        task = self._task
        self._task = None
        if task is None or task.monitor.cancel.is_set():  # too late to stop, but outdated
            return
        layers = self._workspace.viewer.layers
        data = frame.shaped(labels)
        corner = box.top, box.left
        if self.layer is not None and self.layer in layers and self.layer.ndim == len(data.shape):
            self.layer.data = data
            frame.place(self.layer, job.grid.step, corner)
        else:
            self._remove_layer()
            self.layer = Labels(
                data,
                name="preview",
                colormap=label_colormap(),
                opacity=LABEL_OPACITY,
                metadata={OUTPUT: "preview"},
                **frame.transform(job.grid.step, corner),
            )
            insert_unselected(layers, len(layers), self.layer)
        self.layer.editable = False

    def _failed(self, error: Exception) -> None:
        self._task = None
        if not isinstance(error, Cancelled):
            self._note.show_message(describe(error), is_error=True)

    def _remove_layer(self) -> None:
        layers = self._workspace.viewer.layers
        layer = self.layer
        self.layer = None
        if layer is not None and layer in layers:
            layers.remove(layer)
