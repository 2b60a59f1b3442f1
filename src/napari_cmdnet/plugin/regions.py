"""The shapes that the user has drawn, as polygons on an image."""

from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Shapes

from napari_cmdnet.inference.job import Polygon
from napari_cmdnet.plugin.inputs import OUTPUT
from napari_cmdnet.plugin.placement import Frame, world_at

_ELLIPSE_VERTICES = 64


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
