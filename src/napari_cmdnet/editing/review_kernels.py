"""The signs of many glands in one call, which other threads may run beside."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.editing.distance import FAR, chamfer, deepest_saddle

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
_UNSURE, _SMALLNESS, _AT_EDGE, _THINNESS, _INNER_CONTOUR, _INNER_RIDGE, _CORE_WAIST = range(7)
_WAIST, _OPEN_OUTLINE, _SPILL, _WEAK_WALL, _TOUCHING, _POCKET, _HAZE = range(7, 14)
RIM = 4
"""Lattice pixels around a gland that belong to its signs."""

Map = NDArray[np.uint8]
Field = NDArray[np.float32]


@njit(nogil=True, cache=True)
def signs_in(
    labels: NDArray[Any],
    objects: Map,
    contour: Map,
    names: NDArray[Any],
    windows: NDArray[np.int64],
    plane: NDArray[np.int64],
    scale: float,
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """For each name and its box: `GLAND_SIGNS`, and the pixel of most doubt, or -1 if it has none.

    `plane` is the box of the whole lattice. A `scale` of 0 says that the maps are blank.
    """
    signs, places = np.zeros((len(names), len(GLAND_SIGNS))), np.full((len(names), 2), -1)
    for gland in range(len(names)):
        top, left, bottom, right = windows[gland]
        own = labels[top:bottom, left:right]
        mask = own == names[gland]
        area = int(np.count_nonzero(mask))
        if area:
            likely = objects[top:bottom, left:right].copy()
            edge = contour[top:bottom, left:right].copy()
            at_edge = edge_share(mask, windows[gland] == plane)
            place = _measure(mask, own != 0, likely, edge, area, at_edge, scale, signs[gland])
            row, column = divmod(place, right - left)
            places[gland, 0], places[gland, 1] = top + row, left + column
    return signs, places


@njit(nogil=True, cache=True)
def edge_share(mask: NDArray[np.bool_], is_edge: NDArray[np.bool_]) -> float:
    """How much of the plane's edge a mask holds, against its own size."""
    cut = mask[0].sum() * is_edge[0] + mask[:, 0].sum() * is_edge[1]
    cut += mask[-1].sum() * is_edge[2] + mask[:, -1].sum() * is_edge[3]
    return min(cut / np.count_nonzero(mask) ** 0.5, 3)


@njit(nogil=True, cache=True)
def _measure(
    mask: NDArray[np.bool_],
    taken: NDArray[np.bool_],
    objects: Map,
    contour: Map,
    area: int,
    at_edge: float,
    scale: float,
    signs: NDArray[np.float64],
) -> int:
    """Fill `signs`, and return the flat index of the place of most doubt."""
    depth = _depth(mask, max(mask.shape))
    waist, place = _waist(depth, area)
    sums = _sums(depth, _depth(~mask, FAR), taken, objects, contour)
    (_, unsure), (inner, inner_contour), (rim, open_rim), (ring, spill), (wall, weak) = sums
    signs[_AT_EDGE], signs[_WAIST] = at_edge, waist
    signs[_THINNESS] = np.log(area / depth.max() ** 2)
    signs[_TOUCHING] = wall / max(ring + wall, 1)
    if not scale:
        return place
    # A pocket behind a contour is a gland whose core was too small to be one of its own.
    calm, core = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), np.uint8), np.empty_like(mask)
    ridge = haze = 0
    for y in range(mask.shape[0]):
        for x in range(mask.shape[1]):
            likely, edge = int(objects[y, x]), int(contour[y, x])
            haze += likely * (255 - likely)
            ridge = max(ridge, edge * (depth[y, x] > 2 * RIM))
            calm[y + 1, x + 1] = max(min(255 - edge, likely), 1) * mask[y, x]
            core[y, x] = mask[y, x] and edge < 24 and likely > 200
    top, saddle, _ = deepest_saddle(calm, 12)
    signs[_UNSURE] = np.log(unsure / area + 0.003)
    signs[_SMALLNESS] = np.log(4096 / max(area * scale**2, 256))
    signs[_INNER_CONTOUR] = np.log((inner_contour + 0.1) / (inner + 10) + 0.001)
    signs[_OPEN_OUTLINE] = open_rim / max(rim, 1)
    signs[_SPILL] = spill / max(ring, 1)
    signs[_WEAK_WALL] = np.sqrt(weak / area**0.5)
    signs[_INNER_RIDGE] = np.sqrt(ridge / 255)
    signs[_HAZE] = np.log(haze / mask.size / 255**2 + 0.002)
    signs[_POCKET] = np.sqrt((top - saddle) / 255)
    signs[_CORE_WAIST], between = _waist(_depth(core, max(mask.shape)), area)
    return between if signs[_CORE_WAIST] > max(waist, 0.3) and mask.flat[between] else place


@njit(nogil=True, cache=True)
def _depth(mask: NDArray[np.bool_], most: float) -> Field:
    height, width = mask.shape
    field = np.full((height + 4, width + 4), FAR, np.float32)
    for y in range(height):
        for x in range(width):
            field[y + 2, x + 2] = FAR * mask[y, x]
    chamfer(field)
    return np.minimum(field[2:-2, 2:-2], np.float32(most))


@njit(nogil=True, cache=True)
def _waist(depth: Field, area: int) -> tuple[float, int]:
    """From 0 to 1, how far a shape narrows between two lobes; and there, or else its middle."""
    (rows, columns), middle = depth.shape, int(depth.argmax())
    height = np.zeros((rows + 2, columns + 2), np.uint8)
    factor = np.float32(254) / max(depth.flat[middle], np.float32(1))
    for y in range(rows):
        for x in range(columns):
            height[y + 1, x + 1] = np.ceil(depth[y, x] * factor)
    top, saddle, index = deepest_saddle(height, area // 50)
    row, column = divmod(index, columns + 2)
    return (top - saddle) / 254, middle if top - saddle < 40 else (row - 1) * columns + column - 1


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
