"""The rows of the table as a gallery of crops. Only those in view are ever read."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtCore import QPoint, QRect, QRectF, QSize, Qt
from qtpy.QtGui import (
    QColor,
    QKeyEvent,
    QKeySequence,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QWheelEvent,
)
from qtpy.QtWidgets import QAbstractScrollArea, QScrollBar, QWidget

from napari_cmdnet.core.colours import OUTLINE
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.plugin.common.canvas_overlay import APPROVED, draw_path, path_through
from napari_cmdnet.plugin.common.crop_drawing import draw_crop
from napari_cmdnet.plugin.measure.measured_layer import MeasuredLayer
from napari_cmdnet.plugin.measure.table import ObjectTable
from napari_cmdnet.plugin.qt.tasks import LatestTask, Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.measurement.crops import ObjectCrop

_SIDE = 112
"""Of a crop on the screen."""
_GAP = 4
"""Round each crop, where the selection shows."""
_CACHED_CROPS = 500
_SELECTED = "#0088ff"
_SAMPLED_BOXES = 1000
_WHEEL_NOTCH = 120
_KEY_STEPS: dict[int, int] = {Qt.Key.Key_Left: -1, Qt.Key.Key_Right: 1}
_KEY_LINES: dict[int, int] = {Qt.Key.Key_Up: -1, Qt.Key.Key_Down: 1}


class Gallery(QAbstractScrollArea):
    """A crop for each row of a table, in its order and with its selection and keys.

    Qt's own list view would lay out every one of a slide's rows after each edit.
    """

    def __init__(
        self, table: ObjectTable, class_colours: Callable[[list[str]], dict[str, str]]
    ) -> None:
        super().__init__()
        self._class_colours = class_colours
        self._table = table
        self._shown: MeasuredLayer | None = None
        self._crops: OrderedDict[Hashable, ObjectCrop] = OrderedDict()
        self._asked: set[Hashable] = set()
        self._problem = ""
        self._anchor: int | None = None
        """The label from which Shift extends the selection."""
        self._wheel_angle = 0
        """What the wheel has turned without yet moving a line."""
        self._loader = LatestTask(self, self._loading_failed)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        table.rows_changed.connect(self._lay_out)
        table.selection_changed.connect(self._canvas.update)
        table.picked.connect(self.scroll_to)

    @property
    def is_loading(self) -> bool:
        """Whether crops are being read."""
        return self._loader.is_busy

    def show_layer(self, shown: MeasuredLayer | None) -> None:
        """Take the crops from these measurements, which must be those of the table's rows."""
        earlier = self._shown
        self._shown = shown
        self._problem = ""
        self._asked = set()
        self._loader.cancel()
        is_same = shown and earlier and shown.frame == earlier.frame
        if not is_same:
            self._crops.clear()
            self._bar.setValue(0)
        self._lay_out()

    def scroll_to(self, label: int) -> None:
        """Bring an object's crop into view."""
        for row in np.flatnonzero(self._table.labels == label).tolist():
            line = row // self._per_line
            lowest = line - self._bar.pageStep() + 1
            self._bar.setValue(min(max(self._bar.value(), lowest), line))

    def cell_of(self, row: int) -> QRect:
        """Return where the crop and the caption of a row of the table are drawn."""
        line, place = divmod(row, self._per_line)
        size = self._cell_size
        corner = QPoint(place * size.width(), (line - self._bar.value()) * size.height())
        return QRect(corner, size)

    def sizeHint(self) -> QSize:
        """Ask for two lines of crops."""
        return QSize(5 * self._cell_size.width(), 2 * self._cell_size.height() + 4)

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        """Fill the new width."""
        self._lay_out()

    def wheelEvent(self, event: QWheelEvent | None) -> None:
        """Scroll by one line for each notch, and not by three as Qt would."""
        if event:
            self._wheel_angle += event.angleDelta().y()
            lines = int(self._wheel_angle / _WHEEL_NOTCH)
            self._wheel_angle -= lines * _WHEEL_NOTCH
            self._bar.setValue(self._bar.value() - lines)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw the crops in view, and ask for those that are missing."""
        painter = QPainter(self._canvas)
        try:
            shown = self._shown
            rows = self._rows_in_view()
            if shown and rows and not self._problem:
                labels = self._table.labels[rows.start : rows.stop].tolist()
                keys = [_key_of(shown, label) for label in labels]
                for row, key in zip(rows, keys, strict=True):
                    self._draw_cell(painter, row, self._crops.get(key))
                self._ask_for(shown, dict(zip(keys, labels, strict=True)))
            else:
                flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
                painter.drawText(self._canvas.rect(), flags, self._problem or "No objects to show.")
        finally:
            painter.end()

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        """Select the crop under the pointer."""
        if event and event.button() == Qt.MouseButton.LeftButton:
            point = event.position().toPoint()
            for row in self._rows_in_view():
                if self.cell_of(row).contains(point):
                    self._pick(row, event.modifiers())
                    return

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        """Move with the arrows. The table's other keys work here too."""
        if event is None:
            return
        key = event.key()
        step = _KEY_STEPS.get(key, 0) + _KEY_LINES.get(key, 0) * self._per_line
        if step and (count := len(self._table.labels)):
            current = self._table.currentIndex().row()
            row = min(max(current + step, 0), count - 1) if current >= 0 else 0
            self._pick(row, event.modifiers() & Qt.KeyboardModifier.ShiftModifier)
        elif event.matches(QKeySequence.StandardKey.SelectAll):
            self._table.selectAll()
        elif not self._table.use_key(event):
            event.ignore()

    @property
    def _canvas(self) -> QWidget:
        viewport = self.viewport()
        assert viewport is not None
        return viewport

    @property
    def _bar(self) -> QScrollBar:
        """It counts lines of crops, as a slide's pixels would be too many."""
        bar = self.verticalScrollBar()
        assert bar is not None
        return bar

    @property
    def _cell_size(self) -> QSize:
        return QSize(_SIDE + 2 * _GAP, _SIDE + 2 * _GAP + self.fontMetrics().height())

    @property
    def _per_line(self) -> int:
        return max(self._canvas.width() // self._cell_size.width(), 1)

    def _rows_in_view(self) -> range:
        first = self._bar.value() * self._per_line
        stop = first + (self._bar.pageStep() + 1) * self._per_line
        return range(first, min(stop, len(self._table.labels)))

    def _lay_out(self) -> None:
        whole_lines = max(self._canvas.height() // self._cell_size.height(), 1)
        lines = -(-len(self._table.labels) // self._per_line)
        self._bar.setPageStep(whole_lines)
        self._bar.setRange(0, max(lines - whole_lines, 0))
        self._canvas.update()

    def _pick(self, row: int, modifiers: Qt.KeyboardModifier) -> None:
        """Select a row alone, toggle it with Ctrl, or with Shift select all up to it."""
        table = self._table
        labels = table.labels
        label = int(labels[row])
        anchors = np.flatnonzero(labels == self._anchor).tolist()
        if modifiers & Qt.KeyboardModifier.ShiftModifier and anchors:
            first, last = sorted((anchors[0], row))
            table.select(labels[first : last + 1].tolist(), label)
        else:
            is_toggled = modifiers & Qt.KeyboardModifier.ControlModifier
            table.select(list({*table.selected} ^ {label}) if is_toggled else [label], label)
            self._anchor = label
        table.picked.emit(label)

    def _draw_cell(self, painter: QPainter, row: int, crop: "ObjectCrop | None") -> None:
        table = self._table
        cell = self.cell_of(row)
        painter.save()
        if table.is_selected(row):
            painter.fillRect(cell.adjusted(1, 1, -1, -1), QColor(_SELECTED))
            painter.setPen(QColor("white"))
        caption = QRect(cell.left() + _GAP, cell.top() + _GAP + _SIDE, _SIDE, cell.height() - _SIDE)
        text = self.fontMetrics().elidedText(table.caption(row), Qt.TextElideMode.ElideRight, _SIDE)
        painter.drawText(caption, Qt.AlignmentFlag.AlignHCenter, text)
        if crop:
            square = QRectF(cell.left() + _GAP, cell.top() + _GAP, _SIDE, _SIDE)
            draw_crop(painter, crop.crop, crop.view, square)
            colour = APPROVED if table.value(row, "approved") else OUTLINE
            if name := str(table.value(row, "class")):
                colour = self._class_colours([name])[name]
            draw_path(painter, path_through(crop.rings), colour)
        painter.restore()

    def _ask_for(self, shown: MeasuredLayer, labels_by_key: dict[Hashable, int]) -> None:
        """Read the crops in view that are neither at hand nor on their way."""
        for key in labels_by_key.keys() & self._crops.keys():
            self._crops.move_to_end(key)
        missing = {key: label for key, label in labels_by_key.items() if key not in self._crops}
        if self._asked.issuperset(missing):
            return
        self._asked = set(missing)
        side = round(_SIDE * self.devicePixelRatioF())

        def work(task: Task) -> None:
            from napari_cmdnet.measurement.crops import crop_object

            specimen = shown.measured.specimen
            stats = shown.measured.stats
            boxes = stats.boxes[:: len(stats) // _SAMPLED_BOXES + 1]
            usual_side = np.median((boxes[:, 2:] - boxes[:, :2]).max(1)) * specimen.grid.step[0]
            for key, label in missing.items():
                task.monitor.check()
                box = Box(*stats.boxes[stats.labels.searchsorted(label)].tolist())
                crop = crop_object(specimen, label, box, round(1.5 * usual_side), side)
                task.post(self._keep, shown, key, crop)

        self._loader.request(work, lambda _: None)

    def _keep(self, shown: MeasuredLayer, key: Hashable, crop: "ObjectCrop") -> None:
        if shown is self._shown:
            self._crops[key] = crop
            if len(self._crops) > _CACHED_CROPS:
                self._crops.popitem(last=False)
            self._canvas.update()

    def _loading_failed(self, error: Exception) -> None:
        self._problem = describe(error)
        self._canvas.update()


def _key_of(shown: MeasuredLayer, label: int) -> Hashable:
    """Return a key for an object's crop, which changes when its outline does."""
    stats = shown.measured.stats
    index = stats.labels.searchsorted(label)
    has_image = shown.measured.specimen.source is not None
    return label, has_image, int(stats.pixels[index]), stats.boxes[index].tobytes()
