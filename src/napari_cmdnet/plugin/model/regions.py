"""Each open image's regions to include or ignore: found beside it, drawn on it, and saved.

Their layer is only where they are edited, so removing it loses nothing.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes
from qtpy.QtCore import QObject, Qt, QTimer, Signal

from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.formats import region_files
from napari_cmdnet.formats.region_files import Regions
from napari_cmdnet.images.image import Image
from napari_cmdnet.inference.job import Job, Polygon
from napari_cmdnet.labels.provenance import NamedRegion, Notes
from napari_cmdnet.plugin.model.image_layers import OUTPUT, Input
from napari_cmdnet.plugin.model.transform import TRANSFORM_EVENTS, Frame, data_at, world_at
from napari_cmdnet.plugin.model.unsaved import UnsavedWarning
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import insert_unselected
from napari_cmdnet.plugin.qt.panel import show_error, show_info
from napari_cmdnet.plugin.qt.tasks import Task, describe
from napari_cmdnet.project.autosave import Saver, wait_for_saves

_ELLIPSE_VERTICES = 64

ROLE = "named regions"
_COLOURS = {False: "#00c853", True: "red"}
_SOURCES = {
    "as you entered it": "given",
    "from the file": "file",
    "an estimate": "estimate",
    "from the labels' file": "result",
}


def region_layers(viewer: ViewerModel) -> list[Shapes]:
    """The selected Shapes layer or, if none is selected, the visible ones."""
    layers = [s for s in viewer.layers if isinstance(s, Shapes) and OUTPUT not in s.metadata]
    selected = [layer for layer in layers if layer in viewer.layers.selection]
    return selected or [layer for layer in layers if layer.visible]


def polygons_of(viewer: ViewerModel, layer: Shapes, frame: Frame) -> dict[int, Polygon]:
    """By the shape's index. Lines have no area and are left out."""
    polygons = {}
    for index, (vertices, kind) in enumerate(zip(layer.data, layer.shape_type, strict=True)):
        if kind == "ellipse":
            angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)[:, None]
            across, down = (vertices[1] - vertices[0]) / 2, (vertices[3] - vertices[0]) / 2
            vertices = vertices.mean(0) + across * np.cos(angles) + down * np.sin(angles)
        if kind not in ("line", "path") and len(vertices) >= 3:
            # The map is affine, so a few points fix it for any number of vertices.
            basis = np.vstack((np.zeros(layer.ndim), np.eye(layer.ndim)))
            mapped = frame.to_image(viewer, np.array([world_at(viewer, layer, p) for p in basis]))
            polygons[index] = mapped[0] + vertices @ (mapped[1:] - mapped[0])
    return polygons


def outline_layer(viewer: ViewerModel, transform: dict[str, Any], **arguments: Any) -> Shapes:
    """An empty layer whose lines can be seen at the present zoom."""
    return Shapes(
        ndim=len(transform["scale"]),
        face_color="transparent",
        edge_color="yellow",
        edge_width=max(3 / viewer.scene.camera.zoom / abs(transform["scale"][-1]), 1),
        **transform,
        **arguments,
    )


def start_drawing(viewer: ViewerModel, frame: Frame) -> Shapes:
    """Select a layer for regions, with the rectangle tool in hand."""
    layer = next(iter(region_layers(viewer)), None)
    if layer is None:
        layer = viewer.add_layer(outline_layer(viewer, frame.transform(), name="regions"))
    viewer.layers.selection.active = layer
    layer.mode = "add_rectangle"
    return layer


