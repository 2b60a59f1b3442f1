"""A table of the objects that follows every edit, and all that leads from it to a file."""

import math
import weakref
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Labels
from qtpy.QtCore import QTimer

from napari_cmdnet.core.text import counted
from napari_cmdnet.plugin.common.canvas_overlay import Marks
from napari_cmdnet.plugin.common.export_panel import ExportPanel, Kind, Measurer, ask_where_to_save
from napari_cmdnet.plugin.common.pickers import LabelsPicker
from napari_cmdnet.plugin.measure.classes import ClassButtons, Pointer
from napari_cmdnet.plugin.measure.cohort_fold import CohortFold
from napari_cmdnet.plugin.measure.colouring import Colouring
from napari_cmdnet.plugin.measure.live import LiveMeasurement, Shown
from napari_cmdnet.plugin.measure.regions_fold import RegionsFold
from napari_cmdnet.plugin.measure.scores_fold import ScoresFold
from napari_cmdnet.plugin.measure.specimens import measurer_of
from napari_cmdnet.plugin.measure.table import Columns, ObjectTable, as_words
from napari_cmdnet.plugin.model.opening import EarlierCorrections
from napari_cmdnet.plugin.model.session import Session
from napari_cmdnet.plugin.model.transform import bring_into_view
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Fold, Text, button, form
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task, describe

MOST_CLASSED_AT_ONCE = 1000
_PROGRESS_MS = 300


