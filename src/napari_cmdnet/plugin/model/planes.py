"""The planes of a Labels layer. Each is a `Frame` whose pixels are the labels' own."""

from itertools import product

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from napari.utils.events import Event
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.plugin.model.transform import Frame, world_to_data
from napari_cmdnet.plugin.model.workspace import Workspace
from napari_cmdnet.plugin.napari_compat import painted_ranges

Index = int | slice | NDArray[np.intp]
"""What selects pixels along one axis."""


def label_axes(workspace: Workspace, layer: Layer) -> str:
    """Return a letter for each dimension of a Labels layer: Y, X, and Z for all others."""
    output = workspace.output_of(layer)
    axes = output.frame.axes[-layer.ndim :] if output else "Z" * (layer.ndim - 2) + "YX"
    return "".join(letter if letter in "YX" else "Z" for letter in axes)


def displayed_plane(workspace: Workspace, layer: Layer) -> Frame:
    """Return the plane of a Labels layer that the viewer's sliders select, or the nearest."""
    viewer = workspace.viewer
    axes = label_axes(workspace, layer)
    point = world_to_data(viewer, layer, viewer.dims.point) if layer.ndim > 2 else ()
    shape = layer.level_shapes[0].tolist()
    index = tuple(
        min(max(round(position), 0), side - 1)
        for position, side, letter in zip(point, shape, axes, strict=False)
        if letter == "Z"
    )
    return Frame(layer, axes, index)


def plane_key(
    frame: Frame, rows: Index = slice(None), columns: Index = slice(None)
) -> tuple[Index, ...]:
    """Return the key that selects these rows and columns of the plane in the layer's data."""
    in_plane = {"Y": rows, "X": columns}
    index = iter(frame.index or ())
    return tuple(in_plane[letter] if letter in in_plane else next(index) for letter in frame.axes)


def shape_of(frame: Frame) -> Shape:
    """Return the number of rows and columns of a plane."""
    shape = frame.layer.level_shapes[0].tolist()
    return shape[frame.axes.index("Y")], shape[frame.axes.index("X")]


def is_in_memory(layer: Layer) -> bool:
    """Return whether a layer holds a NumPy array, and not a lazy array or a pyramid."""
    return isinstance(layer.data, np.ndarray)


def painted_boxes(layer: Labels, axes: str, event: Event) -> dict[Frame, Box]:
    """Return the bounding box of a paint event in each plane that it touched."""
    boxes: dict[Frame, Box] = {}
    for ranges in painted_ranges(layer, event):
        rows = ranges[axes.index("Y")]
        columns = ranges[axes.index("X")]
        box = Box(rows.start, columns.start, rows.stop, columns.stop)
        across_planes = [span for span, letter in zip(ranges, axes, strict=True) if letter == "Z"]
        for index in product(*across_planes):
            frame = Frame(layer, axes, index)
            boxes[frame] = boxes.get(frame, box) | box
    return boxes


def is_facing(viewer: ViewerModel, frame: Frame) -> bool:
    """Return whether the viewer shows rows and columns, and not a cut through the stack."""
    first = viewer.dims.ndim - frame.layer.ndim
    return set(viewer.dims.displayed) == {first + frame.axes.index(letter) for letter in "YX"}
