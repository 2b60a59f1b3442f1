"""Find or start the corrections of a plane in the background, and adopt it if they are older."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import QObject

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.label_layers import CLASSES, LabelLayer
from napari_cmdnet.plugin.model.session import Session, SessionRegistry
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project.predictions import Prediction

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.editing.merge_prediction import Adoption

OnOpen = Callable[[Session], object]


class EarlierCorrections(InputError):
    """The image has corrections that this layer does not show."""


class Opening:
    """The steps from a plane of a Labels layer to its session.

    1. `_begin` reads the plane's prediction and its image's corrections on a worker.
    2. `_on_read` checks whether those corrections were made on that prediction. If they were not,
       the prediction is adopted into them on a worker, or the opening fails.
    3. `_bind` starts the session.

    It begins anew if the project or the layer's result changes meanwhile.

    Args:
        sessions: Gets the session, or the reason why there is none.
        frame: The plane to open.
        owner: The owner of the background tasks.
    """

    def __init__(self, sessions: SessionRegistry, frame: Frame, owner: QObject) -> None:
        self._sessions = sessions
        self._frame = frame
        self._owner = owner
        self._callbacks: list[OnOpen] = []
        self._may_adopt = False
        self._has_begun = False
        self.is_binding = False
        """True in the last step, when writes to the layer are ours and not the user's paint."""

    def request(self, then: OnOpen | None, adopt: bool) -> None:
        """Add a caller's wishes, as in `Sessions.open`. The first request starts the work."""
        if then:
            self._callbacks.append(then)
        self._may_adopt |= adopt
        if not self._has_begun:
            self._has_begun = True
            self._begin()

    def _begin(self) -> None:
        workspace = self._sessions.workspace
        layer = self._frame.layer
        name = str(layer.name)
        classes = layer.metadata.get(CLASSES)
        project = workspace.project
        self._begun_with = self._project_and_result()
        self._may_adopt |= bool(classes)
        try:
            read_base = LabelLayer(workspace, self._frame).base_reader()
        except CmdnetError as error:
            self._fail(error)
            return

        def work(task: Task) -> "tuple[LabelPlane, Prediction, Corrections]":
            from napari_cmdnet.editing.corrections import Corrections
            from napari_cmdnet.editing.painting import to_uint32_labels

            base = read_base()
            if base.provenance is None:
                base = replace(base, levels=[to_uint32_labels(base.labels[...], name)])
            prediction = Prediction.from_plane(base)
            corrections = Corrections.of_prediction(
                prediction, project, base.source, base.path, name, base.objects
            )
            corrections.prepare()
            if classes and not corrections.entries:  # else it was imported before, and corrected
                corrections.set_classes(classes)
            return base, prediction, corrections

        Task(self._owner, work, self._on_read, self._fail)

    def _project_and_result(self) -> tuple[Path, object]:
        workspace = self._sessions.workspace
        output = workspace.output_of(self._frame.layer)
        return workspace.project, output.result if output else None

    def _drop_if_outdated(self) -> bool:
        """End if the layer is gone, or begin anew if it has changed. Return whether either was."""
        if self._frame.layer not in self._sessions.workspace.viewer.layers:
            self._sessions.end_opening(self._frame)
            return True
        if self._begun_with != self._project_and_result():
            self._begin()
            return True
        return False

    def _on_read(self, outcome: "tuple[LabelPlane, Prediction, Corrections]") -> None:
        base, prediction, corrections = outcome
        if self._drop_if_outdated():
            self._sessions.retire(corrections)
            return
        live = [one for one in self._sessions.all if one.corrections.folder == corrections.folder]
        is_shown_elsewhere = bool(live and live[0].corrections.entries)
        if is_shown_elsewhere:
            live[0].collect()
            corrections = live[0].corrections
            if base.source:
                corrections.attach(base.source, base.path)
        is_same = corrections.rests_on(prediction)
        is_from_model = prediction.record.provenance is not None
        is_repeated_run = is_same and is_from_model and not is_shown_elsewhere
        if corrections.step_count and not (self._may_adopt or is_repeated_run):
            self._fail(EarlierCorrections(f"{corrections.subject.name} has saved corrections."))
        elif is_same:
            self._bind(corrections, prediction)
        else:
            bind = partial(self._bind, corrections, prediction)
            adopt_in_background(self._owner, corrections, prediction, bind, self._fail)

    def _bind(self, corrections: "Corrections", prediction: Prediction) -> None:
        """Start the session, and carry over what was painted while it opened."""
        from napari_cmdnet.editing.painting import find_painted_change, transfer_stroke

        sessions = self._sessions
        if sessions.defer_during_drag(partial(self._bind, corrections, prediction)):
            return  # binding now would cut a stroke in two
        if self._drop_if_outdated():
            if all(session.corrections is not corrections for session in sessions.all):
                sessions.retire(corrections)
            return
        frame = self._frame
        predicted = prediction.labels[0]
        stroke = None
        is_fresh = not corrections.entries
        self.is_binding = True
        try:
            if planes.is_in_memory(frame.layer) and planes.shape_of(frame) == predicted.shape:
                whole = Box.from_shape(predicted.shape)
                stroke = find_painted_change(
                    predicted, frame.layer.data[planes.plane_key(frame)], whole, whole
                )
            session = sessions.bind(frame, corrections)
        except CmdnetError as error:
            self._fail(error)
            return
        sessions.end_opening(frame)
        if stroke and is_fresh:  # the paint is still in the layer
            session.collect(everywhere=True)
        elif stroke and predicted.shape == corrections.grid.shape:
            session.do(
                lambda state: state.apply(transfer_stroke(state, stroke, predicted), "Paint")
            )
        for callback in self._callbacks:
            callback(session)

    def _fail(self, error: Exception) -> None:
        self._sessions.end_opening(self._frame, obstacle=error)
        if self._may_adopt:
            show_error(f"These labels cannot be corrected. {describe(error)}")
            self._sessions.report_refusal(self._frame.layer, error)
        elif isinstance(error, EarlierCorrections):
            show_info("This image has saved corrections. The Correct widget brings them in.")


def adopt_in_background(
    owner: QObject,
    corrections: "Corrections",
    prediction: Prediction,
    done: Callable[[], object],
    failed: Callable[[Exception], object],
) -> None:
    """Merge a new prediction into corrections, and keep what the user has checked.

    The merge is planned on a worker, and planned again if the user has edited meanwhile.
    """
    from napari_cmdnet.editing.merge_prediction import plan_adoption

    def commit(adoption: "Adoption") -> None:
        try:
            is_done = corrections.commit(adoption)
        except CmdnetError as error:
            failed(error)
            return
        if is_done:
            done()
        else:
            adopt_in_background(owner, corrections, prediction, done, failed)

    state = corrections.snapshot()
    Task(owner, lambda task: plan_adoption(state, prediction, task.monitor), commit, failed)
