"""Where a plane of an image layer lies, so that other layers and the view can be put on it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from numpy.typing import NDArray

from napari_cmdnet.core.arrays import LazyArray
from napari_cmdnet.core.geometry import Box

TRANSFORM_EVENTS = ("scale", "translate", "rotate", "shear", "affine", "units")

# The share of the canvas that a gland under review may take before the view zooms.
_SMALLEST, _LARGEST = 0.08, 0.85
_ENLARGED_TO, _SHRUNK_TO = 0.3, 0.75


@dataclass(frozen=True)
class Frame:
    layer: Layer
    axes: str
    """A letter for each of the layer's dimensions, as in `Image.axes`."""
    index: tuple[int, ...] | None = ()
    """The plane, along the dimensions that are not Y, X or colour; None for all planes."""

    @property
    def _kept(self) -> list[int]:
        """The dimensions that an output has: all but leading ones of colour or of length one."""
        shape = self.layer.level_shapes[0]
        first = next(
            i for i, a in enumerate(self.axes) if a in "YX" or (a not in "SC" and shape[i] > 1)
        )
        return list(range(first, len(self.axes)))

    @property
    def _plane(self) -> list[int]:
        return [self.axes.index("Y"), self.axes.index("X")]

    def shaped(self, array: Any) -> Any:
        """A plane, or the stack of all planes, with the dimensions that an output layer has."""
        sides = iter(array.shape)
        shape = [
            next(sides) if letter in "YX" or (self.index is None and letter not in "SC") else 1
            for letter in self.axes
        ][self._kept[0] :]
        if isinstance(array, np.ndarray):
            return array.reshape(shape)
        plane = [axis - self._kept[0] for axis in self._plane]
        return array if len(shape) == 2 else _Padded(array, tuple(shape), plane)

    def transform(
        self, step: tuple[float, float] = (1, 1), corner: tuple[float, float] = (0, 0)
    ) -> dict[str, Any]:
        """Layer arguments for pixels of `step` image pixels, `corner` of them from the origin."""
        layer, kept = self.layer, self._kept
        steps, first = np.ones(layer.ndim), self._data_point((0, 0))
        steps[self._plane] = step
        first[self._plane] = (np.add(corner, 0.5)) * step - 0.5  # coordinates are pixel centres
        placed = {"scale": (layer.scale * steps)[kept], "units": layer.units[kept[0] :]}
        if len(kept) == layer.ndim:
            translate = layer.affine.inverse(np.array(layer.data_to_world(first)))
            linear = {"rotate": layer.rotate, "shear": layer.shear}
            return {
                **placed,
                **linear,
                "translate": translate,
                "affine": layer.affine.affine_matrix,
            }
        matrix = _matrix(layer)
        linear_part = (matrix[:-1, :-1] / layer.scale)[np.ix_(kept, kept)]
        affine = np.eye(len(kept) + 1)
        affine[:-1, :-1] = linear_part
        world = (matrix @ [*first, 1])[kept]
        return {**placed, "translate": np.linalg.solve(linear_part, world), "affine": affine}

    def place(
        self, layer: Layer, step: tuple[float, float] = (1, 1), corner: tuple[float, float] = (0, 0)
    ) -> None:
        for name, value in self.transform(step, corner).items():
            if not np.array_equal(getattr(layer, name), value):
                setattr(layer, name, value)

    def to_image(self, viewer: ViewerModel, points: NDArray[Any]) -> NDArray[np.float64]:
        """Rows and columns of the image at points of the viewer's world."""
        in_data = [data_at(viewer, self.layer, point) for point in points]
        return np.array(in_data)[:, self._plane]

    def to_world(self, viewer: ViewerModel, pixel: tuple[float, float]) -> NDArray[np.float64]:
        return world_at(viewer, self.layer, self._data_point(pixel))

    def view(self, viewer: ViewerModel) -> NDArray[np.float64]:
        """The corners of the canvas in image pixels. `corner_pixels` is stale and padded."""
        camera, shown = viewer.scene.camera, list(viewer.dims.displayed[-2:])
        half = np.array(viewer.canvas.viewbox_size(viewer.layers)) / camera.zoom / 2
        corners = np.tile(np.array(viewer.dims.point, float), (4, 1))
        signs = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)])
        corners[:, shown] = camera.center[-2:] + signs * half
        return self.to_image(viewer, corners)

    def view_box(self, viewer: ViewerModel) -> Box:
        """The image pixels that are in view."""
        corners = self.view(viewer) + 0.5
        edges = (*np.floor(corners.min(0)), *np.ceil(corners.max(0)))
        return Box(*map(int, edges)) & Box.of(
            tuple(self.layer.level_shapes[0][self._plane].tolist())
        )

    def centre_on(self, viewer: ViewerModel, pixel: tuple[float, float]) -> None:
        viewer.scene.camera.center = tuple(
            self.to_world(viewer, pixel)[list(viewer.dims.displayed)]
        )

    def _data_point(self, pixel: tuple[float, float]) -> NDArray[np.float64]:
        index = iter(self.index or ())
        point = np.array([0 if letter in "YXSC" else next(index, 0) for letter in self.axes], float)
        point[self._plane] = pixel
        return point


