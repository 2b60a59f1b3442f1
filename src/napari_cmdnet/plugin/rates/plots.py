"""The two plots in the dock. Importing this imports matplotlib, which takes a while."""

import numpy as np
from matplotlib.backend_bases import Event, MouseEvent
from matplotlib.backends.backend_qtagg import FigureCanvasQTAgg
from matplotlib.figure import Figure
from matplotlib.widgets import SpanSelector
from qtpy.QtCore import Signal
from qtpy.QtGui import QWheelEvent

from napari_cmdnet.measurement.rate_plots import Plots, draw_plots, plotted_objects
from napari_cmdnet.measurement.rates import PIXELS, LengthUnit, RateStatistics

_HEIGHT = 340
_PICK_RADIUS = 12
"""How many screen pixels a click may miss a point by."""
_SPAN_COLOUR = "#ff1a99"


class PlotCanvas(FigureCanvasQTAgg):
    """The histogram, over which a range can be dragged, and the scatter plot of objects."""

    range_dragged = Signal(float, float)
    """The lowest and highest rate, in image pixels. They are equal after a click."""
    object_clicked = Signal(int, int)
    """The index of a field, and that of the object in its statistics."""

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
        self.mpl_connect("button_press_event", self._on_press)

    def show_plots(
        self, fields: list[RateStatistics], unit: LengthUnit, text_colour: str, background: str
    ) -> None:
        """Draw the plots of one field or two, in the theme's colours."""
        if self._span:
            self._span.disconnect_events()
        self._fields = fields
        self._unit = unit
        self.figure.set_facecolor(background)
        self.plots = draw_plots(self.figure, fields, unit, text_colour)
        self._span = SpanSelector(
            self.plots.histogram,
            self._on_span,
            "horizontal",
            useblit=True,
            props={"facecolor": _SPAN_COLOUR, "alpha": 0.3},
            onmove_callback=self._on_span,
            interactive=True,
            handle_props={"color": _SPAN_COLOUR},
        )
        self.draw_idle()

    def wheelEvent(self, event: QWheelEvent) -> None:
        """Pass the wheel on, so that the dock scrolls."""
        event.ignore()

    def _on_span(self, low: float, high: float) -> None:
        self.range_dragged.emit(low / self._unit.length, high / self._unit.length)

    def _on_press(self, event: Event) -> None:
        """Report the plotted object that is closest to a click, if it is close enough."""
        if self.plots is None or not isinstance(event, MouseEvent):
            return
        scatter = self.plots.scatter
        if event.inaxes is not scatter:
            return
        candidates = []
        for number, (field, line) in enumerate(zip(self._fields, scatter.lines, strict=True)):
            if len(field.labels):
                on_screen = scatter.transData.transform(line.get_xydata())
                distances = np.hypot(*(on_screen - (event.x, event.y)).T)
                index = int(plotted_objects(field)[distances.argmin()])
                candidates.append((distances.min(), number, index))
        if candidates:
            distance, number, index = min(candidates)
            if distance <= _PICK_RADIUS * self.device_pixel_ratio:
                self.object_clicked.emit(number, index)
