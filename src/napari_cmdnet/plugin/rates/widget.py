"""Explore where the network looks near and where it looks far."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.utils.theme import get_theme
from qtpy.QtGui import QAction
from qtpy.QtWidgets import QCheckBox, QMenu, QPushButton, QVBoxLayout, QWidget

from napari_cmdnet.measurement import rates
from napari_cmdnet.measurement.rates import PIXELS, LengthUnit, RateStatistics
from napari_cmdnet.plugin.common.display import Display
from napari_cmdnet.plugin.common.export_panel import FileType, ask_where_to_save
from napari_cmdnet.plugin.model.managed_layer import remove_all, set_visible
from napari_cmdnet.plugin.model.sessions import Sessions
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Fold, Text, form, listen, row, single_shot
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.plugin.rates import overlays
from napari_cmdnet.plugin.rates.choices import FieldChoices, explain_missing_field
from napari_cmdnet.plugin.rates.fields import LiveStatistics, RateField
from napari_cmdnet.plugin.rates.probe import Probe

if TYPE_CHECKING:
    from napari_cmdnet.plugin.rates.plots import PlotCanvas

PLOTS_PNG = "Plots as PNG"
PLOTS_SVG = "Plots as SVG"
OBJECTS_CSV = "Objects as CSV"
HISTOGRAM_CSV = "Histogram as CSV"
_SAVED = {
    PLOTS_PNG: FileType("_rates.png", (".png",)),
    PLOTS_SVG: FileType("_rates.svg", (".svg",)),
    OBJECTS_CSV: FileType("_rates_objects.csv", (".csv",)),
    HISTOGRAM_CSV: FileType("_rates_histogram.csv", (".csv",)),
}
"""The kind of file that each entry of the Save menu writes."""
_ABOUT = (
    "At each place, the model reads nine points in a 3 × 3 pattern, and it has learned how far "
    "apart to put them. That distance is the rate. It is small where fine detail matters, and "
    "large where the surroundings do. It describes the model, and is not a mitotic rate or any "
    "other property of the tissue. In the lower plot, ρ is Spearman's rank correlation between an "
    "object's area and its mean rate."
)
_SETTLE_MS = 30


class _Display(NamedTuple):
    """All that decides how the rate layers look."""

    fields: list[RateField]
    unit: LengthUnit
    wants_difference: bool


class RateFieldWidget(Panel):
    """The Rate field dock: plots of a result's rates, a probe, and a comparison of two models."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        workspace = Workspace.of(napari_viewer)
        self.workspace = workspace
        self._rate_display = Display.of(workspace).rates
        self.message = Text()
        self.bar = JobBar()
        self.save_bar = JobBar()  # of its own, so that saving need not wait for a comparison
        self.choices = FieldChoices(self, workspace, self.bar)
        self.unit = Choice("px", "µm")
        self.unit.setMinimumContentsLength(3)
        self._wants_microns = True
        self.probing = QCheckBox("Show the nine points under the cursor")
        self.probing.setChecked(True)
        self.probe = Probe(self, workspace)
        self.difference = QCheckBox("Show the difference on the image")
        self.highlighted = overlays.FieldOverlay(workspace.viewer, "highlighted rates")
        self.differences = overlays.FieldOverlay(workspace.viewer, "difference")
        self.save_button = QPushButton("Save")
        self.canvas: PlotCanvas | None = None
        """Made when there is first something to plot, since matplotlib loads slowly."""
        self._live = LiveStatistics(self, workspace)
        self._display: _Display | None = None
        self._was_switched_on: bool | None = None
        """Whether the rate field was on when this widget came to the front; None while behind."""
        self._plotted_with: tuple[LengthUnit, str] | None = None
        """The unit and theme of the plots; None if they are out of date."""
        self._update_timer = single_shot(self, self._update)
        self._plot_timer = single_shot(self, self._plot)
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
        menu.triggered.connect(self._ask_to_save)
        self.save_button.setMenu(menu)
        layout = form()
        layout.addRow("Result", self.choices.explored)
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
        workspace = self.workspace
        sessions = Sessions.of(workspace)
        workspace.input_changed.connect(self.save_bar.forget)
        self.unit.currentIndexChanged.connect(self._on_unit_chosen)
        self._live.changed.connect(self._on_new_statistics)
        self._live.failed.connect(self._show_error)
        self.docked_changed.connect(self._on_docked_changed)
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
        """The statistics of each chosen field; none while they are being counted."""
        return self._live.statistics

    @property
    def is_idle(self) -> bool:
        """Whether no work is running or pending."""
        tasks = self._live.counting, self.probe.tracing, self._rate_display.making
        has_task = any(task.is_busy for task in tasks)
        is_pending = self._update_timer.isActive() or self._plot_timer.isActive()
        return not has_task and not is_pending and self.choices.runner.is_idle

    def refresh(self, *_: object) -> None:
        """Update soon, but not at once: napari may be in the middle of changing its layers."""
        if self.is_docked and not self._update_timer.isActive():
            self._update_timer.start(_SETTLE_MS)

    def highlight(self, low: float, high: float) -> None:
        """Highlight a range of rates, in image pixels. An empty range clears the highlight."""
        if low < high and self.choices.fields:
            overlays.show_range(self.highlighted, self.choices.fields[0], low, high)
        else:
            self.highlighted.hide()

    def go_to(self, field_index: int, object_index: int) -> None:
        """Zoom to an object of one of `statistics`, select its label and tell its figures."""
        if field_index >= len(self.statistics):
            return
        field = self.choices.fields[field_index]
        statistics = self.statistics[field_index]
        viewer = self.workspace.viewer
        centre = (statistics.centres[object_index] + 0.5) / field.step - 0.5
        beyond = centre + statistics.extents[object_index] / field.step
        diagonal = field.frame.to_world(viewer, centre) - field.frame.to_world(viewer, beyond)
        viewer.scene.camera.zoom = min(viewer.canvas.size) / (2 * np.linalg.norm(diagonal))
        field.frame.centre_on(viewer, centre)

        label = int(statistics.labels[object_index])
        if field.labels is not None:
            field.labels.selected_label = label
        unit = self._chosen_unit()
        area = statistics.areas[object_index] * unit.area
        rate = statistics.mean_rates[object_index] * unit.length
        self.probe.note.show_message(
            f"Object {label}: {area:,.0f} {unit.name}², mean rate {rate:.1f} {unit.name}"
        )

    def save(self, what: str, path: Path, statistics: list[RateStatistics] | None = None) -> None:
        """Write the plots or a table in the background.

        Args:
            what: An entry of the Save menu, such as `PLOTS_PNG`.
            path: The file.
            statistics: By default, those that are shown.
        """
        saved = statistics or self.statistics
        unit = self._chosen_unit()

        def work(task: Task) -> None:
            from napari_cmdnet.formats.csv import write_table
            from napari_cmdnet.measurement.rate_plots import save_plots

            if what in (PLOTS_PNG, PLOTS_SVG):
                save_plots(path, saved, unit)
            elif what == OBJECTS_CSV:
                write_table(path, rates.object_table(saved, unit))
            else:
                write_table(path, rates.histogram_table(saved, unit))

        self.save_bar.enqueue(
            "Saving…", work, lambda _: self.save_bar.message.show_message(f"Saved {path}")
        )

    def _on_docked_changed(self, is_docked: bool) -> None:
        if not is_docked:
            self._update_timer.stop()
            self.bar.cancel()
            self._leave()
            self._live.set_fields([])
        self.refresh()

    def _update(self) -> None:
        """Bring the controls, the layers and the plots in line with the viewer and the choices."""
        if not self.is_on_show:
            self._leave()
            return
        if self._was_switched_on is None:
            self._was_switched_on = self._rate_display.is_on
        self._rate_display.add_layer()
        fields = self.choices.update()
        self._body.setVisible(bool(fields))
        self.message.show_message(explain_missing_field(self.workspace))
        self.difference.setVisible(len(fields) == 2)
        self._live.set_fields(fields)
        if not fields:
            self._remove_overlays()
            return
        has_microns = fields[0].pixel_size is not None
        self.unit.setEnabled(has_microns)
        self.unit.set_entries(["px", "µm"], int(has_microns and self._wants_microns))
        self.probe.unit = self._chosen_unit()
        self.probe.set_field(fields[0] if self.probing.isChecked() else None)
        display = _Display(fields, self._chosen_unit(), self.difference.isChecked())
        if display != self._display:
            self._display = display
            self._show_layers(display)
        self._plot_timer.start(_SETTLE_MS)  # in a turn of its own

    def _on_unit_chosen(self, index: int) -> None:
        self._wants_microns = bool(index)

    def _chosen_unit(self) -> LengthUnit:
        size = self.choices.fields[0].pixel_size if self.choices.fields else None
        return rates.microns(size) if size and self.unit.currentIndex() else PIXELS

    def _show_layers(self, display: _Display) -> None:
        """Show the explored field or the difference, and not the others, which would hide it."""
        explored, *compared = display.fields
        shows_difference = bool(compared) and display.wants_difference
        self.differences.hide()
        for field in self.choices.fields_of_image:
            overlays.set_unit(field, display.unit)
            set_visible(field.layer, field == explored and not shows_difference)
        if shows_difference:
            overlays.show_difference(self.differences, explored, compared[0], display.unit)

    def _leave(self) -> None:
        """Leave the canvas as it was found, since the other steps need to see the tissue."""
        self._remove_overlays()
        if self._was_switched_on is False:
            self._rate_display.switch(False)
        self._was_switched_on = None

    def _remove_overlays(self) -> None:
        """Remove the widget's layers, and show the explored field again if a difference hid it."""
        if self._display is None:
            return
        difference = self.differences.layer
        if difference is not None and difference.visible:
            self._display.fields[0].layer.visible = True
        self.probe.set_field(None)
        own = self.probe.taps, self.probe.receptive, self.highlighted, self.differences
        remove_all(self.workspace.viewer, *own)
        self._display = None

    def _on_new_statistics(self) -> None:
        self.save_button.setEnabled(bool(self.statistics))
        self.highlighted.hide()
        self._plotted_with = None
        self._plot()

    def _show_error(self, message: str) -> None:
        self.message.show_message(message, is_error=True)

    def _plot(self) -> None:
        """Draw the plots if they are out of date.

        While the fields are counted the old plots stay, or they would blink at each edit.
        """
        if not self.statistics:
            return
        unit = self._chosen_unit()
        theme_name = self.workspace.viewer.theme
        if self._plotted_with == (unit, theme_name):
            return
        self._plotted_with = unit, theme_name
        if self.canvas is None:
            from napari_cmdnet.plugin.rates.plots import PlotCanvas

            self.canvas = PlotCanvas()
            self.canvas.range_dragged.connect(self.highlight)
            self.canvas.object_clicked.connect(self.go_to)
            self._rows.addWidget(self.canvas)
        theme = get_theme(theme_name)
        self.highlighted.hide()
        self.canvas.show_plots(
            self.statistics, unit, theme.text.as_hex(), theme.background.as_hex()
        )

    def _ask_to_save(self, action: QAction) -> None:
        what = action.text().removesuffix("…")
        field = self.choices.fields[0]
        file = field.output.input.path if field.output else field.result.path
        folder = file.parent if file else Path.home()
        statistics = self.statistics  # a comparison may end, and clear them, during the dialog
        if path := ask_where_to_save(self, what, folder, field.image_name, _SAVED[what]):
            self.save(what, path, statistics)
