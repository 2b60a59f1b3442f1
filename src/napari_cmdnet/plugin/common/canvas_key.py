"""The scale bar and the legend, as small widgets in the corners of napari's canvas.

napari's own scale bar counts pixels unless every layer has units, and its colour bar has no title.
"""

import math

import numpy as np
from napari.layers import Layer
from qtpy.QtCore import QEvent, QObject, QRect, Qt
from qtpy.QtGui import QColor, QLinearGradient, QPainter, QPaintEvent
from qtpy.QtWidgets import QWidget

from napari_cmdnet.figures.colouring import ColourBar, Legend, format_limit, to_hex
from napari_cmdnet.figures.style import format_length, round_length
from napari_cmdnet.plugin.model.image_layers import FROM_MAGNIFICATION
from napari_cmdnet.plugin.model.workspace import Workspace

_MARGIN = 8
_PADDING = 6
_BACKGROUND = QColor(20, 20, 24, 225)
"""The same in both themes, since it lies on the image."""
_LONGEST_BAR = 130
_BAR_HEIGHT = 4
_LEGEND_WIDTH = 236
_SWATCH = 12
_WRAPPED = Qt.TextFlag.TextWordWrap


class _Plate(QWidget):
    """A dark plate on the canvas, which lets the mouse through."""

    def __init__(self, canvas: QWidget) -> None:
        super().__init__(canvas)
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.hide()
        self.ensurePolished()  # so that text is measured in the theme's font

    def _start_painting(self) -> QPainter:
        painter = QPainter(self)
        painter.fillRect(self.rect(), _BACKGROUND)
        painter.setPen(QColor("white"))
        return painter


class ScaleBar(_Plate):
    """A round length at the canvas's zoom, in its bottom left corner."""

    def __init__(self, canvas: QWidget, workspace: Workspace) -> None:
        super().__init__(canvas)
        self._canvas = canvas
        self._workspace = workspace
        self.text = ""
        self.length = 0
        """In screen pixels."""
        canvas.installEventFilter(self)

    def refresh(self) -> None:
        """Follow the top visible image's pixel size. If that is unknown, show nothing."""
        viewer = self._workspace.viewer
        layers = viewer.layers
        shown = [one for one in self._workspace.inputs if one.layer.visible and one.layer in layers]
        image = max(shown, key=lambda one: layers.index(one.layer), default=None)
        size, origin = image.pixel_size() if image else (None, "")
        if not (image and size and viewer.dims.ndisplay == 2):
            self.hide()
            return
        frame = image.frame(viewer)
        ends = np.array([viewer.dims.point, viewer.dims.point], float)
        ends[1, viewer.dims.displayed[-1]] += 1 / viewer.scene.camera.zoom
        start, end = frame.to_image(viewer, ends) * size
        microns_per_pixel = math.dist(start, end)
        if not 0 < microns_per_pixel < math.inf:  # a cut through a stack
            self.hide()
            return
        microns = round_length(_LONGEST_BAR * microns_per_pixel)
        about = "about " if origin == FROM_MAGNIFICATION else ""
        self.text = about + format_length(microns)
        self.length = round(microns / microns_per_pixel)
        self._place()
        self.show()
        self.update()

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        """Stay in the corner."""
        if event and event.type() == QEvent.Type.Resize:
            self._place()
        return False

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw the bar, with its length above it."""
        painter = self._start_painting()
        top = self.height() - _PADDING - _BAR_HEIGHT
        left = (self.width() - self.length) // 2
        painter.fillRect(left, top, self.length, _BAR_HEIGHT, QColor("white"))
        painter.drawText(QRect(0, 0, self.width(), top), Qt.AlignmentFlag.AlignCenter, self.text)
        painter.end()

    def _place(self) -> None:
        metrics = self.fontMetrics()
        width = max(self.length, metrics.horizontalAdvance(self.text)) + 2 * _PADDING
        height = metrics.height() + _BAR_HEIGHT + 2 * _PADDING
        self.setGeometry(_MARGIN, self._canvas.height() - _MARGIN - height, width, height)


class LegendPlate(_Plate):
    """What the colours on the canvas mean, in its top left corner."""

    def __init__(self, canvas: QWidget) -> None:
        super().__init__(canvas)
        self.legends: list[Legend] = []

    def show_legends(self, legends: list[Legend]) -> None:
        """Show these one above the other, or hide if there are none."""
        if legends == self.legends:
            return
        self.legends = legends
        metrics = self.fontMetrics()
        widths = [0]
        for legend in legends:
            widths += [metrics.horizontalAdvance(text) + 2 for text in (legend.title, legend.note)]
            widths += [metrics.horizontalAdvance(name) + 2 * _SWATCH for name, _ in legend.swatches]
            widths.append(_LEGEND_WIDTH if legend.bar else 0)
        width = min(max(widths), _LEGEND_WIDTH)
        height = self._lay_out(width, painter=None)
        self.setGeometry(_MARGIN, _MARGIN, width + 2 * _PADDING, height)
        self.setVisible(bool(legends))
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw all legends."""
        painter = self._start_painting()
        self._lay_out(self.width() - 2 * _PADDING, painter)
        painter.end()

    def _lay_out(self, width: int, painter: QPainter | None) -> int:
        """Return the height that the legends need, and draw them if there is a painter."""
        line = self.fontMetrics().height() + 2
        top = _PADDING
        for legend in self.legends:
            top += self._paragraph(legend.title, QRect(_PADDING, top, width, 0), painter)
            if legend.bar:
                if painter:
                    _draw_bar(painter, legend.bar, QRect(_PADDING, top, width, line))
                top += 2 * line
            for name, shade in legend.swatches:
                if painter:
                    _draw_swatch(painter, name, shade.colour, QRect(_PADDING, top, width, line))
                top += line
            top += self._paragraph(legend.note, QRect(_PADDING, top, width, 0), painter)
            top += _PADDING
        return top

    def _paragraph(self, text: str, room: QRect, painter: QPainter | None) -> int:
        """Return the height of wrapped text, and draw it if there is a painter."""
        if not text:
            return 0
        room.setHeight(self.fontMetrics().boundingRect(room, _WRAPPED, text).height() + 2)
        if painter:
            painter.drawText(room, _WRAPPED, text)
        return room.height()


