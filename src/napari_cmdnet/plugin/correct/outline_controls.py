"""The Outline tool in the window: what each gesture means, and how its preview is shown."""

import numpy as np
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.prompts import Click
from napari_cmdnet.plugin.common.canvas_overlay import CanvasOverlay, PreviewMarks
from napari_cmdnet.plugin.correct.mouse_input import Gesture, Stroke
from napari_cmdnet.plugin.correct.previews import Preview, Previews
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.unsaved import UnsavedWarning
from napari_cmdnet.plugin.qt.controls import Text, button, row
from napari_cmdnet.plugin.qt.keys import with_native_keys
from napari_cmdnet.plugin.qt.panel import show_info
from napari_cmdnet.plugin.qt.tasks import Task

_SMALLEST_BOX = 10
"""A drag of fewer screen pixels is a click that slipped, and must not start another object."""
_LOOP_GAP = 0.3
"""A drag that ends within this share of its diagonal from its start has gone round the object."""
_VIEW_SHARE = 0.4
"""The guess at a clicked object's diameter, as a share of the view. Too large does less harm."""
_LARGEST_GUESS = 1024
"""In label pixels, so that a click on a whole slide does not read all of it."""
_LARGE_LOSS = 0.15
"""The user is warned if a gland that is corrected loses more than this share of its area."""
_ADVICE = "To keep it, press Accept outline in Correct."


class OutlineControls(QWidget):
    """Accept and Drop for the preview of the displayed labels, and a note on what to do next.

    Args:
        sessions: Those of the viewer.
        marks: Draws the previews.
    """

    refused = Signal(object)
    """The exception that says why a prompt did nothing."""

    def __init__(self, sessions: Sessions, marks: CanvasOverlay) -> None:
        super().__init__()
        self.previews = Previews(sessions, self)
        self._marks = marks
        self._session: Session | None = None
        self._is_picked = False
        self._loading: Task | None = None
        """The task that loads the network ahead of the first prompt, also once it has ended."""
        self.accept_button = button(
            "Accept outline (Enter)", self.accept, "Save it as an approved object"
        )
        self.drop_button = button("Discard (Esc)", self.drop)
        for control in (self.accept_button, self.drop_button):
            control.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # so that the canvas keeps the keys
        self.note = Text()
        """The widget lays this out, where it moves no button."""
        row(self.accept_button, self.drop_button, parent=self)
        UnsavedWarning(sessions.workspace, "outlines", self._reminder, _ADVICE).setParent(self)
        self.previews.changed.connect(self._show)
        self.previews.refused.connect(self.refused)
        self._show()

    def follow(self, session: Session | None) -> None:
        """Show the previews of the labels that are now displayed. The others wait."""
        self._session = session
        self._load_when_needed()

    def set_picked(self, is_picked: bool) -> None:
        """Note whether Outline is the active tool."""
        self._is_picked = is_picked
        self._load_when_needed()

    def point_out(self, session: Session, stroke: Stroke, gesture: Gesture) -> None:
        """Take a click or a drag, as `stroke` gives it in the session's pixels.

        A box is another object, and so is a click with Ctrl or after the preview has left the
        view. The pending preview is then accepted, so that each object takes one gesture.
        """
        viewer = session.workspace.viewer
        view = session.frame.view_box(viewer)
        prompt: Click | Box
        if np.ptp(gesture.points, axis=0).max() * viewer.scene.camera.zoom >= _SMALLEST_BOX:
            prompt = stroke_to_box(stroke)
        else:
            excludes = gesture.is_right_click or gesture.has_shift
            prompt = Click(stroke[0, 0], stroke[0, 1], include=not excludes)
        pending = self.previews.pending(session)
        is_left = pending and pending.answers and not (pending.answers[-1].extent & view).area
        if isinstance(prompt, Box) or gesture.has_control or is_left:
            self.previews.accept(session)
        size = min(_VIEW_SHARE * min(view.shape), _LARGEST_GUESS)
        self.previews.prompt(session, prompt, size)

    def accept(self) -> None:
        """Accept the displayed preview, if there is one."""
        self.previews.accept(self._session)

    def drop(self) -> bool:
        """Drop the displayed preview, and return whether there was one."""
        return self.previews.drop(self._session)

    def take_back(self) -> bool:
        """Take back the displayed preview's last click or box. Return whether it had one."""
        return self.previews.take_back(self._session)

    def remind(self) -> None:
        """Tell the user, who is turning to something else, if an outline is not accepted yet."""
        if any(not preview.is_accepted for preview in self.previews.all):
            show_info(f"{self._reminder()} {_ADVICE}")

    def _reminder(self) -> str | None:
        return _not_accepted(self.previews.all[-1]) if self.previews.all else None

    def _load_when_needed(self) -> None:
        """Load the network once there are labels. Importing torch would slow adding their layer."""
        if self._is_picked and self._session and self._loading is None:
            self._loading = Task(self, _load_network, lambda result: self._show(), self._not_loaded)
        self._show()

    def _not_loaded(self, error: Exception) -> None:
        self._show()
        self.refused.emit(error)

    def _show(self) -> None:
        own = [preview for preview in self.previews.all if preview.session is self._session]
        self._marks.previews = [_marks_of(preview) for preview in own]
        self._marks.update()
        pending = self.previews.pending(self._session)
        self.accept_button.setEnabled(pending is not None)
        self.drop_button.setEnabled(pending is not None)
        self.note.show_message(with_native_keys(self._describe(pending)))

    def _describe(self, pending: Preview | None) -> str:
        """Return what the user should know of the previews, or of how to start one."""
        if self._is_picked and self._loading in Task.running:
            return "The network is loading. You can start, and the outlines will follow."
        if pending is None:
            elsewhere = (one for one in self.previews.all if not one.is_accepted)
            waiting = next(elsewhere, None)
            return f"{_not_accepted(waiting)} Go back there to finish it." if waiting else ""
        answer = pending.answers[-1] if pending.answers else None
        if answer and answer.draft.avoids_deletion:
            return "A part that you deleted is left out. Click that part to include it."
        if answer and answer.piece_count > 1:
            return (
                f"This outline has {answer.piece_count} pieces. Click between them to join them. "
                "If you meant another object, press Ctrl+Z, and Ctrl+click it."
            )
        if answer and answer.draft.lost_share > _LARGE_LOSS:
            return (
                f"Number {answer.draft.label} will lose {answer.draft.lost_share:.0%} of its area "
                "to the background. If that part is another gland, discard this and use Split."
            )
        if answer and answer.draft.label:
            return f"This will be the new outline of number {answer.draft.label}."
        return "A new box or Ctrl+click accepts this outline, and starts the next."


def stroke_to_box(stroke: Stroke) -> Box:
    """Return the box from a drag's start to its end or, if it is a loop, the box around it."""
    ends = stroke[[0, -1]]
    is_loop = np.hypot(*(ends[1] - ends[0])) < _LOOP_GAP * np.hypot(*np.ptp(stroke, axis=0))
    pixels = np.rint(stroke if is_loop else ends).astype(int)
    return Box(*pixels.min(0).tolist(), *(pixels.max(0) + 1).tolist())


def _marks_of(preview: Preview) -> PreviewMarks:
    return PreviewMarks(
        lines=preview.answers[-1].lines if preview.answers else [],
        prompts=tuple(preview.prompts),
    )


def _not_accepted(preview: Preview) -> str:
    return f"An outline is not yet accepted in {preview.session.layer.name}."


def _load_network(task: Task) -> None:
    from napari_cmdnet.editing.tools.outlining import load_network

    load_network()
