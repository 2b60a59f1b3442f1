"""Find or start the corrections of a plane in the background, and adopt it if they are older.

An opening is a state machine. `Stage` names its states, and `_NEXT_STAGES` has every step that it
may take.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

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
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.editing.merge_prediction import Adoption

OnOpen = Callable[[Session], object]


class EarlierCorrections(InputError):
    """The image has corrections that this layer does not show."""


class Stage(Enum):
    """How far an `Opening` has got."""

    NEW = auto()
    """Nobody has asked for the session yet."""
    READING = auto()
    """A worker reads the plane's prediction and its image's corrections."""
    ADOPTING = auto()
    """The corrections were made on another prediction, so a worker merges this one into them."""
    WAITING = auto()
    """All is ready, but the mouse button is down, and binding would cut a stroke in two."""
    BINDING = auto()
    """The session is being started. Writes to the layer are ours now, and not the user's paint."""
    OPEN = auto()
    """The session has started."""
    FAILED = auto()
    """There will be no session, and `Sessions.obstacles` says why."""
    ABANDONED = auto()
    """The layer was removed meanwhile."""


# After any wait, the layer may be gone, or its project or result may be another and be read anew.
_OUTDATED = {Stage.ABANDONED, Stage.READING}
_READY = {Stage.WAITING, Stage.BINDING}
_NEXT_STAGES = {
    Stage.NEW: {Stage.READING},
    Stage.READING: {Stage.ADOPTING, Stage.FAILED, *_READY, *_OUTDATED},
    Stage.ADOPTING: {Stage.FAILED, *_READY, *_OUTDATED},
    Stage.WAITING: {*_READY, *_OUTDATED},
    Stage.BINDING: {Stage.OPEN, Stage.FAILED},
}
"""A stage that is not a key here is final."""


class _Found(NamedTuple):
    """What the stage of reading hands on."""

    base: LabelPlane
    """The labels that the layer was made from, with their image."""
    prediction: Prediction
    """The same labels, in the form that corrections start from."""
    corrections: "Corrections"


