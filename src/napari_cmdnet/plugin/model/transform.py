"""Convert between a layer's pixels and the viewer's world, to place other layers and the view."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from napari.utils.events import EventEmitter
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.arrays import LazyArray, Pixels, Sliceable
from napari_cmdnet.core.geometry import Box

TRANSFORM_EVENTS = ("scale", "translate", "rotate", "shear", "affine", "units")
"""The attributes that place a layer in the world. Each has an event of the same name."""

Placement = dict[str, NDArray[np.float64] | tuple[object, ...]]
"""Values for those attributes, by name. They also serve as arguments for a new layer."""

# The view zooms if a gland under review takes less or more of the canvas than this,
_MIN_SHARE = 0.08
_MAX_SHARE = 0.85
# and it then takes this much.
_ENLARGED_SHARE = 0.3
_SHRUNK_SHARE = 0.75
_MIN_VIEW_PIXELS = 200
_EDGE_SHARE = 0.03
"""So much of the view may lie beyond the image, to show that it ends there."""


@dataclass(frozen=True)
class Frame:
    """One plane of a layer, or all its planes, as a coordinate frame of rows and columns."""

    layer: Layer
    axes: str
    """A letter for each of the layer's dimensions, as in `Image.axes`."""
    index: tuple[int, ...] | None = ()
    """The plane, along the dimensions that are not Y, X or colour; None for all planes."""

    @property
    def _output_dims(self) -> list[int]:
        """The dimensions that an output has: all but leading ones of colour or of length one."""
        shape = self.layer.level_shapes[0]
        first = next(
            dim
            for dim, letter in enumerate(self.axes)
            if letter in "YX" or (letter not in "SC" and shape[dim] > 1)
        )
        return list(range(first, len(self.axes)))

    @property
    def _plane_dims(self) -> list[int]:
        return [self.axes.index("Y"), self.axes.index("X")]

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the plane."""
        height, width = self.layer.level_shapes[0][self._plane_dims].tolist()
        return height, width

    def shaped(self, array: Sliceable) -> Sliceable:
        """Give a plane, or the stack of all planes, the dimensions that an output layer has.

        It only adds dimensions of length one, and a lazy array stays lazy.
        """
        first = self._output_dims[0]
        sides = iter(array.shape)
        shape = []
        for letter in self.axes:
            is_in_array = letter in "YX" or (self.index is None and letter not in "SC")
            shape.append(next(sides) if is_in_array else 1)
        shape = shape[first:]
        if isinstance(array, np.ndarray):
            return array.reshape(shape)
        if len(shape) == 2:
            return array
        return _ExpandedPlane(array, tuple(shape), [dim - first for dim in self._plane_dims])

    def shaped_points(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Give rows and columns of shape (n, 2) the dimensions that an output layer has."""
        full = np.zeros((len(points), len(self.axes)))
        full[:, self._plane_dims] = points
        return full[:, self._output_dims]

    def transform(
        self, step: tuple[float, float] = (1, 1), corner: tuple[float, float] = (0, 0)
    ) -> Placement:
        """Return the arguments that lay a new layer on this frame.

        Args:
            step: The height and width of the new layer's pixels, in this frame's pixels.
            corner: The row and column at which the new layer starts, in its own pixels.
        """
        layer = self.layer
        dims = self._output_dims
        steps = np.ones(layer.ndim)
        steps[self._plane_dims] = step
        first_pixel = self._data_point((0, 0))
        first_pixel[self._plane_dims] = np.add(corner, 0.5) * step - 0.5  # at its centre
        size = {"scale": (layer.scale * steps)[dims], "units": layer.units[dims[0] :]}
        if len(dims) == layer.ndim:
            return {
                **size,
                "rotate": layer.rotate,
                "shear": layer.shear,
                "translate": layer.affine.inverse(np.array(layer.data_to_world(first_pixel))),
                "affine": layer.affine.affine_matrix,
            }
        # With fewer dimensions than the image, rotation and shear go into the affine matrix.
        matrix = _data_to_world_matrix(layer)
        linear = (matrix[:-1, :-1] / layer.scale)[np.ix_(dims, dims)]
        affine = np.eye(len(dims) + 1)
        affine[:-1, :-1] = linear
        world = (matrix @ [*first_pixel, 1])[dims]
        return {**size, "translate": np.linalg.solve(linear, world), "affine": affine}

    def place(
        self, layer: Layer, step: tuple[float, float] = (1, 1), corner: tuple[float, float] = (0, 0)
    ) -> None:
        """Move an existing layer onto this frame. `step` and `corner` are as in `transform`."""
        for name, value in self.transform(step, corner).items():
            if not np.array_equal(getattr(layer, name), np.asarray(value)):
                setattr(layer, name, value)

    def to_image(self, viewer: ViewerModel, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert world points of shape (n, ndim) to rows and columns of shape (n, 2)."""
        in_data = [world_to_data(viewer, self.layer, point) for point in points]
        return np.array(in_data)[:, self._plane_dims]

    def to_world(self, viewer: ViewerModel, pixel: tuple[float, float]) -> NDArray[np.float64]:
        """Convert a row and column to a point of the viewer's world."""
        return data_to_world(viewer, self.layer, self._data_point(pixel))

    def view(self, viewer: ViewerModel) -> NDArray[np.float64]:
        """Return the four corners of the canvas as rows and columns of this frame.

        napari's `corner_pixels` would not do: it is stale until the next draw, and padded.
        """
        camera = viewer.scene.camera
        displayed = list(viewer.dims.displayed[-2:])
        half_size = np.array(viewer.canvas.viewbox_size(viewer.layers)) / camera.zoom / 2
        corners = np.tile(np.array(viewer.dims.point, float), (4, 1))
        signs = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)])
        corners[:, displayed] = camera.center[-2:] + signs * half_size
        return self.to_image(viewer, corners)

    def view_box(self, viewer: ViewerModel) -> Box:
        """Return the bounding box of the pixels that are in view."""
        corners = self.view(viewer) + 0.5
        edges = (*np.floor(corners.min(0)), *np.ceil(corners.max(0)))
        return Box(*map(int, edges)) & Box.from_shape(self.shape)

    def centre_on(self, viewer: ViewerModel, pixel: tuple[float, float]) -> None:
        """Pan the view so that this row and column are at its centre."""
        world = self.to_world(viewer, pixel)
        viewer.scene.camera.center = tuple(world[list(viewer.dims.displayed)])

    def _data_point(self, pixel: tuple[float, float]) -> NDArray[np.float64]:
        """Complete a row and column to a point with all the layer's dimensions."""
        index = iter(self.index or ())
        point = np.array([0 if letter in "YXSC" else next(index, 0) for letter in self.axes], float)
        point[self._plane_dims] = pixel
        return point


