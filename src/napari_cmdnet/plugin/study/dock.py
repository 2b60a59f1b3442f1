"""The plugin's one dock: the steps at the top, one step's page, and the way to the next image."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from napari import Viewer
from qtpy.QtCore import QEvent, QSize
from qtpy.QtGui import QDragEnterEvent, QDropEvent
from qtpy.QtWidgets import QDockWidget, QLabel, QSizePolicy, QStackedWidget, QWidget

from napari_cmdnet.plugin.common.display_bar import DisplayBar
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.napari_compat import unwrap_viewer
from napari_cmdnet.plugin.qt.controls import row, vbox
from napari_cmdnet.plugin.qt.panel import WIDTH, Panel
from napari_cmdnet.plugin.segment.widget import SegmentWidget
from napari_cmdnet.plugin.study.image_rows import ImageRows
from napari_cmdnet.plugin.study.images_page import ImagesPage
from napari_cmdnet.plugin.study.navigator import Navigator
from napari_cmdnet.plugin.study.steps import CORRECT, IMAGES, SEGMENT, Step, StepButtons
from napari_cmdnet.study.sources import is_study_source

if TYPE_CHECKING:
    from napari_cmdnet.plugin.correct.widget import CorrectWidget

TITLE = "CMD-Net"


class StudyDock(QWidget):
    """All steps of a study as pages. Get a viewer's with `StudyDock.of`."""

    @classmethod
    def of(cls, viewer: Viewer) -> "StudyDock":
        """Return the viewer's dock, which is opened if there is none."""
        viewer = unwrap_viewer(viewer)
        if TITLE not in viewer.window.dock_widgets:
            viewer.window.add_dock_widget(cls(viewer), name=TITLE, tabify=True)
        dock = viewer.window.dock_widgets[TITLE]
        assert isinstance(dock, cls)
        return dock

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.opened = OpenStudy.of(viewer)
        self.rows = ImageRows(self.opened, self)
        self.steps = StepButtons()
        self.navigator = Navigator(self.opened, self.rows)
        self.display = DisplayBar(self.opened.workspace)
        self.segment = SegmentWidget(viewer)
        self.images = ImagesPage(self.opened, self.rows, self.segment.settings)
        self.pages: dict[Step, Panel] = {}
        """Those that have been made so far."""
        self._stack = QStackedWidget()
        self._add_page(IMAGES, self.images)
        self._add_page(SEGMENT, self.segment)
        self.steps.setContentsMargins(6, 2, 6, 0)
        self.navigator.setContentsMargins(6, 2, 6, 2)
        showing = row(QLabel("Show"), self.display)
        showing.setContentsMargins(6, 2, 6, 0)
        showing.setStretchFactor(self.display, 1)
        rule = QWidget()
        rule.setFixedHeight(1)
        rule.setStyleSheet("background: rgba(128, 128, 128, 110);")
        vbox(self.steps, self._stack, rule, showing, self.navigator, parent=self).setSpacing(2)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.setAcceptDrops(True)
        self.steps.chosen.connect(self.go_to)
        self.navigator.finishing.connect(self._accept_outline)
        self._show_page(IMAGES)

    def go_to(self, step: Step) -> Panel:
        """Show a step, and return its page."""
        if step not in self.pages:
            make_panel = resolve_name(f"napari_cmdnet.plugin.{step.panel}")
            self._add_page(step, make_panel(self.opened.workspace.viewer))
        self._show_page(step)
        frame = self.parent()
        if isinstance(frame, QDockWidget):
            frame.show()
            frame.raise_()
        return self.pages[step]

    def open_study(self, source: Path) -> None:
        """Open or make the study of a folder or a manifest, in the background."""
        self.go_to(IMAGES)
        self.images.opener.open(source)

    def sizeHint(self) -> QSize:
        """Ask for all the height that there is."""
        return QSize(WIDTH, 2000)

    def changeEvent(self, event: QEvent | None) -> None:
        """Tell the pages when the dock is closed, so that they stop their work."""
        super().changeEvent(event)
        if event is not None and event.type() == QEvent.Type.ParentChange:
            for page in self.pages.values():
                page.set_docked(self.parent() is not None)

    def dragEnterEvent(self, event: QDragEnterEvent | None) -> None:
        """Take a folder or a manifest. Any other file is left to napari."""
        if event is not None and _dropped_source(event):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent | None) -> None:
        """Open what is dropped as a study."""
        if event is not None and (source := _dropped_source(event)):
            self.open_study(source)

    def _add_page(self, step: Step, page: Panel) -> None:
        self.pages[step] = page
        self._stack.addWidget(page)
        page.wanted.connect(self._show_sender)

    def _show_page(self, step: Step) -> None:
        shown = self.pages[step]
        for page in self.pages.values():
            if page is not shown:  # first, so that one has let go of the canvas for the other
                page.set_current_page(False)
        self._stack.setCurrentWidget(shown)
        self.steps.buttons[step].setChecked(True)
        shown.set_current_page(True)

    def _accept_outline(self) -> None:
        """Keep an outline that is still a preview, as the user takes it for part of the image."""
        if correct := self.pages.get(CORRECT):
            cast("CorrectWidget", correct).outlining.accept()

    def _show_sender(self) -> None:
        self._show_page(next(step for step, page in self.pages.items() if page is self.sender()))


def _dropped_source(event: QDropEvent) -> Path | None:
    data = event.mimeData()
    paths = [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()] if data else []
    return paths[0] if len(paths) == 1 and is_study_source(paths[0]) else None
