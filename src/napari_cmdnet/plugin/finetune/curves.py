"""The loss and the held-out score, drawn as training goes."""

from typing import Any

from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from napari_cmdnet.training.progress import Progress

_ON_DARK, _ON_LIGHT = ("#e8963f", "#3dbfad"), ("#a14f00", "#116e62")
_SMOOTHING = 0.25
_MOST_POINTS = 600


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