def data_at(viewer: ViewerModel, layer: Layer, point: Any) -> NDArray[np.float64]:
    """A point of the viewer's world in a layer's pixels, also if their units differ."""
    in_layer = np.array(point, float)[-layer.ndim :] / _world_per_unit(viewer, layer)
    return np.array(layer.world_to_data(in_layer))


def world_at(viewer: ViewerModel, layer: Layer, point: Any) -> NDArray[np.float64]:
    world = np.array(viewer.dims.point, float)
    world[-layer.ndim :] = np.multiply(layer.data_to_world(point), _world_per_unit(viewer, layer))
    return world


def _world_per_unit(viewer: ViewerModel, layer: Layer) -> NDArray[np.float64]:
    world = (viewer.layers.units or layer.units)[-layer.ndim :]
    pairs = zip(layer.units, world, strict=True)
    return np.array([1.0 if own == unit else (1 * own).m_as(unit) for own, unit in pairs])


def _matrix(layer: Layer) -> NDArray[np.float64]:
    origin = np.array(layer.data_to_world(np.zeros(layer.ndim)))
    matrix = np.eye(layer.ndim + 1)
    matrix[:-1, :-1] = np.transpose([layer.data_to_world(u) - origin for u in np.eye(layer.ndim)])
    matrix[:-1, -1] = origin
    return matrix


class _Padded(LazyArray):
    """A lazy plane among dimensions of length one."""

    def __init__(self, plane: Any, shape: tuple[int, ...], axes: list[int]) -> None:
        super().__init__(shape, plane.dtype)
        self._array, self._axes = plane, axes

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Padded":
        return _Padded(deepcopy(self._array, memo), self.shape, self._axes)

    def _read(self, slices: tuple[slice, ...]) -> NDArray[Any]:
        block = self._array[tuple(slices[axis] for axis in self._axes)]
        return np.reshape(block, [part.stop - part.start for part in slices])


def bring_into_view(viewer: ViewerModel, frame: Frame, box: Box) -> None:
    """The zoom changes only if what is in the box would be hard to judge."""
    seen = np.ptp(frame.view(viewer), axis=0)
    share = float(np.max(np.divide(box.shape, seen)))
    if not _SMALLEST <= share <= _LARGEST:
        fitted = _ENLARGED_TO if share < _SMALLEST else _SHRUNK_TO
        # A speck needs its surroundings more than it needs to be large.
        viewer.scene.camera.zoom *= min(fitted / share, float(seen.min()) / 200)
    row, column = box.centre
    frame.centre_on(viewer, (row - 0.5, column - 0.5))
