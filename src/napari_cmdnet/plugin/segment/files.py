"""Open images and results, and segment a whole folder, in the background."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QAction, QCheckBox, QFileDialog, QMenu, QPlainTextEdit, QPushButton

from napari_cmdnet.images.readers.listing import dicom_slides
from napari_cmdnet.images.readers.opening import SUFFIXES
from napari_cmdnet.inference.job import Settings
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.plugin.io.readers import read_layers
from napari_cmdnet.plugin.model.layer_list import add_layers
from napari_cmdnet.plugin.model.result_layers import LayerData
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Fold, button
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task


class OpenButton(QPushButton):
    def __init__(self, workspace: Workspace, bar: JobBar) -> None:
        super().__init__("Open")
        self._workspace, self._bar = workspace, bar
        menu = QMenu(self)
        menu.addAction(action := QAction("Slide or image…", menu))
        action.triggered.connect(self._ask_for_files)
        menu.addAction(action := QAction("OME-Zarr image, DICOM folder or result…", menu))
        action.triggered.connect(self._ask_for_folder)
        self.setMenu(menu)
        bar.busy_changed.connect(self.setDisabled)

    def open(self, paths: list[Path]) -> None:
        self._bar.start(
            "Opening…",
            lambda task: [layer for path in _each_slide_once(paths) for layer in read_layers(path)],
            self._add_opened,
        )

    def _add_opened(self, layers: list[LayerData]) -> None:
        workspace, known = self._workspace, self._workspace.inputs
        add_layers(workspace.viewer, layers)
        # Of the last slide, start with the first scene and the first channel, which is often DAPI.
        if (last := workspace.input) and last not in known and len(last.layers) == 1:
            new = (entry for entry in workspace.inputs if entry not in known)
            workspace.choose_input(
                next(e for e in new if e.path == last.path and len(e.layers) == 1)
            )
        if (chosen := workspace.input) and any(layer[2] != "labels" for layer in layers[-1:]):
            workspace.viewer.fit_to_view(layers=[chosen.layer])

    def _ask_for_files(self) -> None:
        patterns = " ".join(f"*{suffix} *{suffix.upper()}" for suffix in SUFFIXES)
        kinds = f"Images ({patterns});;All files (*)"
        if paths := QFileDialog.getOpenFileNames(self, "Open", "", kinds)[0]:
            self.open([Path(path) for path in paths])

    def _ask_for_folder(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Open an OME-Zarr or DICOM folder"):
            self.open([Path(folder)])


def _each_slide_once(paths: list[Path]) -> list[Path]:
    """Users select all the files of a DICOM slide, of which each would open the whole slide."""
    slides = dicom_slides(paths)
    return list(dict.fromkeys(slides.get(path, path) for path in paths))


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
            from napari_cmdnet.formats.datasets import list_images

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
