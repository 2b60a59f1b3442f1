"""A table of the objects that follows every edit, and all that leads from it to a file."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from napari.layers import Labels
from qtpy.QtCore import QEvent, QTimer

from napari_cmdnet.plugin.camera import bring_into_view
from napari_cmdnet.plugin.controls import Choice, Fold, JobBar, Panel, Text, button, form
from napari_cmdnet.plugin.correct.marks import Marks
from napari_cmdnet.plugin.export_panel import ExportPanel, Kind, Measurer, ask_where_to_save
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.measure.classes import ClassButtons
from napari_cmdnet.plugin.measure.cohort_fold import CohortFold
from napari_cmdnet.plugin.measure.colouring import Colouring
from napari_cmdnet.plugin.measure.live import LiveMeasurement, Shown
from napari_cmdnet.plugin.measure.pointer import Pointer
from napari_cmdnet.plugin.measure.regions_fold import RegionsFold
from napari_cmdnet.plugin.measure.scores_fold import ScoresFold
from napari_cmdnet.plugin.measure.specimens import measurer_of
from napari_cmdnet.plugin.measure.table import Columns, ObjectTable, as_words
from napari_cmdnet.plugin.result_layers import LABELS
from napari_cmdnet.plugin.tasks import Task, describe
from napari_cmdnet.plugin.workspace import Workspace

MOST_CLASSED_AT_ONCE = 1000
_PROGRESS_MS = 300


class MeasureWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        workspace = self.workspace = Workspace.of(napari_viewer)
        live = self.live = LiveMeasurement(self, workspace)
        self.picker, self.summary, self.message = Choice(), Text(), Text()
        self.picker.setPlaceholderText("No Labels layer")
        self.table = ObjectTable(self._key_in_table)
        self.colouring, self.classes = Colouring(live), ClassButtons(self._class_selected)
        self.regions, self.scores = RegionsFold(live), ScoresFold(live)
        self.save_button = button("Save tables…", self._ask_where, "Objects and summary, as CSV")
        self.bar = JobBar()
        self.export = ExportPanel(workspace, lambda: live.layer, self._measurer)
        self.cohort = CohortFold(workspace)
        self.marks = Marks(workspace.viewer)
        self.marks.shows_approvals = False
        self._pointer = Pointer(workspace.viewer, self._clicked, self._key_on_canvas)
        self._is_docked = True
        self._refresher, self._ticker = QTimer(self), QTimer(self)
        self._refresher.setSingleShot(True)
        self._lay_out()
        self._connect()
        self._show()
        self._refresh_soon()

    def _lay_out(self) -> None:
        top, exchange = form(), Fold("Export and import outlines")
        top.addRow("Labels", self.picker)
        exchange.form.addRow(self.export)
        self.column.addLayout(top)
        for widget in (
            *(self.summary, self.table, self.colouring, self.classes, self.message),
            *(self.save_button, self.bar, exchange, self.regions, self.scores, self.cohort),
        ):
            self.column.addWidget(widget)

    def _connect(self) -> None:
        viewer = self.workspace.viewer
        self._refresher.timeout.connect(self._refresh)
        self._ticker.timeout.connect(self._show_progress)
        self._ticker.start(_PROGRESS_MS)
        events = viewer.layers.events
        for emitter in (events.inserted, events.removed, viewer.layers.selection.events.active):
            emitter.connect(self._refresh_soon)
        viewer.dims.events.point.connect(self._refresh_soon)
        self.workspace.outputs_changed.connect(self._refresh_soon)
        self.live.changed.connect(self._show)
        self.live.sessions.refused.connect(self._refused)
        self.picker.activated.connect(self._layer_picked)
        self.table.picked.connect(self.go_to)
        self.destroyed.connect(self.marks.deleteLater)
        self.destroyed.connect(partial(_stop_listening, self._pointer))

    def go_to(self, label: int) -> None:
        if (shown := self._mark(label)) is not None:
            bring_into_view(self.workspace.viewer, shown.frame, shown.box_of(label))

    def classify(self, labels: list[int], name: str) -> None:
        if not labels:
            self.message.say("Select objects in the table, or point at one and press its key.")
        elif len(labels) > MOST_CLASSED_AT_ONCE:
            self.message.say(
                f"Select at most {MOST_CLASSED_AT_ONCE:,} objects for one class.", True
            )
        elif self.live.layer is not None:
            self.message.say("")
            self.live.sessions.open(
                self.live.layer, lambda session: session.do(lambda c: c.classify(labels, name))
            )

    def save_tables(self, path: Path) -> None:
        """The objects go to `path`, and the summaries beside it."""

        def start(shown: Shown) -> None:
            def work(task: Task) -> list[Path]:
                from napari_cmdnet.measuring.tables import Tables

                return Tables.joined([Tables.of(shown.measured, shown.rows)]).save_as(path)

            self.bar.start("Saving…", work, self._saved)

        self.live.when_current(start)

    def event(self, event: QEvent | None) -> bool:
        """A dock that is closed hands its widget back without a parent, and sends no close."""
        if event and event.type() == QEvent.Type.ParentChange and hasattr(self, "_refresher"):
            self._is_docked = self.parent() is not None
            if self._is_docked:
                self._refresh_soon()
            else:
                self.colouring.choice.setCurrentIndex(0)
                self.marks.follow(None)
                self._refresh()
        return super().event(event)

    def _offered(self) -> list[Labels]:
        layers = self.workspace.viewer.layers if self._is_docked else ()
        return [
            layer
            for layer in layers
            if isinstance(layer, Labels) and layer.metadata.get(OUTPUT, LABELS) == LABELS
        ]

    def _refresh_soon(self, *_: object) -> None:
        self._refresher.start(0)

    def _refresh(self) -> None:
        offered, active = self._offered(), self.workspace.viewer.layers.selection.active
        session = self.live.sessions.find(active)
        wanted = (session.layer if session else active, self.live.layer, *offered[-1:])
        layer = next((layer for layer in wanted if layer in offered), None)
        self.picker.offer([one.name for one in offered], offered.index(layer) if layer else -1)
        for one in offered:
            one.events.name.connect(self._refresh_soon)
        self.scores.offer([one for one in offered if one is not layer])
        self._pointer.listen(layer is not None)
        self.live.follow(layer)

    def _layer_picked(self, index: int) -> None:
        self.workspace.viewer.layers.selection.active = self._offered()[index]

    def _show(self) -> None:
        live, shown = self.live, self.live.shown
        columns = _columns(shown) if shown else {}
        self.table.show_columns(columns)
        self.colouring.show_columns(columns)
        self.classes.offer(shown.rows.classes if shown else [])
        for control in (self.table, self.colouring, self.classes, self.save_button):
            control.setEnabled(shown is not None)
        text = _in_words(shown) if shown else "Segment an image, or open or import labels."
        self.summary.say(live.problem or text, bool(live.problem))
        if shown and (obstacle := live.sessions.obstacles.get(shown.frame)):
            self.message.say(f"{describe(obstacle)} The table is of the layer as it is.")
        if self.marks.session is not (live.session if shown else None):
            self.marks.follow(live.session if shown else None)
        self._mark(self.table.current)

    def _show_progress(self) -> None:
        if (task := self.live.task) and (self.live.shown is None or 0 < task.share < 0.5):
            self.summary.say(f"Measuring… {task.share:.0%}")

    def _mark(self, label: int | None) -> Shown | None:
        shown = self.live.shown if label else None
        self.marks.under_review = shown.box_of(label) if shown and label else None
        self.marks.update()
        return shown

    def _clicked(self) -> None:
        if self.live.shown and (label := self._pointer.label_in(self.live.shown)):
            self.table.select([label], label)
            self._mark(self.table.current)

    def _class_selected(self, name: str) -> None:
        self.classify(self.table.selected, name)

    def _key_on_canvas(self, key: str) -> None:
        if (name := self.classes.class_of(key)) is not None and (shown := self.live.shown):
            label = self._pointer.label_in(shown)
            self.classify([label] if label else self.table.selected, name)

    def _key_in_table(self, key: str) -> bool:
        """One object after another can be classed without leaving the keys."""
        if (name := self.classes.class_of(key)) is None:
            return False
        selected = self.table.selected
        self.classify(selected, name)
        if len(selected) == 1:
            self.table.selectRow(self.table.currentIndex().row() + 1)
        return True

    def _refused(self, error: Exception) -> None:
        if self.isVisible() and not self.live.sessions.obstacles:
            self.message.say(describe(error), is_error=True)

    def _measurer(self, layer: Labels) -> Measurer:
        return measurer_of(self.workspace, layer, self.live.shown if self.live.is_current else None)

    def _saved(self, paths: list[Path]) -> None:
        self.bar.message.say(f"Saved {', '.join(path.name for path in paths)} in {paths[0].parent}")

    def _ask_where(self) -> None:
        if shown := self.live.shown:
            specimen = shown.measured.specimen
            folder = specimen.path.parent if specimen.path else Path.home()
            name = f"{specimen.path.stem if specimen.path else specimen.name}_{specimen.objects}"
            if path := ask_where_to_save(self, "Table", folder, name, Kind(".csv", (".csv",))):
                self.save_tables(path)


def _stop_listening(pointer: Pointer, *_: object) -> None:
    pointer.listen(False)


def _columns(shown: Shown) -> Columns:
    area, *others = shown.rows.measures
    states = ["counted", "cut_by_edge", "approved", "corrected"]
    names = ["label", area, "class", *others, *states, *["region"] * (len(shown.summaries) > 1)]
    return {name: shown.rows.table[name].to_numpy() for name in names}


def _in_words(shown: Shown) -> str:
    specimen, image = shown.measured.specimen, shown.summaries[0]
    lines = [
        f"{image['count']:,} {specimen.objects} counted, of {image['visible_count']:,} visible"
    ]
    if not math.isnan(share := image["area_share"]):
        density = as_words(image["density_per_mm2"])
        lines.append(f"{density} per mm², " * bool(density) + f"{share:.0%} of the tissue")
    if image["uncut_count"]:
        unit, shown_as = ("um2", "µm²") if specimen.pixel_size else ("px", "px²")
        median = as_words(image[f"uncut_area_median_{unit}"])
        lines.append(f"Median {median} {shown_as}, of {image['uncut_count']:,} uncut")
    if specimen.pixel_size is None:
        lines.append("For µm, enter the pixel size in Segment.")
    return "\n".join(lines)
