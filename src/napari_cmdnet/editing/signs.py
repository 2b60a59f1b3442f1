"""What can be seen of a gland or a possible miss, without the truth, that says it may be wrong.

All is measured on a lattice of about the model's resolution that is anchored at the plane's origin,
so the result does not depend on which window was read.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.editing import masks
from napari_cmdnet.editing.scene import Scene
from napari_cmdnet.geometry import Box

GLAND_SIGNS = (
    "unsure",
    "smallness",
    "at_edge",
    "thinness",
    "inner_contour",
    "inner_ridge",
    "core_waist",
    "waist",
    "open_outline",
    "spill",
    "weak_wall",
    "touching",
    "pocket",
    "haze",
)
MISS_SIGNS = ("peak", "mean", "size", "at_edge", "touching", "depth")
RIM = 4
"""Lattice pixels around a gland that belong to its signs."""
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

    def edge_share(self, mask: NDArray[np.bool_]) -> float:
        """How much of the plane's edge a mask holds, against its own size."""
        sides = mask[0], mask[:, 0], mask[-1], mask[:, -1]
        cut = sum(s.sum() for s, a, b in zip(sides, self.box, self.plane, strict=True) if a == b)
        return float(min(cut / np.count_nonzero(mask) ** 0.5, 3))


def sampled(scene: Scene, read: Callable[[Box], NDArray[Any]], box: Box, stride: int) -> Any:
    """A box of the lattice, read in tiles so that a coarse lattice takes little memory."""
    side, result = max(2 * _TILE // stride, 1), None
    for tile in Box.of(box.shape).tiles(side, side):
        tile = tile.moved(box.top, box.left) & box
        values = read(tile.finer(stride) & scene.box)[::stride, ::stride]
        result = np.empty(box.shape, values.dtype) if result is None else result
        result[tile.within(box)] = values
    return result


def gland_signs(patch: Patch, label: int) -> tuple[list[float], Place] | None:
    """In the order of `GLAND_SIGNS`, and the place of most doubt. None if off the lattice."""
    mask = patch.labels == label
    area = int(np.count_nonzero(mask))
    if not area:
        return None
    depth = masks.depth(mask).clip(max=max(mask.shape))
    waist, place = _waist(depth, area)
    seen = dict.fromkeys(GLAND_SIGNS, 0.0)
    blank = np.zeros(mask.shape, np.uint8)
    objects, contour = (blank if m is None else m.copy() for m in (patch.objects, patch.contour))
    sums = _sums(depth, masks.depth(~mask), patch.labels != 0, objects, contour)
    (_, unsure), (inner, inner_contour), (rim, open_rim), (ring, spill), (wall, weak) = sums
    seen["at_edge"] = patch.edge_share(mask)
    seen["thinness"] = np.log(area / depth.max() ** 2)
    seen["waist"] = waist
    seen["touching"] = wall / max(ring + wall, 1)
    if patch.contour is not None:
        seen["unsure"] = np.log(unsure / area + 0.003)
        seen["smallness"] = np.log(4096 / max(area * patch.scale**2, 256))
        seen["inner_contour"] = np.log((inner_contour + 0.1) / (inner + 10) + 0.001)
        seen["open_outline"] = open_rim / max(rim, 1)
        seen["spill"] = spill / max(ring, 1)
        seen["weak_wall"] = np.sqrt(weak / area**0.5)
        seen["inner_ridge"] = np.sqrt((contour * (depth > 2 * RIM)).max() / 255)
        seen["haze"] = np.log((objects * (255.0 - objects)).mean() / 255**2 + 0.002)
        # A pocket behind a contour is a gland whose core was too small to be one of its own.
        calm = np.pad(np.where(mask, np.minimum(255 - contour, objects).clip(1), 0), 1)
        top, saddle, _ = masks.deepest_saddle(calm, 12)
        seen["pocket"] = np.sqrt((top - saddle) / 255)
        core = masks.depth(mask & (contour < 24) & (objects > 200)).clip(max=max(mask.shape))
        seen["core_waist"], between = _waist(core, area)
        if seen["core_waist"] > max(waist, 0.3) and mask.flat[between]:
            place = between
    return [*seen.values()], patch.place(place)


def _waist(depth: NDArray[np.float32], area: int) -> tuple[float, int]:
    """From 0 to 1, how far a shape narrows between two lobes; and there, or else its middle."""
    height = np.zeros(np.add(depth.shape, 2), np.uint8)
    height[1:-1, 1:-1] = np.ceil(depth * (254 / max(depth.max(), 1)))
    top, saddle, index = map(int, masks.deepest_saddle(height, area // 50))
    if top - saddle < 40:
        return (top - saddle) / 254, int(depth.argmax())
    row, column = np.unravel_index(index, height.shape)
    return (top - saddle) / 254, int(np.ravel_multi_index((row - 1, column - 1), depth.shape))


@njit(nogil=True, cache=True)
def _sums(
    depth: NDArray[np.float32],
    distance: NDArray[np.float32],
    taken: NDArray[np.bool_],
    objects: NDArray[np.uint8],
    contour: NDArray[np.uint8],
) -> NDArray[np.float64]:
    """Pixel count and summed doubt of: the gland, its inside, rim, free ring and shared walls."""
    sums = np.zeros((5, 2))
    for y in range(depth.shape[0]):
        for x in range(depth.shape[1]):
            likely, edge = objects[y, x] / 255, contour[y, x] / 255
            if depth[y, x]:
                sums[0, 0] += 1
                sums[0, 1] += 1 - likely
                if depth[y, x] > RIM:
                    sums[1, 0] += 1
                    sums[1, 1] += edge
                elif depth[y, x] < 1.5:
                    sums[2, 0] += 1
                    sums[2, 1] += 1 - edge
            elif RIM - 2 < distance[y, x] <= RIM:
                sums[3 + taken[y, x], 0] += 1
                sums[3 + taken[y, x], 1] += likely * (1 - edge) if taken[y, x] else likely
    return sums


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
            part.edge_share(mask),
            np.count_nonzero(distance[where][mask] <= _MISS_CLEARANCE + 1) / areas[name] ** 0.5,
            np.log(depth.max()),
        ]
        yield signs, part.place(peak), box.finer(patch.stride)
