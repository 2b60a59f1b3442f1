"""Draw approvals, previews, the gland under review and the current stroke over the canvas.

Layers would do it too, but they would crowd the layer list and take tens of ms for each update.
"""

import time
from collections.abc import Iterable, Set
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.utils.events import Event
from numpy.typing import ArrayLike, NDArray
from qtpy.QtCore import QEvent, QObject, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPainterPath, QPaintEvent, QPen, QPolygonF, QTransform
from qtpy.QtWidgets import QWidget

from napari_cmdnet.core.colours import PREVIEW
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.figures.style import Drawing
from napari_cmdnet.inference.prompts import Click
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.model import planes
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.napari_compat import canvas_of, main_window
from napari_cmdnet.plugin.qt.controls import single_shot

if TYPE_CHECKING:
    from napari_cmdnet.editing.history import EditSummary

APPROVED = "#00e676"
CORRECTED = "#40c4ff"
UNDER_REVIEW = "#ffffff"
STROKE = "#ffffff"
EXCLUDED = "#ff1744"
_PREVIEW_ALPHA = 45
_CLICK_RADIUS = 7
"""In screen pixels."""
_REGION_ALPHA = 28
_GLAND_ALPHA = 45

_TRACING_SECONDS = 0.02
_TRACING_DELAY_MS = 20
_DOT_BELOW = 8
"""A gland of fewer screen pixels across is marked with a dot."""
_MAX_OUTLINES = 200
"""In one frame. The largest glands get the outlines."""
_MAX_DOTS = 2000

# The columns of a table of glands.
_LABEL = 0
_IS_APPROVED = 1
_HAS_CLASS = 2
_TOP_LEFT = slice(3, 5)
_BOTTOM_RIGHT = slice(5, 7)


class PreviewMarks(NamedTuple):
    """An outline that is not in the labels yet, and the prompts that the user gave for it."""

    lines: list[NDArray[np.float64]]
    prompts: tuple[Click | Box, ...]


