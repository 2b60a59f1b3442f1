"""Which Labels layers of a viewer are being corrected. Every widget goes through this.

    sessions = Sessions.of(viewer)
    sessions.find(layer)              # its Session or None; `.corrections` is the core object
    sessions.open(layer, then=...)    # get one, in the background
    session.do(lambda corrections: corrections.classify([7], "tumour"))

One image has one set of corrections for each kind of object. So opening a new Segment output of a
corrected image *adopts* it: what was approved, corrected or deleted is kept, the rest is new, the
older layer goes, and one undo brings it all back.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from napari.layers import Labels, Layer
from qtpy.QtCore import QObject, Qt, Signal

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT, Input
from napari_cmdnet.plugin.model.opening import Opening
from napari_cmdnet.plugin.model.origins import image_under
from napari_cmdnet.plugin.model.pixel_sizes import PixelSizeKeeper
from napari_cmdnet.plugin.model.saved_corrections import Offers
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.unsaved import UnsavedWarning
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import describe
from napari_cmdnet.project.autosave import wait_for_saves

if TYPE_CHECKING:
    from napari_cmdnet.editing.corrections import Corrections

Then = Callable[[Session], object]


class Sessions(QObject):
    """Once it exists, paint on any Segment output is saved, with or without the Correct widget."""

    listed = Signal()
    """A session began or ended, or `obstacles` changed."""
    changed = Signal(object, object)
    """The Session and its `Changed`, after any edit, undo or redo."""
    refused = Signal(object, object)
    """A layer, and the exception that kept it from being edited or opened."""
    saving_changed = Signal()
    _soon = Signal(object)

    @classmethod
    def of(cls, viewer: Any) -> "Sessions":
        workspace = viewer if isinstance(viewer, Workspace) else Workspace.of(viewer)
        return workspace.findChild(cls) or cls(workspace)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.workspace = workspace
        self.all: list[Session] = []
        self.obstacles: dict[Frame, Exception] = {}
        """Why a plane that was asked for has no session."""
        self.openings: dict[Frame, Opening] = {}
        self.after_drag: list[Callable[[], object]] | None = None
        """What waits for the mouse button to be released, while it is down."""
        self._closing: list[Corrections] = []
        self._watched: dict[Layer, object] = {}
        self._warning = UnsavedWarning(workspace, "corrections", self._save_now)
        self._sizes = PixelSizeKeeper(workspace)
        self._sizes.changed.connect(self._pixel_size_changed)
        self.offers = Offers(self)
        self._soon.connect(self._call, Qt.ConnectionType.QueuedConnection)
        workspace.outputs_changed.connect(self._outputs_changed)
        workspace.project_changed.connect(self._project_changed)
        workspace.viewer.mouse_drag_callbacks.append(self._dragged)
        workspace.viewer.layers.events.removed.connect(self._layer_removed)
        self._outputs_changed()

    def find(self, layer: Layer | None) -> Session | None:
        """Of the plane that is on show. A slide's editing window counts as its layer."""
        own = [s for s in self.all if layer in s.layers and not s.is_outdated]
        frame = planes.plane_on_show(self.workspace, own[0].layer) if own else None
        return next((session for session in own if session.frame == frame), None)

    def open(self, layer: Labels, then: Then | None = None, adopt: bool = True) -> None:
        """`then` is called once it is open; if it cannot be, `refused` is emitted.

        Without `adopt`, a layer that would first have to take on saved corrections stays closed.
        """
        if session := self.find(layer):
            if then:
                then(session)
        else:
            self._open(planes.plane_on_show(self.workspace, layer), then, adopt)

    def image_of(self, session: Session) -> Input | None:
        """Return the open image that a session's labels belong to."""
        return image_under(self.workspace, session.frame, session)

    @property
    def save_error(self) -> str | None:
        return next(filter(None, (c.save_error for c in self._corrections())), None)

    @property
    def is_saved(self) -> bool:
        return all(corrections.is_saved for corrections in self._corrections())

    def bind(self, frame: Frame, corrections: "Corrections") -> Session:
        """Make a plane show these corrections, in place of any that did."""
        for other in [s for s in self.all if s.corrections.folder == corrections.folder]:
            is_ours = other.output is not None or OUTPUT in other.layer.metadata
            self.end(other, keep_open=other.corrections is corrections)
            if is_ours and other.corrections.entries and other.layer.ndim == 2:
                self._remove(other.layer)
        session = Session(self.workspace, frame, corrections)
        self.all.append(session)
        self.obstacles.pop(frame, None)
        session.changed.connect(self._session_changed)
        session.refused.connect(self._session_refused)
        session.layers_changed.connect(self._take_over_undo)
        corrections.saving_changed.connect(self._report_saving, unique=True)
        frame.layer.events.data.connect(self._data_replaced)
        self._take_over_undo()
        self._take_pixel_size(session)  # it may have changed since the labels were made
        if frame.layer.ndim > 2 and planes.is_in_memory(frame.layer):
            self._share_labels(session, int(frame.layer.data.max()) + 1)
        if damage := corrections.damage:
            show_error(damage)
        self.listed.emit()
        return session

    def end(self, session: Session, keep_open: bool = False) -> None:
        self.close_window(session)
        session.close()
        self.all.remove(session)
        if not any(other.layer is session.layer for other in self.all):
            for name in ("undo", "redo"):
                vars(session.layer).pop(name, None)
        if not keep_open:
            self.retire(session.corrections)
        self.listed.emit()

    def retire(self, corrections: "Corrections") -> None:
        """Close corrections that no layer shows, as soon as they are saved."""
        corrections.saving_changed.connect(self._report_saving, unique=True)
        self._closing.append(corrections)
        self._check_saving()

    def close_window(self, session: Session) -> None:
        if (window := session.close_window()) is not None:
            # Not now: napari may be in the middle of removing layers.
            self._soon.emit(lambda: self._remove(window))

    def _open(self, frame: Frame, then: Then | None, adopt: bool) -> None:
        self._end_outdated()
        self.obstacles.pop(frame, None)
        if frame not in self.openings:
            self.openings[frame] = Opening(self, frame)
        self.openings[frame].ask(then, adopt)

    def _call(self, function: Callable[[], object]) -> None:
        function()

    def _remove(self, layer: Layer) -> None:
        if layer in self.workspace.viewer.layers:
            self.workspace.viewer.layers.remove(layer)

    def _corrections(self) -> "list[Corrections]":
        return [*(session.corrections for session in self.all), *self._closing]

    def _take_over_undo(self) -> None:
        """napari's Ctrl+Z calls `layer.undo`, so replacing that gives one history for all edits."""
        for layer in (layer for session in self.all for layer in session.layers):
            layer.undo, layer.redo = (_History(self, layer, step) for step in ("undo", "redo"))

    def _share_labels(self, session: Session, least: int = 0) -> None:
        """The planes of a stack do not use each other's labels."""
        siblings = [other.corrections for other in self.all if other.layer is session.layer]
        unused = max(least, *(corrections.next_label for corrections in siblings))
        for corrections in siblings:
            corrections.next_label = unused

    def _pixel_size_changed(self, image: Input) -> None:
        for session in self.all:
            if self.image_of(session) == image:
                self._take_pixel_size(session)

    def _take_pixel_size(self, session: Session) -> None:
        if (image := self.image_of(session)) and (size := image.pixel_size()[0]):
            try:
                session.corrections.set_pixel_size(size)
            except StorageError as error:
                show_error(f"The pixel size is not saved. {error}")

    def _session_changed(self, changed: Any) -> None:
        session = self.sender()
        assert isinstance(session, Session)
        self._share_labels(session)
        if image := self.image_of(session):
            self._sizes.keep_with_corrections(image)
        self.changed.emit(session, changed)
        self.saving_changed.emit()

    def _session_refused(self, error: Exception) -> None:
        if isinstance(error, StorageError):
            show_error(describe(error))
        session = self.sender()
        assert isinstance(session, Session)
        self.refused.emit(session.layer, error)

    def _save_now(self) -> str | None:
        for session in self.all:
            session.collect()
        wait_for_saves()
        return self.save_error

    def _report_saving(self) -> None:
        with suppress(RuntimeError):  # the window has closed, and the saver goes on without it
            self._soon.emit(self._check_saving)

    def _check_saving(self) -> None:
        for corrections in [c for c in self._closing if c.is_saved]:
            self._closing.remove(corrections)
            corrections.close()
            if corrections.entries:
                self._soon.emit(self.offers.search_again)
        self._warning.show(self.save_error)
        self.saving_changed.emit()

    def _outputs_changed(self) -> None:
        for output in self.workspace.outputs:
            layer, result = output.labels, output.result
            if layer is not None and result is not None and self._watched.get(layer) is not result:
                self._watched[layer] = result
                layer.events.paint.connect(self._output_painted)
                layer.events.mode.connect(self._brush_taken)
                self.obstacles = {f: e for f, e in self.obstacles.items() if f.layer is not layer}
                if self.offers.has_corrections(output.job.source):
                    self.open(layer, adopt=False)
                self.listed.emit()

    def _dragged(self, viewer: Any, event: Any) -> Iterator[None]:
        waiting = self.after_drag = self.after_drag or []
        yield
        while event.type == "mouse_move":
            yield
        self.after_drag = None
        for function in waiting:
            self._soon.emit(function)

    def _brush_taken(self, event: Any) -> None:
        """Get ready now, so that the first stroke is saved as quickly as the rest."""
        frame = planes.plane_on_show(self.workspace, event.source)
        if event.mode in ("paint", "erase", "fill", "polygon") and frame not in self.obstacles:
            self.open(event.source, adopt=False)

    def _output_painted(self, event: Any) -> None:
        layer = event.source
        frames = planes.painted_parts(layer, planes.axes_of(self.workspace, layer), event.value)
        for frame in frames.keys() - {s.frame for s in self.all if not s.is_outdated}:
            if not (frame in self.openings and self.openings[frame].is_binding):
                self._open(frame, None, adopt=True)

    def _data_replaced(self, event: Any) -> None:
        self._soon.emit(self._end_outdated)

    def _end_outdated(self) -> None:
        for session in [session for session in self.all if session.is_outdated]:
            self.end(session)

    def _layer_removed(self, event: Any) -> None:
        layer = event.value
        self._watched.pop(layer, None)
        self.obstacles = {f: e for f, e in self.obstacles.items() if f.layer is not layer}
        for session in self.all.copy():
            if session.layer is layer:
                self.end(session)
            elif layer in session.layers:
                session.close_window()

    def _project_changed(self) -> None:
        """What is being corrected goes along, unless the other project has its own version."""
        self.obstacles.clear()
        for corrections in self._corrections():
            session = next((s for s in self.all if s.corrections is corrections), None)
            if session and not corrections.entries:
                self.end(session)
                continue
            try:
                corrections.move_to(self.workspace.project)
            except StorageError as error:
                show_info(f"{error} Those that are open stay in {corrections.folder.parents[1]}.")
        self._check_saving()


@dataclass
class _History:
    sessions: Sessions = field(repr=False)
    layer: Labels = field(repr=False)
    step: str

    def __call__(self) -> None:
        self.sessions.open(
            self.layer, lambda session: session.do(lambda c: getattr(c, self.step)())
        )
