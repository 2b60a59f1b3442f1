"""Walk through the review queue, the likeliest mistakes first."""

from itertools import islice, takewhile
from typing import TYPE_CHECKING

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QWidget

from napari_cmdnet.plugin.correct.tool_buttons import APPROVE_KEY, BACK_KEY, NEXT_KEY
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import bring_into_view
from napari_cmdnet.plugin.qt.controls import Hint, button, row, single_shot, vbox
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.editing.change import Change
    from napari_cmdnet.editing.history import EditSummary
    from napari_cmdnet.editing.review import ReviewItem, ReviewQueue

_RESCORE_MS = 300
_FINISHED = "No doubtful place is left, so you can stop here. Next shows those that look right."
_MAX_COUNTED = 200
"""Counting all the doubtful places of a slide would slow each step."""


class ReviewControls(QWidget):
    """Back, Next and Approve for one session's review queue, which the first Next builds."""

    moved = Signal(object)
    """The box under review, or None."""
    approving = Signal()
    """The place under review is about to be approved as the user sees it."""
    finished = Signal()
    """The user has seen or settled every doubtful place."""

    def __init__(self) -> None:
        super().__init__()
        self.back_button = button("Back", self.back, f"The one before ({BACK_KEY})")
        self.next_button = button(f"Next ({NEXT_KEY})", self.next, "Go to the most doubtful one")
        self.approve_button = button(
            f"It is right ({APPROVE_KEY})",
            self.approve,
            "Approve it as it is now, and go to the next",
        )
        self.note = Hint(lines=2)
        self.bar = JobBar()
        """The widget lays this out, where it moves no button."""
        buttons = row(self.back_button, self.next_button, self.approve_button)
        vbox(buttons, self.note, parent=self)
        self._timer = single_shot(self, self._rescore)
        self.follow(None)

    def follow(self, session: Session | None) -> None:
        """Start afresh on another session, or on none."""
        self._session = session
        self._queue: ReviewQueue | None = None
        self._changes: list[Change] = []
        """The edits that the queue has not been rescored for."""
        self._seen: list[ReviewItem] = []
        self._has_finished = False
        """Whether the user has been told that no doubtful place is left."""
        self.bar.cancel()
        self._go_to(None)

    def note_edit(self, changed: "EditSummary") -> None:
        """Rescore the queue soon where an edit fell, or start afresh if everything changed."""
        if changed.everything:
            self.follow(self._session)
        elif self._queue is not None or self.bar.is_busy:
            self._changes += changed.changes
            self._timer.start(_RESCORE_MS)

    def next(self) -> None:
        """Go to the likeliest mistake that is neither seen nor settled.

        After the last doubtful one it stops once, to say that the review may end here.
        """
        from napari_cmdnet.editing.approving import is_settled

        session = self._session
        if session is None:
            return
        session.collect()
        if self._queue is None:
            self._build_queue(session)
            return
        self._rescore()
        state = session.corrections
        seen = {item.key for item in self._seen}
        following = self._queue.first(lambda item: item.key in seen or is_settled(state, item))
        if following and (following.is_doubtful or self._has_finished):
            self._has_finished &= not following.is_doubtful
            self._seen.append(following)
            self._go_to(following)
            return
        if not self._has_finished:
            self._has_finished = True
            self.finished.emit()
        if following:
            self._go_to(None, _FINISHED)
            return
        message = "You have seen them all."
        if any(item.key in seen and not is_settled(state, item) for item in self._queue):
            message += " Next returns to those that you skipped."
        self._seen.clear()
        self._go_to(None, message)

    def back(self) -> None:
        """Return to the item before the current one."""
        if self._can_go_back:
            if self.current:
                self._seen.pop()
            self._go_to(self._seen[-1])

    def approve(self) -> None:
        """Approve the current item as it is now, and go to the next."""
        from napari_cmdnet.editing.approving import approve_review_item

        session = self._session
        item = self.current
        if session is None or item is None:
            return
        self.approving.emit()
        if session.do(lambda corrections: approve_review_item(corrections, item)):
            self.next()

    @property
    def _can_go_back(self) -> bool:
        return len(self._seen) > bool(self.current)

    def _build_queue(self, session: Session) -> None:
        scene = session.corrections.snapshot().scene()
        changes = self._changes

        def work(task: Task) -> "ReviewQueue":
            from napari_cmdnet.editing.review import ReviewQueue

            return ReviewQueue.of(scene, task.monitor)

        def done(queue: "ReviewQueue") -> None:
            if self._changes is changes:  # else `follow` has started afresh meanwhile
                self._queue = queue
                self.next()

        self.bar.start("Looking for doubtful places…", work, done)

    def _rescore(self) -> None:
        if self._session and self._queue is not None and self._changes:
            scene = self._session.corrections.scene()
            while self._changes:  # one by one: they may lie far apart
                self._queue.rescore(scene, self._changes.pop())

    def _describe_rest(self, session: Session, queue: "ReviewQueue") -> str:
        """Return a sentence on how many doubtful places are still to come."""
        from napari_cmdnet.editing.approving import is_settled

        seen = {item.key for item in self._seen}
        doubtful = takewhile(lambda item: item.is_doubtful, queue)
        unseen = (item for item in doubtful if item.key not in seen)
        waiting = (item for item in unseen if not is_settled(session.corrections, item))
        count = len(list(islice(waiting, _MAX_COUNTED + 1)))
        if count > _MAX_COUNTED:
            return f"Over {_MAX_COUNTED} doubtful places are left."
        if count > 1:
            return f"{count} more doubtful places are left."
        return "One more doubtful place is left." if count else "No other place is doubtful."

    def _go_to(self, item: "ReviewItem | None", message: str = "") -> None:
        """Bring an item into view and describe it, or show `message` for None."""
        self.current = item
        if item and self._session and self._queue is not None:
            viewer = self._session.workspace.viewer
            bring_into_view(viewer, self._session.frame, item.box, stays_on_image=True)
            what = "This outline" if item.label else "Something here"
            message = f"{what} {item.reason}. {self._describe_rest(self._session, self._queue)}"
        self.note.show_message(message)
        self.back_button.setEnabled(self._can_go_back)
        self.next_button.setEnabled(self._session is not None)
        self.approve_button.setEnabled(item is not None)
        self.moved.emit(item.box if item else None)
