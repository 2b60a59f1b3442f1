"""What a tool may read: the labels of one plane and, if a model made them, its maps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.labels.enlarging import enlarge_labels, enlarge_map
from napari_cmdnet.labels.result import CERTAIN, ResultArrays

ReadMap = Callable[[Box], NDArray[np.uint8]]


@dataclass(frozen=True)
class ModelMaps:
    """Probabilities of a box of label pixels, as bytes in which 255 is certain."""

    object: ReadMap
    contour: ReadMap
    step: float = 1.0
    """Label pixels per pixel of the model, which says how fine the maps' detail is."""
    labels: Callable[[Box], NDArray[Any]] | None = None
    """The model's own labels. With them, a gland that was deleted is not offered as a miss."""

    @classmethod
    def of_result(cls, arrays: ResultArrays, grid: Grid | None = None) -> "ModelMaps":
        """For labels on the model's grid or, given the result's `grid`, at the image's size."""
        if grid is None or grid.shape == grid.image_shape:
            return cls(arrays.object[0].read, arrays.contour[0].read, 1, arrays.labels[0].read)

        def enlarged(plane: Any) -> ReadMap:
            return lambda box: (enlarge_map(plane, grid, box, 1, 1) + 0.5).astype(np.uint8)

        return cls(
            enlarged(arrays.object[0]),
            enlarged(arrays.contour[0]),
            sum(grid.step) / 2,
            lambda box: enlarge_labels(arrays.labels[0], grid, box),
        )

    @classmethod
    def of_arrays(cls, objects: Any, contours: Any, step: float = 1.0) -> "ModelMaps":
        """From planes of the labels' shape: bytes, or floats from 0 to 1."""

        def reader(plane: Any) -> ReadMap:
            if plane.dtype == np.uint8:
                return lambda box: np.asarray(plane[box.slices])
            return lambda box: (np.asarray(plane[box.slices]) * CERTAIN + 0.5).astype(np.uint8)

        return cls(reader(objects), reader(contours), step)


@dataclass(frozen=True)
class Scene:
    """Tools ask only for boxes that lie inside `shape`, and never write to what they get."""

    shape: Shape
    labels: Callable[[Box], NDArray[Any]]
    """The current labels, of any integer type; 0 is background."""
    bounds: Callable[[int], Box | None]
    """A box that holds every pixel of a label, and perhaps more. With None, it has no pixel."""
    next_label: Callable[[], int]
    """This label and all above it have never been used. Asking does not use it up."""
    maps: ModelMaps | None = None
    pixels: Callable[[int], Runs] | None = None
    """Every pixel of a label, if there is a quicker way than reading all of its `bounds`."""

    @property
    def box(self) -> Box:
        return Box.of(self.shape)

    @classmethod
    def of_arrays(
        cls,
        labels: NDArray[Any],
        maps: ModelMaps | None = None,
        next_label: int = 1,
    ) -> "Scene":
        """The labels as they are now: make another scene after changing them.

        New labels start at `next_label`, or above the highest in use if that is more.
        """
        if labels.ndim != 2 or labels.dtype.kind not in "iu":
            raise InputError(
                f"Labels must be one plane of integers, not {labels.dtype} of shape {labels.shape}."
            )
        runs, names = runs_of(labels, Box.of(labels.shape))
        first_free = max(int(names.max(initial=0)) + 1, next_label)

        def bounds(label: int) -> Box | None:
            own = runs[names == label]
            return rle.bounds(own) if len(own) else None

        shape = labels.shape[0], labels.shape[1]
        return cls(shape, lambda box: labels[box.slices], bounds, lambda: first_free, maps)


def runs_of(labels: NDArray[Any], box: Box) -> tuple[Runs, NDArray[Any]]:
    """The runs of the labels that fill `box`, in raster order, and the label of each."""
    begins = np.ones(labels.shape, bool)
    np.not_equal(labels[:, 1:], labels[:, :-1], out=begins[:, 1:])
    runs = runs_between(begins)
    names = labels[runs[:, 0], runs[:, 1]]
    return rle.moved(runs[names != 0], box.top, box.left), names[names != 0]


def runs_between(begins: NDArray[np.bool_]) -> Runs:
    """Cut each row where `begins` says, which includes its first pixel.

    Plain NumPy, since a compiled loop would be compiled anew, mid-gesture, for each type of label.
    """
    firsts = np.flatnonzero(begins)
    rows, starts = np.divmod(firsts, max(begins.shape[1], 1))
    stops = starts + np.diff(firsts, append=begins.size)
    return np.stack((rows, starts, stops), 1).astype(np.int32)