def transform_events(layer: Layer) -> list[EventEmitter]:
    """Return the events that a layer sends when it is moved, scaled or turned."""
    return [getattr(layer.events, name) for name in TRANSFORM_EVENTS]


def bring_into_view(
    viewer: ViewerModel, frame: Frame, box: Box, stays_on_image: bool = False
) -> None:
    """Centre the view on a box, and zoom only if its content would be hard to judge.

    With `stays_on_image`, the view stops short of the centre where it would leave the image.
    """
    view_shape = np.ptp(frame.view(viewer), axis=0)
    share = float(np.max(np.divide(box.shape, view_shape)))
    if not _MIN_SHARE <= share <= _MAX_SHARE:
        wanted_share = _ENLARGED_SHARE if share < _MIN_SHARE else _SHRUNK_SHARE
        # A speck needs its surroundings more than it needs to be large.
        max_factor = float(view_shape.min()) / _MIN_VIEW_PIXELS
        viewer.scene.camera.zoom *= min(wanted_share / share, max_factor)
    row, column = box.centre
    if stays_on_image:
        reach = np.ptp(frame.view(viewer), axis=0) * (0.5 - _EDGE_SHARE)
        reach = np.minimum(reach, np.divide(frame.shape, 2))  # a small image lies in the middle
        row, column = np.clip(box.centre, reach, frame.shape - reach)
    frame.centre_on(viewer, (row - 0.5, column - 0.5))


def world_to_data(viewer: ViewerModel, layer: Layer, point: ArrayLike) -> NDArray[np.float64]:
    """Convert a point of the viewer's world to a layer's pixels, also if their units differ."""
    in_layer_units = np.array(point, float)[-layer.ndim :] / _world_per_unit(viewer, layer)
    return np.array(layer.world_to_data(in_layer_units))


def data_to_world(viewer: ViewerModel, layer: Layer, point: ArrayLike) -> NDArray[np.float64]:
    """Convert a point in a layer's pixels to the viewer's world, also if their units differ."""
    world = np.array(viewer.dims.point, float)
    world[-layer.ndim :] = np.multiply(layer.data_to_world(point), _world_per_unit(viewer, layer))
    return world


def _world_per_unit(viewer: ViewerModel, layer: Layer) -> NDArray[np.float64]:
    """Return, for each of the layer's dimensions, the length of its unit in the world's unit."""
    world_units = (viewer.layers.units or layer.units)[-layer.ndim :]
    pairs = zip(layer.units, world_units, strict=True)
    return np.array([1.0 if own == unit else (1 * own).m_as(unit) for own, unit in pairs])


def _data_to_world_matrix(layer: Layer) -> NDArray[np.float64]:
    origin = np.array(layer.data_to_world(np.zeros(layer.ndim)))
    columns = [layer.data_to_world(unit_vector) - origin for unit_vector in np.eye(layer.ndim)]
    matrix = np.eye(layer.ndim + 1)
    matrix[:-1, :-1] = np.transpose(columns)
    matrix[:-1, -1] = origin
    return matrix


class _ExpandedPlane(LazyArray):
    """A lazy plane among dimensions of length one."""

    def __init__(self, plane: Sliceable, shape: tuple[int, ...], plane_dims: list[int]) -> None:
        super().__init__(shape, plane.dtype)
        self._plane = plane
        self._plane_dims = plane_dims

    def __deepcopy__(self, memo: dict[int, object]) -> "_ExpandedPlane":
        return _ExpandedPlane(deepcopy(self._plane, memo), self.shape, self._plane_dims)

    def _read(self, slices: tuple[slice, ...]) -> Pixels:
        block = self._plane[tuple(slices[dim] for dim in self._plane_dims)]
        return np.reshape(block, [part.stop - part.start for part in slices])
