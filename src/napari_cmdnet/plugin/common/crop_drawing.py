"""Draw a crop of an image into a square of a widget, so that outlines can be drawn on it."""

from typing import TYPE_CHECKING

from qtpy.QtCore import QRectF
from qtpy.QtGui import QColor, QImage, QPainter, QTransform

from napari_cmdnet.core.geometry import Box

if TYPE_CHECKING:
    from napari_cmdnet.measurement.crops import Crop

_BEYOND_IMAGE = "#777777"


def view_transform(view: Box, target: QRectF) -> QTransform:
    """Return the map from (column, row) of the image to (x, y) that puts `view` on `target`."""
    scale = target.width() / view.shape[1]
    left = target.left() - (view.left - 0.5) * scale
    top = target.top() - (view.top - 0.5) * scale
    return QTransform(scale, 0, 0, scale, left, top)


def draw_crop(painter: QPainter, crop: "Crop | None", view: Box, target: QRectF) -> None:
    """Fill `target` with a view of the image, and leave the painter in the image's pixels."""
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
    painter.setClipRect(target)
    painter.fillRect(target, QColor(_BEYOND_IMAGE))
    painter.setTransform(view_transform(view, target))
    if crop:
        height, width, _ = crop.pixels.shape
        data = crop.pixels.tobytes()  # the picture does not copy it, so it must stay alive
        picture = QImage(data, width, height, 3 * width, QImage.Format.Format_RGB888)
        top, left, bottom, right = crop.extent
        painter.drawImage(QRectF(left, top, right - left, bottom - top), picture)
