"""Open a study in the background, from a folder, a manifest or the list of recent ones."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from napari.layers import Image
from qtpy.QtWidgets import QFileDialog, QMenu, QPushButton

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.common.study_layers import load_in_advance
from napari_cmdnet.plugin.qt.controls import add_action
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task
from napari_cmdnet.project.folder import recent_studies, remember_study
from napari_cmdnet.study.records import holds_study, is_study, study_name
from napari_cmdnet.study.study import Study

MANIFESTS = "Manifests (*.csv *.tsv *.txt);;All files (*)"


class StudyOpener(QPushButton):
    """A button that asks for a folder and opens it as a study."""

    def __init__(self, opened: OpenStudy, bar: JobBar) -> None:
        super().__init__("Open a folder…")
        self._opened = opened
        self._bar = bar
        self.setToolTip("A folder of images or slides, a study, or the results of a batch")
        self.clicked.connect(self._ask_for_folder)
        bar.busy_changed.connect(self.setDisabled)

    def open(self, source: Path) -> None:
        """Open or make the study of a folder or a manifest."""
        if self._bar.is_busy:
            self._bar.message.show_message("Cancel this first, or wait for it.", is_error=True)
            return
        beside = source if source.is_dir() else source.parent
        folder = None
        if beside.exists() and not os.access(beside, os.W_OK) and not holds_study(beside):
            folder = self._ask_where_to_keep(beside)
            if folder is None:
                return
        self._bar.start(
            f"Opening {source.name}…", lambda task: Study.open(source, folder), self._show
        )

    def prepare(self) -> None:
        """Load what showing a study needs, while the user is still looking for the folder."""
        # The first layer makes napari load its units, which two threads must not do at once.
        Image(np.zeros((1, 1)))
        Task(self, lambda task: load_in_advance(), lambda _: None, lambda error: None)

    def fill_menu(self, menu: QMenu) -> None:
        """Add the other ways of opening a study to a menu."""
        actions = [add_action(menu, "Open a manifest…", self._ask_for_manifest)]
        for folder in recent_studies():
            title = f"Open {study_name(folder)} again"
            actions.append(add_action(menu, title, partial(self.open, folder)))
        for action in actions:
            action.setEnabled(not self._bar.is_busy)

    def _show(self, study: Study) -> None:
        self._opened.open(study)
        self._bar.show_notes(study.warnings)
        with suppress(CmdnetError):  # the list of recent studies is only a convenience
            remember_study(study.path)

    def _ask_for_folder(self) -> None:
        self.prepare()
        if folder := QFileDialog.getExistingDirectory(self, "Folder of images, or a study"):
            self.open(Path(folder))

    def _ask_for_manifest(self) -> None:
        if path := QFileDialog.getOpenFileName(self, "Manifest", "", MANIFESTS)[0]:
            self.open(Path(path))

    def _ask_where_to_keep(self, images: Path) -> Path | None:
        title = f"{images.name} is read-only. Choose where to keep its study"
        chosen = QFileDialog.getExistingDirectory(self, title, str(Path.home()))
        if not chosen:
            return None
        return Path(chosen) if is_study(Path(chosen)) else Path(chosen) / f"{images.name}-study"