def bar_colours(layer: Layer) -> tuple[str, ...]:
    """Return an image layer's colours from the low to the high end of its contrast limits."""
    return to_hex(layer.colormap.map(np.linspace(0, 1, 17) ** layer.gamma))


def _draw_bar(painter: QPainter, bar: ColourBar, row: QRect) -> None:
    """Draw the colours in a row, and their limits and middle in the row below."""
    gradient = QLinearGradient(row.left(), 0, row.right(), 0)
    for place, colour in zip(np.linspace(0, 1, len(bar.colours)), bar.colours, strict=True):
        gradient.setColorAt(place, QColor(colour))
    painter.fillRect(row.adjusted(0, 1, 0, -2), gradient)
    below = row.translated(0, row.height())
    painter.drawText(below, Qt.AlignmentFlag.AlignLeft, format_limit(bar.low))
    painter.drawText(below, Qt.AlignmentFlag.AlignHCenter, format_limit((bar.low + bar.high) / 2))
    painter.drawText(below, Qt.AlignmentFlag.AlignRight, format_limit(bar.high))


def _draw_swatch(painter: QPainter, name: str, colour: str, row: QRect) -> None:
    square = QRect(row.left(), row.center().y() - _SWATCH // 2, _SWATCH, _SWATCH)
    painter.fillRect(square, QColor(colour))
    painter.drawRect(square)  # or a dark colour would be lost on the plate
    beside = row.adjusted(_SWATCH + _PADDING, 0, 0, 0)
    one_line = " ".join(name.split())
    text = painter.fontMetrics().elidedText(one_line, Qt.TextElideMode.ElideRight, beside.width())
    painter.drawText(beside, Qt.AlignmentFlag.AlignVCenter, text)
