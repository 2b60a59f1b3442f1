"""Open other programs' labels, and our own exports, as a Labels layer that can be corrected."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import napari
from napari.layers import Layer
from qtpy.QtCore import QTimer

from napari_cmdnet.core.arrays import Sliceable
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.formats.registry import holds_outlines
from napari_cmdnet.images.pixel_size import PixelSize
from napari_cmdnet.images.readers.opening import stem_of
from napari_cmdnet.labels.zarr_store import ZarrResult
from napari_cmdnet.plugin.model.image_layers import ImageInput
from napari_cmdnet.plugin.model.label_layers import CLASSES, IMPORTED_FROM
from napari_cmdnet.plugin.model.placement import (
    MADE_FOR,
    MadeFor,
    fits,
    follow_image,
    lend_pixel_size,
)
from napari_cmdnet.plugin.model.result_layers import (
    LABEL_OPACITY,
    RESULT_PATH,
    LayerData,
    apply_style,
    standalone_placement,
)
from napari_cmdnet.plugin.model.saved_corrections import slide_grid
from napari_cmdnet.plugin.model.transform import Frame
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.qt.panel import show_info

if TYPE_CHECKING:
    from napari_cmdnet.formats.imports import ImportedLabels


def get_reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """Return napari's reader for a file of outlines, or None for any other."""
    return read_labels if isinstance(path, str) and holds_outlines(Path(path)) else None


def is_exported_labels(path: Path) -> bool:
    """Tell whether this is one of our label images, or the labels in any program's OME-Zarr."""
    from napari_cmdnet.formats.label_images import read_export_record
    from napari_cmdnet.formats.ome_zarr import is_label_group

    return bool(read_export_record(path)) or is_label_group(path)


def read_labels(path: str | Path) -> list[LayerData]:
    """Read a file of labels for napari's File menu, or one that is dropped on the window."""
    from napari_cmdnet.formats.label_images import read_export_record

    path = Path(path)
    if read_export_record(path):
        return [_exported_layer(path)]
    workspace = _current_workspace()
    read = prepare_import(workspace, path.absolute())
    pending = read(Monitor())
    if pending.imported.notes:
        show_info(str(pending.imported))
    if workspace:
        _attach_once_added(pending, workspace)
    return [pending.layer_data()]


@dataclass(frozen=True)
class PendingLayer:
    """Labels that have been read from `path`, and are about to become a layer."""

    path: Path
    imported: "ImportedLabels"
    image: ImageInput | None = None
    """The image that they are for, if one was open."""
    frame: Frame | None = None
    """The plane of that image on which they lie."""
    stored: ZarrResult | None = None
    """A large slide's labels, in the project."""

    @property
    def made_for(self) -> MadeFor:
        """What the file says about its image."""
        imported = self.imported
        return MadeFor(
            shape=imported.grid.image_shape,
            pixel_size=imported.pixel_size,
            identity=imported.image_identity,
            step=imported.grid.step,
        )

    def layer_data(self) -> LayerData:
        """Return the data, arguments and type from which napari makes the layer."""
        step = self.imported.grid.step
        levels: list[Sliceable] = [self.imported.labels]
        metadata: dict[str, object] = {
            IMPORTED_FROM: str(self.path),
            CLASSES: self.imported.classes,
        }
        if self.stored:
            levels = list(self.stored.labels)
            metadata[RESULT_PATH] = str(self.stored.path)
        arguments = {"name": stem_of(self.path), "opacity": LABEL_OPACITY, "metadata": metadata}
        if self.frame:
            levels = [self.frame.shaped(level) for level in levels]
            arguments.update(self.frame.transform(step))
        else:
            arguments.update(standalone_placement(self.imported.pixel_size, step, ndim=2))
            metadata[MADE_FOR] = self.made_for
        if self.stored and len(levels) == 1:
            levels = [levels[0][...]]  # napari would offer its brush on it, so it must take paint
        data = levels if len(levels) > 1 else levels[0]
        return data, arguments, "labels"

    def add_to(self, workspace: Workspace) -> Layer:
        """Make the layer, add it to the viewer and attach it to its image."""
        layer = Layer.create(*self.layer_data())
        apply_style(layer)
        workspace.viewer.add_layer(layer)
        self.attach(workspace, layer)
        return layer

    def attach(self, workspace: Workspace, layer: Layer) -> None:
        """Tie the layer, once it is in the viewer, to its image, and give its objects classes."""
        from napari_cmdnet.plugin.model.sessions import Sessions

        if self.frame:
            follow_image(self.frame, layer)
        if self.image and lend_pixel_size(self.image, self.made_for):
            workspace.inputs_changed.emit()
        if self.imported.classes:
            Sessions.of(workspace).open(layer)  # opening its corrections sets the classes


