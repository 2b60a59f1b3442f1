"""Delete, approve or class any number of measured objects, as one step of undo."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.measured_layer import MeasuredLayer
from napari_cmdnet.plugin.model.session import Edit, Session
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import show_error
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.editing.deleting import Deletion

Action = Callable[[list[int], Session], None]


class BulkEdits(QObject):
    """The edits of the measured layer that act on a list of labels.

    Args:
        live: Says which layer that is, and which objects its table lists.
        bar: Shows the search for the objects, which on a slide runs in the background.
    """

    said = Signal(str, bool)
    """A sentence on what was done or why not, and whether that is an error."""

    def __init__(self, live: LiveMeasurement, bar: JobBar) -> None:
        super().__init__(live)
        self._live = live
        self._bar = bar

    def classify(self, labels: list[int], name: str) -> None:
        """Give objects a class, or with "" take it away."""

        def action(listed: list[int], session: Session) -> None:
            self._set_status(session, listed, lambda state: state.classify(listed, name))

        self._start(labels, action)

    def approve(self, labels: list[int]) -> None:
        """Mark the outlines of objects as right."""

        def action(listed: list[int], session: Session) -> None:
            message = f"Approved {self._count(listed)}."
            self._set_status(session, listed, lambda state: state.approve(listed), message)

        self._start(labels, action)

    def delete(self, labels: list[int]) -> None:
        """Remove objects."""
        self._start(labels, self._delete)

    def undo(self) -> None:
        """Take back the layer's last edit, wherever it was made."""
        if session := self._live.session:
            message = f"Undone: {session.corrections.undo_name}."
            self._do(session, lambda state: state.undo(), message)

    def redo(self) -> None:
        """Bring back the edit that was last undone."""
        if session := self._live.session:
            message = f"Done again: {session.corrections.redo_name}."
            self._do(session, lambda state: state.redo(), message)

    def _start(self, labels: list[int], action: Action) -> None:
        """Open the layer's corrections. If the regions have just changed, wait for the table."""
        live = self._live
        if not labels:
            self.said.emit("Select objects in the table or the gallery first.", False)
        elif live.has_new_regions():
            self.said.emit("That will be done once the table is up to date.", False)
            live.when_current(partial(self._start_with_listed, labels, action))
        elif live.layer is not None:
            self.said.emit("", False)
            live.sessions.open(live.layer, partial(action, labels))

    def _start_with_listed(self, labels: list[int], action: Action, shown: MeasuredLayer) -> None:
        if listed := np.intersect1d(labels, shown.rows.columns["label"]).tolist():
            self._start(listed, action)
        else:
            self.said.emit("None of those objects lies in the regions, so none was changed.", False)

    def _is_quick(self, session: Session, labels: list[int]) -> bool:
        return not session.corrections.is_slide or (len(labels) == 1 and not self._bar.is_busy)

    def _set_status(
        self, session: Session, labels: list[int], edit: Edit, message: str = ""
    ) -> None:
        """Make an edit that records where each object lies, which on a slide takes a search."""
        if self._is_quick(session, labels):
            self._do(session, edit, message)
            return
        state = session.corrections.snapshot()  # it shares what it finds with the original

        def search(task: Task) -> None:
            for done, label in enumerate(labels):
                task.monitor.update(done / len(labels))
                state.bounds(label)

        title = f"Finding {self._count(labels)}…"
        self._bar.enqueue(title, search, lambda _: self._do(session, edit, message))

    def _delete(self, labels: list[int], session: Session) -> None:
        from napari_cmdnet.editing.deleting import plan_deletion

        objects = self._count(labels)
        message = f"Deleted {objects}."
        if self._is_quick(session, labels):
            self._do(session, lambda state: state.delete(labels), message)
            return
        session.collect()
        state = session.corrections.snapshot()

        def commit(plan: "Deletion") -> None:
            session.collect()
            if plan.revision == session.corrections.revision:
                self._do(session, lambda state: state.commit(plan), message)
            else:  # the user has edited meanwhile
                self._delete(labels, session)

        self._bar.enqueue(
            f"Deleting {objects}…", lambda task: plan_deletion(state, labels, task.monitor), commit
        )

    def _do(self, session: Session, edit: Edit, message: str) -> None:
        def refuse(error: Exception) -> None:
            if session.layer is self._live.layer:
                self.said.emit(describe(error), True)
            else:  # the user has moved on, and must not think that it was done
                name = session.corrections.subject.name
                show_error(f"{name} was not changed. {describe(error)}")

        if session not in self._live.sessions.all:
            refuse(CmdnetError("Its labels were closed before the objects had been found."))
        elif session.do(edit, refuse) and session.layer is self._live.layer:
            self.said.emit(message, False)

    def _count(self, labels: list[int]) -> str:
        shown = self._live.shown
        return format_count(len(labels), shown.objects if shown else "objects")
