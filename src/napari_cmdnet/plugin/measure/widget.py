"""A table of the objects that follows every edit, and all that leads from it to a file."""

import math
import weakref
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from napari.components import ViewerModel
from napari.layers import Labels
from qtpy.QtCore import QTimer

from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.common.canvas_overlay import CanvasOverlay
from napari_cmdnet.plugin.common.export_panel import (
    ExportPanel,
    FileType,
    Measurer,
    ask_where_to_save,
)
from napari_cmdnet.plugin.common.pickers import LabelsPicker
from napari_cmdnet.plugin.measure.bulk_edits import BulkEdits
from napari_cmdnet.plugin.measure.classes import CanvasInput, ClassButtons
from napari_cmdnet.plugin.measure.cohort_fold import CohortFold
from napari_cmdnet.plugin.measure.colouring import PREDICTED_CLASS, Colouring
from napari_cmdnet.plugin.measure.live import LiveMeasurement
from napari_cmdnet.plugin.measure.lumens import LumenControl
from napari_cmdnet.plugin.measure.measured_layer import MeasuredLayer, make_measurer
from napari_cmdnet.plugin.measure.nuclei import NucleiControl
from napari_cmdnet.plugin.measure.object_list import ObjectList
from napari_cmdnet.plugin.measure.predicting import PredictionControl
from napari_cmdnet.plugin.measure.regions_fold import RegionsFold
from napari_cmdnet.plugin.measure.scores_fold import ScoresFold
from napari_cmdnet.plugin.measure.table import Columns, format_value
from napari_cmdnet.plugin.model.opening import EarlierCorrections
from napari_cmdnet.plugin.model.transform import bring_into_view
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Fold, Hint, Text, button, form, on_destroyed
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task, describe

if TYPE_CHECKING:
    from napari_cmdnet.measurement.classifier import PredictedClasses

_PROGRESS_MS = 300
_SUMMARY_TIP = (
    "An object whose top lies outside the image belongs to the neighbouring field,\n"
    "so it is left out of the density. Half of all the outlined area\n"
    "lies in objects of at least the typical area."
)