class MeasureWidget(Panel):
    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        workspace = self.workspace = Workspace.of(napari_viewer)
        live = self.live = LiveMeasurement(self, workspace)
        self.picker = LabelsPicker(self, live.sessions)
        self.summary, self.caveat, self.message = Text(), Text(), Text()
        self.summary.setToolTip("An object whose top is cut off counts in the neighbouring field")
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
        self._ticker = QTimer(self)
        self._lay_out()
        self._connect()
        self._show()

    def _lay_out(self) -> None:
        top, exchange = form(), Fold("Export and import outlines")
        top.addRow("Labels", self.picker)
        exchange.form.addRow(self.export)
        self.column.addLayout(top)
        for widget in (
            *(self.summary, self.caveat, self.table, self.colouring, self.classes, self.message),
            *(self.save_button, self.bar, exchange, self.regions, self.scores, self.cohort),
        ):
            self.column.addWidget(widget)

    def _connect(self) -> None:
        self.picker.refreshed.connect(self._refresh)
        self._ticker.timeout.connect(self._show_progress)
        self._ticker.start(_PROGRESS_MS)
        self.live.changed.connect(self._show)
        self.picker.layer_changed.connect(self._forget_messages)
        self.on_show_changed.connect(self._mark_current)
        self.table.picked.connect(self.go_to)
        self.destroyed.connect(self.marks.deleteLater)
        self.destroyed.connect(partial(_stop_listening, weakref.ref(self._pointer)))

    def go_to(self, label: int) -> None:
        if (shown := self._mark(label)) is not None:
            bring_into_view(self.workspace.viewer, shown.frame, shown.box_of(label))

    def classify(self, labels: list[int], name: str) -> None:
        """Give objects a class. If the regions have just changed, only those that stay listed."""
        if not labels:
            self.message.say("Select objects in the table, or point at one and press its key.")
        elif self.live.has_new_regions():
            self.message.say("The class will be given once the table is up to date.")
            self.live.when_current(partial(self._classify_listed, labels, name))
        elif len(labels) > MOST_CLASSED_AT_ONCE:
            self.message.say(
                f"Select at most {MOST_CLASSED_AT_ONCE:,} objects for one class.", True
            )
        elif self.live.layer is not None:
            self.message.say("")
            self.live.sessions.open(self.live.layer, partial(self._give_class, labels, name))

    def _classify_listed(self, labels: list[int], name: str, shown: Shown) -> None:
        if listed := np.intersect1d(labels, shown.rows.columns["label"]).tolist():
            self.classify(listed, name)
        else:
            self.message.say("None of those objects lies in the regions, so none got the class.")

    def _give_class(self, labels: list[int], name: str, session: Session) -> None:
        """The edit records where each object lies, which on a slide takes a search."""

        def give(_: object = None) -> None:
            session.do(lambda c: c.classify(labels, name), partial(self._refused, session.layer))

        if not session.corrections.is_slide or (len(labels) == 1 and not self.bar.is_busy):
            give()
            return
        state = session.corrections.snapshot()  # it shares what it finds with the original

        def search(task: Task) -> None:
            for done, label in enumerate(labels):
                task.monitor.check()
                task.monitor.progress(done / len(labels))
                state.bounds(label)

        self.bar.enqueue("Giving the class…", search, give)

    def save_tables(self, path: Path) -> None:
        """The objects go to `path`, and the summaries beside it."""

        def start(shown: Shown) -> None:
            def work(task: Task) -> list[Path]:
                from napari_cmdnet.measurement.plane_rows import PlaneRows
                from napari_cmdnet.measurement.tables import Tables

                return Tables.of([PlaneRows.of(shown.measured, shown.rows)]).save_as(path)

            self.bar.enqueue("Saving…", work, self._saved)

        self.live.when_current(start)

    def _refresh(self) -> None:
        layer = self.picker.layer
        if not self.is_docked:
            self.colouring.choice.setCurrentIndex(0)
            self.marks.follow(None)
        self.scores.offer([one for one in self.picker.offered if one is not layer])
        self._pointer.listen(layer is not None)
        self.live.follow(layer)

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
        obstacle = live.sessions.obstacles.get(shown.frame) if shown else None
        self.caveat.say(_caveat(obstacle), isinstance(obstacle, EarlierCorrections))
        if self.marks.session is not (live.session if shown else None):
            self.marks.follow(live.session if shown else None)
        self._mark_current()

    def _show_progress(self) -> None:
        if (task := self.live.task) and (self.live.shown is None or 0 < task.share < 0.5):
            self.summary.say(f"Measuring… {task.share:.0%}")

    def _mark_current(self, *_: object) -> None:
        self._mark(self.table.current if self.is_on_show else None)

    def _mark(self, label: int | None) -> Shown | None:
        shown = self.live.shown if label else None
        self.marks.under_review = shown.box_of(label) if shown and label else None
        self.marks.update()
        return shown

    def _clicked(self) -> None:
        if self.live.shown and (label := self._pointer.label_in(self.live.shown)):
            self.table.select([label], label)
            self._mark_current()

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

    def _refused(self, layer: Labels, error: Exception) -> None:
        if layer is self.live.layer:
            self.message.say(describe(error), is_error=True)

    def _forget_messages(self) -> None:
        self.message.say("")
        self.bar.forget()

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


def _stop_listening(reference: "weakref.ref[Pointer]", *_: object) -> None:
    """Weakly, because PySide keeps a slot's arguments, and they would keep the widget."""
    if pointer := reference():
        pointer.listen(False)


def _caveat(obstacle: Exception | None) -> str:
    if isinstance(obstacle, EarlierCorrections):
        return f"{obstacle} These labels lack them until you bring them in, in Correct."
    return f"{describe(obstacle)} The table is of the layer as it is." if obstacle else ""


def _columns(shown: Shown) -> Columns:
    area, *others = shown.rows.measures
    states = ["counted", "cut_by_edge", "approved", "corrected"]
    names = ["label", area, "class", *others, *states, *["region"] * (len(shown.summaries) > 1)]
    return {name: shown.rows.columns[name] for name in names}


def _in_words(shown: Shown) -> str:
    specimen, image = shown.measured.specimen, shown.summaries[0]
    count = counted(image["count"], specimen.objects)
    lines = [f"{count} counted, of {image['visible_count']:,} visible"]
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
