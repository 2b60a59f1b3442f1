"""The two plots in the dock. Importing this imports matplotlib, which takes a while."""

from typing import Any

import numpy as np
from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from matplotlib.widgets import SpanSelector
from qtpy.QtCore import Signal

from napari_cmdnet.measurement.rate_plots import Plots, draw_plots, drawn_objects
from napari_cmdnet.measurement.rates import PIXELS, RateStatistics, Unit

_HEIGHT, _REACH = 340, 12


class PlotCanvas(FigureCanvasQTAgg):
    range_dragged = Signal(float, float)
    """In image pixels. The ends are equal after a click."""
    object_clicked = Signal(int, int)
    """Which model, and the object's place in its statistics."""

    def __init__(self) -> None:
        super().__init__(Figure(figsize=(2.8, _HEIGHT / 100), dpi=100))
        self.setFixedHeight(_HEIGHT)
        self.setToolTip(
            "Drag over the histogram to highlight those rates. Click a point to go to that object."
        )
        self.plots: Plots | None = None
        self._fields: list[RateStatistics] = []
        self._unit = PIXELS
        self._span: SpanSelector | None = None
        self.mpl_connect("button_press_event", self._pressed)

    def show_plots(self, fields: list[RateStatistics], unit: Unit, ink: str, paper: str) -> None:
        if self._span:
            self._span.disconnect_events()
        self._fields, self._unit = fields, unit
        self.figure.set_facecolor(paper)
        self.plots = draw_plots(self.figure, fields, unit, ink)
        self._span = SpanSelector(
            self.plots.histogram,
            self._dragged,
            "horizontal",
            useblit=True,
            props={"facecolor": "#ff1a99", "alpha": 0.3},
            onmove_callback=self._dragged,
            interactive=True,
            handle_props={"color": "#ff1a99"},
        )
        self.draw_idle()

    def wheelEvent(self, event: Any) -> None:
        event.ignore()  # so that the dock scrolls

    def _dragged(self, low: float, high: float) -> None:
        self.range_dragged.emit(low / self._unit.length, high / self._unit.length)

    def _pressed(self, event: Any) -> None:
        if self.plots is None or event.inaxes is not self.plots.scatter:
            return
        nearest = []
        for number, (field, line) in enumerate(zip(self._fields, event.inaxes.lines, strict=True)):
            if len(field.labels):
                places = event.inaxes.transData.transform(line.get_xydata())
                distances = np.hypot(*(places - (event.x, event.y)).T)
                nearest.append((distances.min(), number, drawn_objects(field)[distances.argmin()]))
        if nearest and min(nearest)[0] <= _REACH * self.device_pixel_ratio:
            self.object_clicked.emit(*map(int, min(nearest)[1:]))
