"""The picture of one place of an audit, on which the user marks what is wrong."""

from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtCore import QPointF, QRectF, QSize, Qt, Signal
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPainterPath, QPaintEvent, QPen
from qtpy.QtWidgets import QSizePolicy, QWidget

from napari_cmdnet.core.colours import OUTLINE
from napari_cmdnet.plugin.common.canvas_overlay import draw_path, path_through
from napari_cmdnet.plugin.common.crop_drawing import draw_crop, view_transform

if TYPE_CHECKING:
    from napari_cmdnet.measurement.audit import Answer
    from napari_cmdnet.measurement.audit_places import Place, Point
    from napari_cmdnet.measurement.crops import Crop

_WRONG = "#ee5500"
_MISSED = "#0088ff"
_FRAME = "#44eedd"
_WRONG_ALPHA = 90
_MARK_RADIUS = 9
"""In screen pixels."""


class PlaceView(QWidget):
    """A place with its frame and outlines. A click marks an outline as wrong, or a miss."""

    changed = Signal()
    """The user has changed `answer`."""
    refused = Signal(str)
    """Why a click did nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.place: Place | None = None
        self.answer: Answer | None = None
        self.shows_outlines = True
        self._crop: Crop | None = None
        self._note = ""
        self.setMinimumSize(300, 300)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.setCursor(Qt.CursorShape.CrossCursor)

    def show_place(self, place: "Place", crop: "Crop", answer: "Answer") -> None:
        """Show a place with the marks of an answer."""
        self.place = place
        self.answer = answer
        self._crop = crop
        self.update()

    def show_note(self, note: str) -> None:
        """Show a sentence, and no place."""
        self.place = None
        self.answer = None
        self._note = note
        self.update()

    def to_screen(self, point: "Point") -> QPointF:
        """Return where a row and a column of the image are drawn."""
        assert self.place is not None
        return view_transform(self.place.view, self._square).map(QPointF(point[1], point[0]))

    def sizeHint(self) -> QSize:
        """Ask for what a laptop's screen has room for."""
        return QSize(520, 520)

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        """Take back the mark under the pointer, or else make one."""
        place = self.place
        answer = self.answer
        if not (event and place and answer):
            return
        position = event.position()
        in_image = view_transform(place.view, self._square).inverted()[0].map(position)
        point = in_image.y(), in_image.x()
        outline = place.outline_at(point)
        has_shift = event.modifiers() & Qt.KeyboardModifier.ShiftModifier
        means_miss = outline is None or has_shift or event.button() == Qt.MouseButton.RightButton
        others = tuple(
            missed
            for missed in answer.missed
            if (self.to_screen(missed) - position).manhattanLength() > 1.5 * _MARK_RADIUS
        )
        if others != answer.missed:
            self._change(answer.changed(missed=others))
        elif means_miss and place.in_frame(point):
            self._change(answer.changed(missed=(*others, point)))
        elif outline and outline.is_judged and not means_miss:
            self._change(answer.changed(wrong=tuple(sorted({*answer.wrong} ^ {outline.label}))))
        else:
            self.refused.emit("Only what has its centre inside the square counts here.")

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw the place, or else the note."""
        painter = QPainter(self)
        try:
            if self.place and self.answer:
                draw_crop(painter, self._crop, self.place.view, self._square)
                if self.shows_outlines:
                    _draw_outlines(painter, self.place, self.answer)
                painter.resetTransform()
                for point in self.answer.missed:
                    _draw_plus(painter, self.to_screen(point))
            else:
                flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
                painter.drawText(self.rect(), flags, self._note)
        finally:
            painter.end()

    @property
    def _square(self) -> QRectF:
        side = min(self.width(), self.height())
        return QRectF((self.width() - side) / 2, (self.height() - side) / 2, side, side)

    def _change(self, answer: "Answer") -> None:
        self.answer = answer
        self.update()
        self.changed.emit()


def _draw_outlines(painter: QPainter, place: "Place", answer: "Answer") -> None:
    """Draw the frame and all outlines. A wrong one is crossed out, for the colour-blind."""
    pens = QPen(QColor("white"), 1.5), QPen(QColor("black"), 1.5, Qt.PenStyle.DashLine)
    neighbours = (outline for outline in place.outlines if not outline.is_judged)
    rings = path_through(ring for outline in neighbours for ring in outline.rings)
    for pen in pens:
        pen.setCosmetic(True)
        painter.strokePath(rings, pen)
    draw_path(painter, path_through(place.frame), _FRAME)
    for outline in place.outlines:
        path = path_through(outline.rings)
        if outline.is_judged and outline.label in answer.wrong:
            draw_path(painter, path, _WRONG, _WRONG_ALPHA)
            draw_path(painter, _cross(path.boundingRect()), _WRONG)
        elif outline.is_judged:
            draw_path(painter, path, OUTLINE)


def _cross(box: QRectF) -> QPainterPath:
    centre = np.array([box.center().y(), box.center().x()])
    arm = min(box.width(), box.height()) / 4
    return path_through([[centre - slant, centre + slant] for slant in ((arm, arm), (arm, -arm))])


def _draw_plus(painter: QPainter, centre: QPointF) -> None:
    painter.setPen(QPen(QColor("white"), 2))
    painter.setBrush(QColor(_MISSED))
    painter.drawEllipse(centre, _MARK_RADIUS, _MARK_RADIUS)
    for arm in (QPointF(_MARK_RADIUS / 2, 0), QPointF(0, _MARK_RADIUS / 2)):
        painter.drawLine(centre - arm, centre + arm)
