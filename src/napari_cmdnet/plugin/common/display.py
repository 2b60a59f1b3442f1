"""How one viewer shows its results: outlines, rate field, scale bar, legend, and their keys.

display = Display.of(viewer)
display.outlines.set_drawing(Drawing.FILL)
display.rates.switch(True)
"""

from collections.abc import Callable

from napari.components import ViewerModel
from qtpy.QtCore import QObject, Signal
from qtpy.QtGui import QKeySequence, QShortcut

from napari_cmdnet.figures.colouring import Legend
from napari_cmdnet.figures.style import Drawing
from napari_cmdnet.plugin.common.canvas_key import LegendPlate, ScaleBar
from napari_cmdnet.plugin.common.outlines import Outlines
from napari_cmdnet.plugin.common.rate_display import RateDisplay
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import canvas_of, main_window
from napari_cmdnet.plugin.qt.controls import listen, single_shot

DRAWING_KEY = "C"
RATE_KEY = "Shift+C"
LEGEND = "cmdnet_legend"
"""In a layer's metadata: the `Legend` to show while the layer is visible."""
_HIDDEN = Legend(note=f"Outlines are hidden. Press {DRAWING_KEY}.")


class Display(QObject):
    """The display of one viewer. All widgets share it, and it outlives them."""

    changed = Signal()
    """The way of drawing, the switch of the rate field or a legend may have changed."""

    @classmethod
    def of(cls, viewer: ViewerModel | Workspace) -> "Display":
        """Return the viewer's one instance, which is made on first use."""
        workspace = viewer if isinstance(viewer, Workspace) else Workspace.of(viewer)
        return workspace.findChild(cls) or cls(workspace)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self.outlines = Outlines(workspace)
        self.rates = RateDisplay(workspace)
        self.outlines.changed.connect(self.changed)
        self.rates.changed.connect(self.changed)
        self.key: _CanvasKey | None = None
        """None for a viewer without a window."""
        if main_window(workspace.viewer):
            self.key = _CanvasKey(workspace, self)

    def next_drawing(self) -> None:
        """Go from outlines to filled objects, to none, and to outlines again."""
        drawings = list(Drawing)
        following = (drawings.index(self.outlines.drawing) + 1) % len(drawings)
        self.outlines.set_drawing(drawings[following])

    def toggle_rates(self) -> None:
        """Show the rate field, or hide it."""
        self.rates.switch(not self.rates.is_on)

    def legends(self) -> list[Legend]:
        """Return what the colours on the canvas mean."""
        is_hidden = self.outlines.drawing is Drawing.NONE and bool(self.outlines.layers)
        layers = self._workspace.viewer.layers
        others = [layer.metadata.get(LEGEND) for layer in layers if layer.visible]
        found = [_HIDDEN if is_hidden else self.outlines.legend(), self.rates.legend(), *others]
        return [legend for legend in found if legend]


class _CanvasKey(QObject):
    """The parts of a display that belong to the window, and end with it."""

    def __init__(self, workspace: Workspace, display: Display) -> None:
        viewer = workspace.viewer
        window = main_window(viewer)
        assert window is not None
        canvas = canvas_of(window)
        super().__init__(canvas)
        self._display = display
        self.scale_bar = ScaleBar(canvas, workspace)
        self.legend = LegendPlate(canvas)
        # Qt's shortcuts, and not napari's, so that they also work while a table has the focus.
        self._shortcuts = [
            self._add_shortcut(DRAWING_KEY, display.next_drawing),
            self._add_shortcut(RATE_KEY, display.toggle_rates),
        ]
        self._timer = single_shot(self, self._refresh)
        display.changed.connect(self._refresh_soon)
        workspace.inputs_changed.connect(self._refresh_soon)
        dims = viewer.dims.events
        listen(self._refresh_soon, viewer.layers.events, dims.ndisplay, dims.order)
        listen(self._on_zoom, viewer.scene.camera.events.zoom)
        self._refresh()

    def _add_shortcut(self, key: str, action: Callable[[], None]) -> QShortcut:
        shortcut = QShortcut(QKeySequence(key), self.legend.parentWidget())
        shortcut.setAutoRepeat(False)
        shortcut.activated.connect(action)
        return shortcut

    def _on_zoom(self) -> None:
        self.scale_bar.refresh()

    def _refresh_soon(self, *_: object) -> None:
        self._timer.start(0)  # napari may be in the middle of changing its layers

    def _refresh(self) -> None:
        self.scale_bar.refresh()
        self.legend.show_legends(self._display.legends())
        for shortcut in self._shortcuts:  # without our layers, napari has its own use for C
            shortcut.setEnabled(bool(self._display.outlines.layers))
