"""Each open image's regions to include or ignore: found beside it, drawn on it, and kept.

Their layer is only where they are edited, so removing it loses nothing.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Shapes
from qtpy.QtCore import QObject, QTimer, Signal

from napari_cmdnet.errors import CmdnetError
from napari_cmdnet.inference.job import Job, Polygon
from napari_cmdnet.plugin.inputs import OUTPUT, Input
from napari_cmdnet.plugin.layer_list import insert_unselected
from napari_cmdnet.plugin.notices import show_error, show_info
from napari_cmdnet.plugin.placement import TRANSFORM_EVENTS, data_at
from napari_cmdnet.plugin.region_keeper import RegionKeeper, find_regions
from napari_cmdnet.plugin.regions import outline_layer, polygons_of
from napari_cmdnet.plugin.tasks import Task, describe
from napari_cmdnet.plugin.workspace import Workspace
from napari_cmdnet.storage import region_files
from napari_cmdnet.storage.notes import NamedRegion, Notes
from napari_cmdnet.storage.region_files import Regions

ROLE = "named regions"
_COLOURS = {False: "#00c853", True: "red"}
_SOURCES = {
    "as you entered it": "given",
    "from the file": "file",
    "an estimate": "estimate",
    "from the labels' file": "result",
}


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
