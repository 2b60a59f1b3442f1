"""Each open image's regions to include or ignore: found beside it, drawn on it, and saved.

Their layer is only where they are edited, so removing it loses nothing. The user's own Shapes
layers can serve as regions for one run, and are not saved.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes
from napari.utils.events import Event
from numpy.typing import NDArray
from qtpy.QtCore import QObject, Qt, QTimer, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.formats import region_files
from napari_cmdnet.formats.region_files import Regions
from napari_cmdnet.images.image import Image
from napari_cmdnet.inference.job import Job, Polygon
from napari_cmdnet.labels.provenance import NamedRegion, Notes
from napari_cmdnet.plugin.model.image_layers import (
    AS_ENTERED,
    FROM_FILE,
    FROM_LABELS,
    FROM_MAGNIFICATION,
    FROM_MANIFEST,
    FROM_NEIGHBOUR,
    FROM_RESULT,
    FROM_STUDY,
    OUTPUT,
    ImageInput,
)
from napari_cmdnet.plugin.model.transform import (
    Frame,
    Placement,
    data_to_world,
    transform_events,
    world_to_data,
)
from napari_cmdnet.plugin.model.unsaved import UnsavedWarning
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project.autosave import Saver, wait_for_saves

ROLE = "named regions"

_ELLIPSE_VERTICES = 64
_COLOURS = {False: "#00c853", True: "red"}
"""By whether a region is ignored."""
_PIXEL_SIZE_SOURCES = {
    AS_ENTERED: "given",
    FROM_NEIGHBOUR: "given",
    FROM_FILE: "file",
    "an estimate": "estimate",
    FROM_LABELS: "result",
    FROM_RESULT: "result",
    FROM_MAGNIFICATION: "magnification",
    FROM_MANIFEST: "manifest",
    FROM_STUDY: "default",
}


class NamedRegions(QObject):
    """The named regions of every open image, each image's with a Shapes layer to edit them in."""

    changed = Signal()

    @classmethod
    def of(cls, workspace: Workspace) -> "NamedRegions":
        """Return the workspace's one instance, which is made on first use."""
        return workspace.findChild(cls) or cls(workspace)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._regions: dict[ImageInput, Regions] = {}
        self._layers: dict[ImageInput, Shapes] = {}
        self._saver = _RegionSaver(workspace)
        self._is_filling = False
        self._is_edited = False
        workspace.inputs_changed.connect(self._inputs_changed)
        self._inputs_changed()

    def on(self, chosen: ImageInput | None) -> Regions:
        """Return the regions of an image."""
        return self._regions.get(chosen, ()) if chosen else ()

    def polygons(self, chosen: ImageInput, ignore: bool) -> tuple[Polygon, ...]:
        """Return the outlines of an image's regions to ignore, or of those to include."""
        self.collect()
        wanted = [region for region in self.on(chosen) if region.ignore == ignore]
        return tuple(np.array(region.vertices) for region in wanted)

    def applied(self, job: Job, chosen: ImageInput) -> Job:
        """Return the job with the image's ignored regions, and its path and pixel size's source."""
        path = str(chosen.path or "")
        notes = Notes(
            image_path=path if path and path.isprintable() else None,
            pixel_size_source=pixel_size_source(chosen),
        )
        return replace(job, ignored=self.polygons(chosen, ignore=True), notes=notes)

    def set(self, chosen: ImageInput, regions: Iterable[NamedRegion]) -> None:
        """Replace an image's regions, save them and show them."""
        self._store(chosen, tuple(regions))
        self._fill_layer(chosen)

    def draw(self, chosen: ImageInput, name: str, ignore: bool) -> Shapes:
        """Select the image's layer of regions with the polygon tool. New shapes get this name."""
        self.collect()
        layer = self._layer_of(chosen) or self._fill_layer(chosen, even_if_empty=True)
        assert layer is not None
        layer.visible = True
        layer.selected_data = set()
        self._workspace.viewer.layers.selection.active = layer
        layer.feature_defaults = {"name": name, "ignore": ignore}
        layer.current_edge_color = _COLOURS[ignore]
        layer.mode = "add_polygon"
        return layer

    def collect(self) -> None:
        """Record what has been drawn, moved or deleted in the layers."""
        if not self._is_edited:
            return
        self._is_edited = False
        for chosen in list(self._layers):
            layer = self._layer_of(chosen)
            if layer is not None:
                regions = self._read_layer(chosen, layer)
                if not _are_close(regions, self.on(chosen)):
                    self._store(chosen, regions)

    def _read_layer(self, chosen: ImageInput, layer: Shapes) -> Regions:
        viewer = self._workspace.viewer
        names = layer.features["name"].tolist()
        ignored = layer.features["ignore"].tolist()
        return tuple(
            NamedRegion(name=str(names[i]), vertices=polygon.tolist(), ignore=bool(ignored[i]))
            for i, polygon in polygons_of(viewer, layer, chosen.frame(viewer)).items()
        )

    def _store(self, chosen: ImageInput, regions: Regions) -> None:
        self._regions[chosen] = regions
        self._saver.save(chosen, regions)
        self.changed.emit()

    def _layer_of(self, chosen: ImageInput) -> Shapes | None:
        layer = self._layers.get(chosen)
        is_open = chosen in self._workspace.inputs and layer in self._workspace.viewer.layers
        return layer if is_open else None

    def _placement(self, chosen: ImageInput) -> Placement:
        """Return the image's transform in two dimensions, so that regions show on every plane."""
        transform = chosen.frame(self._workspace.viewer).transform()
        if len(transform["scale"]) > 2:
            return {name: transform[name][-2:] for name in ("scale", "translate", "units")}
        return transform

    def _add_layer(self, chosen: ImageInput) -> Shapes:
        viewer = self._workspace.viewer
        layer = _outline_layer(
            viewer,
            self._placement(chosen),
            name=f"{ROLE} · {chosen.layer.name}",
            metadata={OUTPUT: ROLE},
            features={"name": np.array([], object), "ignore": np.array([], bool)},
            feature_defaults={"name": "Region", "ignore": False},
            text={"string": "{name}", "color": _COLOURS[False], "anchor": "upper_left", "size": 10},
        )
        self._layers[chosen] = layer
        insert_unselected(viewer.layers, len(viewer.layers), layer)
        layer.events.data.connect(self._layer_edited)
        for event in transform_events(chosen.layer):
            event.connect(self._follow_images)
        return layer

    def _fill_layer(self, chosen: ImageInput, even_if_empty: bool = False) -> Shapes | None:
        """Show an image's regions in its layer, which is added if need be."""
        viewer = self._workspace.viewer
        regions = self.on(chosen)
        layer = self._layer_of(chosen)
        if layer is None:
            if not (regions or even_if_empty):
                return None
            layer = self._add_layer(chosen)
        frame = chosen.frame(viewer)
        edge_width = layer.current_edge_width
        origin, *unit_points = (
            world_to_data(viewer, layer, frame.to_world(viewer, pixel))
            for pixel in ((0, 0), (1, 0), (0, 1))
        )
        linear = unit_points - origin
        self._is_filling = True
        try:
            layer.mode = "pan_zoom"
            layer.selected_data = set()
            layer.data = []
            if regions:
                layer.add_polygons(
                    [origin + np.array(region.vertices) @ linear for region in regions],
                    edge_color=[_COLOURS[region.ignore] for region in regions],
                    edge_width=edge_width,
                )
                layer.features = {
                    "name": np.array([region.name for region in regions], object),
                    "ignore": np.array([region.ignore for region in regions]),
                }
                layer.refresh_text()
        finally:
            self._is_filling = False
        return layer

    def _layer_edited(self, event: Event) -> None:
        if not self._is_filling and str(event.action) in ("added", "changed", "removed"):
            self._is_edited = True
            QTimer.singleShot(0, self.collect)

    def _follow_images(self) -> None:
        for chosen in self._layers:
            layer = self._layer_of(chosen)
            if layer is not None:
                for name, value in self._placement(chosen).items():
                    setattr(layer, name, value)

    def _inputs_changed(self) -> None:
        """Forget the images that were closed, and look for the regions of new ones."""
        inputs = self._workspace.inputs
        project = self._workspace.project
        for gone in self._regions.keys() - set(inputs):
            del self._regions[gone]
            self._layers.pop(gone, None)
            self._saver.forget(gone)
        for chosen in [entry for entry in inputs if entry not in self._regions]:
            self._regions[chosen] = ()
            with suppress(CmdnetError):  # an image that cannot be segmented has no regions
                if region_files.may_have_regions(chosen.path, project):
                    work = partial(_find_regions, chosen.image(), chosen.path, project)
                    Task(self, work, partial(self._found, chosen), _show_failure)

    def _found(self, chosen: ImageInput, found: tuple[Regions, Path | None]) -> None:
        regions, file = found
        if regions and file and self._regions.get(chosen) == ():
            self._regions[chosen] = regions
            self._fill_layer(chosen)
            if not file.is_relative_to(self._workspace.project):  # the user drew those here
                show_info(f"The regions of {chosen.name} were read from {file}.")
            self.changed.emit()


