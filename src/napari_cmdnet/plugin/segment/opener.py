"""Open images, slides and results in the background."""

from pathlib import Path

from qtpy.QtWidgets import QAction, QFileDialog, QMenu, QPushButton

from napari_cmdnet.images.formats import SUFFIXES
from napari_cmdnet.images.listing import dicom_slides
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
