"""Find or start the corrections of a plane in the background, and adopt it if they are older."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QObject

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.origins import CLASSES, Origin, origin_reader
from napari_cmdnet.plugin.model.outputs import OBJECTS
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project.predictions import Prediction

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.plugin.model.sessions import Sessions


class EarlierCorrections(InputError):
    """The image has corrections that this layer does not show."""


def adopt_later(
    owner: QObject,
    corrections: "Corrections",
    prediction: Prediction,
    done: Callable[[], object],
    failed: Callable[[Exception], object],
) -> None:
    """Plans in a worker, and again if the user has edited meanwhile."""
    from napari_cmdnet.editing.merge_prediction import plan_adoption

    def commit(adoption: Any) -> None:
        try:
            is_done = corrections.commit(adoption)
        except CmdnetError as error:
            failed(error)
        else:
            done() if is_done else adopt_later(owner, corrections, prediction, done, failed)

    state = corrections.snapshot()
    Task(owner, lambda task: plan_adoption(state, prediction, task.monitor), commit, failed)


class Opening:
    def __init__(self, sessions: "Sessions", frame: Frame) -> None:
        self._sessions, self._frame = sessions, frame
        self._waiting: list[Callable[[Session], object]] = []
        self._adopt = self._has_begun = self.is_binding = False

    def ask(self, then: Callable[[Session], object] | None, adopt: bool) -> None:
        self._waiting += [then] if then else []
        self._adopt |= adopt
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _begin(self) -> None:
        workspace, name = self._sessions.workspace, str(self._frame.layer.name)
        self._made_from = self._inputs()
        classes = self._frame.layer.metadata.get(CLASSES)
        objects = self._frame.layer.metadata.get(OBJECTS)
        self._adopt |= bool(classes)
        try:
            read, project = origin_reader(workspace, self._frame), workspace.project
        except CmdnetError as error:
            self._failed(error)
            return

        def work(task: Task) -> "tuple[Origin, Corrections]":
            from napari_cmdnet.editing.corrections import Corrections

            first, source, path = origin = read()
            corrections = Corrections.of_prediction(first, project, source, path, name, objects)
            corrections.prepare()
            if classes and not corrections.entries:  # or it was imported before, and corrected
                corrections.set_classes(classes)
            return origin, corrections

        Task(self._sessions, work, self._read, self._failed)

    def _inputs(self) -> tuple[Any, ...]:
        workspace = self._sessions.workspace
        output = workspace.output_of(self._frame.layer)
        return workspace.project, output and output.result

    def _is_still_wanted(self) -> bool:
        if self._frame.layer not in self._sessions.workspace.viewer.layers:
            del self._sessions.openings[self._frame]
        elif self._made_from != self._inputs():
            self._begin()
        else:
            return True
        return False

    def _read(self, outcome: "tuple[Origin, Corrections]") -> None:
        (prediction, source, path), corrections = outcome
        if not self._is_still_wanted():
            self._sessions.retire(corrections)
            return
        live = [s for s in self._sessions.all if s.corrections.folder == corrections.folder]
        is_shown = bool(live and live[0].corrections.entries)
        if is_shown:
            live[0].collect()
            corrections = live[0].corrections
            if source:
                corrections.attach(source, path)
        is_same = corrections.rests_on(prediction)
        is_plain = is_same and not is_shown and prediction.record.provenance is not None
        if corrections.step_count and not (self._adopt or is_plain):
            self._failed(EarlierCorrections(f"{corrections.subject.name} has saved corrections."))
        elif is_same:
            self._bind(corrections, prediction)
        else:
            bind = partial(self._bind, corrections, prediction)
            adopt_later(self._sessions, corrections, prediction, bind, self._failed)

    def _bind(self, corrections: "Corrections", prediction: Prediction) -> None:
        """What was painted while it opened is carried over."""
        from napari_cmdnet.editing.painting import difference, transplanted

        if (waiting := self._sessions.after_drag) is not None:  # or a stroke would be cut in two
            waiting.append(partial(self._bind, corrections, prediction))
            return
        if not self._is_still_wanted():
            if all(s.corrections is not corrections for s in self._sessions.all):
                self._sessions.retire(corrections)
            return
        frame, origin, stroke = self._frame, prediction.labels[0], None
        is_fresh, self.is_binding = not corrections.entries, True
        try:
            if planes.is_in_memory(frame.layer) and planes.shape_of(frame) == origin.shape:
                whole = Box.of(origin.shape)
                stroke = difference(origin, frame.layer.data[planes.key_of(frame)], whole, whole)
            session = self._sessions.bind(frame, corrections)
        except CmdnetError as error:
            self._failed(error)
            return
        del self._sessions.openings[frame]
        if stroke and is_fresh:
            session.collect(everywhere=True)
        elif stroke and origin.shape == corrections.grid.shape:
            session.do(lambda c: c.apply(transplanted(c, stroke, origin), "Paint"))
        for then in self._waiting:
            then(session)

    def _failed(self, error: Exception) -> None:
        sessions = self._sessions
        del sessions.openings[self._frame]
        sessions.obstacles[self._frame] = error
        sessions.listed.emit()
        if self._adopt:
            show_error(f"These labels cannot be corrected. {describe(error)}")
            sessions.refused.emit(self._frame.layer, error)
        elif isinstance(error, EarlierCorrections):
            show_info("This image has saved corrections. The Correct widget brings them in.")
