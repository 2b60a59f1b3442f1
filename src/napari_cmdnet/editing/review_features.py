"""Measure the features that suggest, without the truth, that a gland is wrong or was missed.

All is measured on a lattice of about the model's resolution that is anchored at the plane's origin,
so the result does not depend on which window was read.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import distance
from napari_cmdnet.editing.review_kernels import GLAND_FEATURES as GLAND_FEATURES
from napari_cmdnet.editing.review_kernels import RIM, edge_share, measure_windows
from napari_cmdnet.editing.scene import Labels, Scene

MISS_FEATURES = (
    "peak",  # the object probability at its peak
    "mean",  # its mean object probability
    "size",  # the log of its area
    "at_edge",  # how much of it lies along the plane's edge
    "touching",  # how much of it borders a gland's clearance
    "depth",  # the log of the radius of the largest disk inside it
)
"""The features of a possible miss, in order."""

_READ_SIDE = 2048
"""The side, in label pixels, of the tiles in which a patch is read."""
_MISS_THRESHOLD = 16
"""The object probability, of 255, from which an unlabelled pixel may be part of a miss."""
_MIN_MISS_AREA = 10
_MISS_CLEARANCE = 3
"""Probability this close to a gland, in lattice pixels, is that gland's."""

Place = tuple[int, int]
"""The row and column of a label pixel."""
_Value = TypeVar("_Value", bound=np.generic)


class Patch(NamedTuple):
    """Every `stride`th pixel of part of a scene. Without maps, the two maps are None."""

    box: Box
    """Where it lies, in lattice pixels."""
    plane: Box
    """The whole lattice."""
    stride: int
    scale: float
    """The model's pixels per lattice pixel."""
    labels: Labels
    objects: NDArray[np.uint8] | None
    contour: NDArray[np.uint8] | None

    @classmethod
    def of(cls, scene: Scene, box: Box, stride: int) -> "Patch":
        """Read a box of the lattice with this stride, clipped to the plane."""
        plane = scene.box.coarser(stride)
        box &= plane
        maps = scene.maps
        return cls(
            box=box,
            plane=plane,
            stride=stride,
            scale=stride / (maps.step if maps else 1),
            labels=_read_lattice(scene, scene.labels, box, stride),
            objects=_read_lattice(scene, maps.object, box, stride) if maps else None,
            contour=_read_lattice(scene, maps.contour, box, stride) if maps else None,
        )

    def part(self, box: Box) -> "Patch":
        """Return a view of the part of the patch that lies in a box of the lattice."""
        box &= self.box
        where = box.within(self.box)
        return self._replace(
            box=box,
            labels=self.labels[where],
            objects=None if self.objects is None else self.objects[where],
            contour=None if self.contour is None else self.contour[where],
        )

    def place(self, index: int) -> Place:
        """Return the label pixel at a flat index into the patch."""
        row, column = divmod(index, self.box.shape[1])
        return (row + self.box.top) * self.stride, (column + self.box.left) * self.stride


def _read_lattice(
    scene: Scene, read: Callable[[Box], NDArray[_Value]], box: Box, stride: int
) -> NDArray[_Value]:
    """Read a box of the lattice, in tiles so that a coarse lattice takes little memory."""
    side = max(_READ_SIDE // stride, 1)
    result = None
    for relative_tile in Box.from_shape(box.shape).tiles(side, side):
        tile = relative_tile.moved(box.top, box.left) & box
        values = read(tile.finer(stride) & scene.box)[::stride, ::stride]
        if result is None:
            result = np.empty(box.shape, values.dtype)
        result[tile.within(box)] = values
    assert result is not None, "the box is empty"
    return result


def measure_glands(
    patch: Patch, labels: list[int], boxes: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Measure many glands of a patch in one call.

    Args:
        patch: Holds the glands.
        labels: Which glands.
        boxes: Shape (glands, 4): a box of the lattice round each, with a margin of `RIM`.

    Returns:
        A row of `GLAND_FEATURES` for each gland, the row and column of its label pixel of most
        doubt, and its area in label pixels. The row and column are negative for a gland that falls
        between the lattice's pixels.
    """
    dtype = np.uint32 if patch.labels.dtype == np.uint32 else np.int64  # each type is compiled anew
    blank = np.zeros(patch.box.shape, np.uint8)
    near_corner = np.tile(patch.box[:2], 2)
    far_corner = np.tile(patch.box[2:], 2)
    features, places, areas = measure_windows(
        np.ascontiguousarray(patch.labels, dtype),
        np.ascontiguousarray(blank if patch.objects is None else patch.objects),
        np.ascontiguousarray(blank if patch.contour is None else patch.contour),
        np.array(labels, patch.labels.dtype).astype(dtype),
        boxes.clip(near_corner, far_corner) - near_corner,
        patch.plane - near_corner,
        0.0 if patch.contour is None else float(patch.scale),
    )
    places = np.where(places < 0, -1, (places + near_corner[:2]) * patch.stride)
    return features, places, areas * patch.stride**2


def measure_misses(scene: Scene, patch: Patch) -> Iterator[tuple[list[float], Place, Box]]:
    """Find and measure the blobs of object probability that have no label. It needs maps.

    Yields:
        The `MISS_FEATURES` of each blob, its peak, and its box in label pixels.
    """
    assert scene.maps is not None
    assert patch.objects is not None
    background = patch.labels == 0
    likely = patch.objects >= _MISS_THRESHOLD
    if np.count_nonzero(likely & background) < _MIN_MISS_AREA:
        return
    to_gland = distance.distance_transform(background)
    likely &= to_gland > _MISS_CLEARANCE
    if np.count_nonzero(likely) < _MIN_MISS_AREA:
        return
    if scene.maps.labels:  # what the model had labelled, the user has removed on purpose
        predicted = _read_lattice(scene, scene.maps.labels, patch.box, patch.stride)
        likely &= distance.distance_transform(predicted == 0) > _MISS_CLEARANCE

    blobs, _ = ndimage.label(likely)
    areas = np.bincount(blobs.ravel())
    blob_slices = ndimage.find_objects(blobs)
    for blob in np.flatnonzero(areas[1:] >= _MIN_MISS_AREA) + 1:
        rows, columns = blob_slices[blob - 1]
        box = Box(rows.start, columns.start, rows.stop, columns.stop)
        box = box.expanded(1).moved(patch.box.top, patch.box.left) & patch.box
        where = box.within(patch.box)
        mask = blobs[where] == blob
        objects = patch.objects[where]
        to_rim = distance.distance_transform(mask).clip(max=max(mask.shape))
        # A local measure, so that every window that holds the peak agrees on it.
        peak = int(np.where(mask, to_rim.clip(max=2 * RIM) * (objects + 64.0), 0).argmax())
        bordering = np.count_nonzero(to_gland[where][mask] <= _MISS_CLEARANCE + 1)
        features = [
            objects.flat[peak] / 255,
            objects[mask].mean() / 255,
            np.log(areas[blob] / 256),
            edge_share(mask, np.equal(box, patch.plane)),
            bordering / areas[blob] ** 0.5,
            np.log(to_rim.max()),
        ]
        yield features, patch.part(box).place(peak), box.finer(patch.stride)
