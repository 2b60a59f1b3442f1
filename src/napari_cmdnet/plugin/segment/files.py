"""Open images and results in the background, in place of those that are open."""

from pathlib import Path

from qtpy.QtWidgets import QFileDialog, QMenu, QPushButton, QWidget

from napari_cmdnet.images.readers.listing import dicom_slides
from napari_cmdnet.images.readers.opening import SUFFIXES
from napari_cmdnet.plugin.common.open_study import OpenStudy
from napari_cmdnet.plugin.io.readers import SizeWithNote, read_layers
from napari_cmdnet.plugin.model.closing import close_images
from napari_cmdnet.plugin.model.image_layers import (
    AS_ENTERED,
    FROM_MAGNIFICATION,
    FROM_NEIGHBOUR,
    PATH,
)
from napari_cmdnet.plugin.model.placement import add_layers
from napari_cmdnet.plugin.model.result_layers import LayerData
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import add_action
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.panel import show_info
from napari_cmdnet.plugin.qt.tasks import Task

_PASSED_ON = {
    AS_ENTERED: FROM_NEIGHBOUR,
    FROM_NEIGHBOUR: FROM_NEIGHBOUR,
    FROM_MAGNIFICATION: FROM_MAGNIFICATION,
}
"""The origins of a pixel size that the next image of a folder takes over, and its note there."""


class OpenButton(QPushButton):
    """A button whose menu opens files or a folder with this plugin's reader."""

    def __init__(self, workspace: Workspace, bar: JobBar) -> None:
        super().__init__("Open")
        self._workspace = workspace
        self._bar = bar
        menu = QMenu(self)
        add_action(menu, "Slide or image…", self._ask_for_files)
        add_action(menu, "OME-Zarr image, DICOM folder or result…", self._ask_for_folder)
        self.setMenu(menu)
        bar.busy_changed.connect(self.setDisabled)

    def open(self, paths: list[Path]) -> None:
        """Open images in place of the last, or lay results over it. A study shows its own."""
        opened = OpenStudy.of(self._workspace)
        if opened.study and len(paths) == 1 and (image := opened.study.find(paths[0])):
            opened.show(image)
            return
        sizes = self._sizes_by_folder()

        def read(path: Path) -> list[LayerData]:
            size = sizes.get(path.absolute().parent)
            return read_layers(path, lambda image: None if image.pixel_size else size)

        def work(task: Task) -> list[LayerData]:
            return [layer for path in _each_slide_once(paths) for layer in read(path)]

        self._bar.start("Opening…", work, self._add_opened)

    def _sizes_by_folder(self) -> dict[Path, SizeWithNote]:
        """Return the pixel size that the user gave the current image, by that image's folder."""
        chosen = self._workspace.input
        size, origin = chosen.pixel_size() if chosen else (None, "")
        if chosen and chosen.path and size and origin in _PASSED_ON:
            return {chosen.path.parent: (size, _PASSED_ON[origin])}
        return {}

    def _close_last(self) -> None:
        """Close the open images, and the study, which the new image does not belong to."""
        opened = OpenStudy.of(self._workspace)
        if opened.study:
            show_info(f"The study {opened.study.name} is closed, as this image is not in it.")
            opened.close()
        with self._workspace.viewer.layers.batched_update():
            close_images(self._workspace)

    def _add_opened(self, layers: list[LayerData]) -> None:
        workspace = self._workspace
        if any(PATH in arguments["metadata"] for _, arguments, kind in layers if kind == "image"):
            self._close_last()
        known = workspace.inputs
        add_layers(workspace.viewer, layers)
        # Of the last slide, start with the first scene and the first channel, which is often DAPI.
        last = workspace.input
        if last and last not in known and len(last.layers) == 1:
            new = [entry for entry in workspace.inputs if entry not in known]
            first = next(
                entry for entry in new if entry.path == last.path and len(entry.layers) == 1
            )
            workspace.choose_input(first)
        kinds = [kind for _, _, kind in layers]
        if workspace.input and kinds and kinds[-1] != "labels":
            workspace.viewer.fit_to_view(layers=[workspace.input.layer])

    def _ask_for_files(self) -> None:
        if paths := ask_for_images(self):
            self.open(paths)

    def _ask_for_folder(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Open an OME-Zarr or DICOM folder"):
            self.open([Path(folder)])


def ask_for_images(parent: QWidget) -> list[Path]:
    """Let the user pick images or slides."""
    patterns = " ".join(f"*{suffix} *{suffix.upper()}" for suffix in SUFFIXES)
    filters = f"Images ({patterns});;All files (*)"
    return [Path(path) for path in QFileDialog.getOpenFileNames(parent, "Open", "", filters)[0]]


def _each_slide_once(paths: list[Path]) -> list[Path]:
    """Keep one path for each DICOM slide. Users select all its files, and each opens it whole."""
    slides = dicom_slides(paths)
    return list(dict.fromkeys(slides.get(path, path) for path in paths))
