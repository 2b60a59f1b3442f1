"""The Correct widget: pick a tool, make one gesture, and it is saved."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from numpy.typing import NDArray
from qtpy.QtWidgets import QCheckBox, QPushButton

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.common.canvas_overlay import CanvasOverlay
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.common.pickers import LabelsPicker
from napari_cmdnet.plugin.correct import tool_buttons
from napari_cmdnet.plugin.correct.mouse_input import (
    Gesture,
    Stroke,
    StrokeInput,
    ToolRunner,
    WorldStroke,
)
from napari_cmdnet.plugin.correct.outline_controls import OutlineControls, stroke_to_box
from napari_cmdnet.plugin.correct.reviewing import ReviewControls
from napari_cmdnet.plugin.correct.saving_controls import NextStepPrompt, ProjectFold
from napari_cmdnet.plugin.correct.tool_buttons import OUTLINE, TOOLS, Tool, Toolbox
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT, ImageInput
from napari_cmdnet.plugin.model.opening import OnOpen
from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.model.session import Edit, Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Fold, Text, button, form, row, single_shot
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.keys import with_native_keys
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.editing.history import EditSummary

_REPORT_MS = 150


class CorrectWidget(Panel):
    """The dock widget that corrects, reviews and approves the objects of a Labels layer."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self.workspace = Workspace.of(napari_viewer)
        self.sessions = Sessions.of(self.workspace)
        self.session: Session | None = None
        """The session of the chosen layer's displayed plane, once that is open."""
        self.picker = LabelsPicker(self, self.sessions)
        self.bar = JobBar()
        self.review = ReviewControls()
        self.prompt = NextStepPrompt(self.sessions, self.bar)
        self.project = ProjectFold(self.sessions)
        self.toolbox = Toolbox()
        self.message = Text()
        self.tally = Text()
        self.saving = Text()
        self.unreadable = Text()
        self.undo_button = button("Undo", self._undo)
        self.redo_button = button("Redo", partial(self._edit, lambda state: state.redo()))
        self.whole_button: QPushButton = button(
            "", self.approve_whole, "Everything here is right, background too"
        )
        self.show_approvals = QCheckBox("Mark what I approved or corrected")
        self.show_approvals.setToolTip("Approved glands are green, and corrected ones blue")
        self.show_approvals.setChecked(True)
        self.marks = CanvasOverlay(self.workspace.viewer)
        self.outlining = OutlineControls(self.sessions, self.marks)
        self._tool_runner = ToolRunner(self.bar, self.message.show_message)
        self._stroke_input = StrokeInput(
            self._key_actions(),
            {"Escape": self._escape, "Enter": self.outlining.accept, "Control-Z": self._undo},
            on_draw=self._preview_stroke,
            on_stroke=self._apply_stroke,
            on_drop=partial(self.toolbox.pick, None),
        )
        self._is_warm = False
        self._state_timer = single_shot(self, self._show_state)
        self._lay_out()
        self._connect()

    @property
    def layer(self) -> Labels | None:
        """The chosen Labels layer."""
        return self.picker.layer

    def approve_whole(self) -> None:
        """Approve the whole image or, on a slide, all that is in view."""

        def approve(session: Session) -> None:
            from napari_cmdnet.editing.approving import approve_box

            corrections = session.corrections
            view = session.frame.view_box(self.workspace.viewer)
            image = self.sessions.image_of(session)
            if not view.area:
                self.message.show_message(
                    f"{session.layer.name} is out of view, so nothing was approved."
                )
            elif not self._refuse_if_hidden(image.layer if image else session.front, session):
                self.outlining.accept()  # the user takes it for a part of what they see
                box = view if corrections.is_slide else corrections.overlay.box
                session.do(partial(approve_box, box=box))

        self._when_open(approve)

    def _lay_out(self) -> None:
        top = form()
        top.addRow("Labels", self.picker)
        self.column.addLayout(top)
        self.column.addWidget(self.toolbox)
        self.column.addWidget(self.outlining)
        self.column.addLayout(row(self.undo_button, self.redo_button))
        review = Fold("Review, the likeliest mistakes first", is_open=True)
        for part in (self.review, self.whole_button, self.show_approvals):
            review.form.addRow(part)
        self.column.addWidget(review)
        # What comes and goes lies under all the buttons, so that they stay where they are.
        notes = self.prompt, self.message, self.outlining.note, self.bar, self.review.bar
        for note in (*notes, self.tally, self.saving, self.unreadable, self.project):
            self.column.addWidget(note)

    def _key_actions(self) -> dict[str, Callable[[], object]]:
        return {
            **{tool.key: partial(self.toolbox.pick, tool) for tool in TOOLS},
            tool_buttons.NEXT_KEY: partial(self._when_open, lambda session: self.review.next()),
            tool_buttons.BACK_KEY: self.review.back,
            tool_buttons.APPROVE_KEY: self.review.approve,
        }

    def _connect(self) -> None:
        sessions = self.sessions
        self.picker.refreshed.connect(self._refresh)
        self.picker.layer_changed.connect(self._layer_changed)
        for signal in (sessions.listed, sessions.saved.changed, self.workspace.inputs_changed):
            signal.connect(self.picker.refresh_soon)
        sessions.changed.connect(self._session_changed)
        sessions.refused.connect(self._layer_refused)
        sessions.saving_changed.connect(self._show_state_soon)
        OpenStudy.of(self.workspace).opened.connect(self._show_state_soon)
        self.toolbox.picked.connect(self._tool_picked)
        self.on_show_changed.connect(self._tab_changed)
        self.docked_changed.connect(self._docked_changed)
        self.outlining.refused.connect(self._show_refusal)
        self.outlining.previews.changed.connect(self._show_history)
        self.review.moved.connect(self._review_moved)
        self.review.approving.connect(self.outlining.accept)
        self.show_approvals.toggled.connect(self._approvals_toggled)
        self.destroyed.connect(self.marks.deleteLater)

    # Following the chosen layer

    def _refresh(self) -> None:
        """Follow the chosen layer's session, and start opening one if there is none."""
        layer = self.layer
        image = self._selected_image()
        self._follow(self.sessions.find(layer))
        if self.session:
            self._stroke_input.attach(self.session.layers)
        elif layer:
            self._stroke_input.attach([layer])
            if planes.displayed_plane(self.workspace, layer) not in self.sessions.obstacles:
                self.sessions.open(layer, adopt=False)
        else:
            self._stroke_input.attach(list(image.layers) if image else [])
        is_displayed = self.session is not None and not self._is_on_other_plane(self.session)
        self.outlining.follow(self.session if is_displayed else None)
        self.prompt.refresh(layer)
        self.toolbox.offer(has_labels=layer is not None, has_image=image is not None)
        self._show_history()
        self._show_state()

    def _follow(self, session: Session | None) -> None:
        if session is self.session:
            return
        earlier = self.session
        self.session = session
        if earlier:
            self.sessions.close_window(earlier)
        if session:
            session.open_window()
            session.layers_changed.connect(self.picker.refresh_soon)
            if not self._is_warm:
                self._is_warm = True
                Task(self, _warm_up, lambda result: None, self._show_refusal)
        self._tool_runner.first_click = None
        self.message.show_message("")
        self.marks.follow(session)
        self.review.follow(session)

    def _selected_image(self) -> ImageInput | None:
        """Return the image whose layer is selected, or else the current one."""
        workspace = self.workspace
        if not (workspace.input and self.is_docked):
            return None
        selected = workspace.viewer.layers.selection.active
        images = (workspace.input, *workspace.inputs)
        return next((image for image in images if selected in image.layers), workspace.input)

    def _is_on_other_plane(self, session: Session) -> bool:
        """Return whether a session's labels belong to a plane of a stack that is not displayed."""
        image = self.sessions.image_of(session)
        source = session.corrections.source
        return bool(image and source and image.frame(self.workspace.viewer).index != source.index)

    def _when_open(self, then: OnOpen, may_start: bool = False) -> None:
        """Call `then` with the chosen layer's session, at once or when it has been opened.

        With `may_start`, a displayed image plane that has no labels is given some.
        """

        def follow_first(session: Session) -> None:
            if session is not self.session:
                self.picker.refresh()
            then(session)

        unlabelled = self._selected_image() if self.layer is None else None
        if self.session and self._is_on_other_plane(self.session):
            unlabelled = self.sessions.image_of(self.session)
        if may_start and unlabelled:
            self.sessions.saved.start(unlabelled, follow_first)
        elif self.layer is not None:
            self.sessions.open(self.layer, follow_first)

    def _edit(self, edit: Edit) -> None:
        self._when_open(lambda session: session.do(edit))

    def _undo(self) -> None:
        """Take back the last click of a preview, or else the last edit."""
        if not self.outlining.take_back():
            self._edit(lambda corrections: corrections.undo())

    def _escape(self) -> None:
        """Drop the preview, or else the tool."""
        if not self.outlining.drop():
            self.toolbox.pick(None)

    # Tools and strokes

    def _tool_picked(self, tool: Tool | None) -> None:
        self._tool_runner.first_click = None
        self._show_stroke([])
        self.message.show_message("")
        self._stroke_input.set_active(tool is not None)
        self.outlining.set_picked(tool is OUTLINE)
        if tool:
            self.bring_to_front()
            self._select_labels()
        if tool and tool.starts_labels and self.layer is None:
            self._when_open(lambda session: None, may_start=True)

    def _layer_changed(self) -> None:
        """Clear the messages. A tool is not left to give labels to an image unasked."""
        self.message.show_message("")
        self.bar.forget()
        tool = self.toolbox.tool
        if self.layer is None and tool and tool.starts_labels:
            self.toolbox.pick(None)

    def _docked_changed(self, is_docked: bool) -> None:
        if not is_docked:
            previews = self.outlining.previews
            previews.abandon(previews.all, "Correct was closed")

    def _tab_changed(self, is_in_front: bool) -> None:
        """Drop the tool behind another tab, or a click meant for that widget would edit."""
        if not is_in_front and self.toolbox.tool:
            self.toolbox.pick(None)
            self.outlining.remind()
        elif (
            is_in_front and not self.toolbox.tool and self.outlining.previews.pending(self.session)
        ):
            self.toolbox.pick(OUTLINE)
        item = self.review.current if is_in_front else None
        self.marks.under_review = item.box if item else None
        self.marks.update()

    def _select_labels(self) -> None:
        """Show and select the labels: napari sends the mouse and keys to the selected layer."""
        for other in self.workspace.viewer.layers:  # a rate field would hide the tissue
            if other.metadata.get(OUTPUT) == RATE and other.visible:
                other.visible = False
        layer = self.session.front if self.session else self.layer
        if layer:
            if not layer.visible:
                layer.visible = True
            self.workspace.viewer.layers.selection.active = layer

    def _preview_stroke(self, points: WorldStroke) -> None:
        from napari_cmdnet.editing.regions import box_to_polygon, stroke_to_polygon

        tool = self.toolbox.tool
        if not (self.session and tool):
            return
        stroke = self._to_label_pixels(self.session, points)
        if tool is OUTLINE:
            corners = box_to_polygon(stroke_to_box(stroke))
            self._show_stroke([*corners, corners[0]])
        elif tool.takes_a_region:
            corners = stroke_to_polygon(stroke)
            self._show_stroke([*corners, corners[0]])
        else:
            self._show_stroke(list(stroke))

    def _apply_stroke(self, gesture: Gesture) -> None:
        tool = self.toolbox.tool  # now: the user may pick another while the layer opens
        if tool is None or (gesture.is_right_click and tool is not OUTLINE):
            return

        def apply(session: Session) -> None:
            viewer = self.workspace.viewer
            frame = session.frame
            if not (planes.is_facing(viewer, frame) and planes.is_displayed(viewer, frame)):
                self.message.show_message(
                    "Turn the view back to the plane of these labels to correct them."
                )
            elif not self._refuse_if_hidden(session.front, session):
                stroke = self._to_label_pixels(session, gesture.points)
                if tool is OUTLINE:
                    self._point_out(session, stroke, gesture)
                else:
                    self._tool_runner.apply(session, tool, stroke)
            click = self._tool_runner.first_click
            self._show_stroke([] if click is None else list(click))

        self._when_open(apply, may_start=tool.starts_labels)

    def _point_out(self, session: Session, stroke: Stroke, gesture: Gesture) -> None:
        """Give Outline a prompt, if the image that the network would read is the one on show."""
        image = self.sessions.image_of(session)
        if image is None or session.corrections.source is None:
            self.message.show_message(
                "Outline needs the image that these labels belong to. Open it before the labels."
            )
        elif not self._refuse_if_hidden(image.layer, session):
            self.message.show_message("")
            self.outlining.point_out(session, stroke, gesture)

    def _refuse_if_hidden(self, layer: Layer, session: Session) -> bool:
        """Say so, and return True, if the user sees another image in place of this layer."""
        other = planes.image_over(self.workspace, layer, session.frame)
        if other is None or other == self.sessions.image_of(session):
            return False
        self.message.show_message(
            f"You are looking at {other.name}, and these labels belong to another image. "
            f"Hide {other.name} to work on them."
        )
        return True

    def _to_label_pixels(self, session: Session, points: WorldStroke) -> Stroke:
        world = np.array(points, float)
        ndim = world.shape[1]
        # The map is affine, so the first point and a step along each axis fix it for all points.
        basis = world[0] + np.eye(ndim + 1, ndim, k=-1)
        mapped = session.frame.to_image(self.workspace.viewer, basis)
        return mapped[0] + (world - world[0]) @ (mapped[1:] - mapped[0])

    # What the widget and the canvas show

    def _show_stroke(self, points: list[NDArray[np.float64]]) -> None:
        self.marks.stroke = points
        self.marks.update()

    def _review_moved(self, box: Box | None) -> None:
        self.marks.under_review = box
        self.marks.update()
        if box:
            self.bring_to_front()
            self._select_labels()

    def _approvals_toggled(self, is_shown: bool) -> None:
        self.marks.shows_approvals = is_shown
        self.marks.update()

    def _session_changed(self, session: Session, changed: "EditSummary") -> None:
        if session is self.session:
            if self.message.text():
                self.message.show_message("")
            self.marks.forget(changed)
            self.review.note_edit(changed)
            self._show_history()

    def _layer_refused(self, layer: Layer, error: Exception) -> None:
        """Show a refusal of our layer, or of an image whose corrections could not be restored."""
        if layer is self.layer or not isinstance(layer, Labels):
            self._show_refusal(error)

    def _show_refusal(self, error: Exception) -> None:
        self.message.show_message(describe(error), is_error=isinstance(error, StorageError))

    def _show_state_soon(self) -> None:
        """Show the state after a pause, so that the edit is drawn first and nothing flickers."""
        self._state_timer.start(0 if self.sessions.save_error else _REPORT_MS)

    def _show_history(self) -> None:
        state = self.session.corrections if self.session else None
        undo_name = state.undo_name if state else None
        if self.outlining.previews.pending(self.session):
            undo_name = "The last click or box"
        for control, name, key in (
            (self.undo_button, undo_name, "Ctrl+Z"),
            (self.redo_button, state.redo_name if state else None, "Ctrl+Shift+Z"),
        ):
            control.setEnabled(name is not None)
            control.setToolTip(with_native_keys(f"{name} ({key})") if name else "")

    def _show_state(self) -> None:
        """Show how much has been checked, and whether it is saved."""
        state = self.session.corrections if self.session else None
        part = "all in view" if state and state.is_slide else "the whole image"
        self.whole_button.setText(f"Approve {part}")
        self.whole_button.setEnabled(self.layer is not None)
        self.tally.show_message(state.summary() if state else "")
        is_in_study = OpenStudy.of(self.workspace).study is not None  # which is its own project
        self.project.setVisible(not is_in_study or bool(self.sessions.save_error))
        if error := self.sessions.save_error:
            advice = "Your edits are kept while napari is open, and saving is tried each second."
            self.saving.show_message(f"Not saved. {error} {advice}", is_error=True)
            self.project.heading.setChecked(True)
        elif state and state.entries:
            self.saving.show_message(
                "All edits are saved." if self.sessions.is_saved else "Saving…"
            )
        else:
            self.saving.show_message("")
        unreadable = state.unreadable if state else None
        self.unreadable.show_message(unreadable or "", is_error=True)


def _warm_up(task: Task) -> None:
    """Import the tools and load their kernels, so that the first stroke is as fast as the rest."""
    from napari_cmdnet.editing import approving, tools  # noqa: F401

    tools.warm_up()
