"""Approvals, the gland under review and the stroke in hand, drawn over the canvas.

Layers would do it too, but they would crowd the layer list and take tens of ms for each update.
"""

import time
from collections.abc import Set
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QEvent, QObject, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPen, QPolygonF, QTransform
from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.napari_compat import canvas_of, main_window
from napari_cmdnet.plugin.qt.controls import single_shot

APPROVED, CORRECTED, UNDER_REVIEW, STROKE = "#00e676", "#40c4ff", "#ffea00", "#ffffff"
_TRACING_SECONDS, _TRACING_DELAY_MS = 0.02, 20
_REGION_TINT, _GLAND_TINT = 28, 45
_DOT_BELOW = 8
"""A gland of fewer screen pixels across is marked with a dot."""
_MOST_OUTLINES, _MOST_DOTS = 200, 2000
"""In one frame. The largest glands get the outlines."""


class Marks(QWidget):
    def __init__(self, viewer: Any) -> None:
        window = main_window(viewer)
        assert window is not None
        canvas = canvas_of(window)
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setGeometry(canvas.rect())
        self.session: Session | None = None
        self.shows_approvals = True
        self.stroke: list[Any] = []
        self.under_review: Box | None = None
        self._outlines: dict[int, QPainterPath] = {}
        self._untraced: list[int] = []
        self._trusted: NDArray[np.int64] | None = None
        """A row for each marked gland: its label, whether it is approved, and its box."""
        self._tracer = single_shot(self, self._trace)
        canvas.installEventFilter(self)
        for events in (viewer.scene.camera.events, viewer.layers.events, viewer.dims.events):
            events.connect(self._view_changed)

    def follow(self, session: Session | None) -> None:
        self.session, self.stroke, self.under_review = session, [], None
        self._outlines, self._untraced, self._trusted = {}, [], None
        self.setVisible(session is not None)
        self.update()

    def forget(self, changed: Any) -> None:
        if changed.everything or self.session is None:
            self._outlines, self._trusted = {}, None
        elif self._trusted is not None:
            for label in changed.labels:
                self._outlines.pop(label, None)
            others = self._trusted[~np.isin(self._trusted[:, 0], list(changed.labels))]
            self._trusted = np.concatenate((others, _rows(self.session, changed.labels)))
        self.update()

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if event and event.type() == QEvent.Type.Resize and isinstance(watched, QWidget):
            self.setGeometry(watched.rect())
        return False

    def paintEvent(self, event: Any) -> None:
        session = self.session
        if session is None or not _is_drawn_plainly(session):
            return
        painter = QPainter(self)
        try:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setTransform(_to_canvas(session))
            if self.shows_approvals:
                self._draw_regions(painter, session)
                self._draw_glands(painter, session)
            if box := self.under_review:
                path = QPainterPath()
                path.addRect(_rectangle(box.grown(4)))
                _draw(painter, path, UNDER_REVIEW)
            if len(self.stroke) == 1:
                _dots(painter, self.stroke, STROKE)
            elif self.stroke:
                _draw(painter, _path([self.stroke]), STROKE)
        finally:
            painter.end()

    def _draw_regions(self, painter: QPainter, session: Session) -> None:
        import shapely

        outline = session.corrections.approved_outline
        rings = shapely.get_rings(shapely.get_parts(outline))
        path = _path([shapely.get_coordinates(ring) - 0.5 for ring in rings])
        _draw(painter, path, APPROVED, _REGION_TINT)

    def _draw_glands(self, painter: QPainter, session: Session) -> None:
        if self._trusted is None:
            self._trusted = _rows(session, session.corrections.trusted)
        transform, rows = painter.transform(), self._trusted
        view = transform.inverted()[0].mapRect(QRectF(self.rect()))
        first, last = (view.top(), view.left()), (view.bottom() + 1, view.right() + 1)
        rows = rows[((rows[:, 2:4] < last) & (rows[:, 4:] > first)).all(1)]
        zoom, self._untraced = abs(transform.determinant()) ** 0.5, []
        sizes = (rows[:, 4:] - rows[:, 2:4]).max(1)
        is_outlined = sizes * zoom >= _DOT_BELOW
        is_outlined[np.argsort(-sizes, kind="stable")[_MOST_OUTLINES:]] = False
        for label, is_approved in rows[is_outlined, :2].tolist():
            if label in self._outlines:
                colour = APPROVED if is_approved else CORRECTED
                _draw(painter, self._outlines[label], colour, _GLAND_TINT)
            else:
                self._untraced.append(label)
                self._tracer.start(_TRACING_DELAY_MS)
        for is_approved, colour in enumerate((CORRECTED, APPROVED)):
            boxes = rows[~is_outlined & (rows[:, 1] == is_approved), 2:]
            _dots(painter, _thinned((boxes[:, :2] + boxes[:, 2:]) / 2, _DOT_BELOW / zoom), colour)

    def _trace(self) -> None:
        """After the edit is on screen, and a few at a time."""
        from napari_cmdnet.editing.regions import traced

        deadline = time.monotonic() + _TRACING_SECONDS
        while self.session and self._untraced and time.monotonic() < deadline:
            overlay, label = self.session.corrections.overlay, self._untraced.pop()
            self._outlines[label] = _path(traced(overlay.pixels_of(label)))
        self.update()

    def _view_changed(self, event: Any = None) -> None:
        self.update()


