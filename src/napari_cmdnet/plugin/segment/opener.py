"""Open images, slides and results in the background."""

from pathlib import Path

from qtpy.QtWidgets import QAction, QFileDialog, QMenu, QPushButton

from napari_cmdnet.images.formats import SUFFIXES
from napari_cmdnet.plugin.job_bar import JobBar
from napari_cmdnet.plugin.layer_list import add_layers
from napari_cmdnet.plugin.readers import LayerData, read_layers
from napari_cmdnet.plugin.workspace import Workspace


class OpenButton(QPushButton):
    def __init__(self, workspace: Workspace, bar: JobBar) -> None:
        super().__init__("Open")
        self._workspace, self._bar = workspace, bar
        menu = QMenu(self)
        menu.addAction(action := QAction("Slide or image…", menu))
        action.triggered.connect(self._ask_for_files)
        menu.addAction(action := QAction("OME-Zarr image or result…", menu))
        action.triggered.connect(self._ask_for_folder)
        self.setMenu(menu)
        bar.busy_changed.connect(self.setDisabled)

    def open(self, paths: list[Path]) -> None:
        self._bar.start(
            "Opening…",
            lambda task: [layer for path in paths for layer in read_layers(path)],
            self._add_opened,
        )

    def _add_opened(self, layers: list[LayerData]) -> None:
        add_layers(self._workspace.viewer, layers)
        if (chosen := self._workspace.input) and any(layer[2] != "labels" for layer in layers[-1:]):
            self._workspace.viewer.fit_to_view(layers=[chosen.layer])

    def _ask_for_files(self) -> None:
        patterns = " ".join(f"*{suffix} *{suffix.upper()}" for suffix in SUFFIXES)
        if paths := QFileDialog.getOpenFileNames(self, "Open", "", f"Images ({patterns})")[0]:
            self.open([Path(path) for path in paths])

    def _ask_for_folder(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Open an OME-Zarr folder"):
            self.open([Path(folder)])