class Opening:
    """The way from a plane of a Labels layer to its session, one `Stage` at a time.

    Args:
        sessions: Gets the session, or the reason why there is none.
        frame: The plane to open.
        owner: The owner of the background tasks.
    """

    def __init__(self, sessions: SessionRegistry, frame: Frame, owner: QObject) -> None:
        self.stage = Stage.NEW
        self._sessions = sessions
        self._frame = frame
        self._owner = owner
        self._callbacks: list[OnOpen] = []
        self._may_adopt = False
        """Whether any caller allows the layer to take on corrections that it does not show."""
        self._read_with: tuple[Path, object] | None = None
        """The project and the layer's result when reading last began."""

    def request(self, then: OnOpen | None, adopt: bool) -> None:
        """Add a caller's wishes, as in `Sessions.open`. The first request starts the work."""
        if then:
            self._callbacks.append(then)
        self._may_adopt |= adopt
        if self.stage is Stage.NEW:
            self._read()

    def _enter(self, stage: Stage, obstacle: Exception | None = None) -> None:
        """Move to another stage, and tell the sessions if it is a final one."""
        assert stage in _NEXT_STAGES.get(self.stage, ()), f"{self.stage} cannot lead to {stage}"
        self.stage = stage
        if stage not in _NEXT_STAGES:
            self._sessions.end_opening(self._frame, obstacle)

    def _read(self) -> None:
        self._enter(Stage.READING)
        workspace = self._sessions.workspace
        project = workspace.project
        name = str(self._frame.layer.name)
        classes = self._frame.layer.metadata.get(CLASSES)
        self._read_with = self._project_and_result()
        self._may_adopt |= bool(classes)
        try:
            read_base = LabelLayer(workspace, self._frame).base_reader()
        except CmdnetError as error:
            self._fail(error)
            return

        def work(task: Task) -> _Found:
            return _find_corrections(read_base(), project, name, classes)

        Task(self._owner, work, self._on_read, self._fail)

    def _on_read(self, found: _Found) -> None:
        """Decide whether to bind the corrections as they are, to adopt first, or to fail."""
        if self._leave_if_outdated(found.corrections):
            return
        in_use = self._corrections_in_use(found)
        if in_use:
            found = found._replace(corrections=in_use)
        corrections = found.corrections
        is_same_run = corrections.rests_on(found.prediction)
        is_repeated_run = is_same_run and found.base.provenance is not None and in_use is None
        if corrections.step_count and not (self._may_adopt or is_repeated_run):
            self._fail(EarlierCorrections(f"{corrections.subject.name} has saved corrections."))
        elif is_same_run:
            self._on_ready(found)
        else:
            self._enter(Stage.ADOPTING)
            done = partial(self._on_ready, found)
            adopt_in_background(self._owner, corrections, found.prediction, done, self._fail)

    def _on_ready(self, found: _Found) -> None:
        if self._sessions.defer_during_drag(partial(self._on_ready, found)):
            self._enter(Stage.WAITING)
        elif not self._leave_if_outdated(found.corrections):
            self._bind(found)

    def _bind(self, found: _Found) -> None:
        """Start the session, and carry over what was painted while it opened."""
        from napari_cmdnet.editing.painting import transfer_stroke

        self._enter(Stage.BINDING)
        corrections = found.corrections
        predicted = found.prediction.labels[0]
        is_fresh = not corrections.entries
        try:
            stroke = _find_paint(self._frame, found.prediction)
            session = self._sessions.bind(self._frame, corrections)
        except CmdnetError as error:
            self._fail(error)
            return
        self._enter(Stage.OPEN)
        if stroke and is_fresh:  # the paint is still in the layer
            session.collect(everywhere=True)
        elif stroke and predicted.shape == corrections.grid.shape:
            session.do(
                lambda state: state.apply(transfer_stroke(state, stroke, predicted), "Paint")
            )
        for callback in self._callbacks:
            callback(session)

    def _fail(self, error: Exception) -> None:
        self._enter(Stage.FAILED, obstacle=error)
        if self._may_adopt:
            show_error(f"These labels cannot be corrected. {describe(error)}")
            self._sessions.report_refusal(self._frame.layer, error)
        elif isinstance(error, EarlierCorrections) and not self._sessions.workspace.has_study:
            show_info("This image has saved corrections. You can bring them in under Correct.")

    def _project_and_result(self) -> tuple[Path, object]:
        workspace = self._sessions.workspace
        output = workspace.output_of(self._frame.layer)
        return workspace.project, output.result if output else None

    def _leave_if_outdated(self, corrections: "Corrections") -> bool:
        """Give up if the layer is gone, or read anew if it has changed. Return whether either was.

        The corrections are then closed, unless another layer shows them.
        """
        sessions = self._sessions
        if self._frame.layer not in sessions.workspace.viewer.layers:
            self._enter(Stage.ABANDONED)
        elif self._read_with != self._project_and_result():
            self._read()
        else:
            return False
        if all(session.corrections is not corrections for session in sessions.all):
            sessions.retire(corrections)
        return True

    def _corrections_in_use(self, found: _Found) -> "Corrections | None":
        """Return the same corrections as another layer has them, if it shows any edits."""
        folder = found.corrections.folder
        other = next((one for one in self._sessions.all if one.corrections.folder == folder), None)
        if other is None or not other.corrections.entries:
            return None
        other.collect()
        if found.base.source:
            other.corrections.attach(found.base.source, found.base.path)
        return other.corrections


def _find_corrections(
    base: LabelPlane, project: Path, name: str, classes: dict[int, str] | None
) -> _Found:
    """Open the saved corrections that labels belong to, or start afresh. For a worker.

    Args:
        base: The labels that the layer was made from.
        project: The project's folder.
        name: The layer's name.
        classes: Those that the labels were imported with.
    """
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.editing.painting import to_uint32_labels

    if base.provenance is None:
        base = replace(base, levels=[to_uint32_labels(base.labels[...], name)])
    prediction = Prediction.from_plane(base)
    corrections = Corrections.of_prediction(
        prediction, project, base.source, base.path, name, base.objects
    )
    corrections.prepare()
    if classes and not corrections.entries:  # else it was imported before, and corrected
        corrections.set_classes(classes)
    return _Found(base, prediction, corrections)


def _find_paint(frame: Frame, prediction: Prediction) -> "Change | None":
    """Return how a plane of a layer differs from its prediction, if it can be painted on."""
    from napari_cmdnet.editing.painting import find_painted_change

    predicted = prediction.labels[0]
    if not planes.is_in_memory(frame.layer) or planes.shape_of(frame) != predicted.shape:
        return None
    whole = Box.from_shape(predicted.shape)
    return find_painted_change(predicted, frame.layer.data[planes.plane_key(frame)], whole, whole)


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