class CanvasOverlay(QWidget):
    """A transparent widget over napari's canvas that draws on one session's labels.

    Call `update` after setting `shows_approvals`, `stroke`, `previews` or `under_review`.
    """

    def __init__(self, viewer: ViewerModel) -> None:
        window = main_window(viewer)
        assert window is not None
        canvas = canvas_of(window)
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setGeometry(canvas.rect())
        self.session: Session | None = None
        self.shows_approvals = True
        self.stroke: list[NDArray[np.float64]] = []
        """Points as rows and columns of the labels. A single one is drawn as a dot."""
        self.previews: list[PreviewMarks] = []
        self.under_review: Box | None = None
        self._outlines: dict[int, QPainterPath] = {}
        self._untraced: list[int] = []
        self._glands: NDArray[np.int64] | None = None
        """The table of the approved and corrected glands, made when it is first drawn."""
        self._tracer = single_shot(self, self._trace_some)
        self._outlines_shown = Display.of(viewer).outlines
        self._outlines_shown.changed.connect(self._view_changed)
        self.lower()  # under the legend and the scale bar
        canvas.installEventFilter(self)
        for events in (viewer.scene.camera.events, viewer.layers.events, viewer.dims.events):
            events.connect(self._view_changed)

    def follow(self, session: Session | None) -> None:
        """Start afresh on another session, or hide for None."""
        self.session = session
        self.stroke = []
        self.under_review = None
        self._outlines = {}
        self._untraced = []
        self._glands = None
        self.setVisible(session is not None)
        self.update()

    def forget(self, changed: "EditSummary") -> None:
        """Discard what is cached of the glands that an edit changed, and redraw."""
        if changed.everything or self.session is None:
            self._outlines = {}
            self._glands = None
        elif self._glands is not None:
            for label in changed.labels:
                self._outlines.pop(label, None)
            unchanged = self._glands[~np.isin(self._glands[:, _LABEL], list(changed.labels))]
            self._glands = np.concatenate((unchanged, _gland_table(self.session, changed.labels)))
        self.update()

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        """Keep the size of the canvas."""
        if event and event.type() == QEvent.Type.Resize and isinstance(watched, QWidget):
            self.setGeometry(watched.rect())
        return False

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw all marks, in the coordinates of the labels."""
        session = self.session
        if session is None or not _can_draw_on(session):
            return
        painter = QPainter(self)
        try:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setTransform(_labels_to_canvas(session))
            is_displayed = planes.is_displayed(session.workspace.viewer, session.frame)
            is_bare = self._outlines_shown.drawing is Drawing.NONE
            if self.shows_approvals and is_displayed and not is_bare:
                self._draw_regions(painter, session)
                self._draw_glands(painter, session)
            if box := self.under_review:
                draw_path(painter, _rectangle(box.expanded(4)), UNDER_REVIEW)
            for preview in self.previews:
                _draw_preview(painter, preview)
            if len(self.stroke) == 1:
                _draw_dots(painter, np.array(self.stroke), STROKE)
            elif self.stroke:
                draw_path(painter, path_through([self.stroke]), STROKE)
        finally:
            painter.end()

    def _draw_regions(self, painter: QPainter, session: Session) -> None:
        import shapely

        outline = session.corrections.approved_outline
        rings = shapely.get_rings(shapely.get_parts(outline))
        path = path_through([shapely.get_coordinates(ring) - 0.5 for ring in rings])
        draw_path(painter, path, APPROVED, _REGION_ALPHA)

    def _draw_glands(self, painter: QPainter, session: Session) -> None:
        """Outline the largest checked glands in view, and put a dot on the others."""
        if self._glands is None:
            self._glands = _gland_table(session, session.corrections.trusted)
        transform = painter.transform()
        view = transform.inverted()[0].mapRect(QRectF(self.rect()))
        starts_before_end = self._glands[:, _TOP_LEFT] < (view.bottom() + 1, view.right() + 1)
        ends_after_start = self._glands[:, _BOTTOM_RIGHT] > (view.top(), view.left())
        glands = self._glands[(starts_before_end & ends_after_start).all(1)]

        zoom = abs(transform.determinant()) ** 0.5
        sizes = (glands[:, _BOTTOM_RIGHT] - glands[:, _TOP_LEFT]).max(1)
        # A second outline would cover the colour of a class.
        is_outlined = (sizes * zoom >= _DOT_BELOW) & (glands[:, _HAS_CLASS] == 0)
        is_outlined[np.argsort(-sizes, kind="stable")[_MAX_OUTLINES:]] = False

        self._untraced = []
        for label, is_approved, *_ in glands[is_outlined].tolist():
            if label in self._outlines:
                colour = APPROVED if is_approved else CORRECTED
                draw_path(painter, self._outlines[label], colour, _GLAND_ALPHA)
            else:
                self._untraced.append(label)
                self._tracer.start(_TRACING_DELAY_MS)
        for is_approved, colour in ((False, CORRECTED), (True, APPROVED)):
            dotted = glands[~is_outlined & (glands[:, _IS_APPROVED] == is_approved)]
            centres = (dotted[:, _TOP_LEFT] + dotted[:, _BOTTOM_RIGHT]) / 2
            _draw_dots(painter, _thin_out(centres, _DOT_BELOW / zoom), colour)

    def _trace_some(self) -> None:
        """Trace a few of the missing outlines. This waits until the edit is on screen."""
        from napari_cmdnet.editing.regions import trace_outlines

        deadline = time.monotonic() + _TRACING_SECONDS
        while self.session and self._untraced and time.monotonic() < deadline:
            label = self._untraced.pop()
            pixels = self.session.corrections.overlay.pixels_of(label)
            self._outlines[label] = path_through(trace_outlines(pixels))
        self.update()

    def _view_changed(self, event: Event | None = None) -> None:
        self.update()


def _gland_table(session: Session, labels: Set[int]) -> NDArray[np.int64]:
    """Return a row of the table of glands for each checked gland among `labels`."""
    state = session.corrections
    rows = []
    for label in state.trusted & labels:
        if box := state.overlay.extent(label):
            gland = state.gland(label)
            rows.append((label, gland.approved, bool(gland.category), *box))
    return np.array(rows, np.int64).reshape(-1, 7)


def _thin_out(points: NDArray[np.float64], spacing: float) -> NDArray[np.float64]:
    """Keep one point in each square of a grid, which is coarsened until few enough are left."""
    while True:
        rows, columns = (points // spacing).astype(np.int64).T
        _, first_in_square = np.unique(rows << 32 | columns, return_index=True)
        points = points[first_in_square]
        if len(points) <= _MAX_DOTS:
            return points
        spacing *= 1.5


def _can_draw_on(session: Session) -> bool:
    """Return whether the session's plane is visible, flat and alone on the canvas."""
    viewer = session.workspace.viewer
    return (
        session.layer in viewer.layers
        and not session.is_outdated
        and session.front.visible
        and viewer.dims.ndisplay == 2
        and not viewer.canvas.grid.enabled
        and planes.is_facing(viewer, session.frame)
    )


