"""The planes of a Labels layer. Each is a `Frame` whose pixels are the labels' own."""

from itertools import product
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.plugin.model.transform import Frame, data_at
from napari_cmdnet.plugin.model.workspace import Workspace


def axes_of(workspace: Workspace, layer: Layer) -> str:
    output = workspace.output_of(layer)
    axes = output.frame.axes[-layer.ndim :] if output else "Z" * (layer.ndim - 2) + "YX"
    return "".join(letter if letter in "YX" else "Z" for letter in axes)


def plane_on_show(workspace: Workspace, layer: Layer) -> Frame:
    axes, viewer = axes_of(workspace, layer), workspace.viewer
    point = data_at(viewer, layer, viewer.dims.point) if layer.ndim > 2 else ()
    sides = zip(point, layer.level_shapes[0].tolist(), axes, strict=False)
    index = tuple(min(max(round(at), 0), side - 1) for at, side, axis in sides if axis == "Z")
    return Frame(layer, axes, index)


def key_of(frame: Frame, rows: Any = slice(None), columns: Any = slice(None)) -> tuple[Any, ...]:
    """Indexes the layer's data."""
    index = iter(frame.index or ())
    return tuple(rows if a == "Y" else columns if a == "X" else next(index) for a in frame.axes)


def shape_of(frame: Frame) -> Shape:
    shape = frame.layer.level_shapes[0].tolist()
    return shape[frame.axes.index("Y")], shape[frame.axes.index("X")]


def is_in_memory(layer: Layer) -> bool:
    return isinstance(layer.data, np.ndarray)


def painted_parts(layer: Layer, axes: str, atoms: list[Any]) -> dict[Frame, Box]:
    """Where a paint event fell. Its atoms hold either slices or indices."""
    parts: dict[Frame, Box] = {}
    for atom in atoms:
        spans = [
            range(*part.indices(side))
            if isinstance(part, slice)
            else range(int(np.min(part % side)), int(np.max(part % side)) + 1)
            for part, side in zip(atom[0], layer.data.shape, strict=True)
        ]
        rows, columns = spans[axes.index("Y")], spans[axes.index("X")]
        box = Box(rows.start, columns.start, rows.stop, columns.stop)
        for index in product(*(span for span, a in zip(spans, axes, strict=True) if a == "Z")):
            frame = Frame(layer, axes, index)
            parts[frame] = parts.get(frame, box) | box
    return parts


def is_facing(viewer: ViewerModel, frame: Frame) -> bool:
    """Whether the viewer shows rows and columns, and not a cut through the stack."""
    first = viewer.dims.ndim - frame.layer.ndim
    return set(viewer.dims.displayed) == {first + frame.axes.index(axis) for axis in "YX"}