def pixel_size_source(chosen: ImageInput) -> str:
    """Return where an image's pixel size is from, as the word that the tables use."""
    return _PIXEL_SIZE_SOURCES.get(chosen.pixel_size()[1], "layer")


def _are_close(first: Regions, second: Regions) -> bool:
    """Return whether regions are equal, apart from a layer's rounding of their vertices."""
    return len(first) == len(second) and all(
        (a.name, a.ignore, len(a.vertices)) == (b.name, b.ignore, len(b.vertices))
        and np.allclose(a.vertices, b.vertices, rtol=0, atol=0.05)
        for a, b in zip(first, second, strict=True)
    )


# Regions in files


class _RegionSaver(QObject):
    """The background writer of drawn regions, which warns the user if it fails."""

    _reported = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._drawn: dict[ImageInput, tuple[Image, Regions]] = {}
        self._saver = Saver(self._report)
        self._warning = UnsavedWarning(workspace, "regions", self._save_now)
        self._reported.connect(self._show_state, Qt.ConnectionType.QueuedConnection)
        workspace.project_changed.connect(self._project_changed)

    def save(self, chosen: ImageInput, regions: Regions) -> None:
        """Write an image's regions to the project, in place of any that are there."""
        image = chosen.image()
        self._drawn[chosen] = image, regions
        self._saver.add(partial(self._write, image, regions, overwrite=True))

    def forget(self, chosen: ImageInput) -> None:
        """Let go of an image that was closed."""
        self._drawn.pop(chosen, None)

    def _write(self, image: Image, regions: Regions, overwrite: bool) -> None:
        """Write to the project of the moment, so that a failed save follows the user to another."""
        path = region_files.path_in_project(self._workspace.project, image.identity)
        if overwrite or not path.exists():
            region_files.write_regions(path, regions, image.bounds)

    def _project_changed(self) -> None:
        """Copy what was drawn to the new project, unless that has its own version."""
        for image, regions in self._drawn.values():
            self._saver.add(partial(self._write, image, regions, overwrite=False))

    def _report(self) -> None:
        with suppress(RuntimeError):  # the window has closed, and the saver goes on without it
            self._reported.emit()

    def _show_state(self) -> None:
        self._warning.show(self._saver.error)

    def _save_now(self) -> str | None:
        return None if self._saver.flush() else self._saver.error


