"""Tell the user that saving fails: at once, and again before the window closes."""

from uuid import UUID

from napari.utils.notifications import show_error
from napari.utils.task_status import Status

from napari_cmdnet.plugin.workspace import Workspace


class UnsavedWarning:
    """napari asks before it closes on a busy task, whatever its settings, by private names only."""

    def __init__(self, workspace: Workspace, what: str) -> None:
        self._workspace, self._fact = workspace, f"Your {what} are not saved."
        self._is_failing = False
        self._task: UUID | None = None

    def show(self, error: str | None) -> None:
        if bool(error) == self._is_failing:
            return
        self._is_failing = bool(error)
        if error:
            show_error(f"{self._fact} {error}")
        if window := getattr(self._workspace.viewer, "window", None):
            if self._task:
                window._update_task_status(self._task, Status.COMPLETED)
                self._task = None
            if error:
                advice = f"{self._fact} Choose another project folder in Correct first."
                self._task = window._register_task_status("CMD-Net", Status.BUSY, advice)