class RegionKeeper(QObject):
    _reported = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._drawn: dict[Input, tuple[Image, Regions]] = {}
        self._saver = Saver(self._report)
        self._warning = UnsavedWarning(workspace, "regions", self._save_now)
        self._reported.connect(self._show_state, Qt.ConnectionType.QueuedConnection)
        workspace.project_changed.connect(self._project_changed)

    def keep(self, chosen: Input, regions: Regions) -> None:
        self._drawn[chosen] = drawn = chosen.image(), regions
        self._saver.add(partial(self._write, *drawn, replaces=True))

    def forget(self, chosen: Input) -> None:
        self._drawn.pop(chosen, None)

    def _write(self, image: Image, regions: Regions, replaces: bool) -> None:
        """To the project of the moment, so that a failed save follows the user to another."""
        path = region_files.path_in_project(self._workspace.project, image.identity)
        if replaces or not path.exists():
            region_files.write_regions(path, regions, image.bounds)

    def _project_changed(self) -> None:
        """What was drawn goes along, unless the other project has its own version."""
        for drawn in self._drawn.values():
            self._saver.add(partial(self._write, *drawn, replaces=False))

    def _report(self) -> None:
        with suppress(RuntimeError):  # the window has closed, and the saver goes on without it
            self._reported.emit()

    def _show_state(self) -> None:
        self._warning.show(self._saver.error)

    def _save_now(self) -> str | None:
        return None if self._saver.flush() else self._saver.error


def find_regions(
    image: Image, path: Path | None, project: Path, task: Task
) -> tuple[Regions, Path | None]:
    wait_for_saves()
    drawn = region_files.path_in_project(project, image.identity)
    return region_files.regions_of(path, image.shape, drawn, image.bounds, image.scene)


def pixel_size_source(chosen: Input) -> str:
    """In the words of the tables."""
    return _SOURCES.get(chosen.pixel_size()[1], "layer")


