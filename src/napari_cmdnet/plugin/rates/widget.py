"""Explore where the network looks near and where it looks far."""

from pathlib import Path
from typing import Any

import numpy as np
from napari.utils.theme import get_theme
from qtpy.QtWidgets import QCheckBox, QMenu, QPushButton, QVBoxLayout, QWidget

from napari_cmdnet.measurement import rates
from napari_cmdnet.measurement.rates import PIXELS, RateStatistics, Unit
from napari_cmdnet.plugin.common.export_panel import Kind, ask_where_to_save
from napari_cmdnet.plugin.model.layer_list import set_visible
from napari_cmdnet.plugin.model.result_layers import RATE, dress
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Fold, Text, form, listen, row, single_shot
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.rates import overlays
from napari_cmdnet.plugin.rates.counting import Counting
from napari_cmdnet.plugin.rates.fields import Field, FieldChoices, what_is_missing
from napari_cmdnet.plugin.rates.probe import Probe

PLOTS_PNG, PLOTS_SVG = "Plots as PNG", "Plots as SVG"
OBJECTS_CSV, HISTOGRAM_CSV = "Objects as CSV", "Histogram as CSV"
_SAVED = {
    PLOTS_PNG: Kind("_rates.png", (".png",)),
    PLOTS_SVG: Kind("_rates.svg", (".svg",)),
    OBJECTS_CSV: Kind("_rates_objects.csv", (".csv",)),
    HISTOGRAM_CSV: Kind("_rates_histogram.csv", (".csv",)),
}
_ABOUT = (
    "The rate is how far apart the nine samples of the network's kernel lie. It is learned for "
    "each place: small where fine detail matters, large where context does. ρ is Spearman's rank "
    "correlation between an object's area and its mean rate."
)
_SETTLE_MS = 30


class RateFieldWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        workspace = self.workspace = Workspace.of(napari_viewer)
        self.message, self.bar = Text(), JobBar()
        self.save_bar = JobBar()  # of its own, so that saving need not wait for a comparison
        self.choices = FieldChoices(self, workspace, self.bar)
        self.unit = Choice("px", "µm")
        self.unit.setMinimumContentsLength(3)
        self.probing = QCheckBox("Show the kernel under the cursor")
        self.probing.setChecked(True)
        self.probe = Probe(self, workspace)
        self.difference = QCheckBox("Show the difference on the image")
        self.highlighted = overlays.Overlay(workspace.viewer, "highlighted rates")
        self.differences = overlays.Overlay(workspace.viewer, "difference")
        self.save_button = QPushButton("Save")
        self.canvas: Any = None
        self._counting = Counting(self, workspace)
        self._looks: tuple[Any, ...] = ()
        self._plotted: tuple[Any, ...] = ()
        self._timer, self._plotter = single_shot(self, self._update), single_shot(self, self._plot)
        self._lay_out()
        self._connect()
        self.refresh()

    def _lay_out(self) -> None:
        self._body = QWidget()
        self._rows = QVBoxLayout(self._body)
        self._rows.setContentsMargins(0, 0, 0, 0)
        menu = QMenu(self.save_button)
        for title in _SAVED:
            menu.addAction(f"{title}…")
        menu.triggered.connect(self._ask_where)
        self.save_button.setMenu(menu)
        layout = form()
        layout.addRow("Result", self.choices.shown)
        layout.addRow("Compare", self.choices.compared)
        layout.addRow("Unit", row(self.unit, self.save_button))
        self._rows.addLayout(layout)
        for part in (self.difference, self.probing, self.probe.reading, self.probe.note):
            self._rows.addWidget(part)
        self._body.hide()
        about = Fold("What is a rate field?")
        about.form.addRow(Text(_ABOUT))
        for widget in (self.message, self.bar, self.save_bar, self._body, about):
            self.column.addWidget(widget)

    def _connect(self) -> None:
        workspace, sessions = self.workspace, Sessions.of(self.workspace)
        workspace.input_changed.connect(self.save_bar.forget)
        self._counting.changed.connect(self._counted)
        self._counting.failed.connect(self._refuse)
        self.docked_changed.connect(self._docked_changed)
        for signal in (
            self.on_show_changed,
            workspace.outputs_changed,
            workspace.inputs_changed,
            workspace.model_changed,
            sessions.changed,
            sessions.listed,
            self.choices.changed,
            self.unit.currentIndexChanged,
            self.probing.toggled,
            self.difference.toggled,
        ):
            signal.connect(self.refresh)
        viewer = workspace.viewer
        listen(self.refresh, viewer.layers.events.inserted)
        listen(self.refresh, viewer.dims.events.point, viewer.events.theme)

    @property
    def statistics(self) -> list[RateStatistics]:
        return self._counting.statistics

    @property
    def is_idle(self) -> bool:
        is_working = self._counting.task or self.probe.task or self._timer.isActive()
        return not is_working and not self._plotter.isActive() and self.choices.runner.is_idle

    def refresh(self, *_: object) -> None:
        """Not at once: napari may be in the middle of changing its layers."""
        if self.is_docked and not self._timer.isActive():
            self._timer.start(_SETTLE_MS)

    def _docked_changed(self, is_docked: bool) -> None:
        if not is_docked:
            self._timer.stop()
            self.bar.cancel()
            self._clear_image()
            self._counting.follow([])
        self.refresh()

    def _clear_image(self) -> None:
        if self._looks:
            if (difference := self.differences.layer) is not None and difference.visible:
                self._looks[0][0].layer.visible = True
            self.probe.watch(None)
            shown = self.probe.taps, self.probe.receptive, self.highlighted, self.differences
            overlays.remove_all(self.workspace.viewer, *shown)
        self._looks = ()

    def _update(self) -> None:
        if not self.is_on_show:
            self._clear_image()
            return
        fields = self.choices.update()
        self._body.setVisible(bool(fields))
        self.message.say(what_is_missing(self.workspace, bool(fields)))
        self.difference.setVisible(len(fields) == 2)
        self._counting.follow(fields)
        if not fields:
            self._clear_image()
            return
        has_microns = fields[0].pixel_size is not None
        self.unit.setEnabled(has_microns)
        self.unit.offer(["px", "µm"], self.unit.currentIndex() if has_microns else 0)
        self.probe.unit = self._unit()
        self.probe.watch(fields[0] if self.probing.isChecked() else None)
        looks = fields, self._unit(), self.difference.isChecked()
        if looks != self._looks:
            self._looks = looks
            self._dress(fields)
        self._plotter.start(_SETTLE_MS)  # in a turn of its own

    def _unit(self) -> Unit:
        size = self.choices.fields[0].pixel_size if self.choices.fields else None
        return rates.microns(size) if size and self.unit.currentIndex() else PIXELS

    def _dress(self, fields: list[Field]) -> None:
        """Of the two results only the first is on show, or they would hide each other."""
        first, *others = fields
        shows_difference = bool(others) and self.difference.isChecked()
        self.differences.hide()
        for field in self.choices.alike:
            overlays.show_in(field, self._unit())
            dress(field.layer, RATE)
            set_visible(field.layer, field == first and not shows_difference)
        if shows_difference:
            overlays.show_difference(self.differences, first, others[0], self._unit())

    def _counted(self) -> None:
        self.save_button.setEnabled(bool(self.statistics))
        self.highlighted.hide()
        self._plotted = ()
        self._plot()

    def _refuse(self, message: str) -> None:
        self.message.say(message, is_error=True)

    def _plot(self) -> None:
        """While the fields are counted the old plots stay, or they would blink at each edit."""
        if not self.statistics or self._plotted == (self._unit(), self.workspace.viewer.theme):
            return
        self._plotted = self._unit(), self.workspace.viewer.theme
        if self.canvas is None:
            from napari_cmdnet.plugin.rates.plots import PlotCanvas

            self.canvas = PlotCanvas()
            self.canvas.range_dragged.connect(self.highlight)
            self.canvas.object_clicked.connect(self.go_to)
            self._rows.addWidget(self.canvas)
        theme = get_theme(self.workspace.viewer.theme)
        self.highlighted.hide()
        colours = (colour.as_hex() for colour in (theme.text, theme.background))
        self.canvas.show_plots(self.statistics, self._unit(), *colours)

    def highlight(self, low: float, high: float) -> None:
        """Rates in image pixels. An empty range clears the highlight."""
        if low < high and self.choices.fields:
            overlays.highlight(self.highlighted, self.choices.fields[0], low, high)
        else:
            self.highlighted.hide()

    def go_to(self, model: int, place: int) -> None:
        if model >= len(self.statistics):
            return
        field, found = self.choices.fields[model], self.statistics[model]
        viewer = self.workspace.viewer
        centre = (found.centres[place] + 0.5) / field.step - 0.5
        corners = [centre, centre + found.extents[place] / field.step]
        size = np.linalg.norm(np.subtract(*(field.frame.to_world(viewer, at) for at in corners)))
        viewer.scene.camera.zoom = min(viewer.canvas.size) / (2 * size)
        field.frame.centre_on(viewer, centre)
        unit, label = self._unit(), int(found.labels[place])
        if field.labels is not None:
            field.labels.selected_label = label
        area, rate = found.areas[place] * unit.area, found.mean_rates[place] * unit.length
        self.probe.note.say(
            f"Object {label}: {area:,.0f} {unit.name}², mean rate {rate:.1f} {unit.name}"
        )

    def save(self, what: str, path: Path, statistics: list[RateStatistics] | None = None) -> None:
        """Write the plots or a table of `statistics`, by default those on show."""
        counted, unit = statistics or self.statistics, self._unit()

        def work(task: Task) -> None:
            from napari_cmdnet.formats.csv import write_table
            from napari_cmdnet.measurement.rate_plots import save_plots

            if what in (PLOTS_PNG, PLOTS_SVG):
                save_plots(path, counted, unit)
            else:
                table = rates.object_table if what == OBJECTS_CSV else rates.histogram_table
                write_table(path, table(counted, unit))

        self.save_bar.enqueue("Saving…", work, lambda _: self.save_bar.message.say(f"Saved {path}"))

    def _ask_where(self, action: Any) -> None:
        what, field = action.text().removesuffix("…"), self.choices.fields[0]
        file = field.output.input.path if field.output else field.result.path
        folder = file.parent if file else Path.home()
        statistics = self.statistics  # a comparison may end, and clear them, during the dialog
        if path := ask_where_to_save(self, what, folder, field.image, _SAVED[what]):
            self.save(what, path, statistics)
