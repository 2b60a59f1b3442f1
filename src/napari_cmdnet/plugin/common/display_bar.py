"""A row of buttons for what the display's keys do."""

from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QSizePolicy, QWidget

from napari_cmdnet.figures import rate_field
from napari_cmdnet.figures.style import Drawing
from napari_cmdnet.plugin.common.display import DRAWING_KEY, RATE_KEY, Display
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import button, row

_TIPS = {
    Drawing.OUTLINE: "Draw a line round each object.",
    Drawing.FILL: "Tint each object too.",
    Drawing.NONE: "Show the tissue alone.",
}


class DisplayBar(QWidget):
    """Outline, Fill, None and Rate field. All such bars of one viewer stay in step."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._display = Display.of(workspace)
        self.drawings = {
            drawing: button(
                drawing.capitalize(),
                partial(self._choose, drawing),
                f"{tip} The key {DRAWING_KEY} goes from Outline to Fill to None.",
            )
            for drawing, tip in _TIPS.items()
        }
        tip = f"Show the rate field ({RATE_KEY}). {rate_field.EXPLANATION}"
        self.rates = button("Rate field", self._display.toggle_rates, tip)
        layout = row(*self.drawings.values(), parent=self)
        layout.setSpacing(1)
        layout.addSpacing(8)
        layout.addWidget(self.rates)
        for control in (*self.drawings.values(), self.rates):
            control.setCheckable(True)
            control.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # the canvas keeps its keys
            control.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self._display.changed.connect(self._refresh)
        self._refresh()

    def _choose(self, drawing: Drawing) -> None:
        self._display.outlines.set_drawing(drawing)
        self._refresh()  # a second click on a button would leave it unchecked

    def _refresh(self) -> None:
        for drawing, control in self.drawings.items():
            control.setChecked(drawing is self._display.outlines.drawing)
        self.rates.setChecked(self._display.rates.is_on)
