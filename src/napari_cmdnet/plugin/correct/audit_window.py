"""The window in which the user judges the places of an audit, one after another."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QKeyEvent
from qtpy.QtWidgets import QDialog, QWidget

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.text import format_count, singular
from napari_cmdnet.plugin.correct.audit_view import PlaceView
from napari_cmdnet.plugin.qt.controls import Hint, Text, button, row, vbox
from napari_cmdnet.plugin.qt.tasks import LatestTask, Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.images.source import ImageSource
    from napari_cmdnet.measurement.audit import Answer, Audit
    from napari_cmdnet.measurement.cohort import Cohort
    from napari_cmdnet.measurement.crops import Crop

_CROP_SIDE = 1000
_OPEN_IMAGES = 8
_INSTRUCTIONS = (
    "Click each yellow outline that does not cover most of a {one}. Click the centre of each {one} "
    "in the square that has no outline of its own, or right-click if it shares one with "
    "another. Dashed outlines belong to other fields. Hold Space to see the bare tissue."
)


class AuditWindow(QDialog):
    """Shows the first place without an answer, and closes after the last.

    It names no image, so that the user judges without knowing the group.

    Args:
        parent: The window goes when this does.
        audit: Saves each answer.
        find_cohort: Lists the images as they are now. It is called once, in a worker.
    """

    answered = Signal()

    def __init__(
        self, parent: QWidget, audit: "Audit", find_cohort: "Callable[[], Cohort]"
    ) -> None:
        super().__init__(parent)
        self.audit = audit
        self.position = 0
        self._find_cohort = find_cohort
        self._cohort: Cohort | None = None
        self._sources: dict[tuple[str, tuple[int, ...]], ImageSource] = {}
        """The images that were last read, since opening a slide takes longer than a field does."""
        self._crops: dict[int, Crop] = {}
        """Of the places next to the current one, by their positions."""
        self._loader = LatestTask(self, self._loading_failed)
        self.view = PlaceView()
        self.note = Hint(lines=1)
        self.back_button = button("Back", self._go_back, "The field before (Backspace)")
        self.skip_button = button(
            "Cannot be judged", self._skip, "For a fold or blur, and not for a difficult outline"
        )
        self.next_button = button("", self._confirm)
        self.next_button.setStyleSheet("font-weight: bold;")
        buttons = self.back_button, self.skip_button, self.next_button
        for control in buttons:
            control.setAutoDefault(False)
            control.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # or Space would press it
        instructions = Text(_INSTRUCTIONS.format(one=singular(audit.sample.objects)))
        instructions.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        layout = vbox(instructions, self.view, self.note, row(*buttons), parent=self)
        layout.setContentsMargins(8, 8, 8, 8)
        self.view.changed.connect(self._show_answer)
        self.view.refused.connect(self.note.show_message)
        self.resize(600, 680)
        self._go_to(min(len(audit.answers), audit.planned - 1))

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        """Act on Enter, Backspace and Space. A key that is held down answers only once."""
        if event is None or event.isAutoRepeat():
            return
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self._confirm()
        elif event.key() == Qt.Key.Key_Backspace:
            self._go_back()
        elif event.key() == Qt.Key.Key_Space:
            self._show_outlines(False)
        elif event.key() == Qt.Key.Key_Escape:
            self.reject()

    def keyReleaseEvent(self, event: QKeyEvent | None) -> None:
        """Bring the outlines back when Space is let go."""
        if event and event.key() == Qt.Key.Key_Space and not event.isAutoRepeat():
            self._show_outlines(True)

    def _show_outlines(self, is_shown: bool) -> None:
        self.view.shows_outlines = is_shown
        self.view.update()

    def _confirm(self) -> None:
        if self.view.answer:  # a place that has not been shown cannot be called right
            self._save(self.view.answer.changed(is_skipped=False))

    def _skip(self) -> None:
        from napari_cmdnet.measurement.audit import Answer

        self._save(Answer(is_skipped=True))

    def _save(self, answer: "Answer") -> None:
        try:
            self.audit.answer(self.position, answer)
        except CmdnetError as error:
            self.note.show_message(f"Your answer is not saved. {error}", is_error=True)
            return
        self.answered.emit()
        if self.position + 1 < self.audit.planned:
            self._go_to(self.position + 1)
        else:
            self.accept()

    def _go_back(self) -> None:
        if self.position:
            self._go_to(self.position - 1)

    def _go_to(self, position: int) -> None:
        self.position = position
        self._crops = {at: crop for at, crop in self._crops.items() if abs(at - position) <= 1}
        self.setWindowTitle(f"Audit: field {position + 1} of {self.audit.planned}")
        self.back_button.setEnabled(position > 0)
        self.view.shows_outlines = True
        self.view.show_note("Reading the image…")
        self._show_or_read()

    def _show_or_read(self) -> None:
        """Show the current place if it has been read. Read it, or else the next one."""
        from napari_cmdnet.measurement.audit import Answer

        audit = self.audit
        position = self.position
        if position in self._crops and self.view.place is None:
            answer = audit.answers[position] if position < len(audit.answers) else Answer()
            self.view.show_place(audit.sample.places[position], self._crops[position], answer)
        self._show_answer()
        wanted = position + 1 if position in self._crops else position
        if wanted < audit.planned and wanted not in self._crops:
            self._read(wanted)

    def _read(self, position: int) -> None:
        place = self.audit.sample.places[position]

        def work(task: Task) -> "Crop":
            from napari_cmdnet.measurement.audit_places import open_image
            from napari_cmdnet.measurement.crops import read_crop

            self._cohort = self._cohort or self._find_cohort()
            key = place.image_identity, place.plane
            source = self._sources.pop(key, None) or open_image(self._cohort, place)
            self._sources = dict([*self._sources.items(), (key, source)][-_OPEN_IMAGES:])
            return read_crop(source, place.view, _CROP_SIDE)

        def done(crop: "Crop") -> None:
            self._crops[position] = crop
            if position == self.position:
                self._show_or_read()

        self._loader.request(work, done)

    def _loading_failed(self, error: Exception) -> None:
        """Say why the current place cannot be shown. One that was read ahead is tried again."""
        if self.view.place is None:
            self.view.show_note(describe(error))

    def _show_answer(self) -> None:
        place = self.view.place
        answer = self.view.answer
        text = f"Field {self.position + 1} of {self.audit.planned}"
        has_marks = False
        if place and answer:
            right, wrong, missed = answer.count(place)
            outlines = format_count(right + wrong, "outlines")
            text += f" has {outlines}. You have marked {wrong} as wrong, and {missed} as missed."
            has_marks = bool(wrong or missed)
        self.note.show_message(text)
        self.next_button.setText("Next (Enter)" if has_marks else "All is right (Enter)")
        self.next_button.setEnabled(answer is not None)
