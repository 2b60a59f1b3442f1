"""Start, follow and stop training, of either kind."""

from collections.abc import Callable
from typing import Any, ClassVar

from qtpy.QtWidgets import QPushButton, QVBoxLayout, QWidget

from napari_cmdnet.errors import PixelSizeNeeded, StorageError
from napari_cmdnet.plugin.controls import Text, button
from napari_cmdnet.plugin.finetune.curves import Curves
from napari_cmdnet.plugin.finetune.options import Options
from napari_cmdnet.plugin.job_bar import JobBar
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import OTHER_PROJECT
from napari_cmdnet.training.progress import Progress, TrainingMonitor

Work = Callable[[TrainingMonitor, Callable[[str], None]], Any]
"""For a background thread. It may tell the user its stage through the second argument."""


class TrainingBar(QWidget):
    _latest: ClassVar[Task | None] = None
    """Of all windows. Training has a set time, so two at once would each learn half as much."""

    def __init__(self, start_button: QPushButton, options: Options) -> None:
        super().__init__()
        self._options = options
        self._monitor: TrainingMonitor | None = None
        self.start_button = start_button
        self.stop_button = button("Stop and keep the best", self.stop)
        self.bar, self.curves, self.verdict = JobBar(), Curves(), Text()
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (start_button, self.stop_button, self.bar, self.curves, self.verdict):
            layout.addWidget(widget)
        self._enable()

    @property
    def is_training(self) -> bool:
        return self._monitor is not None

    def start(
        self,
        work: Work,
        done: Callable[[Any], object],
        failed: Callable[[Exception], object] = lambda error: None,
    ) -> None:
        """What `work` returns has a `summary`, which is shown."""
        if TrainingBar._latest in Task.running:
            self.bar.message.say("Another model is being trained. Wait for it, or stop it.", True)
            return
        monitor = self._monitor = TrainingMonitor()

        def run(task: Task) -> Any:
            monitor.progress, monitor.cancel = task.monitor.progress, task.monitor.cancel
            monitor.report = lambda progress: task.post(self._advanced, progress)
            return work(monitor, lambda news: task.post(self.bar.message.say, news))

        def succeed(outcome: Any) -> None:
            self._end()
            self.verdict.say(outcome.summary())
            done(outcome)

        def fail(error: Exception) -> None:
            self._end()
            self.curves.clear()
            if isinstance(error, PixelSizeNeeded):
                self._options.ask_for_pixel_size(self.bar.message)
            elif isinstance(error, StorageError):
                self.bar.advise(OTHER_PROJECT)
            failed(error)

        self.curves.clear()
        self.verdict.say("")
        self.bar.start("Reading the annotations…", run, succeed, fail)
        TrainingBar._latest = self.bar.task
        self._enable()

    def stop(self) -> None:
        if self._monitor:
            self._monitor.stop.set()
            self.bar.message.say("Scoring and saving…")
            self._enable()

    def _advanced(self, progress: Progress) -> None:
        self.curves.add(progress)
        if self._monitor and not self._monitor.stop.is_set():
            self.bar.message.say("Learning…" if progress.done < 1 else "Scoring and saving…")
        self._enable()

    def _end(self) -> None:
        self._monitor = None
        self._enable()

    def _enable(self) -> None:
        monitor = self._monitor
        self.start_button.setVisible(monitor is None)
        self.stop_button.setVisible(monitor is not None)
        self.stop_button.setEnabled(
            bool(monitor and not monitor.stop.is_set() and self.curves.losses)
        )
