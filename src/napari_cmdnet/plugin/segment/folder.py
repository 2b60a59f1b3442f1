"""Segment a whole folder with the widget's settings."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QCheckBox, QFileDialog, QPlainTextEdit

from napari_cmdnet.inference.job import Settings
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.plugin.controls import Fold, button
from napari_cmdnet.plugin.job_bar import JobBar
from napari_cmdnet.plugin.tasks import Task
from napari_cmdnet.plugin.workspace import Workspace


class FolderPanel(Fold):
    def __init__(
        self, workspace: Workspace, settings: Callable[[], tuple[Labelling, Settings]]
    ) -> None:
        super().__init__("Whole folder")
        self._workspace, self._settings = workspace, settings
        self.same_pixel_size = QCheckBox("All have the pixel size above")
        self.same_pixel_size.setToolTip("Otherwise each file must state its own")
        self.start_button = button("Choose folders and start…", self._choose)
        self.bar = JobBar()
        self.bar.busy_changed.connect(self.start_button.setDisabled)
        self.log = QPlainTextEdit()
        self.log.setReadOnly(True)
        self.log.setMaximumHeight(120)
        self.log.hide()
        for widget in (self.same_pixel_size, self.start_button, self.bar, self.log):
            self.form.addRow(widget)

    def _choose(self) -> None:
        if (images := QFileDialog.getExistingDirectory(self, "Folder of images or slides")) and (
            out := QFileDialog.getExistingDirectory(self, "Folder for the results", images)
        ):
            self.start(Path(images), Path(out))

    def start(self, images: Path, out: Path) -> None:
        chosen, model = self._workspace.input, self._workspace.model
        size = chosen.pixel_size()[0] if chosen and self.same_pixel_size.isChecked() else None
        if self.same_pixel_size.isChecked() and size is None:
            self.bar.message.say("Open one of the images and enter its pixel size first.", True)
            return
        labelling, settings = self._settings()

        def work(task: Task) -> Any:
            from napari_cmdnet import batch
            from napari_cmdnet.storage.folders import list_images

            request = batch.Request(out, model.reference, labelling, settings, size)
            statuses: Counter[str] = Counter()
            listing = list_images([images])
            for left_out in listing.left_out:
                task.post(self.log.appendPlainText, str(left_out))
            items = batch.plan(listing.slides, request)
            for outcome in batch.run_batch(items, request, task.monitor):
                statuses[outcome.status] += 1
                task.post(self.log.appendPlainText, str(outcome))
            return batch.summary(statuses, len(listing.left_out)), statuses["failed"] > 0

        self.log.clear()
        self.log.show()
        self.bar.start(f"Segmenting {images.name}…", work, lambda end: self.bar.message.say(*end))