class MeasureWidget(Panel):
    """The Measure and export dock. Its parts all show one `LiveMeasurement`."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        workspace = Workspace.of(napari_viewer)
        live = LiveMeasurement(self, workspace)
        self.workspace = workspace
        self.live = live
        self.picker = LabelsPicker(self, live.sessions, offers_lumens=False)
        self.summary = Hint(lines=3)
        self.summary.setToolTip(_SUMMARY_TIP)
        self.caveat = Text()
        self.edit_bar = JobBar(message_lines=3)
        self.message = self.edit_bar.message
        self.bar = JobBar()
        self.edits = BulkEdits(live, self.edit_bar)
        self.objects = ObjectList(live, self.edits, self._on_table_key)
        self.table = self.objects.table
        self.colouring = Colouring(live)
        self.classes = ClassButtons(self._classify_selected, workspace)
        self.prediction = PredictionControl(live)
        self.lumens = LumenControl(live)
        self.nuclei = NucleiControl(live)
        self.regions = RegionsFold(live)
        self.scores = ScoresFold(live)
        self.save_button = button("Save tables…", self._ask_to_save, "Objects and summary, as CSV")
        self.export = ExportPanel(workspace, lambda: live.layer, self._make_measurer)
        self.cohort = CohortFold(workspace, self.nuclei.options, self.prediction.classifier_path)
        self.marks = CanvasOverlay(workspace.viewer)
        self.marks.shows_approvals = False
        self._input = CanvasInput(workspace.viewer, self._on_canvas_click, self._on_canvas_key)
        self._progress_timer = QTimer(self)
        self._lay_out()
        self._connect()
        self._show_measurements()

    def _lay_out(self) -> None:
        top = form()
        top.addRow("Labels", self.picker)
        exchange = Fold("Export and import outlines")
        exchange.form.addRow(self.export)
        self.column.addLayout(top)
        for widget in (
            self.summary,
            self.caveat,
            self.objects,
            self.classes,
            self.edit_bar,
            self.colouring,
            self.lumens,
            self.nuclei,
            self.prediction,
            self.save_button,
            self.bar,
            exchange,
            self.regions,
            self.scores,
            self.cohort,
        ):
            self.column.addWidget(widget)

    def _connect(self) -> None:
        self.picker.refreshed.connect(self._follow_picker)
        self._progress_timer.timeout.connect(self._show_progress)
        self._progress_timer.start(_PROGRESS_MS)
        self.live.changed.connect(self._show_measurements)
        self.prediction.changed.connect(self._show_predictions)
        self.prediction.offered.connect(self._on_offered)
        self.picker.layer_changed.connect(self._clear_messages)
        self.on_show_changed.connect(self._mark_current)
        self.on_show_changed.connect(self.objects.set_on_show)
        self.edits.said.connect(self.message.show_message)
        self.table.picked.connect(self.go_to)
        self.destroyed.connect(self.marks.deleteLater)
        on_destroyed(self, partial(_disable_input, weakref.ref(self._input)))

    def go_to(self, label: int) -> None:
        """Mark an object on the canvas, and move the view to it."""
        self._mark(label)
        shown = self.live.shown
        if shown and label:
            bring_into_view(self.workspace.viewer, shown.frame, shown.object_box(label))

    def classify(self, labels: list[int], name: str) -> None:
        """Give objects a class. If the regions have just changed, only those that stay listed."""
        self.edits.classify(labels, name)

    def save_tables(self, path: Path) -> None:
        """Write the objects to `path` and the summaries beside it, once they are up to date."""

        def start(shown: MeasuredLayer, predicted: "PredictedClasses | None") -> None:
            nuclei = self.nuclei.wanted()

            def work(task: Task) -> list[Path]:
                from napari_cmdnet.measurement.plane_rows import PlaneRows
                from napari_cmdnet.measurement.tables import Tables

                objects = shown.rows_with(nuclei, task.monitor)
                rows = PlaneRows.from_measurement(shown.measured, objects, predicted=predicted)
                return Tables.from_planes([rows]).save_as(path)

            self.bar.enqueue("Saving…", work, self._on_saved)

        self.prediction.when_current(start)

    # Showing

    def _follow_picker(self) -> None:
        layer = self.picker.layer
        if not self.is_docked:
            self.colouring.choice.setCurrentIndex(0)
            self.marks.follow(None)
        self.objects.set_on_show(self.is_docked and self.is_on_show)
        self.scores.set_references([other for other in self.picker.offered if other is not layer])
        self._input.set_enabled(layer is not None)
        self.live.set_layer(layer)

    def _show_measurements(self) -> None:
        live = self.live
        shown = live.shown
        self._show_columns()
        self.classes.add_classes(shown.rows.classes if shown else [])
        for control in (self.objects, self.colouring, self.classes, self.save_button):
            control.setEnabled(shown is not None)
        text = _summary_text(shown) if shown else "Segment an image, or open or import labels."
        self.summary.show_message(live.problem or text, is_error=bool(live.problem))
        obstacle = live.sessions.obstacles.get(shown.frame) if shown else None
        self.caveat.show_message(
            _caveat_text(obstacle), is_error=isinstance(obstacle, EarlierCorrections)
        )
        session = live.session if shown else None
        if self.marks.session is not session:
            self.marks.follow(session)
        self._mark_current()

    def _show_columns(self) -> None:
        shown = self.live.shown
        columns = _table_columns(shown, self.prediction.predicted_for(shown)) if shown else {}
        are_first_predictions = PREDICTED_CLASS in columns.keys() - self.colouring.offered
        self.objects.show_columns(columns)
        self.colouring.show_columns(columns)
        if are_first_predictions:
            self.colouring.choose(PREDICTED_CLASS)

    def _show_predictions(self) -> None:
        """Show them, and offer the classes that were given in other images."""
        self._show_columns()
        if classifier := self.prediction.classifier:
            self.classes.add_classes(list(classifier.card.examples))

    def _show_progress(self) -> None:
        """Show progress in place of the summary if there is none yet, or if much work is left."""
        task = self.live.task
        if task and (self.live.shown is None or 0 < task.share < 0.5):
            self.summary.show_message(f"Measuring… {task.share:.0%}")

    def _mark_current(self, *_: object) -> None:
        self._mark(self.table.current if self.is_on_show else None)

    def _mark(self, label: int | None) -> None:
        shown = self.live.shown
        self.marks.under_review = shown.object_box(label) if shown and label else None
        self.marks.update()

    def _clear_messages(self) -> None:
        self.message.show_message("")
        self.bar.forget()

    # Selecting and classifying

    def _on_offered(self, label: int) -> None:
        """Select an object and go to it. The table takes the keys, so that they act on it."""
        if label not in self.table.labels:
            self.objects.filter.clear()
        self.table.select([label], label)
        self.table.setFocus()
        self.go_to(label)

    def _on_canvas_click(self) -> None:
        if self.live.shown and (label := self._input.label_under_cursor(self.live.shown)):
            self.table.select([label], label)
            self._mark_current()

    def _on_canvas_key(self, key: str) -> None:
        """Classify the object under the cursor or, if there is none, the selected rows."""
        name = self.classes.class_for_key(key)
        if name is not None and self.live.shown:
            label = self._input.label_under_cursor(self.live.shown)
            self.classify([label] if label else self.table.selected, name)

    def _on_table_key(self, key: str) -> bool:
        """Classify the selected rows, and return whether the key was that of a class.

        After a single row the next is selected, so that the hands need not leave the keys.
        After the least sure object, the next of those is offered instead.
        """
        name = self.classes.class_for_key(key)
        if name is None:
            return False
        selected = self.table.selected
        self.classify(selected, name)
        if selected != [self.prediction.on_offer]:
            self.table.step_past_single_row()
        return True

    def _classify_selected(self, name: str) -> None:
        self.classify(self.table.selected, name)

    # Saving

    def _make_measurer(self, layer: Labels) -> Measurer:
        shown = self.live.shown if self.live.is_current else None
        measurer = make_measurer(self.workspace, layer, shown, self.nuclei.wanted())
        return self.prediction.add_to_export(measurer)

    def _ask_to_save(self) -> None:
        if self.live.shown is None:
            return
        specimen = self.live.shown.measured.specimen
        folder = specimen.path.parent if specimen.path else Path.home()
        stem = specimen.path.stem if specimen.path else specimen.name
        name = f"{stem}_{specimen.objects}"
        if path := ask_where_to_save(self, "Table", folder, name, FileType(".csv", (".csv",))):
            self.save_tables(path)

    def _on_saved(self, paths: list[Path]) -> None:
        self.bar.message.show_message(
            f"Saved {', '.join(path.name for path in paths)} in {paths[0].parent}"
        )


def _disable_input(reference: "weakref.ref[CanvasInput]") -> None:
    """Unbind the keys and the mouse.

    The reference is weak because PySide keeps a slot's arguments, and they would keep the widget.
    """
    if canvas_input := reference():
        canvas_input.set_enabled(False)


def _caveat_text(obstacle: Exception | None) -> str:
    """Return what it means for the table that the layer's corrections could not be opened."""
    if isinstance(obstacle, EarlierCorrections):
        return f"{obstacle} These labels lack them until you bring them in, in Correct."
    return f"{describe(obstacle)} The table is of the layer as it is." if obstacle else ""


