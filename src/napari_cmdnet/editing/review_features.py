"""What can be seen of a gland or a possible miss, without the truth, that says it may be wrong.

All is measured on a lattice of about the model's resolution that is anchored at the plane's origin,
so the result does not depend on which window was read.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing import distance as masks
from napari_cmdnet.editing.review_kernels import GLAND_SIGNS as GLAND_SIGNS
from napari_cmdnet.editing.review_kernels import RIM, edge_share, signs_in
from napari_cmdnet.editing.scene import Scene

MISS_SIGNS = ("peak", "mean", "size", "at_edge", "touching", "depth")
_TILE = 1024
_MISS_LEVEL = 16
_MIN_MISS = 10
_MISS_CLEARANCE = 3

Place = tuple[int, int]


class Patch(NamedTuple):
    """Every `stride`th pixel of part of a scene. Without maps, the two maps are None."""

    box: Box
    """In lattice pixels, like `plane`."""
    plane: Box
    stride: int
    scale: float
    """The model's pixels per lattice pixel."""
    labels: NDArray[Any]
    objects: NDArray[np.uint8] | None
    contour: NDArray[np.uint8] | None

    @classmethod
    def of(cls, scene: Scene, box: Box, stride: int) -> "Patch":
        plane = scene.box.coarser(stride)
        box &= plane
        reads = (scene.maps.object, scene.maps.contour) if scene.maps else ()
        maps = [sampled(scene, read, box, stride) for read in reads]
        objects, contour = maps or (None, None)
        labels, step = (
            sampled(scene, scene.labels, box, stride),
            scene.maps.step if scene.maps else 1,
        )
        return cls(box, plane, stride, stride / step, labels, objects, contour)

    def part(self, box: Box) -> "Patch":
        box &= self.box
        where = box.within(self.box)
        objects, contour = (m if m is None else m[where] for m in (self.objects, self.contour))
        return self._replace(box=box, labels=self.labels[where], objects=objects, contour=contour)

    def place(self, index: Any) -> Place:
        """The label pixel at a flat index."""
        row, column = divmod(int(index), self.box.shape[1])
        return (row + self.box.top) * self.stride, (column + self.box.left) * self.stride


def sampled(scene: Scene, read: Callable[[Box], NDArray[Any]], box: Box, stride: int) -> Any:
    """A box of the lattice, read in tiles so that a coarse lattice takes little memory."""
    side, result = max(2 * _TILE // stride, 1), None
    for tile in Box.of(box.shape).tiles(side, side):
        tile = tile.moved(box.top, box.left) & box
        values = read(tile.finer(stride) & scene.box)[::stride, ::stride]
        result = np.empty(box.shape, values.dtype) if result is None else result
        result[tile.within(box)] = values
    return result


def signs_of(
    patch: Patch, labels: list[int], boxes: NDArray[np.int64]
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Of glands in these boxes of the lattice: `GLAND_SIGNS`, and the label pixel of most doubt.

    That is negative for a gland that falls between the lattice's pixels.
    """
    kind = np.uint32 if patch.labels.dtype == np.uint32 else np.int64  # each type is compiled anew
    blank, corner = np.zeros(patch.box.shape, np.uint8), np.tile(patch.box[:2], 2)
    objects, contour = (blank if m is None else m for m in (patch.objects, patch.contour))
    signs, places = signs_in(
        np.ascontiguousarray(patch.labels, kind),
        np.ascontiguousarray(objects),
        np.ascontiguousarray(contour),
        np.array(labels, patch.labels.dtype).astype(kind),
        boxes.clip(corner, np.tile(patch.box[2:], 2)) - corner,
        patch.plane - corner,
        0.0 if patch.contour is None else float(patch.scale),
    )
    return signs, np.where(places < 0, -1, (places + corner[:2]) * patch.stride)


def gland_signs(patch: Patch, label: int) -> tuple[list[float], Place] | None:
    """The same for the one gland that a patch was cut for. None if it is off the lattice."""
    (signs,), ((row, column),) = signs_of(patch, [label], np.array([patch.box], np.int64))
    return (signs.tolist(), (int(row), int(column))) if row >= 0 else None


def miss_signs(scene: Scene, patch: Patch) -> Iterator[tuple[list[float], Place, Box]]:
    """For each unlabelled patch of some probability: `MISS_SIGNS`, its peak and its box."""
    assert scene.maps is not None
    assert patch.objects is not None
    taken, likely = patch.labels != 0, patch.objects >= _MISS_LEVEL
    if np.count_nonzero(likely & ~taken) < _MIN_MISS:
        return
    distance = masks.depth(~taken)
    likely &= distance > _MISS_CLEARANCE
    if np.count_nonzero(likely) < _MIN_MISS:
        return
    if scene.maps.labels:  # what the model had labelled, the user has removed on purpose
        predicted = sampled(scene, scene.maps.labels, patch.box, patch.stride) != 0
        likely &= masks.depth(~predicted) > _MISS_CLEARANCE
    names, _ = ndimage.label(likely)
    areas, boxes = np.bincount(names.ravel()), ndimage.find_objects(names)
    for name in np.flatnonzero(areas[1:] >= _MIN_MISS) + 1:
        rows, columns = boxes[name - 1]
        box = Box(rows.start, columns.start, rows.stop, columns.stop)
        box = box.grown(1).moved(patch.box.top, patch.box.left) & patch.box
        where, part = box.within(patch.box), patch.part(box)
        mask, objects = names[where] == name, patch.objects[where]
        depth = masks.depth(mask).clip(max=max(mask.shape))
        # A local measure, so that every window that holds the peak agrees on it.
        peak = np.where(mask, depth.clip(max=2 * RIM) * (objects + 64.0), 0).argmax()
        signs = [
            objects.flat[peak] / 255,
            objects[mask].mean() / 255,
            np.log(areas[name] / 256),
            edge_share(mask, np.equal(part.box, part.plane)),
            np.count_nonzero(distance[where][mask] <= _MISS_CLEARANCE + 1) / areas[name] ** 0.5,
            np.log(depth.max()),
        ]
        yield signs, part.place(peak), box.finer(patch.stride)
