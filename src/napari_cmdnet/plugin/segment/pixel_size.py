"""Show the current image's pixel size, or ask for it."""

from functools import partial

from qtpy.QtWidgets import QWidget

from napari_cmdnet.plugin.model.image_layers import (
    FROM_MAGNIFICATION,
    FROM_NEIGHBOUR,
    GIVEN_PIXEL_SIZE,
    IS_NOMINAL,
)
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Hint, Microns, magnification_buttons, row, vbox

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
        vbox(entry, self.note, parent=self)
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