def _table_columns(shown: MeasuredLayer, predicted: "PredictedClasses | None") -> Columns:
    """Return the columns that the table shows, in their order."""
    from napari_cmdnet.measurement.plane_rows import object_columns

    columns = object_columns(shown.measured, shown.rows, predicted)
    area, *other_measures = shown.rows.measure_names
    flags = ["counted", "cut_by_edge", "outlier", "approved", "corrected"]
    classes = ["class", PREDICTED_CLASS, "predicted_probability"]
    places = ["region", "fragment"] if shown.measured.zones.named else ["fragment"]
    names = ["label", area, *classes, *other_measures, *flags, *places]
    return {name: columns[name] for name in names if name in columns}


def _summary_text(shown: MeasuredLayer) -> str:
    specimen = shown.measured.specimen
    image = shown.summaries[0]
    visible = image["visible_count"]
    found = format_count(visible, shown.objects)
    if not math.isnan(image["area_share"]):
        found += f", covering {image['area_share']:.0%} of the tissue"
    sentences = [f"{found}."]
    if density := format_value(image["density_per_mm2"]):
        outside = visible - image["count"]
        without = f", leaving out {outside:,} cut off at the top" if outside else ""
        sentences.append(f"The density is {density} per mm²{without}.")
    if visible:
        suffix, unit = ("um2", "µm²") if specimen.pixel_size else ("px", "px²")
        typical = format_value(image[f"typical_area_{suffix}"])
        sentences.append(f"The typical area is {typical} {unit}.")
    if specimen.pixel_size is None:
        sentences.append("For µm, enter the pixel size in Segment.")
    return " ".join(sentences)
