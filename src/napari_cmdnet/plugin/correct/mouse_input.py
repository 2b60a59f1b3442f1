"""Turn the mouse and the keys into strokes, and carry out each stroke with a tool."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Labels
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError, PixelSizeNeeded
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.plugin.correct.tool_buttons import APPROVE, SEGMENT_AGAIN, SPLIT, Tool
from napari_cmdnet.plugin.model.opening import adopt_later
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections


Stroke = NDArray[np.float64]

_CLICK_PIXELS = 4


class Gestures:
    def __init__(self, bar: JobBar, say: Callable[[str], object]) -> None:
        self._bar, self._say = bar, say
        self.first_click: Stroke | None = None
        """Of a split by two clicks."""

    def perform(self, session: Session, tool: Tool, stroke: Stroke) -> None:
        """`stroke` is in label pixels."""
        session.do(lambda corrections: self._perform(session, corrections, tool, stroke))

    def _perform(
        self, session: Session, corrections: "Corrections", tool: Tool, stroke: Stroke
    ) -> None:
        from napari_cmdnet.editing import approving, regions, tools
        from napari_cmdnet.editing.change import NothingChanged

        first, self.first_click = self.first_click, None
        is_click = len(stroke) == 1
        if tool is APPROVE and is_click:
            approving.toggle_at(corrections, stroke[0])
        elif tool.takes_a_region:
            if is_click:
                raise NothingChanged(tool.hint)
            region = regions.in_image(regions.region_of(stroke), corrections.grid)
            if tool is SEGMENT_AGAIN:
                self._segment_again(session, region)
            else:
                corrections.approve_region(region)
        elif tool is SPLIT and is_click and first is None:
            row, column = np.rint(stroke[0]).astype(int).tolist()
            if not corrections.overlay.read(Box(row, column, row + 1, column + 1)).any():
                raise NothingChanged(tool.hint)
            self.first_click = stroke
            self._say("Now click in the other part.")
        elif tool is SPLIT and is_click and first is not None:
            clicks = np.concatenate((first, stroke))
            corrections.apply(tools.split_between(corrections.scene(), clicks), tool.name)
        else:
            corrections.apply(getattr(tools, tool.function)(corrections.scene(), stroke), tool.name)

    def _segment_again(self, session: Session, region: Stroke) -> None:
        corrections = session.corrections
        if self._bar.is_busy:
            raise InputError("Wait for the job that is running, or cancel it.")
        job, is_slide, folder = _job(session, region), corrections.is_slide, corrections.folder

        def work(task: Task) -> Any:
            from napari_cmdnet.editing.merge_prediction import prediction_of_region

            return prediction_of_region(job, folder if is_slide else None, task.monitor)

        def done(prediction: Any) -> None:
            if corrections.read_only:  # their layer was removed meanwhile
                return
            session.collect()
            adopt_later(self._bar, corrections, prediction, lambda: None, session.refused.emit)

        self._bar.start(f"Segmenting the region with {job.model.card.name}…", work, done)


def _job(session: Session, region: Stroke) -> Job:
    """With the current model and, if that made these labels, with the same thresholds."""
    corrections, model = session.corrections, session.workspace.model
    source, provenance = corrections.source, corrections.provenance
    if source is None:
        raise InputError("Open the image that these labels belong to, and select them again.")
    if provenance and provenance.objects != model.card.objects:
        raise InputError(
            f"These are {provenance.objects}, and the model chosen in Segment finds "
            f"{model.card.objects}."
        )
    if source.pixel_size != corrections.subject.pixel_size:  # it was entered since
        source = replace(source, pixel_size=corrections.subject.pixel_size)
    is_same = provenance is not None and provenance.model_sha256 == model.sha256
    labelling = provenance.labelling if provenance and is_same else model.card.labelling
    settings = session.output.job.settings if session.output else Settings()
    try:
        return Job(source, model, labelling, settings, (region,))
    except PixelSizeNeeded:
        raise InputError("The model needs the image's pixel size. Enter it in Segment.") from None


class Hand:
    """While it holds a tool, a drag is a stroke. Space lets go of it for panning."""

    def __init__(
        self,
        keys: dict[str, Callable[[], object]],
        drawing: Callable[[list[Any]], object],
        drawn: Callable[[list[Any]], object],
        dropped: Callable[[], object],
    ) -> None:
        """Strokes are lists of world points; a click has one."""
        self._keys, self._drawing, self._drawn, self._dropped = keys, drawing, drawn, dropped
        self._layers: list[Labels] = []
        self._is_holding = self._is_panning = False

    def attach(self, layers: list[Labels]) -> None:
        if layers == self._layers:
            return
        is_holding = self._is_holding
        self.hold(False)
        for layer in self._layers:
            layer.mouse_drag_callbacks.remove(self._drag)
            layer.events.mode.disconnect(self._mode_changed)
            for key in self._keys:
                layer.bind_key(key, None, overwrite=True)
        self._layers = layers
        for layer in layers:
            layer.mouse_drag_callbacks.append(self._drag)
            layer.events.mode.connect(self._mode_changed)
            for key, action in self._keys.items():
                layer.bind_key(key, _on_key(action), overwrite=True)
        self.hold(is_holding)

    def hold(self, is_holding: bool) -> None:
        if is_holding == self._is_holding:
            return
        self._is_holding = is_holding
        keys = {"Space": self._pan, "Escape": _on_key(self._dropped)}
        for layer in self._layers:
            if is_holding:
                layer.mode = "pan_zoom"
            for key, action in keys.items():
                layer.bind_key(key, action if is_holding else None, overwrite=True)
        self._show_grip()

    def _show_grip(self) -> None:
        is_drawing = self._is_holding and not self._is_panning
        for layer in self._layers:
            if layer.mode == "pan_zoom":
                layer.mouse_pan = not is_drawing
                layer.cursor = "cross" if is_drawing else "standard"

    def _pan(self, layer: Labels) -> Iterator[None]:
        self._is_panning = True
        self._show_grip()
        yield
        self._is_panning = False
        self._show_grip()

    def _mode_changed(self, event: Any) -> None:
        if self._is_holding and event.mode != "pan_zoom":
            self._dropped()

    def _drag(self, layer: Labels, event: Any) -> Iterator[None]:
        if not self._is_holding or self._is_panning or event.button != 1:
            return
        start, points, has_moved = np.array(event.pos), [event.position], False
        yield
        while True:
            points.append(event.position)
            has_moved |= np.hypot(*(event.pos - start)) > _CLICK_PIXELS
            if event.type != "mouse_move":
                break
            if has_moved and self._is_holding:
                self._drawing(points)
            yield
        if self._is_holding:
            self._drawn(points if has_moved else points[:1])


def _on_key(action: Callable[[], object]) -> Callable[[Labels], None]:
    def pressed(layer: Labels) -> None:
        action()

    return pressed
