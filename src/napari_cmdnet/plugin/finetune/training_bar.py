"""Start and stop training of either kind, and draw its loss and score as it goes."""

from collections.abc import Callable
from typing import Any, ClassVar

from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QPushButton, QVBoxLayout, QWidget

from napari_cmdnet.core.errors import PixelSizeNeeded, StorageError
from napari_cmdnet.plugin.finetune.options import Options
from napari_cmdnet.plugin.model.workspace import OTHER_PROJECT
from napari_cmdnet.plugin.qt.controls import Text, button
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.training.progress import Progress, TrainingMonitor

_ON_DARK, _ON_LIGHT = ("#e8963f", "#3dbfad"), ("#a14f00", "#116e62")
_SMOOTHING = 0.25
_MOST_POINTS = 600

Work = Callable[[TrainingMonitor, Callable[[str], None]], Any]
"""For a background thread. It may tell the user its stage through the second argument."""


class Curves(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.losses: list[tuple[float, float]] = []
        self.scores: list[tuple[float, float]] = []
        self.setFixedHeight(110)
        self.setToolTip(
            "The error on the training data should fall.\n"
            "The agreement with held-out data (pixel Dice) should rise."
        )
        self.hide()

    def clear(self) -> None:
        self.losses, self.scores = [], []
        self.hide()

    def add(self, progress: Progress) -> None:
        if (loss := progress.loss) is not None:
            last = self.losses[-1][1] if self.losses else loss
            share = max(_SMOOTHING, 1 / (len(self.losses) + 1))
            self.losses.append((progress.done, last + share * (loss - last)))
            if len(self.losses) > 2 and progress.done - self.losses[-3][0] < 1 / _MOST_POINTS:
                del self.losses[-2]
        if progress.score is not None:
            self.scores.append((progress.done, progress.score))
        self.show()
        self.update()

    def paintEvent(self, event: Any) -> None:
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        is_dark = self.palette().windowText().color().lightness() > 127
        loss_colour, score_colour = map(QColor, _ON_DARK if is_dark else _ON_LIGHT)
        heading = QRectF(0, 0, self.width(), self.fontMetrics().height())
        plot = QRectF(self.rect()).adjusted(1, heading.height() + 2, -1, -1)
        painter.setPen(QColor(128, 128, 128, 110))
        painter.drawRect(plot)
        plot.adjust(5, 6, -5, -6)
        if self.losses:
            painter.setPen(loss_colour)
            painter.drawText(heading, Qt.AlignmentFlag.AlignLeft, f"Loss {self.losses[-1][1]:.2f}")
            top = max(loss for _, loss in self.losses)
            _draw(painter, plot, self.losses, (0, max(top, 1e-3)), loss_colour)
        if scores := [score for _, score in self.scores]:
            painter.setPen(score_colour)
            text = f"Held out {scores[0]:.3f} → {scores[-1]:.3f}"
            painter.drawText(heading, Qt.AlignmentFlag.AlignRight, text)
            points = _draw(painter, plot, self.scores, (min(*scores, 0.98) - 0.02, 1), score_colour)
            painter.setBrush(score_colour)
            for point in points:
                painter.drawEllipse(point, 1.5, 1.5)
        painter.end()


def _draw(
    painter: QPainter,
    plot: QRectF,
    values: list[tuple[float, float]],
    limits: tuple[float, float],
    colour: QColor,
) -> list[QPointF]:
    low, high = limits
    points = [
        QPointF(
            plot.left() + done * plot.width(),
            plot.bottom() - (value - low) / (high - low) * plot.height(),
        )
        for done, value in values
    ]
    painter.setPen(QPen(colour, 1.6))
    painter.drawPolyline(QPolygonF(points))
    return points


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
