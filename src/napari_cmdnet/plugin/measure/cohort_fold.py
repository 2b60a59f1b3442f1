"""The section that does from the window what `cmdnet measure` does."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QCheckBox, QFileDialog, QLineEdit

from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, Fold, button, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

if TYPE_CHECKING:
    from napari_cmdnet.inference.nuclei import NucleiOptions
    from napari_cmdnet.measurement.table_files import WrittenTables

_MAX_LINES = 6


class CohortFold(Fold):
    """The section that measures a folder of results, or a study or project, into tables."""

    def __init__(
        self,
        workspace: Workspace,
        nuclei_options: "Callable[[], NucleiOptions]",
        classifier_path: Callable[[], Path],
    ) -> None:
        super().__init__("Whole cohort")
        self._workspace = workspace
        self._nuclei_options = nuclei_options
        self._classifier_path = classifier_path
        self._page = Path()
        self.source = Choice("A folder of results", "The open study, or else my project")
        self.manifest = QLineEdit()
        self.manifest.setPlaceholderText("Manifest CSV (optional)")
        self.manifest.setToolTip("A column 'file', and any others: patient, group, pixel_size")
        self.nuclei = QCheckBox("Find the nuclei inside")
        self.predict = QCheckBox("Predict the other classes")
        self.predict.setToolTip("From the classes in your project, or the classifier chosen above")
        self.fragments = QCheckBox("Find the fragments of tissue")
        self.geojson = QCheckBox("Also write outlines for QuPath")
        self.start_button = button("Choose folders and measure…", self._choose_folders)
        self.page_button = button("Open the quality page", self._open_page)
        self.page_button.hide()
        self.bar = JobBar()
        self.bar.busy_changed.connect(self.start_button.setDisabled)
        self.form.addRow(self.source)
        self.form.addRow(row(self.manifest, button("Choose…", self._choose_manifest)))
        for tick in (self.nuclei, self.predict, self.fragments, self.geojson):
            self.form.addRow(tick)
        for widget in (self.start_button, self.bar, self.page_button):
            self.form.addRow(widget)

    def start(self, source: Path, out: Path) -> None:
        """Measure a project or a folder of results in the background, into the folder `out`."""
        project = self._workspace.project
        manifest = self.manifest.text().strip()
        nuclei = self._nuclei_options() if self.nuclei.isChecked() else None
        classifier = self._classifier_path() if self.predict.isChecked() else None
        fragments = self.fragments.isChecked()
        geojson = self.geojson.isChecked()
        study = OpenStudy.of(self._workspace).study

        def work(task: Task) -> "WrittenTables":
            from napari_cmdnet.formats.sample_sheet import read_manifest
            from napari_cmdnet.measurement.cohort import Cohort
            from napari_cmdnet.measurement.table_files import write_tables

            sheet = read_manifest(Path(manifest)) if manifest else None
            if study and source == study.path:
                cohort = study.cohort()
                sheet = sheet or study.manifest_for(cohort)
            else:
                cohort = Cohort.at(source, project if project.exists() else None)
            return write_tables(
                cohort,
                out,
                sheet,
                monitor=task.monitor,
                nuclei=nuclei,
                geojson=geojson,
                classifier=classifier,
                fragments=fragments,
            )

        self.page_button.hide()
        self.bar.start(f"Measuring {source.name}…", work, self._show_report)

    def _show_report(self, report: "WrittenTables") -> None:
        lines = [str(report), *report.failures, *report.warnings]
        if len(lines) > _MAX_LINES:
            lines = [*lines[:_MAX_LINES], f"… and {len(lines) - _MAX_LINES} more."]
        self.bar.message.show_message("\n".join(lines), is_error=bool(report.failures))
        self._page = report.files[-1]
        self.page_button.show()

    def _open_page(self) -> None:
        QDesktopServices.openUrl(QUrl.fromLocalFile(str(self._page)))

    def _choose_manifest(self) -> None:
        path, _ = QFileDialog.getOpenFileName(self, "Manifest", "", "(*.csv *.tsv *.txt)")
        if path:
            self.manifest.setText(path)

    def _choose_folders(self) -> None:
        if self.source.currentIndex() == 0:
            source = QFileDialog.getExistingDirectory(self, "Folder of results")
        else:
            source = str(self._workspace.project)
        if source and (out := QFileDialog.getExistingDirectory(self, "Folder for the tables")):
            self.start(Path(source), Path(out))