def _find_regions(
    image: Image, path: Path | None, project: Path, task: Task
) -> tuple[Regions, Path | None]:
    """Return the regions that are in the project or beside the image, and their file."""
    wait_for_saves()
    drawn = region_files.path_in_project(project, image.identity)
    return region_files.find_regions(path, image.shape, drawn, image.bounds, image.scene)


def _show_failure(error: Exception) -> None:
    show_error(f"No regions were read. {describe(error)}")


# Regions in Shapes layers


def region_layers(viewer: ViewerModel) -> list[Shapes]:
    """Return the user's selected Shapes layers or, if none is selected, the visible ones."""
    shapes = [layer for layer in viewer.layers if isinstance(layer, Shapes)]
    own = [layer for layer in shapes if OUTPUT not in layer.metadata]
    selected = [layer for layer in own if layer in viewer.layers.selection]
    return selected or [layer for layer in own if layer.visible]


def polygons_of(viewer: ViewerModel, layer: Shapes, frame: Frame) -> dict[int, Polygon]:
    """Return a layer's shapes in the pixels of `frame`, by index. Lines are left out."""
    polygons = {}
    for index, (vertices, kind) in enumerate(zip(layer.data, layer.shape_type, strict=True)):
        if kind == "ellipse":
            vertices = _ellipse_outline(vertices)
        if kind not in ("line", "path") and len(vertices) >= 3:
            # The map is affine, so a few points fix it for any number of vertices.
            basis = np.vstack((np.zeros(layer.ndim), np.eye(layer.ndim)))
            in_world = np.array([data_to_world(viewer, layer, point) for point in basis])
            mapped = frame.to_image(viewer, in_world)
            polygons[index] = mapped[0] + vertices @ (mapped[1:] - mapped[0])
    return polygons


def start_drawing(viewer: ViewerModel, frame: Frame) -> Shapes:
    """Select a Shapes layer of the user's, or a new one, with the rectangle tool."""
    layer = next(iter(region_layers(viewer)), None)
    if layer is None:
        layer = viewer.add_layer(_outline_layer(viewer, frame.transform(), name="regions"))
    viewer.layers.selection.active = layer
    layer.mode = "add_rectangle"
    return layer


def _ellipse_outline(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return points on an ellipse, which napari holds as the corners of its rectangle."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)[:, None]
    across = (corners[1] - corners[0]) / 2
    down = (corners[3] - corners[0]) / 2
    return corners.mean(0) + across * np.cos(angles) + down * np.sin(angles)


def _outline_layer(viewer: ViewerModel, placement: Placement, **arguments: object) -> Shapes:
    """Return an empty layer whose lines can be seen at the present zoom."""
    scale = np.asarray(placement["scale"])
    return Shapes(
        ndim=len(scale),
        face_color="transparent",
        edge_color="yellow",
        edge_width=max(3 / viewer.scene.camera.zoom / abs(scale[-1]), 1),
        **placement,
        **arguments,
    )
