"""Show the current image's pixel size, or ask for it."""

import math
from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtGui import QPainter, QPaintEvent
from qtpy.QtWidgets import QWidget

from napari_cmdnet.plugin.model.image_layers import (
    FROM_FILE,
    FROM_LABELS,
    FROM_MAGNIFICATION,
    FROM_NEIGHBOUR,
    GIVEN_PIXEL_SIZE,
    IS_NOMINAL,
)
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Hint, Microns, listen, magnification_buttons, row, vbox

_NOT_THE_FILES = (FROM_MAGNIFICATION, FROM_NEIGHBOUR)


class PixelSizeControl(QWidget):
    """The current image's pixel size, with its source, presets and a scale bar.

    What the user enters is kept in the layer's metadata. Its scale stays, so nothing on it moves.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.value = Microns("unknown")
        self.value.valueChanged.connect(self._entered)
        self.presets = magnification_buttons(partial(self._store, is_nominal=True))
        entry = row(self.value, *self.presets.values())
        entry.setStretch(0, 1)
        self.note = Hint(2)
        self.ruler = Ruler(workspace)
        vbox(entry, self.note, self.ruler, parent=self)
        workspace.inputs_changed.connect(self._refresh)
        workspace.model_changed.connect(self._refresh)
        self._refresh()

    def _entered(self) -> None:
        self._store(self.value.pixel_size, is_nominal=False)

    def _store(self, microns: float | None, is_nominal: bool) -> None:
        if chosen := self._workspace.input:
            chosen.layer.metadata[GIVEN_PIXEL_SIZE] = microns
            chosen.layer.metadata[IS_NOMINAL] = is_nominal
            self._workspace.inputs_changed.emit()

    def _refresh(self) -> None:
        workspace = self._workspace
        chosen = workspace.input
        size, origin = chosen.pixel_size() if chosen else (None, "")
        is_needed = chosen is not None and workspace.model.card.pixel_size is not None
        self.value.show_size(size)
        self.setEnabled(chosen is not None)
        if not size:
            request = "Enter it, or choose the magnification." if is_needed else ""
            self.note.show_message(request, is_error=True)
        elif abs(size[0] / size[1] - 1) > 0.005:  # not square, and the box shows only the width
            self.note.show_message(f"{size[0]:.4g} µm high, {origin}")
        else:
            self.note.show_message(origin.capitalize())
        is_entered = bool(chosen and chosen.layer.metadata.get(GIVEN_PIXEL_SIZE))
        for preset in self.presets.values():  # a typical size must not replace the file's own
            preset.setEnabled(is_entered or not size or origin in _NOT_THE_FILES)
        # napari's own bar is right only if the size is the layer's and all layers have units.
        on_canvas = bool(size and not is_entered and origin not in (FROM_FILE, FROM_LABELS))
        if on_canvas or is_entered:
            workspace.viewer.canvas.overlays.scale_bar.visible = on_canvas
        self.ruler.setVisible(bool(size) and not on_canvas)
        self.ruler.update()


class Ruler(QWidget):
    """A scale bar at the canvas's zoom, for an image whose layer has no units."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self.setFixedHeight(self.fontMetrics().height() + 6)
        self.setToolTip("This length on the canvas")
        listen(self._zoomed, workspace.viewer.scene.camera.events.zoom)

    def _zoomed(self) -> None:
        self.update()

    def bar(self) -> tuple[float, float] | None:
        """Return the longest round length that fits, in µm and in screen pixels."""
        viewer = self._workspace.viewer
        chosen = self._workspace.input
        size = chosen.pixel_size()[0] if chosen else None
        if not (chosen and size):
            return None
        frame = chosen.frame(viewer)
        pixel_width = math.dist(frame.to_world(viewer, (0, 0)), frame.to_world(viewer, (0, 1)))
        per_micron = pixel_width * viewer.scene.camera.zoom / size[1]
        longest = max(self.width() - 70, 10) / per_micron
        decade = 10 ** math.floor(math.log10(longest))
        microns = max(step * decade for step in (1, 2, 5) if step * decade <= longest)
        return microns, microns * per_micron

    def paintEvent(self, event: QPaintEvent | None) -> None:
        """Draw the bar, with its length beside it."""
        if bar := self.bar():
            microns, pixels = bar
            length = round(pixels)
            painter = QPainter(self)
            painter.fillRect(0, self.height() // 2 - 1, length, 3, self.palette().windowText())
            label = self.rect().adjusted(length + 6, 0, 0, 0)
            painter.drawText(label, Qt.AlignmentFlag.AlignVCenter, f"{microns:g} µm")
            painter.end()