def _labels_to_canvas(session: Session) -> QTransform:
    """Return the map from (column, row) of the labels to (x, y) of the canvas."""
    viewer = session.workspace.viewer
    camera = viewer.scene.camera
    displayed = list(viewer.dims.displayed)
    pixels = (0, 0), (0, 1), (1, 0)
    world = np.array([session.frame.to_world(viewer, pixel)[displayed] for pixel in pixels])
    signs = [1 if str(way) in ("down", "right") else -1 for way in camera.orientation2d]
    points = (world - camera.center[-2:]) * camera.zoom * signs + np.divide(viewer.canvas.size, 2)
    origin = points[0]
    across = points[1] - origin
    down = points[2] - origin
    return QTransform(across[1], across[0], down[1], down[0], origin[1], origin[0])


def _rectangle(box: Box) -> QPainterPath:
    height, width = box.shape
    path = QPainterPath()
    path.addRect(QRectF(box.left - 0.5, box.top - 0.5, width, height))
    return path


def _polygon(points: ArrayLike) -> QPolygonF:
    return QPolygonF([QPointF(column, row) for row, column in np.asarray(points, float).tolist()])


def path_through(lines: Iterable[ArrayLike]) -> QPainterPath:
    """Return one path through several lines of (row, column) points."""
    path = QPainterPath()
    for line in lines:
        path.addPolygon(_polygon(line))
    return path


def _pens(colour: str, width: float) -> list[QPen]:
    """Return a wider dark pen and then the coloured one, so that a line shows on any stain."""
    pens = [QPen(QColor(0, 0, 0, 150), width + 2), QPen(QColor(colour), width)]
    for pen in pens:
        pen.setCosmetic(True)
        pen.setCapStyle(Qt.PenCapStyle.RoundCap)
    return pens


def draw_path(painter: QPainter, path: QPainterPath, colour: str, fill_alpha: int = 0) -> None:
    """Draw a line that shows on any stain and has one width at any zoom, and perhaps tint it."""
    if fill_alpha:
        fill = QColor(colour)
        fill.setAlpha(fill_alpha)
        painter.fillPath(path, fill)
    for pen in _pens(colour, 2):
        painter.strokePath(path, pen)


def _draw_preview(painter: QPainter, preview: PreviewMarks) -> None:
    draw_path(painter, path_through(preview.lines), PREVIEW, _PREVIEW_ALPHA)
    for prompt in preview.prompts:
        if isinstance(prompt, Box):
            for pen in _pens(STROKE, 1):
                painter.strokePath(_rectangle(prompt), pen)
        else:
            _draw_click(painter, prompt)


def _draw_click(painter: QPainter, click: Click) -> None:
    """Draw a plus in a green disk, or a minus in a red one, of one size at any zoom."""
    centre = painter.transform().map(QPointF(click.column, click.row))
    painter.save()
    painter.resetTransform()
    painter.setPen(QPen(QColor("black"), 1.5))
    painter.setBrush(QColor(APPROVED if click.include else EXCLUDED))
    painter.drawEllipse(centre, _CLICK_RADIUS, _CLICK_RADIUS)
    arm = _CLICK_RADIUS / 2
    painter.drawLine(centre - QPointF(arm, 0), centre + QPointF(arm, 0))
    if click.include:
        painter.drawLine(centre - QPointF(0, arm), centre + QPointF(0, arm))
    painter.restore()


def _draw_dots(painter: QPainter, points: NDArray[np.float64], colour: str) -> None:
    if not len(points):
        return
    for pen in _pens(colour, 6):
        painter.setPen(pen)
        painter.drawPoints(_polygon(points))
