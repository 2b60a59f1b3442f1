"""Other programs' labels as a Labels layer on the current image, ready to be corrected."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import napari
import numpy as np
from napari.layers import Layer
from qtpy.QtCore import QTimer

from napari_cmdnet.core.errors import InputError, PixelSizeNeeded
from napari_cmdnet.core.geometry import Grid, Shape
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import TIFFS, open_image, stem_of
from napari_cmdnet.inference.job import Job
from napari_cmdnet.plugin.model.image_layers import Input
from napari_cmdnet.plugin.model.landing import MADE_FOR, MadeFor, fits, lend_pixel_size
from napari_cmdnet.plugin.model.origins import CLASSES
from napari_cmdnet.plugin.model.overlying import keep_on
from napari_cmdnet.plugin.model.result_layers import (
    LABEL_OPACITY,
    LABELS,
    RESULT_PATH,
    LayerData,
    calibration,
    dress,
)
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.panel import show_info

if TYPE_CHECKING:
    from napari_cmdnet.formats.imports import Imported

IMPORTED_FROM = "cmdnet_imported_from"


@dataclass(frozen=True)
class Arrival:
    """Labels that have been read, and where they go."""

    path: Path
    imported: "Imported"
    frame: Frame | None
    stored: Any = None
    """A large slide's labels, in the project."""
    image: Input | None = None

    @property
    def made_for(self) -> MadeFor:
        imported, grid = self.imported, self.imported.grid
        return MadeFor(grid.image_shape, imported.pixel_size, imported.image_identity, grid.step)

    def layer_data(self) -> LayerData:
        levels = list(self.stored.labels) if self.stored else [self.imported.labels]
        metadata: dict[str, Any] = {IMPORTED_FROM: str(self.path), CLASSES: self.imported.classes}
        if self.stored:
            metadata[RESULT_PATH] = str(self.stored.path)
        arguments = {"name": stem_of(self.path), "opacity": LABEL_OPACITY, "metadata": metadata}
        if self.frame:
            levels = [self.frame.shaped(level) for level in levels]
            arguments |= self.frame.transform(self.imported.grid.step)
        else:
            arguments |= calibration(self.imported.pixel_size, self.imported.grid.step, 2)
            metadata[MADE_FOR] = self.made_for
        if self.stored and len(levels) == 1:
            levels = [levels[0][...]]  # napari would offer its brush on it, so it must take paint
        return levels if len(levels) > 1 else levels[0], arguments, "labels"

    def add_to(self, workspace: Workspace) -> Layer:
        layer = Layer.create(*self.layer_data())
        dress(layer, LABELS)
        workspace.viewer.add_layer(layer)
        self.settle(workspace, layer)
        return layer

    def settle(self, workspace: Workspace, layer: Layer) -> None:
        """Once the layer is in the viewer. Opening its corrections sets the classes."""
        from napari_cmdnet.plugin.model.sessions import Sessions

        if self.frame:
            keep_on(self.frame, layer)
        if self.image and lend_pixel_size(self.image, self.made_for):
            workspace.inputs_changed.emit()
        if self.imported.classes:
            Sessions.of(workspace).open(layer)


def importer(workspace: Workspace | None, path: Path) -> Callable[[Monitor], Arrival]:
    """Takes what it needs from the viewer now, and returns the slow part, for a worker."""
    chosen = workspace.input if workspace else None
    nuclei = workspace is not None and workspace.model.card.objects == "nuclei"
    if workspace and chosen:
        image, frame = chosen.image(), chosen.frame(workspace.viewer)
        model, project = workspace.model, workspace.project

    def read(monitor: Monitor) -> Arrival:
        from napari_cmdnet.core.progress import progress_of
        from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
        from napari_cmdnet.formats.imports import Target, import_labels, labels_at
        from napari_cmdnet.project.imported_slides import store_imported

        if chosen is None:
            imported = import_labels(path, None, monitor, nuclei=nuclei)
            if imported.labels.size > SMALL_SLIDE_PIXELS:
                raise InputError(f"The labels in {path.name} are for a slide. Open it first.")
            return Arrival(path, imported, None)
        target = Target.of(image, frame.index or ())
        if chosen.path:  # the layer may have been renamed
            target = replace(target, name=chosen.path.name)
        if image.shape[0] * image.shape[1] <= SMALL_SLIDE_PIXELS:
            imported = import_labels(path, target, monitor, nuclei=nuclei)
            return Arrival(path, imported, frame, image=chosen)
        source = image.plane(target.index)
        if model.card.pixel_size:
            with suppress(PixelSizeNeeded):
                model_grid = Job(source, model, model.card.labelling).grid
                target = replace(target, grid=min(target.grid, model_grid))
        imported = import_labels(path, target, monitor.part(0, 0.5), nuclei=nuclei)
        progress = progress_of(monitor.part(0.5, 0.5))
        stored = store_imported(
            imported.labels, labels_at(path), imported.are_nuclei, source, project, progress
        )
        return Arrival(path, imported, frame, stored, chosen)

    return read


