"""Start and stop training of either kind, draw its curves, and show its outcome."""

from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QPainter, QPaintEvent, QPen, QPolygonF, QResizeEvent
from qtpy.QtWidgets import QPushButton, QWidget

from napari_cmdnet.core.errors import PixelSizeNeeded, StorageError
from napari_cmdnet.plugin.finetune.options import TrainingOptions
from napari_cmdnet.plugin.model.workspace import OTHER_PROJECT
from napari_cmdnet.plugin.qt.controls import Text, button, vbox
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.training.progress import Progress, TrainingMonitor

# The colours of the loss and of the score, for each theme.
_ON_DARK = ("#e8963f", "#3dbfad")
_ON_LIGHT = ("#a14f00", "#116e62")
_SMOOTHING = 0.25
_MAX_POINTS = 600


class _Outcome(Protocol):
    def summary(self) -> str: ...


OutcomeT = TypeVar("OutcomeT", bound=_Outcome)


class Curves(QWidget):
    """A plot of the training loss and the held-out score against the share of training done."""

    def __init__(self) -> None:
        super().__init__()
        self.losses: list[tuple[float, float]] = []
        self.scores: list[tuple[float, float]] = []
        self.setFixedHeight(110)
        self.setToolTip(
            "The error on the training data should fall.\n"
            "The agreement with your outlines in places kept out of it (pixel Dice) should rise."
        )
        self.hide()

    def clear(self) -> None:
        """Empty and hide the plot."""
        self.losses = []
        self.scores = []
        self.hide()

    def add(self, progress: Progress) -> None:
        """Plot a report's score, and its loss as a moving average."""
        loss = progress.loss
        if loss is not None:
            last = self.losses[-1][1] if self.losses else loss
            weight = max(_SMOOTHING, 1 / (len(self.losses) + 1))
            self.losses.append((progress.done, last + weight * (loss - last)))
            if len(self.losses) > 2 and progress.done - self.losses[-3][0] < 1 / _MAX_POINTS:
                del self.losses[-2]  # too close to its neighbours to be seen
        if progress.score is not None:
            self.scores.append((progress.done, progress.score))
        self.show()
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw both curves, each on its own scale, under their latest values."""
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
            painter.drawText(heading, Qt.AlignmentFlag.AlignLeft, f"Error {self.losses[-1][1]:.2f}")
            top = max(loss for _, loss in self.losses)
            _draw_curve(painter, plot, self.losses, (0, max(top, 1e-3)), loss_colour)
        if scores := [score for _, score in self.scores]:
            painter.setPen(score_colour)
            text = f"Agreement {scores[0]:.3f} → {scores[-1]:.3f}"
            painter.drawText(heading, Qt.AlignmentFlag.AlignRight, text)
            bottom = min(*scores, 0.98) - 0.02
            points = _draw_curve(painter, plot, self.scores, (bottom, 1), score_colour)
            painter.setBrush(score_colour)
            for point in points:
                painter.drawEllipse(point, 1.5, 1.5)
        painter.end()


def _draw_curve(
    painter: QPainter,
    plot: QRectF,
    values: list[tuple[float, float]],
    limits: tuple[float, float],
    colour: QColor,
) -> list[QPointF]:
    """Draw (share done, value) pairs so that `limits` span the plot, and return their points."""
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


class Picture(QWidget):
    """An RGB picture as wide as the dock, which takes no room while there is none."""

    def __init__(self, tip: str) -> None:
        super().__init__()
        self.image = QImage()
        self.setToolTip(tip)
        self.hide()

    def show_pixels(self, pixels: NDArray[np.uint8] | None) -> None:
        """Show an array of rows, columns and RGB, or with None hide the picture."""
        if pixels is not None:
            height, width, _ = pixels.shape
            data = pixels.tobytes()
            self.image = QImage(data, width, height, 3 * width, QImage.Format.Format_RGB888).copy()
            self._fit_height()
        self.setVisible(pixels is not None)
        self.update()

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        """Keep the picture's proportions."""
        self._fit_height()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw the picture as large as fits."""
        size = self.image.size().scaled(self.size(), Qt.AspectRatioMode.KeepAspectRatio)
        painter = QPainter(self)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        painter.drawImage(QRectF(0, 0, size.width(), size.height()), self.image)
        painter.end()

    def _fit_height(self) -> None:
        height = self.image.height() * self.width() // max(self.image.width(), 1)
        self.setFixedHeight(min(height, self.image.height()))


class TrainingBar(QWidget):
    """The buttons, progress, curves and verdict of one training run."""

    _latest: ClassVar[Task | None] = None
    """The latest run in any window. Time is fixed, so two at once would each learn half as much."""

    def __init__(self, start_button: QPushButton, options: TrainingOptions) -> None:
        super().__init__()
        self._options = options
        self._monitor: TrainingMonitor | None = None
        self.start_button = start_button
        self.stop_button = button("Stop and keep the best", self.stop)
        self.bar = JobBar()
        self.curves = Curves()
        self.verdict = Text()
        vbox(start_button, self.stop_button, self.bar, self.curves, self.verdict, parent=self)
        self._enable()

    @property
    def is_training(self) -> bool:
        """Whether this bar's run is in progress."""
        return self._monitor is not None

    def start(
        self,
        work: Callable[[TrainingMonitor, Callable[[str], None]], OutcomeT],
        done: Callable[[OutcomeT], object],
        failed: Callable[[Exception], object] = lambda error: None,
    ) -> None:
        """Start training in the background, unless some other model is being trained.

        Args:
            work: Called on a worker with a monitor, and a function that shows the user its stage.
            done: Called with what `work` returned, once the summary of that is shown.
            failed: Called with what `work` raised, once that is shown.
        """
        if TrainingBar._latest in Task.running:
            message = "Another model is being trained. Wait for it, or stop it."
            self.bar.message.show_message(message, is_error=True)
            return
        monitor = TrainingMonitor()
        self._monitor = monitor

        def run(task: Task) -> OutcomeT:
            monitor.progress = task.monitor.progress
            monitor.cancel = task.monitor.cancel
            monitor.report = lambda progress: task.post(self._show_progress, progress)
            return work(monitor, lambda news: task.post(self.bar.message.show_message, news))

        def succeed(outcome: OutcomeT) -> None:
            self._end()
            self.verdict.show_message(outcome.summary())
            done(outcome)

        def fail(error: Exception) -> None:
            self._end()
            self.curves.clear()
            if isinstance(error, PixelSizeNeeded):
                self._options.ask_for_pixel_size(self.bar.message)
            elif isinstance(error, StorageError):
                self.bar.add_advice(OTHER_PROJECT)
            failed(error)

        self.curves.clear()
        self.verdict.show_message("")
        self.bar.start("Reading the annotations…", run, succeed, fail)
        TrainingBar._latest = self.bar.task
        self._enable()

    def stop(self) -> None:
        """End training early, and keep the best model so far."""
        if self._monitor:
            self._monitor.stop.set()
            self.bar.message.show_message("Scoring and saving…")
            self._enable()

    def _show_progress(self, progress: Progress) -> None:
        self.curves.add(progress)
        if self._monitor and not self._monitor.stop.is_set():
            self.bar.message.show_message(
                "Learning…" if progress.done < 1 else "Scoring and saving…"
            )
        self._enable()

    def _end(self) -> None:
        self._monitor = None
        self._enable()

    def _enable(self) -> None:
        monitor = self._monitor
        self.start_button.setVisible(monitor is None)
        self.stop_button.setVisible(monitor is not None)
        can_stop = monitor is not None and not monitor.stop.is_set()
        self.stop_button.setEnabled(can_stop and bool(self.curves.losses))
