"""The kernel under the cursor and, on a click, the effective receptive field."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from napari.utils.colormaps import Colormap, ensure_colormap
from qtpy.QtCore import QObject

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.inference.receptive_field import ReceptiveField, kernel_at, receptive_field
from napari_cmdnet.measurement.rates import PIXELS, Unit
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Text
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.plugin.rates.fields import Field
from napari_cmdnet.plugin.rates.overlays import KERNEL, Overlay

_CLICK_SLOP = 4
_POINT_AT = "Point at the image."
_CLICK = "Click to see what a prediction rests on."


class Probe(QObject):
    def __init__(self, parent: QObject, workspace: Workspace) -> None:
        super().__init__(parent)
        self._workspace, viewer = workspace, workspace.viewer
        self.reading, self.note = Text(_POINT_AT), Text(_CLICK)
        self.reading.setWordWrap(False)  # or each move of the mouse would lay the dock out again
        self.taps, self.receptive = Overlay(viewer, KERNEL), Overlay(viewer, "receptive field")
        self.unit: Unit = PIXELS
        self.task: Task | None = None
        self._field: Field | None = None
        self._shown: Any = None
        for callbacks, callback in (
            (viewer.mouse_move_callbacks, self._moved),
            (viewer.mouse_drag_callbacks, self._pressed),
        ):
            callbacks.append(callback)
            self.destroyed.connect(partial(_discard, callbacks, callback))

    def watch(self, field: Field | None) -> None:
        """None turns the probe off."""
        if field != self._field:
            self._field, self._shown = field, None
            self._stop()
            self.taps.hide()
            self.receptive.hide()
            self.reading.say(_POINT_AT if field else "")
            self.note.say(_CLICK if field else "")

    def move_to(self, world: Any) -> None:
        if (field := self._field) is None or (point := self._point(field, world)) is None:
            return
        kernel = kernel_at(field.result.arrays, field.result.grid, point)
        key = kernel and (tuple(kernel.taps[4]), self.unit)
        if key == self._shown and self.taps.layer is not None:
            return
        self._shown = key
        if kernel is None:
            self.reading.say(_POINT_AT)
            self.taps.hide()
            return
        self.reading.say(f"Samples {kernel.spacing * self.unit.length:.1f} {self.unit.name} apart")
        self._draw(field, kernel.taps)

    def click_at(self, world: Any) -> None:
        if (field := self._field) is None or (point := self._point(field, world)) is None:
            return
        self._stop()
        if kernel_at(field.result.arrays, field.result.grid, point) is None:
            self.receptive.hide()
            self.note.say(_CLICK)
        elif (job := field.result.job) is None:
            self.note.say("The receptive field needs the image. Open it, and press Segment.")
        else:
            pixel = (point + 0.5) * field.step - 0.5

            def work(task: Task) -> tuple[Task, ReceptiveField, Any]:
                from scipy.ndimage import gaussian_filter

                found = receptive_field(job, pixel, task.monitor)
                smooth = gaussian_filter(found.influence, 1)  # strides leave a chequered pattern
                return task, found, np.sqrt(smooth / (smooth.max() or 1))

            self.note.say("Tracing the prediction back…")
            self.task = Task(self, work, partial(self._show_receptive, field), self._failed)

    def _point(self, field: Field, world: Any) -> Any:
        viewer = self._workspace.viewer
        is_on_show = field.layer in viewer.layers and viewer.dims.ndisplay == 2
        return field.frame.to_image(viewer, np.array([world]))[0] if is_on_show else None

    def _draw(self, field: Field, taps: Any) -> None:
        axes = field.frame.axes[-len(field.frame.transform()["scale"]) :]
        points = np.zeros((len(taps), len(axes)))
        points[:, [axes.index("Y"), axes.index("X")]] = taps
        if (layer := self.taps.layer) is None or not layer.visible:
            style: dict[str, Any] = {"face_color": "white", "border_color": "black"}
            layer = self.taps.show(field, "points", points, canvas_size_limits=(11, 11), **style)
            layer.editable = False
        else:
            layer.data[:] = points  # setting it would have napari measure every layer again
            layer.refresh(thumbnail=False, extent=False, highlight=False)

    def _show_receptive(self, field: Field, outcome: tuple[Task, ReceptiveField, Any]) -> None:
        task, found, shades = outcome
        if task is not self.task:
            return
        self.task, step = None, (1 / field.stride,) * 2
        colours = ensure_colormap("inferno").map(np.linspace(0, 1, 64))
        colours[:, 3] = np.linspace(0, 4, 64).clip(0, 1)
        style = {"colormap": Colormap(colours, name="influence"), "contrast_limits": (0, 1)}
        corner = found.box.top, found.box.left
        self.receptive.show(field, "image", field.frame.shaped(shades), step, corner, **style)
        radius = f"{found.radius * self.unit.length:.0f} {self.unit.name}"
        self.note.say(f"Half of the influence on that pixel comes from within {radius}.")

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, Cancelled):
            self.task = None
            self.note.say(describe(error), is_error=True)

    def _stop(self) -> None:
        if self.task:
            self.task.cancel()
        self.task = None

    def _moved(self, viewer: Any, event: Any) -> None:
        try:
            self.move_to(event.position)
        except CmdnetError as error:
            self.note.say(str(error), is_error=True)

    def _pressed(self, viewer: Any, event: Any) -> Iterator[None]:
        """A click that pans or paints is not for the probe."""
        active, start = viewer.layers.selection.active, np.array(event.pos)
        if event.button != 1 or event.modifiers or (active and active.mode != "pan_zoom"):
            return
        yield
        while event.type == "mouse_move":
            yield
        if np.abs(event.pos - start).max() <= _CLICK_SLOP:
            self.click_at(event.position)


def _discard(callbacks: list[Any], callback: Any, *_: object) -> None:
    if callback in callbacks:
        callbacks.remove(callback)
