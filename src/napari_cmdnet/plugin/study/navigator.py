"""Step from image to image, by button or key, whichever page is on show."""

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QKeySequence
from qtpy.QtWidgets import QAbstractItemView, QApplication, QShortcut, QWidget
from superqt import QElidingLabel

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.controls import button, row, vbox
from napari_cmdnet.plugin.qt.panel import escape_markup, show_error
from napari_cmdnet.plugin.study.image_list import ImageListView
from napari_cmdnet.plugin.study.image_rows import ImageRows
from napari_cmdnet.study.order import next_to_review
from napari_cmdnet.study.records import State, StudyImage

DONE_KEY = "PgDown"
SKIP_KEY = "Shift+PgDown"
BACK_KEY = "PgUp"


class Navigator(QWidget):
    """The foot of the dock: which image is on screen, and the buttons that lead to others."""

    finishing = Signal()
    """The image on screen is about to be marked as done."""

    def __init__(self, opened: OpenStudy, rows: ImageRows) -> None:
        super().__init__()
        self._opened = opened
        self._rows = rows
        self.place = QElidingLabel()
        self.place.setMinimumHeight(self.fontMetrics().height() + 6)  # it asks for too little
        self.place.setTextFormat(Qt.TextFormat.PlainText)
        self.place.setElideMode(Qt.TextElideMode.ElideMiddle)
        self.back_button = button("Previous", self.back, "The image above in the list (Page Up)")
        self.skip_button = button(
            "Skip", self.skip, "The image below, and leave this one as it is (Shift+Page Down)"
        )
        self.done_button = button(
            "Done, next (Page Down)",
            self.finish,
            "Mark this image as reviewed, and go to the next that is not",
        )
        self.done_button.setStyleSheet("font-weight: bold;")
        buttons = row(self.back_button, self.skip_button, self.done_button)
        buttons.setStretchFactor(self.done_button, 1)
        vbox(self.place, buttons, parent=self).setSpacing(2)
        self._shortcuts = []
        for control, key in (
            (self.back_button, BACK_KEY),
            (self.skip_button, SKIP_KEY),
            (self.done_button, DONE_KEY),
        ):
            control.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # the canvas keeps its keys
            shortcut = QShortcut(QKeySequence(key), control)
            shortcut.setAutoRepeat(False)  # a key that is held must not tick off the whole study
            shortcut.activated.connect(control.click)
            self._shortcuts.append(shortcut)
        for signal in (rows.refreshed, opened.asked, opened.shown, opened.failed):
            signal.connect(self._refresh)
        opened.workspace.input_changed.connect(self._refresh)
        opened.failed.connect(self._report)
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.focusChanged.connect(self._follow_focus)
        self._refresh()

    def finish(self) -> None:
        """Mark the image on screen as done, and show the next that is to be reviewed."""
        opened = self._opened
        current = opened.current
        if opened.study is None or opened.is_loading:  # nobody has looked at it yet
            return
        was_waiting = False
        if current and opened.is_on_screen and current.state is State.TO_REVIEW:
            was_waiting = True
            self.finishing.emit()
            try:
                opened.study.mark_done(current)
            except CmdnetError as error:
                self._report(str(error))
                return
        if following := next_to_review(self._rows.images, current):
            opened.show(following)
        elif was_waiting:
            self._refresh()
        else:
            self.skip()

    def skip(self) -> None:
        """Show the image below in the list."""
        if image := self._neighbour(1):
            self._opened.show(image)

    def back(self) -> None:
        """Show the image above in the list."""
        if image := self._neighbour(-1):
            self._opened.show(image)

    def _neighbour(self, step: int) -> StudyImage | None:
        images = self._rows.images
        current = self._opened.current
        place = images.index(current) + step if current in images else 0
        return images[place] if 0 <= place < len(images) else None

    def _refresh(self, *_: object) -> None:
        opened = self._opened
        place = self._describe_place()
        self.place.setText(place)
        self.place.setToolTip(escape_markup(place))
        self.back_button.setEnabled(self._neighbour(-1) is not None)
        self.skip_button.setEnabled(self._neighbour(1) is not None)
        self.done_button.setEnabled(bool(self._rows.images))
        opened.expect(next_to_review(self._rows.images, opened.current) or self._neighbour(1))

    def _describe_place(self) -> str:
        opened = self._opened
        current = opened.current
        images = self._rows.images
        if opened.study is None:
            return "No study is open."
        if current is None or not (opened.is_on_screen or opened.is_loading):
            return "No image of the study is on screen."
        if all(image.state is State.DONE for image in opened.study.images):
            return f"{current.name} · All are done. Go on to Report."
        place = f"{images.index(current) + 1:,} of {len(images):,}" if current in images else ""
        parts = place, current.name, current.state, self._rows.warning(current)
        return " · ".join(filter(None, parts))

    def _follow_focus(self, earlier: QWidget | None, focused: QWidget | None) -> None:
        """Leave the page keys to a table or a gallery in the dock, which scrolls with them."""
        dock = self.parentWidget()
        is_table = isinstance(focused, QAbstractItemView) and not isinstance(focused, ImageListView)
        is_ours = dock is not None and dock.isAncestorOf(focused)
        for shortcut in self._shortcuts:
            shortcut.setEnabled(not (is_table and is_ours))

    def _report(self, message: str) -> None:
        show_error(message)
