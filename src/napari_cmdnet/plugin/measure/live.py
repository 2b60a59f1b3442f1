"""Keep the measurements of one Labels layer up to date, off the window's thread."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.layers import Labels
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import Cancelled, CmdnetError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.measure.specimens import description_of, specimen_reader
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.regions import NamedRegions
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import single_shot
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.measurement.measurement import Measurement
    from napari_cmdnet.measurement.object_rows import ObjectRows


@dataclass(frozen=True, eq=False)
class Shown:
    frame: Frame
    measured: "Measurement"
    rows: "ObjectRows"
    summaries: list[dict[str, Any]]
    """The image's, then each region's."""

    @property
    def step(self) -> Any:
        """Image pixels for each of the layer's."""
        return np.divide(self.measured.specimen.image_shape, planes.shape_of(self.frame))

    def box_of(self, label: int) -> Box:
        """In the layer's pixels."""
        found = self.measured.tally
        edges = found.boxes[np.searchsorted(found.labels, label)].reshape(2, 2)
        edges = edges * self.measured.specimen.grid.step / self.step
        return Box(
            *np.floor(edges[0]).astype(int).tolist(), *np.ceil(edges[1]).astype(int).tolist()
        )


class LiveMeasurement(QObject):
    """Edits that come while it works are gathered, and measured together next."""

    changed = Signal()
    """`shown` or `problem`."""
    moved = Signal()
    """The layer has another scale, shift or turn."""

    def __init__(self, parent: QObject, workspace: Workspace) -> None:
        super().__init__(parent)
        self.workspace, self.sessions = workspace, Sessions.of(workspace)
        self.layer: Labels | None = None
        self.session: Session | None = None
        self.shown: Shown | None = None
        self.problem = ""
        self.task: Task | None = None
        self._key: Any = None
        self._description: Any = None
        self._labels: set[int] = set()
        self._box: Box | None = None
        self._is_stale = self._must_start_over = False
        self._waiting: list[Callable[[Shown], object]] = []
        self._timer = single_shot(self, self._advance)
        self.sessions.changed.connect(self._edited)
        regions = NamedRegions.of(workspace)
        for signal in (self.sessions.listed, workspace.inputs_changed, regions.changed):
            signal.connect(self.check)

    @property
    def is_current(self) -> bool:
        is_opening = any(frame.layer is self.layer for frame in self.sessions.openings)
        return not (self.task or self._is_stale or self._timer.isActive() or is_opening)

    def has_new_regions(self) -> bool:
        """Whether `shown` was measured with other regions than the image has now."""
        if self.shown is None:
            return False
        NamedRegions.of(self.workspace).collect()
        present = description_of(self.workspace, self.shown.frame, self.session)
        measured = self.shown.measured.specimen.regions
        return bool(present.get("regions", measured) != measured)

    def follow(self, layer: Labels | None) -> None:
        if layer is not self.layer:
            for emitter, callback in self._listeners():
                emitter.disconnect(callback)
            self.layer = layer
            for emitter, callback in self._listeners():
                emitter.connect(callback)
        self.check()

    def _listeners(self) -> list[tuple[Any, Callable[[Any], None]]]:
        if self.layer is None:
            return []
        callbacks = dict.fromkeys(("paint", "data"), self._changed_directly)
        callbacks |= dict.fromkeys(TRANSFORM_EVENTS, self._moved)
        return [(getattr(self.layer.events, name), call) for name, call in callbacks.items()]

    def _moved(self, event: Any) -> None:
        self.moved.emit()
        self.check()

    def check(self, *_: object) -> None:
        self._timer.start(0)

    def when_current(self, then: Callable[[Shown], object]) -> None:
        """Dropped if the layer goes or cannot be measured."""
        if self.session:
            self.session.collect()
        self._waiting.append(then)
        self.check()

    def _edited(self, session: Session, changed: Any) -> None:
        if session is self.session:
            self._must_start_over |= changed.everything
            if changed.changes:
                self._labels |= changed.labels
                self._box = (self._box or changed.box) | changed.box
            self._is_stale = True
            self.check()

    def _changed_directly(self, event: Any) -> None:
        if self.session is None:
            self._is_stale = self._must_start_over = True
            self.check()

    def _advance(self) -> None:
        layer, sessions = self.layer, self.sessions
        if layer is not None and layer not in self.workspace.viewer.layers:
            layer = None
        frame = None if layer is None else planes.plane_on_show(self.workspace, layer)
        self.session = sessions.find(layer)
        if (key := (frame, self.session)) != self._key:
            self._key, self._is_stale, self._must_start_over = key, True, True
            if self.task:
                self.task.cancel()
            if self.shown and self.shown.frame != frame:
                self._waiting.clear()
                self._show(None)
        if layer is None or frame is None:
            self._is_stale = False
            self._waiting.clear()
            if self.problem:
                self._show(None)
            return
        if self.session is None and frame not in sessions.obstacles:
            sessions.open(layer, adopt=False)
        elif self.task is None:
            self._start(frame)

    def _start(self, frame: Frame) -> None:
        try:
            description = description_of(self.workspace, frame, self.session)
            if not self._is_stale and description == self._description:
                while self.shown and self._waiting:
                    self._waiting.pop(0)(self.shown)
                self._waiting.clear()
                return
            read = specimen_reader(self.workspace, frame, self.session)
        except CmdnetError as error:
            self._failed(error)
            return
        earlier = None if self._must_start_over or not self.shown else self.shown
        labels, box, key = self._labels, self._box, self._key
        self._labels, self._box, self._description = set(), None, description
        self._is_stale = self._must_start_over = False

        def work(task: Task) -> Shown:
            from napari_cmdnet.measurement.measurement import Measurement
            from napari_cmdnet.measurement.object_rows import ObjectRows
            from napari_cmdnet.measurement.plane_rows import summaries

            specimen = replace(read(), **description)
            if earlier:
                measured = earlier.measured.updated(specimen, labels, box, task.monitor)
            else:
                measured = Measurement.of(specimen, task.monitor)
            rows = ObjectRows(measured, earlier.rows if earlier else None)
            return Shown(frame, measured, rows, summaries(measured, rows))

        def done(shown: Shown) -> None:
            self.task = None
            if key == self._key:
                self._show(shown)
            self.check()

        self.task = Task(self, work, done, self._failed)

    def _failed(self, error: Exception) -> None:
        self.task, self._must_start_over = None, True
        self._is_stale = isinstance(error, Cancelled)
        if self._is_stale:
            self.check()
        else:
            self._waiting.clear()
            self._show(None, describe(error))

    def _show(self, shown: Shown | None, problem: str = "") -> None:
        self.shown, self.problem = shown, problem
        self.changed.emit()