def get_reader(path: str | list[str]) -> Callable[[Any], list[LayerData]] | None:
    from napari_cmdnet.formats.outline_files import holds_outlines

    return read_labels if isinstance(path, str) and holds_outlines(Path(path)) else None


def placement_for(
    image_shape: Shape, pixel_size: PixelSize | None, step: tuple[float, float], ndim: int
) -> dict[str, Any]:
    """Layer arguments: on the current image if it has this shape, or else by the pixel size."""
    if frame := _current_frame(image_shape, ndim):
        return frame.transform(step)
    return calibration(pixel_size, step, ndim)


def _current_workspace() -> Workspace | None:
    """None on a worker, which must not touch the viewer."""
    is_safe = threading.current_thread() is threading.main_thread()
    viewer = napari.current_viewer() if is_safe else None
    return Workspace.of(viewer) if viewer else None


def _current_frame(image_shape: Shape, ndim: int) -> Frame | None:
    workspace = _current_workspace()
    image = workspace.input if workspace else None
    if not (workspace and image) or not fits(workspace.viewer, image, image_shape, ndim):
        return None
    return image.frame(workspace.viewer, all_planes=ndim > 2)


def is_exported_labels(path: Path) -> bool:
    """Whether this is one of our label images, or the labels in any program's OME-Zarr."""
    from napari_cmdnet.formats.ome_zarr import is_label_group

    return bool(_export_record(path)) or is_label_group(path)


def _export_record(path: Path) -> dict[str, Any]:
    from napari_cmdnet.formats.ome_zarr import zarr_record
    from napari_cmdnet.formats.tiff import tiff_record
    from napari_cmdnet.labels.label_set import export_record

    record = tiff_record(path) if path.suffix.lower() in TIFFS else zarr_record(path)
    return export_record(record, path)


def _exported_layer(path: Path, export: dict[str, Any]) -> LayerData:
    """A label image that we wrote. It needs no viewer, so any thread may ask."""
    from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
    from napari_cmdnet.formats.masks import read_values

    levels = list(open_image(path).levels)
    if len(levels) == 1 or levels[0].size <= SMALL_SLIDE_PIXELS:
        values = levels[0] if path.is_dir() else read_values(path)
        levels = [np.array(values, np.uint32)]  # the file's type may have no room for new labels
    grid = Grid(export["image_shape"], levels[0].shape[-2:])
    made_for = MadeFor(grid.image_shape, export["pixel_size"], export["image_identity"], grid.step)
    arguments = {
        "name": stem_of(path),
        "opacity": LABEL_OPACITY,
        "metadata": {MADE_FOR: made_for},
        **placement_for(grid.image_shape, made_for.pixel_size, grid.step, levels[0].ndim),
    }
    return levels if len(levels) > 1 else levels[0], arguments, "labels"


def read_labels(path: str | Path) -> list[LayerData]:
    """For napari's File menu, and files that are dropped on the window."""
    if export := _export_record(Path(path)):
        return [_exported_layer(Path(path), export)]
    workspace = _current_workspace()
    arrival = importer(workspace, Path(path).absolute())(Monitor())
    if arrival.imported.notes:
        show_info(str(arrival.imported))

    def once_added() -> None:
        assert workspace is not None
        for layer in list(workspace.viewer.layers)[-1:]:
            if layer.metadata.get(IMPORTED_FROM) == str(arrival.path):
                arrival.settle(workspace, layer)

    if workspace:
        timer = QTimer(workspace)
        timer.timeout.connect(once_added)
        timer.timeout.connect(timer.deleteLater)
        timer.setSingleShot(True)
        timer.start(0)
    return [arrival.layer_data()]