def prepare_import(workspace: Workspace | None, path: Path) -> Callable[[Monitor], PendingLayer]:
    """Take what an import needs from the viewer now, and return the slow part, for a worker.

    The labels are laid on the current image. A large slide's are put on the model's grid, if that
    is coarser, and stored in the project.
    """
    nuclei = workspace is not None and workspace.model.card.objects == "nuclei"
    chosen = workspace.input if workspace else None
    if workspace is None or chosen is None:
        return lambda monitor: _import_without_image(path, nuclei, monitor)
    image = chosen.image()
    frame = chosen.frame(workspace.viewer)
    model = workspace.model
    project = workspace.project

    def read(monitor: Monitor) -> PendingLayer:
        from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
        from napari_cmdnet.formats.imports import ImportTarget, import_labels, resolve_label_path
        from napari_cmdnet.project.imported_slides import store_imported

        target = ImportTarget.from_image(image, frame.index or ())
        if chosen.path:  # the layer may have been renamed
            target = replace(target, name=chosen.path.name)
        if Box.from_shape(image.shape).area <= SMALL_SLIDE_PIXELS:
            imported = import_labels(path, target, monitor, nuclei=nuclei)
            return PendingLayer(path, imported, image=chosen, frame=frame)
        source = image.plane(target.index)
        target = replace(target, grid=slide_grid(source, model))
        imported = import_labels(path, target, monitor.part(0, 0.5), nuclei=nuclei)
        file = resolve_label_path(path)
        progress = monitor.part(0.5, 0.5).update
        stored = store_imported(imported, file, source, project, progress)
        return PendingLayer(path, imported, image=chosen, frame=frame, stored=stored)

    return read


def _import_without_image(path: Path, nuclei: bool, monitor: Monitor) -> PendingLayer:
    from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
    from napari_cmdnet.formats.imports import import_labels

    imported = import_labels(path, None, monitor, nuclei=nuclei)
    if Box.from_shape(imported.grid.shape).area > SMALL_SLIDE_PIXELS:
        raise InputError(f"The labels in {path.name} are for a slide. Open it first.")
    return PendingLayer(path, imported)


def _attach_once_added(pending: PendingLayer, workspace: Workspace) -> None:
    """Attach the layer in the next turn of the event loop, by when napari will have added it."""

    def attach() -> None:
        layers = workspace.viewer.layers
        if len(layers) and layers[-1].metadata.get(IMPORTED_FROM) == str(pending.path):
            pending.attach(workspace, layers[-1])

    timer = QTimer(workspace)
    timer.timeout.connect(attach)
    timer.timeout.connect(timer.deleteLater)
    timer.setSingleShot(True)
    timer.start(0)


def _exported_layer(path: Path) -> LayerData:
    """Open a label image that we wrote. This needs no viewer, so any thread may do it."""
    from napari_cmdnet.formats.exports import SMALL_SLIDE_PIXELS
    from napari_cmdnet.formats.label_images import LabelImage

    file = LabelImage(path, SMALL_SLIDE_PIXELS)
    levels = file.levels()
    shape = levels[0].shape
    grid = Grid(file.record["image_shape"], (shape[-2], shape[-1]))
    made_for = MadeFor(
        shape=grid.image_shape,
        pixel_size=file.record["pixel_size"],
        identity=file.record["image_identity"],
        step=grid.step,
    )
    arguments = {
        "name": stem_of(path),
        "opacity": LABEL_OPACITY,
        "metadata": {MADE_FOR: made_for},
        **transform_arguments(grid.image_shape, made_for.pixel_size, grid.step, len(shape)),
    }
    data = levels if len(levels) > 1 else levels[0]
    return data, arguments, "labels"


def transform_arguments(
    image_shape: Shape, pixel_size: PixelSize | None, step: tuple[float, float], ndim: int
) -> dict[str, object]:
    """Return the arguments that place a layer: on the current image if it fits, or by pixel size.

    Args:
        image_shape: Of the image that the layer was made for.
        pixel_size: Of that image, in µm.
        step: Image pixels per pixel of the layer.
        ndim: Of the layer.
    """
    workspace = _current_workspace()
    image = workspace.input if workspace else None
    if workspace and image and fits(workspace.viewer, image, image_shape, ndim):
        frame = image.frame(workspace.viewer, all_planes=ndim > 2)
        return dict(frame.transform(step))
    return dict(standalone_placement(pixel_size, step, ndim))


def _current_workspace() -> Workspace | None:
    """Return the current viewer's workspace, or None on a worker, which must not touch it."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    viewer = napari.current_viewer() if is_main_thread else None
    return Workspace.of(viewer) if viewer else None