class NamedRegions(QObject):
    changed = Signal()

    @classmethod
    def of(cls, workspace: Workspace) -> "NamedRegions":
        return workspace.findChild(cls) or cls(workspace)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._regions: dict[Input, Regions] = {}
        self._layers: dict[Input, Shapes] = {}
        self._keeper = RegionKeeper(workspace)
        self._is_filling = self._is_edited = False
        workspace.inputs_changed.connect(self._look)
        self._look()

    def on(self, chosen: Input | None) -> Regions:
        return self._regions.get(chosen, ()) if chosen else ()

    def polygons(self, chosen: Input, ignore: bool) -> tuple[Polygon, ...]:
        self.collect()
        return tuple(np.array(r.vertices) for r in self.on(chosen) if r.ignore == ignore)

    def applied(self, job: Job, chosen: Input) -> Job:
        """The job without what is ignored, and with what its result should note of the image."""
        path = str(chosen.path or "")
        notes = Notes(
            image_path=path if path and path.isprintable() else None,
            pixel_size_source=pixel_size_source(chosen),
        )
        return replace(job, ignored=self.polygons(chosen, ignore=True), notes=notes)

    def set(self, chosen: Input, regions: Iterable[NamedRegion]) -> None:
        self._keep(chosen, tuple(regions))
        self._fill(chosen)

    def draw(self, chosen: Input, name: str, ignore: bool) -> Shapes:
        """Put the polygon tool in the user's hand. What they draw gets this name."""
        self.collect()
        layer = self._layer(chosen) or self._fill(chosen, even_if_empty=True)
        assert layer is not None
        layer.visible, layer.selected_data = True, set()
        self._workspace.viewer.layers.selection.active = layer
        layer.feature_defaults = {"name": name, "ignore": ignore}
        layer.current_edge_color = _COLOURS[ignore]
        layer.mode = "add_polygon"
        return layer

    def collect(self) -> None:
        """Take on what has been drawn, moved or deleted."""
        if not self._is_edited:
            return
        self._is_edited = False
        viewer = self._workspace.viewer
        for chosen in list(self._layers):
            if (layer := self._layer(chosen)) is not None:
                names, ignored = (layer.features[key].tolist() for key in ("name", "ignore"))
                regions = tuple(
                    NamedRegion(
                        name=str(names[at]), vertices=shape.tolist(), ignore=bool(ignored[at])
                    )
                    for at, shape in polygons_of(viewer, layer, chosen.frame(viewer)).items()
                )
                if not _are_alike(regions, self.on(chosen)):
                    self._keep(chosen, regions)

    def _keep(self, chosen: Input, regions: Regions) -> None:
        self._regions[chosen] = regions
        self._keeper.keep(chosen, regions)
        self.changed.emit()

    def _layer(self, chosen: Input) -> Shapes | None:
        layer = self._layers.get(chosen)
        is_open = chosen in self._workspace.inputs and layer in self._workspace.viewer.layers
        return layer if is_open else None

    def _transform(self, chosen: Input) -> dict[str, Any]:
        """Of two dimensions, so that regions show on every plane."""
        transform = chosen.frame(self._workspace.viewer).transform()
        if len(transform["scale"]) > 2:
            return {name: transform[name][-2:] for name in ("scale", "translate", "units")}
        return transform

    def _fill(self, chosen: Input, even_if_empty: bool = False) -> Shapes | None:
        viewer, regions, layer = self._workspace.viewer, self.on(chosen), self._layer(chosen)
        if layer is None:
            if not (regions or even_if_empty):
                return None
            layer = self._layers[chosen] = outline_layer(
                viewer,
                self._transform(chosen),
                name=f"{ROLE} · {chosen.layer.name}",
                metadata={OUTPUT: ROLE},
                features={"name": np.array([], object), "ignore": np.array([], bool)},
                feature_defaults={"name": "Region", "ignore": False},
                text={
                    "string": "{name}",
                    "color": _COLOURS[False],
                    "anchor": "upper_left",
                    "size": 10,
                },
            )
            insert_unselected(viewer.layers, len(viewer.layers), layer)
            layer.events.data.connect(self._edited)
            for name in TRANSFORM_EVENTS:
                getattr(chosen.layer.events, name).connect(self._follow)
        frame, width = chosen.frame(viewer), layer.current_edge_width
        origin, *ends = (
            data_at(viewer, layer, frame.to_world(viewer, pixel))
            for pixel in ((0, 0), (1, 0), (0, 1))
        )
        self._is_filling = True
        try:
            layer.mode, layer.selected_data, layer.data = "pan_zoom", set(), []
            if regions:
                layer.add_polygons(
                    [origin + np.array(region.vertices) @ (ends - origin) for region in regions],
                    edge_color=[_COLOURS[region.ignore] for region in regions],
                    edge_width=width,
                )
                layer.features = {
                    "name": np.array([region.name for region in regions], object),
                    "ignore": np.array([region.ignore for region in regions]),
                }
                layer.refresh_text()
        finally:
            self._is_filling = False
        return layer

    def _edited(self, event: Any) -> None:
        if not self._is_filling and str(event.action) in ("added", "changed", "removed"):
            self._is_edited = True
            QTimer.singleShot(0, self.collect)

    def _follow(self) -> None:
        for chosen in self._layers:
            if (layer := self._layer(chosen)) is not None:
                for name, value in self._transform(chosen).items():
                    setattr(layer, name, value)

    def _look(self) -> None:
        inputs, project = self._workspace.inputs, self._workspace.project
        for gone in self._regions.keys() - set(inputs):
            del self._regions[gone]
            self._layers.pop(gone, None)
            self._keeper.forget(gone)
        for chosen in [entry for entry in inputs if entry not in self._regions]:
            self._regions[chosen] = ()
            with suppress(CmdnetError):  # an image that cannot be segmented has no regions
                if region_files.may_have_regions(chosen.path, project):
                    work = partial(find_regions, chosen.image(), chosen.path, project)
                    Task(self, work, partial(self._found, chosen), _show_failure)

    def _found(self, chosen: Input, found: tuple[Regions, Path | None]) -> None:
        regions, file = found
        if regions and file and self._regions.get(chosen) == ():
            self._regions[chosen] = regions
            self._fill(chosen)
            show_info(f"The regions of {chosen.name} were read from {file}.")
            self.changed.emit()


def _show_failure(error: Exception) -> None:
    show_error(f"No regions were read. {describe(error)}")


def _are_alike(first: Regions, second: Regions) -> bool:
    """A layer rounds its vertices."""
    return len(first) == len(second) and all(
        (a.name, a.ignore, len(a.vertices)) == (b.name, b.ignore, len(b.vertices))
        and np.allclose(a.vertices, b.vertices, 0, 0.05)
        for a, b in zip(first, second, strict=True)
    )
