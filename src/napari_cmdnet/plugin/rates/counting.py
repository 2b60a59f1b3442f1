"""The statistics of the fields on show, kept up with the corrections in the background."""

from typing import Any

from qtpy.QtCore import QObject, Signal

from napari_cmdnet.core.errors import Cancelled
from napari_cmdnet.measurement.rates import RateStatistics, rate_statistics
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.plugin.rates.fields import Field


class Counting(QObject):
    changed = Signal()
    failed = Signal(str)

    def __init__(self, parent: QObject, workspace: Workspace) -> None:
        super().__init__(parent)
        self._workspace = workspace
        self.statistics: list[RateStatistics] = []
        """One for each field, or none while they are being counted."""
        self.task: Task | None = None
        self._counted: tuple[Any, ...] = ()

    def follow(self, fields: list[Field]) -> None:
        sessions = [Sessions.of(self._workspace).find(field.labels) for field in fields]
        wanted = fields, [session.corrections.revision if session else 0 for session in sessions]
        if wanted == self._counted:
            return
        if self.task:
            self.task.cancel()
        self._counted, self.task, self.statistics = wanted, None, []
        parts = [(f.model, f.result, f.labels_reader(self._workspace)) for f in fields]

        def work(task: Task) -> tuple[Task, list[RateStatistics]]:
            from napari_cmdnet.plugin.rates import plots  # noqa: F401 (loaded off the window)

            return task, [
                rate_statistics(
                    name, result.arrays, result.grid, labels(), lambda _: task.monitor.check()
                )
                for name, result, labels in parts
            ]

        if fields:
            self.task = Task(self, work, self._done, self._failed)
        self.changed.emit()

    def _done(self, outcome: tuple[Task, list[RateStatistics]]) -> None:
        if outcome[0] is self.task:
            self.task, self.statistics = None, outcome[1]
            self.changed.emit()

    def _failed(self, error: Exception) -> None:
        if not isinstance(error, Cancelled):
            self.task = None
            self.failed.emit(describe(error))
