"""Walk through the review queue."""

from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_cmdnet.plugin.correct.tool_buttons import APPROVE_KEY, BACK_KEY, NEXT_KEY
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import bring_into_view
from napari_cmdnet.plugin.qt.controls import Text, button, row, single_shot
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.review import Doubt, ReviewQueue

_RESCORE_MS = 300


class Review(QWidget):
    moved = Signal(object)
    """The box under review, or None."""

    def __init__(self) -> None:
        super().__init__()
        self.back_button = button("Back", self.back, f"The one before ({BACK_KEY})")
        self.next_button = button(f"Next ({NEXT_KEY})", self.next, "Go to the most doubtful one")
        self.approve_button = button(
            f"It is right ({APPROVE_KEY})",
            self.approve,
            "Approve it as it is now, and go to the next",
        )
        self.note, self.bar = Text(), JobBar()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(row(self.back_button, self.next_button, self.approve_button))
        layout.addWidget(self.note)
        layout.addWidget(self.bar)
        self._timer = single_shot(self, self._rescore)
        self.follow(None)

    def follow(self, session: Session | None) -> None:
        self._session = session
        self._queue: ReviewQueue | None = None
        self._changes: list[Change] = []
        self._seen: list[Doubt] = []
        self.bar.cancel()
        self._go(None, "")

    def notice(self, changed: Any) -> None:
        if changed.everything:
            self.follow(self._session)
        elif self._queue is not None or self.bar.is_busy:
            self._changes += changed.changes
            self._timer.start(_RESCORE_MS)

    def next(self) -> None:
        from napari_cmdnet.editing.approving import is_settled

        if (session := self._session) is None:
            return
        session.collect()
        if self._queue is None:
            self._build(session)
            return
        self._rescore()
        state, seen = session.corrections, {doubt.key for doubt in self._seen}
        if doubt := self._queue.first(lambda d: d.key in seen or is_settled(state, d)):
            self._seen.append(doubt)
            self._go(doubt)
        else:
            skipped = any(d.key in seen and not is_settled(state, d) for d in self._queue)
            again = " Next returns to those that you skipped." * skipped
            self._seen.clear()
            self._go(None, f"You have seen them all.{again}")

    def back(self) -> None:
        if len(self._seen) > 1:
            self._seen.pop()
            self._go(self._seen[-1])

    def approve(self) -> None:
        from napari_cmdnet.editing.approving import approve_doubt

        session, doubt = self._session, self.current
        if session and doubt and session.do(lambda corrections: approve_doubt(corrections, doubt)):
            self.next()

    def _build(self, session: Session) -> None:
        scene, changes = session.corrections.snapshot().scene(), self._changes

        def work(task: Task) -> "ReviewQueue":
            from napari_cmdnet.editing.review import ReviewQueue

            return ReviewQueue.of(scene, task.monitor)

        def done(queue: "ReviewQueue") -> None:
            if self._changes is changes:
                self._queue = queue
                self.next()

        self.bar.start("Looking for doubtful places…", work, done)

    def _rescore(self) -> None:
        if self._session and self._queue is not None and self._changes:
            scene = self._session.corrections.scene()
            while self._changes:  # one by one: they may lie far apart
                self._queue.rescore(scene, self._changes.pop())

    def _go(self, doubt: "Doubt | None", text: str = "") -> None:
        self.current = doubt
        if doubt and self._session and self._queue is not None:
            bring_into_view(self._session.workspace.viewer, self._session.frame, doubt.box)
            reason = doubt.reason if doubt.label else f"something here {doubt.reason}"
            text = f"{len(self._seen):,} of {len(self._queue):,}: {reason}"
        self.note.say(text)
        self.back_button.setEnabled(len(self._seen) > 1)
        self.next_button.setEnabled(self._session is not None)
        self.approve_button.setEnabled(doubt is not None)
        self.moved.emit(doubt.box if doubt else None)
