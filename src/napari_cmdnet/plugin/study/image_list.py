"""The list of a study's images, each with its thumbnail, group, count, flags and state."""

from qtpy.QtCore import QItemSelectionModel, QModelIndex, QRect, QSize, Qt
from qtpy.QtGui import QColor, QKeyEvent, QPainter
from qtpy.QtWidgets import QListView, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.study.image_rows import ImageRows
from napari_cmdnet.plugin.study.thumbnails import Thumbnails
from napari_cmdnet.study.records import State, StudyImage

_MARGIN = 3
# Tints under the theme's own text, which are legible in both the dark and the light theme.
_SELECTED = QColor(0, 122, 204, 70)
_CURRENT = QColor(0, 122, 204)
_FLAGGED = QColor(230, 159, 0, 90)
_FAILED = QColor(229, 83, 75, 90)
_STATE_TINTS = {
    State.NOT_SEGMENTED: QColor(128, 128, 128, 50),
    State.TO_REVIEW: QColor(86, 180, 233, 80),
    State.DONE: QColor(0, 158, 115, 120),
}
_LEFT = Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter


class ImageListView(QListView):
    """Choosing one row shows its image. Several can be selected, to be changed together."""

    def __init__(self, opened: OpenStudy, rows: ImageRows) -> None:
        super().__init__()
        self._opened = opened
        self._rows = rows
        self.thumbnails = Thumbnails(opened, self)
        self.setModel(rows)
        self.setItemDelegate(_RowPainter(opened, rows, self.thumbnails, self))
        self.setUniformItemSizes(True)
        self.setSelectionMode(QListView.SelectionMode.ExtendedSelection)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setAccessibleName("The images of the study")
        self.clicked.connect(self._show_selected)
        self.thumbnails.arrived.connect(self._redraw)
        opened.asked.connect(self._select_current)
        rows.modelReset.connect(self._select_current)

    @property
    def selected(self) -> list[StudyImage]:
        """The images of the selected rows."""
        return [self._rows.images[index.row()] for index in self.selectedIndexes()]

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        """Show the image that the arrow keys lead to. Letters are left to the tools."""
        if event is None:
            return
        if event.text().strip() and event.text().isprintable() and not _has_control(event):
            event.ignore()
            return
        earlier = self.currentIndex()
        super().keyPressEvent(event)
        if self.currentIndex() != earlier:
            self._show_selected()

    def _show_selected(self) -> None:
        if len(selected := self.selected) == 1:
            self._opened.show(selected[0])

    def _select_current(self, *_: object) -> None:
        current = self._opened.current
        selection = self.selectionModel()
        if selection and current in self._rows.images:
            index = self._rows.index(self._rows.images.index(current))
            selection.setCurrentIndex(index, QItemSelectionModel.SelectionFlag.ClearAndSelect)
            self.scrollTo(index)
        self._redraw()

    def _redraw(self) -> None:
        if viewport := self.viewport():
            viewport.update()


def _has_control(event: QKeyEvent) -> bool:
    return bool(event.modifiers() & Qt.KeyboardModifier.ControlModifier)


class _RowPainter(QStyledItemDelegate):
    """It draws a thumbnail and three lines: the name; the group, count and state; the flags."""

    def __init__(
        self, opened: OpenStudy, rows: ImageRows, thumbnails: Thumbnails, parent: QListView
    ) -> None:
        super().__init__(parent)
        self._opened = opened
        self._rows = rows
        self._thumbnails = thumbnails

    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex) -> QSize:
        return QSize(1, 3 * (option.fontMetrics.height() + 1) + 2 * _MARGIN)

    def paint(
        self, painter: QPainter | None, option: QStyleOptionViewItem, index: QModelIndex
    ) -> None:
        assert painter is not None
        image = self._rows.images[index.row()]
        painter.save()
        painter.setPen(option.palette.text().color())
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, _SELECTED)
        if image is self._opened.current:
            painter.fillRect(QRect(option.rect.topLeft(), QSize(3, option.rect.height())), _CURRENT)
        inner = option.rect.adjusted(2 * _MARGIN, _MARGIN, -_MARGIN, -_MARGIN)
        frame = QRect(inner.topLeft(), QSize(inner.height() * 4 // 3, inner.height()))
        self._draw_thumbnail(painter, frame, image)
        inner.setLeft(frame.right() + 2 * _MARGIN)
        self._draw_text(painter, inner, image)
        painter.restore()

    def _draw_thumbnail(self, painter: QPainter, frame: QRect, image: StudyImage) -> None:
        picture = self._thumbnails.get(image)
        if picture.isNull():
            painter.fillRect(frame, _STATE_TINTS[State.NOT_SEGMENTED])
            return
        place = QRect(frame)
        place.setSize(picture.size().scaled(frame.size(), Qt.AspectRatioMode.KeepAspectRatio))
        place.moveCenter(frame.center())
        pixels = place.size() * painter.deviceTransform().m11()  # more on a dense screen
        smooth = Qt.TransformationMode.SmoothTransformation
        painter.drawImage(place, picture.scaled(pixels, Qt.AspectRatioMode.KeepAspectRatio, smooth))

    def _draw_text(self, painter: QPainter, area: QRect, image: StudyImage) -> None:
        metrics = painter.fontMetrics()
        height = area.height() // 3
        first, second, third = (
            QRect(area.left(), area.top() + line * height, area.width(), height)
            for line in range(3)
        )
        badge = QRect(second)
        badge.setLeft(second.right() - metrics.horizontalAdvance(image.state) - 2 * _MARGIN)
        painter.fillRect(badge, _STATE_TINTS[image.state])
        painter.drawText(badge, Qt.AlignmentFlag.AlignCenter, image.state.value)
        second.setRight(badge.left() - _MARGIN)
        warning = self._rows.warning(image)
        if warning:
            third.setWidth(min(third.width(), metrics.horizontalAdvance(warning) + 2 * _MARGIN))
            painter.fillRect(third, _FAILED if image.status.error else _FLAGGED)
            third.adjust(_MARGIN, 0, 0, 0)
        for place, text, elide in (
            (first, image.name, Qt.TextElideMode.ElideMiddle),
            (second, self._rows.describe(image), Qt.TextElideMode.ElideMiddle),
            (third, warning, Qt.TextElideMode.ElideRight),
        ):
            painter.drawText(place, _LEFT, metrics.elidedText(text, elide, place.width()))
