"""Pick a tool, make one gesture, and it is saved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Labels, Layer
from qtpy.QtWidgets import QCheckBox, QPushButton

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.plugin.common.canvas_overlay import Marks
from napari_cmdnet.plugin.common.pickers import LabelsPicker
from napari_cmdnet.plugin.correct import tool_buttons
from napari_cmdnet.plugin.correct.mouse_input import Gestures, Hand
from napari_cmdnet.plugin.correct.reviewing import Review
from napari_cmdnet.plugin.correct.saving_controls import ProjectFold, Prompt
from napari_cmdnet.plugin.correct.tool_buttons import TOOLS, Tool, Toolbox
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.image_layers import OUTPUT
from napari_cmdnet.plugin.model.origins import image_over
from napari_cmdnet.plugin.model.result_layers import RATE
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Fold, Text, button, form, row, single_shot
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task, describe

_REPORT_MS = 150


class CorrectWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.workspace = Workspace.of(napari_viewer)
        self.sessions = Sessions.of(self.workspace)
        self.session: Session | None = None
        self.picker = LabelsPicker(self, self.sessions)
        self.bar, self.review = JobBar(), Review()
        self.prompt, self.project = Prompt(self.sessions, self.bar), ProjectFold(self.sessions)
        self.toolbox = Toolbox()
        self.message, self.tally, self.saving = Text(), Text(), Text()
        self.unreadable = Text()
        self.undo_button = button("Undo", partial(self._edit, lambda c: c.undo()))
        self.redo_button = button("Redo", partial(self._edit, lambda c: c.redo()))
        self.whole_button: QPushButton = button(
            "", self.approve_whole, "Everything here is right, background too"
        )
        self.show_approvals = QCheckBox("Outline what is checked")
        self.show_approvals.setToolTip("Green: approved. Blue: corrected. Fine-tuning learns both.")
        self.show_approvals.setChecked(True)
        self.marks = Marks(self.workspace.viewer)
        self._gestures = Gestures(self.bar, self.message.say)
        self._hand = Hand(
            self._keys(), self._drawing, self._drawn, partial(self.toolbox.pick, None)
        )
        self._is_warm = False
        self._reporter = single_shot(self, self._show_state)
        self._lay_out()
        self._connect()

    @property
    def layer(self) -> Labels | None:
        return self.picker.layer

    def _lay_out(self) -> None:
        top = form()
        top.addRow("Labels", self.picker)
        self.column.addLayout(top)
        for widget in (self.prompt, self.toolbox):
            self.column.addWidget(widget)
        self.column.addLayout(row(self.undo_button, self.redo_button))
        review = Fold("Review, the most doubtful first", is_open=True)
        for part in (self.review, self.whole_button, self.show_approvals, self.tally):
            review.form.addRow(part)
        for section in (review, self.message, self.bar, self.saving, self.unreadable, self.project):
            self.column.addWidget(section)

    def _keys(self) -> dict[str, Callable[[], object]]:
        return {
            **{tool.key: partial(self.toolbox.pick, tool) for tool in TOOLS},
            tool_buttons.NEXT_KEY: partial(self._when_open, lambda session: self.review.next()),
            tool_buttons.BACK_KEY: self.review.back,
            tool_buttons.APPROVE_KEY: self.review.approve,
        }

    def _connect(self) -> None:
        sessions = self.sessions
        self.picker.refreshed.connect(self._refresh)
        self.picker.layer_changed.connect(self._forget_messages)
        for signal in (sessions.listed, sessions.offers.changed, self.workspace.inputs_changed):
            signal.connect(self.picker.refresh_soon)
        sessions.changed.connect(self._changed)
        sessions.refused.connect(self._layer_refused)
        sessions.saving_changed.connect(self._show_state_soon)
        self.toolbox.picked.connect(self._tool_picked)
        self.on_show_changed.connect(self._on_show_changed)
        self.review.moved.connect(self._review_moved)
        self.show_approvals.toggled.connect(self._approvals_toggled)
        self.destroyed.connect(self.marks.deleteLater)

    def approve_whole(self) -> None:
        """The image or, on a slide, what is in view."""

        def approve(session: Session) -> None:
            from napari_cmdnet.editing.approving import approve_box

            state, view = session.corrections, session.frame.view_box(self.workspace.viewer)
            image = self.sessions.image_of(session)
            if not view.area:
                self.message.say(f"{session.layer.name} is out of view, so nothing was approved.")
            elif not self._refuse_if_hidden(image.layer if image else session.front, session):
                session.do(partial(approve_box, box=view if state.is_slide else state.overlay.box))

        self._when_open(approve)

    def _refuse_if_hidden(self, layer: Layer, session: Session) -> bool:
        """Say so, and return True, if the user sees another image in place of this layer."""
        other = image_over(self.workspace, layer, session.frame)
        if other is None or other == self.sessions.image_of(session):
            return False
        self.message.say(
            f"You are looking at {other.name}, and these labels belong to another image. "
            f"Hide {other.name} to work on them."
        )
        return True

    def _refresh(self) -> None:
        layer = self.layer
        self._follow(self.sessions.find(layer))
        self._hand.attach(self.session.layers if self.session else [layer] if layer else [])
        if layer and not self.session:
            frame = planes.plane_on_show(self.workspace, layer)
            if frame not in self.sessions.obstacles:
                self.sessions.open(layer, adopt=False)
        self.prompt.refresh(layer)
        self.toolbox.setEnabled(layer is not None)
        self._show_history()
        self._show_state()

    def _follow(self, session: Session | None) -> None:
        if session is self.session:
            return
        earlier, self.session = self.session, session
        if earlier:
            self.sessions.close_window(earlier)
        if session:
            session.open_window()
            session.layers_changed.connect(self.picker.refresh_soon)
            if not self._is_warm:
                self._is_warm = True
                Task(self, _warm_up, lambda result: None, self._refused)
        self._gestures.first_click = None
        self.message.say("")
        self.marks.follow(session)
        self.review.follow(session)

    def _tool_picked(self, tool: Tool | None) -> None:
        self._gestures.first_click = None
        self._show_stroke([])
        self.message.say("")
        self._hand.hold(tool is not None)
        if tool:
            self.come_forward()
            self._select_labels()

    def _on_show_changed(self, is_on_show: bool) -> None:
        """Or a click that is meant for another widget would edit."""
        if not is_on_show and self.toolbox.tool:
            self.toolbox.pick(None)
        doubt = self.review.current if is_on_show else None
        self.marks.under_review = doubt.box if doubt else None
        self.marks.update()

    def _select_labels(self) -> None:
        """napari sends the mouse and the keys to the selected layer."""
        for other in self.workspace.viewer.layers:  # a rate field would hide the tissue
            if other.metadata.get(OUTPUT) == RATE and other.visible:
                other.visible = False
        if layer := self.session.front if self.session else self.layer:
            if not layer.visible:
                layer.visible = True
            self.workspace.viewer.layers.selection.active = layer

    def _when_open(self, then: Callable[[Session], object]) -> None:
        def follow_first(session: Session) -> None:
            if session is not self.session:
                self.picker.refresh()
            then(session)

        if self.layer is not None:
            self.sessions.open(self.layer, follow_first)

    def _edit(self, edit: Callable[[Any], object]) -> None:
        self._when_open(lambda session: session.do(edit))

    def _drawing(self, points: list[Any]) -> None:
        from napari_cmdnet.editing.regions import region_of

        if self.session and (tool := self.toolbox.tool):
            stroke = self._in_labels(self.session, points)
            corners = region_of(stroke) if tool.takes_a_region else None
            self._show_stroke([*stroke] if corners is None else [*corners, corners[0]])

    def _drawn(self, points: list[Any]) -> None:
        def perform(session: Session) -> None:
            if not planes.is_facing(self.workspace.viewer, session.frame):
                self.message.say("Turn the view back to the plane of the image to correct it.")
            elif tool and not self._refuse_if_hidden(session.front, session):
                self._gestures.perform(session, tool, self._in_labels(session, points))
            click = self._gestures.first_click
            self._show_stroke([] if click is None else [*click])

        tool = self.toolbox.tool
        self._when_open(perform)

    def _in_labels(self, session: Session, points: list[Any]) -> Any:
        """The map is affine, so a few points fix it for a stroke of any length."""
        world = np.array(points, float)
        basis = world[0] + np.eye(world.shape[1] + 1, world.shape[1], -1)
        mapped = session.frame.to_image(self.workspace.viewer, basis)
        return mapped[0] + (world - world[0]) @ (mapped[1:] - mapped[0])

    def _show_stroke(self, points: list[Any]) -> None:
        self.marks.stroke = points
        self.marks.update()

    def _review_moved(self, box: Any) -> None:
        self.marks.under_review = box
        self.marks.update()
        if box:
            self.come_forward()
            self._select_labels()

    def _approvals_toggled(self, is_shown: bool) -> None:
        self.marks.shows_approvals = is_shown
        self.marks.update()

    def _changed(self, session: Session, changed: Any) -> None:
        if session is self.session:
            if self.message.text():
                self.message.say("")
            self.marks.forget(changed)
            self.review.notice(changed)
            self._show_history()

    def _forget_messages(self) -> None:
        self.message.say("")
        self.bar.forget()

    def _layer_refused(self, layer: Layer, error: Exception) -> None:
        """An image's layer stands for corrections that could not be restored."""
        if layer is self.layer or not isinstance(layer, Labels):
            self._refused(error)

    def _refused(self, error: Exception) -> None:
        self.message.say(describe(error), isinstance(error, StorageError))

    def _show_state_soon(self) -> None:
        """Not before the edit is drawn, and without a flicker of "Saving…"."""
        self._reporter.start(0 if self.sessions.save_error else _REPORT_MS)

    def _show_history(self) -> None:
        state = self.session.corrections if self.session else None
        names = (state.undo_name, state.redo_name) if state else (None, None)
        keys = "Ctrl+Z", "Ctrl+Shift+Z"
        for control, name, key in zip(
            (self.undo_button, self.redo_button), names, keys, strict=True
        ):
            control.setEnabled(name is not None)
            control.setToolTip(f"{name} ({key})" if name else "")

    def _show_state(self) -> None:
        state = self.session.corrections if self.session else None
        part = "all in view" if state and state.is_slide else "the whole image"
        self.whole_button.setText(f"Approve {part}")
        self.whole_button.setEnabled(self.layer is not None)
        self.tally.say(state.summary() if state else "")
        if error := self.sessions.save_error:
            advice = "Your edits are kept while napari is open, and saving is tried each second."
            self.saving.say(f"Not saved. {error} {advice}", is_error=True)
            self.project.heading.setChecked(True)
        elif state and state.entries:
            self.saving.say("All edits are saved." if self.sessions.is_saved else "Saving…")
        else:
            self.saving.say("")
        unreadable = state.unreadable if state else None
        self.unreadable.say(unreadable or "", is_error=True)


def _warm_up(task: Task) -> None:
    from napari_cmdnet.editing import approving, tools  # noqa: F401

    tools.warm_up()