def _rows(session: Session, labels: Set[int]) -> NDArray[np.int64]:
    state = session.corrections
    boxes = ((label, state.overlay.extent(label)) for label in state.trusted & labels)
    rows = [(label, state.gland(label).approved, *box) for label, box in boxes if box]
    return np.array(rows, np.int64).reshape(-1, 6)


def _thinned(points: NDArray[np.float64], spacing: float) -> NDArray[np.float64]:
    """One in each square, and larger squares if there are too many to draw in a frame."""
    while True:
        rows, columns = (points // spacing).astype(np.int64).T
        points = points[np.unique(rows << 32 | columns, return_index=True)[1]]
        if len(points) <= _MOST_DOTS:
            return points
        spacing *= 1.5


def _is_drawn_plainly(session: Session) -> bool:
    viewer = session.workspace.viewer
    return (
        session.layer in viewer.layers
        and not session.is_outdated
        and session.front.visible
        and viewer.dims.ndisplay == 2
        and not viewer.canvas.grid.enabled
        and planes.is_facing(viewer, session.frame)
    )


def _to_canvas(session: Session) -> QTransform:
    """From (column, row) of the labels."""
    viewer = session.workspace.viewer
    camera, shown = viewer.scene.camera, list(viewer.dims.displayed)
    world = np.array([session.frame.to_world(viewer, p)[shown] for p in ((0, 0), (0, 1), (1, 0))])
    signs = [1 if str(way) in ("down", "right") else -1 for way in camera.orientation2d]
    points = (world - camera.center[-2:]) * camera.zoom * signs + np.divide(viewer.canvas.size, 2)
    (y, x), across, down = points[0], points[1] - points[0], points[2] - points[0]
    return QTransform(across[1], across[0], down[1], down[0], x, y)


def _rectangle(box: Box) -> QRectF:
    return QRectF(box.left - 0.5, box.top - 0.5, *box.shape[::-1])


def _polygon(points: Any) -> QPolygonF:
    return QPolygonF([QPointF(column, row) for row, column in np.asarray(points, float).tolist()])


def _path(lines: list[Any]) -> QPainterPath:
    path = QPainterPath()
    for line in lines:
        path.addPolygon(_polygon(line))
    return path


def _pens(colour: str, width: float) -> list[QPen]:
    """A dark edge first, so that the line shows on any stain."""
    pens = [QPen(QColor(0, 0, 0, 150), width + 2), QPen(QColor(colour), width)]
    for pen in pens:
        pen.setCosmetic(True)
        pen.setCapStyle(Qt.PenCapStyle.RoundCap)
    return pens


def _draw(painter: QPainter, path: QPainterPath, colour: str, tint: int = 0) -> None:
    if tint:
        fill = QColor(colour)
        fill.setAlpha(tint)
        painter.fillPath(path, fill)
    for pen in _pens(colour, 2):
        painter.strokePath(path, pen)


def _dots(painter: QPainter, points: Any, colour: str) -> None:
    for pen in _pens(colour, 6) if len(points) else ():
        painter.setPen(pen)
        painter.drawPoints(_polygon(points))
