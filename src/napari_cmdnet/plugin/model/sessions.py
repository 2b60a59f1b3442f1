"""Track which Labels layers of a viewer are being corrected. Every widget goes through this.

    sessions = Sessions.of(viewer)
    sessions.find(layer)              # its Session or None; `.corrections` is the core object
    sessions.open(layer, then=...)    # get one, in the background
    sessions.binding(layer)           # its image and present labels, with or without one
    session.do(lambda corrections: corrections.classify([7], "tumour"))

One image has one set of corrections for each kind of object. So opening a new Segment output of a
corrected image *adopts* it: what was approved, corrected or deleted is kept, the rest is new, the
older layer goes, and one undo brings it all back.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from napari.utils.events import Event
from qtpy.QtCore import QObject, Qt, Signal

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT, ImageInput
from napari_cmdnet.plugin.model.label_layers import LabelLayer
from napari_cmdnet.plugin.model.opening import OnOpen, Opening, Stage
from napari_cmdnet.plugin.model.pixel_sizes import PixelSizeKeeper
from napari_cmdnet.plugin.model.saved_corrections import SavedCorrectionsFinder
from napari_cmdnet.plugin.model.session import Edit, Session
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.unsaved import UnsavedWarning
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import MouseEvent, override_history, restore_history
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import describe
from napari_cmdnet.project.autosave import wait_for_saves

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections
    from napari_cmdnet.editing.history import EditSummary

_PAINTING_MODES = ("paint", "erase", "fill", "polygon")


class Sessions(QObject):
    """All the correction sessions of one viewer.

    Once it exists, paint on any Segment output is saved, with or without the Correct widget.
    """

    listed = Signal()
    """A session began or ended, or `obstacles` changed."""
    changed = Signal(object, object)
    """The Session and its `EditSummary`, after any edit, undo or redo."""
    refused = Signal(object, object)
    """A layer, and the exception that kept it from being edited or opened."""
    saving_changed = Signal()
    """`is_saved` or `save_error` may have changed."""
    _soon = Signal(object)
    """Calls a function in a later turn of the event loop, from any thread."""

    @classmethod
    def of(cls, viewer: ViewerModel | Workspace) -> "Sessions":
        """Return the one instance of a viewer or its workspace, which is made on first use."""
        workspace = viewer if isinstance(viewer, Workspace) else Workspace.of(viewer)
        return workspace.findChild(cls) or cls(workspace)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.workspace = workspace
        self.all: list[Session] = []
        self.obstacles: dict[Frame, Exception] = {}
        """Why a plane that was asked for has no session."""
        self.openings: dict[Frame, Opening] = {}
        """The planes whose session is being prepared in the background."""
        self._after_drag: list[Callable[[], object]] | None = None
        """What waits for the mouse button to be released. None while that is up."""
        self._closing: list[Corrections] = []
        self._watched: dict[Layer, object] = {}
        """The result that each output's labels layer held when it was last looked at."""
        self._warning = UnsavedWarning(workspace, "corrections", self._save_now)
        self._sizes = PixelSizeKeeper(workspace)
        self._sizes.changed.connect(self._pixel_size_changed)
        self.saved = SavedCorrectionsFinder(self, parent=self)
        self._soon.connect(self._call, Qt.ConnectionType.QueuedConnection)
        workspace.outputs_changed.connect(self._outputs_changed)
        workspace.project_changed.connect(self._project_changed)
        workspace.viewer.mouse_drag_callbacks.append(self._on_drag)
        workspace.viewer.layers.events.removed.connect(self._layer_removed)
        self._outputs_changed()

    @property
    def save_error(self) -> str | None:
        """Why some corrections cannot be saved, or None."""
        errors = (corrections.save_error for corrections in self._open_corrections())
        return next(filter(None, errors), None)

    @property
    def is_saved(self) -> bool:
        """Whether every edit is on disk."""
        return all(corrections.is_saved for corrections in self._open_corrections())

    def find(self, layer: Layer | None) -> Session | None:
        """Return the session of a layer's displayed plane, or that of an editing window."""
        own = [one for one in self.all if layer in one.layers and not one.is_outdated]
        frame = planes.displayed_plane(self.workspace, own[0].layer) if own else None
        return next((session for session in own if session.frame == frame), None)

    def binding(self, layer: Labels) -> LabelLayer:
        """Return the binding of a layer's displayed plane. An editing window means its slide."""
        owner = next((session.layer for session in self.all if layer in session.layers), layer)
        return self.binding_at(planes.displayed_plane(self.workspace, owner))

    def binding_at(self, frame: Frame) -> LabelLayer:
        """Return the binding of one plane of a Labels layer."""
        own = (one for one in self.all if one.frame == frame and not one.is_outdated)
        return LabelLayer(self.workspace, frame, next(own, None))

    def bindings(self, layer: Labels) -> list[LabelLayer]:
        """Return the binding of each of a layer's planes, in raster order."""
        displayed = self.binding(layer).frame
        indices = np.ndindex(planes.stack_shape_of(displayed))
        return [self.binding_at(replace(displayed, index=index)) for index in indices]

    def open(self, layer: Labels, then: OnOpen | None = None, adopt: bool = True) -> None:
        """Start a session for a layer's displayed plane, in the background, unless it has one.

        Args:
            layer: The labels to correct.
            then: Called with the session once it is open. If it cannot be, `refused` is emitted.
            adopt: If False, a layer that would first have to take on saved corrections stays
                closed.
        """
        session = self.find(layer)
        if session is None:
            self._open(planes.displayed_plane(self.workspace, layer), then, adopt)
        elif then:
            then(session)

    def image_of(self, session: Session) -> ImageInput | None:
        """Return the open image that a session's labels belong to."""
        return LabelLayer(self.workspace, session.frame, session).image

    def bind(self, frame: Frame, corrections: "Corrections") -> Session:
        """Start a session in which a plane shows these corrections, in place of any that did."""
        replaced = [other for other in self.all if other.corrections.folder == corrections.folder]
        for other in replaced:
            is_ours = other.output is not None or OUTPUT in other.layer.metadata
            self.end(other, keep_open=other.corrections is corrections)
            if is_ours and other.corrections.entries and other.layer.ndim == 2:
                self._remove_layer(other.layer)
        session = Session(self.workspace, frame, corrections)
        self.all.append(session)
        self.obstacles.pop(frame, None)
        session.changed.connect(self._session_changed)
        session.refused.connect(self._session_refused)
        session.layers_changed.connect(self._take_over_undo)
        corrections.saving_changed.connect(self._report_saving, unique=True)
        frame.layer.events.data.connect(self._data_replaced)
        self._take_over_undo()
        self._update_pixel_size(session)  # it may have changed since the labels were made
        if frame.layer.ndim > 2 and planes.is_in_memory(frame.layer):
            self._share_next_label(session, at_least=int(frame.layer.data.max()) + 1)
        if damage := corrections.damage:
            show_error(damage)
        self.listed.emit()
        return session

    def end(self, session: Session, keep_open: bool = False) -> None:
        """End a session and, unless `keep_open`, close its corrections once they are saved."""
        self.close_window(session)
        session.close()
        self.all.remove(session)
        if not any(other.layer is session.layer for other in self.all):
            restore_history(session.layer)
        if not keep_open:
            self.retire(session.corrections)
        if session.is_unused:  # without its session, it would not be this image's labels
            self._soon.emit(lambda: self._remove_layer(session.layer))
        self.listed.emit()

    def retire(self, corrections: "Corrections") -> None:
        """Close corrections that no layer shows, as soon as they are saved."""
        corrections.saving_changed.connect(self._report_saving, unique=True)
        self._closing.append(corrections)
        self._check_saving()

    def close_retired(self) -> None:
        """Wait until the corrections that no layer shows are saved, and close them."""
        wait_for_saves()
        self._check_saving()

    def close_window(self, session: Session) -> None:
        """Close a slide's editing window, and remove its layer."""
        layer = session.close_window()
        if layer is not None:
            # Not now: napari may be in the middle of removing layers.
            self._soon.emit(lambda: self._remove_layer(layer))

    def defer_during_drag(self, function: Callable[[], object]) -> bool:
        """If the mouse button is down, call `function` on its release and return True."""
        if self._after_drag is None:
            return False
        self._after_drag.append(function)
        return True

    def end_opening(self, frame: Frame, obstacle: Exception | None = None) -> None:
        """Note that a plane is no longer being opened and, if that failed, why."""
        del self.openings[frame]
        if obstacle is not None:
            self.obstacles[frame] = obstacle
            self.listed.emit()

    def report_refusal(self, layer: Layer, error: Exception) -> None:
        """Tell the widgets why a layer could not be edited or opened."""
        self.refused.emit(layer, error)

    def _open(self, frame: Frame, then: OnOpen | None, adopt: bool) -> None:
        self._end_outdated()
        self.obstacles.pop(frame, None)
        if frame not in self.openings:
            self.openings[frame] = Opening(self, frame, owner=self)
        self.openings[frame].request(then, adopt)

    def _end_outdated(self) -> None:
        for session in [session for session in self.all if session.is_outdated]:
            self.end(session)

    def _call(self, function: Callable[[], object]) -> None:
        function()

    def _remove_layer(self, layer: Layer) -> None:
        if layer in self.workspace.viewer.layers:
            self.workspace.viewer.layers.remove(layer)

    def _forget_obstacles(self, layer: Layer) -> None:
        self.obstacles = {
            frame: error for frame, error in self.obstacles.items() if frame.layer is not layer
        }

    # Keeping the sessions in step

    def _take_over_undo(self) -> None:
        """Send napari's Undo and Redo to the corrections, so that all edits have one history."""
        for session in self.all:
            for layer in session.layers:
                undo = _HistoryStep(self, layer, lambda corrections: corrections.undo())
                redo = _HistoryStep(self, layer, lambda corrections: corrections.redo())
                override_history(layer, undo, redo)

    def _share_next_label(self, session: Session, at_least: int = 0) -> None:
        """Give all planes of a stack the same next label, so that none uses another's labels."""
        siblings = [other.corrections for other in self.all if other.layer is session.layer]
        unused = max(at_least, *(corrections.next_label for corrections in siblings))
        for corrections in siblings:
            corrections.next_label = unused

    def _pixel_size_changed(self, image: ImageInput) -> None:
        for session in self.all:
            if self.image_of(session) == image:
                self._update_pixel_size(session)

    def _update_pixel_size(self, session: Session) -> None:
        image = self.image_of(session)
        size = image.pixel_size()[0] if image else None
        if size:
            try:
                session.corrections.set_pixel_size(size)
            except StorageError as error:
                show_error(f"The pixel size is not saved. {error}")

    def _session_changed(self, changed: "EditSummary") -> None:
        session = self.sender()
        assert isinstance(session, Session)
        self._share_next_label(session)
        if image := self.image_of(session):
            self._sizes.keep_with_corrections(image)
        self.changed.emit(session, changed)
        self.saving_changed.emit()

    def _session_refused(self, error: Exception) -> None:
        if isinstance(error, StorageError):
            show_error(describe(error))
        session = self.sender()
        assert isinstance(session, Session)
        self.report_refusal(session.layer, error)

    # Saving

    def _open_corrections(self) -> "list[Corrections]":
        return [*(session.corrections for session in self.all), *self._closing]

    def _save_now(self) -> str | None:
        for session in self.all:
            session.collect()
        wait_for_saves()
        return self.save_error

    def _report_saving(self) -> None:
        """Pass news from the saver's thread on to the window's."""
        with suppress(RuntimeError):  # the window has closed, and the saver goes on without it
            self._soon.emit(self._check_saving)

    def _check_saving(self) -> None:
        """Close the retired corrections that are saved by now, and show the state of saving."""
        for corrections in [one for one in self._closing if one.is_saved]:
            self._closing.remove(corrections)
            corrections.close()
            if corrections.entries:
                self._soon.emit(self.saved.search_again)
        self._warning.show(self.save_error)
        self.saving_changed.emit()

    # Events of the viewer and the workspace

    def _outputs_changed(self) -> None:
        """Watch each newly finished output for paint, and open it if its image has corrections."""
        for output in self.workspace.outputs:
            layer = output.labels
            if layer is None or output.result is None or self._watched.get(layer) is output.result:
                continue
            self._watched[layer] = output.result
            layer.events.paint.connect(self._output_painted)
            layer.events.mode.connect(self._mode_changed)
            self._forget_obstacles(layer)
            if self.saved.has_corrections(output.job.source):
                self.open(layer, adopt=False)
            self.listed.emit()

    def _on_drag(self, viewer: ViewerModel, event: MouseEvent) -> Iterator[None]:
        waiting = self._after_drag or []
        self._after_drag = waiting
        yield
        while event.type == "mouse_move":
            yield
        self._after_drag = None
        for function in waiting:
            self._soon.emit(function)

    def _mode_changed(self, event: Event) -> None:
        """Open a layer when the brush is picked, so that the first stroke is saved promptly."""
        frame = planes.displayed_plane(self.workspace, event.source)
        if event.mode in _PAINTING_MODES and frame not in self.obstacles:
            self.open(event.source, adopt=False)

    def _output_painted(self, event: Event) -> None:
        """Open each painted plane that has no session yet."""
        layer = event.source
        painted = planes.painted_boxes(layer, planes.label_axes(self.workspace, layer), event)
        already_open = {session.frame for session in self.all if not session.is_outdated}
        for frame in painted.keys() - already_open:
            opening = self.openings.get(frame)
            is_own_write = opening is not None and opening.stage is Stage.BINDING
            if not is_own_write:
                self._open(frame, then=None, adopt=True)

    def _data_replaced(self, event: Event) -> None:
        self._soon.emit(self._end_outdated)

    def _layer_removed(self, event: Event) -> None:
        layer = event.value
        self._watched.pop(layer, None)
        self._forget_obstacles(layer)
        for session in self.all.copy():
            if session.layer is layer:
                self.end(session)
            elif layer in session.layers:
                session.close_window()

    def _project_changed(self) -> None:
        """Move the open corrections to the new project, unless that has its own version."""
        self.obstacles.clear()
        for corrections in self._open_corrections():
            session = next((one for one in self.all if one.corrections is corrections), None)
            if session and not corrections.entries:
                self.end(session)
                continue
            try:
                corrections.move_to(self.workspace.project)
            except StorageError as error:
                show_info(f"{error} Those that are open stay in {corrections.folder.parents[1]}.")
        self._check_saving()


@dataclass
class _HistoryStep:
    """Undo or redo in the corrections of whichever plane of a layer is displayed."""

    sessions: Sessions = field(repr=False)
    layer: Labels = field(repr=False)
    step: Edit

    def __call__(self) -> None:
        self.sessions.open(self.layer, lambda session: session.do(self.step))
