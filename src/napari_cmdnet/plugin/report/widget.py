"""The widget that measures the open study and compares its groups."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from napari.components import ViewerModel
from qtpy.QtCore import Qt, QUrl, Signal
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QAbstractItemView, QCheckBox, QListWidget, QListWidgetItem

from napari_cmdnet.core.text import format_count
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.qt.controls import Choice, Hint, Text, button, form, main_button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import Panel
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.reporting.folder import PAGE, REPORT_FOLDER
from napari_cmdnet.reporting.groups import MAX_GROUPS, NOT_GIVEN, count_units, order_groups
from napari_cmdnet.study.records import STUDY_RECORD, State, last_written

if TYPE_CHECKING:
    from napari_cmdnet.reporting.report import Report

_NO_GROUPS = "Choose a column"
_EACH_IMAGE = "None: count each image"
_ALL_PAIRS = "Every other group"
_NAME = Qt.ItemDataRole.UserRole
_LIST_HEIGHT = 104
_MAX_NOTES = 8


class ReportWidget(Panel):
    """Choose the groups and the patients, and write the study's report with one click."""

    written = Signal(object)
    """A report has been written, with its page at this path."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self._opened = OpenStudy.of(napari_viewer)
        self._columns: list[str] = []
        self._has_own_order = False
        """Whether the user has dragged a group to another place."""
        self.hint = Hint(3)
        self.group = Choice()
        self.group.setToolTip("The column that says which group each image is in")
        self.unit = Choice()
        self.unit.setToolTip("The images of one patient or animal count as one in the statistics")
        self.reference = Choice()
        self.reference.setToolTip("With one control group there are fewer tests to correct for")
        self.groups = QListWidget()
        self.groups.setToolTip("Drag the groups into the order in which the plots should show them")
        self.groups.setDragDropMode(QAbstractItemView.DragDropMode.InternalMove)
        self.groups.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.groups.setFixedHeight(_LIST_HEIGHT)
        self.nuclei = QCheckBox("Also compare the nuclei (slower)")
        self.report_button = main_button("Measure and write the report", self.start)
        self.open_button = button("Open the report", lambda: _open(self.page))
        self.folder_button = button("Show its files", lambda: _open(self.page and self.page.parent))
        self.bar = JobBar(message_lines=3)
        self.notes = Text()
        self._lay_out()
        self._connect()
        self._on_opened()

    @property
    def page(self) -> Path | None:
        """The study's report.html, if one has been written."""
        study = self._opened.study
        path = study.path / REPORT_FOLDER / PAGE if study else None
        return path if path and path.is_file() else None

    def start(self) -> None:
        """Measure the study and write its report, in the background."""
        study = self._opened.study
        if study is None:
            return
        order = self._listed_groups()
        index = self.reference.currentIndex()
        reference = self.reference.itemText(index) if index > 0 else None
        nuclei = self.nuclei.isChecked()

        def work(task: Task) -> "Report":
            from napari_cmdnet.study.study_report import report_study

            return report_study(
                study, reference=reference, order=order, nuclei=nuclei, monitor=task.monitor
            )

        def done(report: "Report") -> None:
            if study is self._opened.study:
                self._show_report(report)

        self.notes.show_message("")
        self.bar.start("Measuring the images and comparing the groups…", work, done)

    def _lay_out(self) -> None:
        choices = form()
        choices.addRow("Group", self.group)
        choices.addRow("Patient or animal", self.unit)
        choices.addRow("Compare with", self.reference)
        self.column.addWidget(self.hint)
        self.column.addLayout(choices)
        for widget in (self.groups, self.nuclei, self.report_button):
            self.column.addWidget(widget)
        self.column.addLayout(row(self.open_button, self.folder_button))
        self.column.addWidget(self.bar)
        self.column.addWidget(self.notes)

    def _connect(self) -> None:
        self.group.currentIndexChanged.connect(self._store_columns)
        self.unit.currentIndexChanged.connect(self._store_columns)
        if model := self.groups.model():
            model.rowsMoved.connect(self._note_own_order)
        self.bar.busy_changed.connect(self._show_state)
        self.on_show_changed.connect(self._show_state)
        self._opened.opened.connect(self._on_opened)
        self._opened.list_changed.connect(self._show_columns)
        self._opened.image_changed.connect(self._show_state)

    def _on_opened(self) -> None:
        self.bar.cancel()
        self.bar.forget()
        self.notes.show_message("")
        self._has_own_order = False
        self.reference.set_entries([_ALL_PAIRS], 0)
        self._show_columns()

    def _note_own_order(self) -> None:
        self._has_own_order = True

    def _store_columns(self) -> None:
        """Keep the two choices in the study, so that they hold when it is opened again."""
        if study := self._opened.study:
            columns = ["", *self._columns]
            study.set_columns(columns[self.group.currentIndex()], columns[self.unit.currentIndex()])
            self._show_columns()

    def _show_columns(self) -> None:
        study = self._opened.study
        self._columns = study.columns if study else []
        chosen = (study.settings.group_column, study.settings.unit_column) if study else ("", "")
        for choice, nothing, column in zip(
            (self.group, self.unit), (_NO_GROUPS, _EACH_IMAGE), chosen, strict=True
        ):
            index = self._columns.index(column) + 1 if column in self._columns else 0
            choice.set_entries([nothing, *self._columns], index)
        self._show_groups()
        self._show_state()

    def _show_groups(self) -> None:
        """List the groups with their sizes, and keep the order and the control that were chosen."""
        study = self._opened.study
        images = study.images if study else []
        unit_column = study.settings.unit_column if study else ""
        members = [(study.group_of(image), image) for image in images if study]
        members = [(group, image) for group, image in members if group not in NOT_GIVEN]
        image_counts = Counter(group for group, _ in members)
        units = {(group, image.columns.get(unit_column, "")) for group, image in members}
        unit_counts = Counter(group for group, unit in units if unit not in NOT_GIVEN)
        earlier = self._listed_groups() if self._has_own_order else []
        names = order_groups(image_counts, [name for name in earlier if name in image_counts])

        self.groups.clear()
        for name in names[: MAX_GROUPS + 1]:
            size = format_count(image_counts[name], "images")
            if unit_column:
                size += f" of {count_units(unit_counts[name], unit_column)}"
            item = QListWidgetItem(f"{name}: {size}")
            item.setData(_NAME, name)
            self.groups.addItem(item)
        names = self._listed_groups()
        reference = self.reference.currentText() if self.reference.currentIndex() > 0 else None
        index = names.index(reference) + 1 if reference in names else 0
        self.reference.set_entries([_ALL_PAIRS, *names], index)

    def _listed_groups(self) -> list[str]:
        items = (self.groups.item(index) for index in range(self.groups.count()))
        return [item.data(_NAME) for item in items if item]

    def _show_state(self) -> None:
        """Say what the report will cover, or what is lacking, and enable what can be used."""
        if not self.is_on_show:
            return
        obstacle = self._find_obstacle()
        self.hint.show_message(obstacle or self._describe_scope())
        is_idle = not self.bar.is_busy
        self.report_button.setEnabled(is_idle and not obstacle)
        for control in (self.group, self.unit, self.reference, self.groups, self.nuclei):
            control.setEnabled(is_idle and self._opened.study is not None)
        for opener in (self.open_button, self.folder_button):
            opener.setEnabled(is_idle and self.page is not None)

    def _find_obstacle(self) -> str:
        study = self._opened.study
        if study is None:
            return "Open a study under Images first. The report compares its groups."
        if all(image.state is State.NOT_SEGMENTED for image in study.images):
            return "Segment the study's images first."
        if not self._columns:
            return "The study has no groups yet. Put its images into groups under Images."
        if not self.groups.count():
            return "Choose the column that says which group each image is in."
        if study.settings.group_column == study.settings.unit_column:
            return "The groups and the patients cannot be the same column."
        if self.groups.count() > MAX_GROUPS:
            return f"This column has more than the {MAX_GROUPS} groups that a report can compare."
        return ""

    def _describe_scope(self) -> str:
        assert self._opened.study is not None
        counts = Counter(image.state for image in self._opened.study.images)
        images = format_count(counts[State.TO_REVIEW] + counts[State.DONE], "images")
        sentence = f"The report will cover {images}, with your corrections."
        if self._is_outdated():
            sentence = "The study has changed since its last report, so write that again."
        if counts[State.NOT_SEGMENTED]:
            waiting = format_count(counts[State.NOT_SEGMENTED], "images")
            return f"{sentence} It leaves out {waiting} without a segmentation."
        if counts[State.TO_REVIEW]:
            return f"{sentence} You have {counts[State.TO_REVIEW]:,} still to review."
        return sentence

    def _is_outdated(self) -> bool:
        """Return whether the list of images, or the labels of one, are newer than the report."""
        study = self._opened.study
        page = self.page
        if study is None or page is None or self.bar.is_busy:
            return False
        changes = [image.status.measured_at for image in study.images]
        return max(last_written([study.path / STUDY_RECORD]), *changes) > last_written([page])

    def _show_report(self, report: "Report") -> None:
        self.bar.message.show_message(str(report))
        lines = report.warnings + report.notes
        if len(lines) > _MAX_NOTES:
            lines = [*lines[:_MAX_NOTES], f"… and {len(lines) - _MAX_NOTES} more."]
        self.notes.show_message("\n\n".join(lines))
        self.written.emit(report.page)


def _open(path: Path | None) -> None:
    if path:
        QDesktopServices.openUrl(QUrl.fromLocalFile(str(path)))
