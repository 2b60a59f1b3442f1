"""Tell the user that saving fails: at once, and again before the window closes."""

from collections.abc import Callable

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QMainWindow, QMessageBox

from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import canvas_of, main_window
from napari_cmdnet.plugin.qt.panel import show_error


class UnsavedWarning(QObject):
    """napari's own question can be turned off, and leaves out its tasks on Ctrl+Q and Ctrl+W."""

    def __init__(self, workspace: Workspace, what: str, save_now: Callable[[], str | None]) -> None:
        """`save_now` waits until all is saved, or returns why it cannot be."""
        super().__init__(workspace)
        self._what, self._save_now = what, save_now
        self._is_failing = False
        if window := main_window(workspace.viewer):
            window.installEventFilter(self)

    def show(self, error: str | None) -> None:
        if error and not self._is_failing:
            show_error(f"Your {self._what} are not saved. {error}")
        self._is_failing = bool(error)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if not (event and event.type() == QEvent.Type.Close and isinstance(watched, QMainWindow)):
            return False
        # A program that calls `viewer.close()` has shut the canvas already, and cannot be stopped.
        is_asking = canvas_of(watched).isVisibleTo(watched)
        if is_asking and (error := self._save_now()) and not self._may_lose(watched, error):
            event.ignore()
            return True
        return False

    def _may_lose(self, window: QMainWindow, error: str) -> bool:
        box = QMessageBox(window)
        box.setIcon(QMessageBox.Icon.Warning)
        box.setWindowTitle(f"Unsaved {self._what}")
        box.setTextFormat(Qt.TextFormat.PlainText)
        box.setText(
            f"Your {self._what} are not saved.\n\n{error}\n\n"
            "To keep them, free the disk, or choose another project folder in Correct."
        )
        lose = box.addButton("Close and lose them", QMessageBox.ButtonRole.DestructiveRole)
        box.setDefaultButton(box.addButton("Keep open", QMessageBox.ButtonRole.RejectRole))
        box.exec()
        box.deleteLater()
        return box.clickedButton() is lose
