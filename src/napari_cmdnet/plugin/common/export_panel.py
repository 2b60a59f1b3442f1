"""Export the chosen labels, import labels, and export the model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from napari.layers import Labels
from qtpy.QtWidgets import QCheckBox, QFileDialog, QMessageBox, QWidget

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.datasets import OUTPUT_ENDING
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.plugin.io.importing import Arrival, importer
from napari_cmdnet.plugin.io.writers import labels_reader
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.controls import Choice, button, form, row
from napari_cmdnet.plugin.qt.job_bar import JobBar
from napari_cmdnet.plugin.qt.tasks import Task

Measurer = Callable[[Monitor], Mapping[int, Mapping[str, float]]]


class Kind(NamedTuple):
    ending: str
    suffixes: tuple[str, ...]


KINDS = {
    "QuPath GeoJSON": Kind(".geojson", (".geojson", ".json")),
    "ImageJ ROIs": Kind("_rois.zip", (".zip",)),
    "Label TIFF": Kind(f"{OUTPUT_ENDING}.tif", (".tif", ".tiff")),
    "OME-Zarr": Kind(f"{OUTPUT_ENDING}.ome.zarr", (".zarr",)),
}
_IMPORTED = (
    "Labels (*.geojson *.json *.gz *.xml *.roi *.zip *.tif *.tiff *.png *.bmp *.gif *.npy);;"
    "Labels in a Zarr folder (zarr.json .zattrs);;All files (*)"
)


class ExportPanel(QWidget):
    def __init__(
        self,
        workspace: Workspace,
        chosen: Callable[[], Labels | None] | None = None,
        measurements: Callable[[Labels], Measurer | None] | None = None,
    ) -> None:
        """`chosen` gives the layer to export; by default it is the selected or newest one.

        `measurements` is called on the window's thread, and what it returns on a worker.
        """
        super().__init__()
        self.workspace = workspace
        self._chosen, self._measurements = chosen, measurements
        self._folder: Path | None = None
        self.format = Choice(*KINDS)
        self.full_resolution = QCheckBox("At the slide's full resolution")
        self.full_resolution.setToolTip("Otherwise a large slide's labels have the model's pixels")
        self.with_names = QCheckBox("Include the names of images")
        self.with_names.setToolTip(
            "Exported labels and models do not name your images unless you tick this, "
            "because the names may identify patients."
        )
        self.export_button = button("Export…", self._ask_where, "The labels, with your corrections")
        self.import_button = button(
            "Import labels…",
            self._ask_for_labels,
            "Outlines from QuPath, ImageJ, ImageScope, ASAP, LabelMe or COCO, or a label image",
        )
        self.model_button = button(
            "Export model…", self._ask_where_for_model, "The current model, for bioimage.io"
        )
        self.bar = JobBar()
        layout = form(self)
        layout.addRow(row(self.format, self.export_button))
        layout.addRow(self.full_resolution)
        layout.addRow(self.with_names)
        layout.addRow(row(self.import_button, self.model_button))
        layout.addRow(self.bar)
        for signal in (self.bar.busy_changed, self.format.currentIndexChanged):
            signal.connect(self._refresh)
        workspace.inputs_changed.connect(self._refresh)
        self._refresh()

    def export(self, path: Path) -> None:
        try:
            layer = self._layer()
            read = labels_reader(self.workspace, layer)
            is_geojson = path.suffix.lower() in KINDS["QuPath GeoJSON"].suffixes
            measure = self._measurements(layer) if self._measurements and is_geojson else None
        except CmdnetError as error:
            self._refuse(error)
            return
        full = self.full_resolution.isChecked() and not self.full_resolution.isHidden()
        names = self.with_names.isChecked()

        def work(task: Task) -> None:
            from napari_cmdnet.formats.exports import export_labels

            labels, monitor = read(), task.monitor
            if measure:
                labels = replace(labels, measurements=measure(monitor.part(0, 0.4)))
                monitor = monitor.part(0.4, 0.6)
            export_labels(labels, path, full_resolution=full, with_names=names, monitor=monitor)

        self.bar.start(f"Exporting {layer.name}…", work, lambda _: self._saved(path))

    def import_labels(self, path: Path) -> None:
        try:
            read = importer(self.workspace, path.absolute())
        except CmdnetError as error:
            self._refuse(error)
        else:
            self.bar.start(f"Reading {path.name}…", lambda task: read(task.monitor), self._arrived)

    def export_model(self, path: Path) -> None:
        model, names = self.workspace.model, self.with_names.isChecked()

        def work(task: Task) -> None:
            from napari_cmdnet.models.bioimageio import export_model

            export_model(model, path, task.monitor, with_names=names)

        self.bar.start(f"Packaging {model.card.name}…", work, lambda _: self._saved(path))

    def _layer(self) -> Labels:
        viewer, output = self.workspace.viewer, self.workspace.output
        options: list[Any] = (
            [self._chosen()]
            if self._chosen
            else [viewer.layers.selection.active, output and output.labels, *viewer.layers[::-1]]
        )
        for layer in options:
            if isinstance(layer, Labels):
                return layer
        raise InputError("There are no labels to export. Segment an image first.")

    def _arrived(self, arrival: Arrival) -> None:
        if arrival.frame and arrival.frame.layer not in self.workspace.viewer.layers:
            self.bar.message.say("The image was closed, so nothing was imported.")
            return
        arrival.add_to(self.workspace)
        self.bar.message.say(f"{arrival.imported} To fine-tune on them, approve them in Correct.")

    def _saved(self, path: Path) -> None:
        self.bar.message.say(f"Saved {path}")

    def _refuse(self, error: Exception) -> None:
        self.bar.message.say(str(error), is_error=True)

    def _start_folder(self) -> Path:
        path = self.workspace.input.path if self.workspace.input else None
        return self._folder or (path.parent if path else Path.home())

    def _ask_where(self) -> None:
        try:
            layer = self._layer()
        except CmdnetError as error:
            self._refuse(error)
            return
        output, title = self.workspace.output_of(layer), self.format.currentText()
        image = output.input if output else self.workspace.input
        name = stem_of(image.path) if image and image.path else image.name if image else layer.name
        if path := self._ask_for_name(title, name, KINDS[title]):
            self.export(path)

    def _ask_where_for_model(self) -> None:
        kind = Kind(".bioimageio.zip", (".zip",))
        if path := self._ask_for_name("bioimage.io model", self.workspace.model.card.name, kind):
            self.export_model(path)

    def _ask_for_name(self, title: str, name: str, kind: Kind) -> Path | None:
        path = ask_where_to_save(self, title, self._start_folder(), name, kind)
        self._folder = path.parent if path else self._folder
        return path

    def _ask_for_labels(self) -> None:
        folder = str(self._start_folder())
        if path := QFileDialog.getOpenFileName(self, "Import labels", folder, _IMPORTED)[0]:
            self.import_labels(Path(path))

    def _refresh(self) -> None:
        for control in (self.export_button, self.import_button, self.model_button):
            control.setEnabled(not self.bar.is_busy)
        chosen = self.workspace.input
        is_pixels = self.format.currentText() in ("Label TIFF", "OME-Zarr")
        self.full_resolution.setVisible(bool(is_pixels and chosen and chosen.layer.multiscale))


def ask_where_to_save(
    parent: QWidget, title: str, folder: Path, name: str, kind: Kind
) -> Path | None:
    """Any `name` is made safe for a file. A missing suffix is added."""
    safe = re.sub(r"[^\w .()+-]", "_", name).strip(" .")[:100] or "labels"
    patterns = f"{title} ({' '.join(f'*{suffix}' for suffix in kind.suffixes)})"
    typed = QFileDialog.getSaveFileName(parent, title, str(folder / (safe + kind.ending)), patterns)
    if not typed[0]:
        return None
    path = Path(typed[0])
    if path.suffix.lower() in kind.suffixes:
        return path
    path = path.with_name(path.name + kind.suffixes[0])
    if path.exists():  # the dialog asked only about the name as it was typed
        answer = QMessageBox.question(
            parent, title, f"A {kind.suffixes[0]} of that name exists. Replace it?"
        )
        return path if answer == QMessageBox.StandardButton.Yes else None
    return path
