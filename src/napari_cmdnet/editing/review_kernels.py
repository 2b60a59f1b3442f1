"""The numba kernels that measure glands for the review queue.

Many glands are measured in one call, which releases the GIL. The weights of `review_scores` were
fitted to exactly these formulas, so changing one means fitting them again.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.editing.distance import FAR, chamfer, deepest_saddle
from napari_cmdnet.editing.scene import Labels

GLAND_FEATURES = (
    "unsure",  # low object probability inside it
    "smallness",  # small area
    "at_edge",  # how much of it lies along the plane's edge
    "thinness",  # its area against the largest disk inside it
    "inner_contour",  # the mean contour probability away from its outline
    "inner_ridge",  # the highest contour probability deep inside it
    "core_waist",  # how far its confident, contour-free part narrows between two lobes
    "waist",  # how far its shape narrows between two lobes
    "open_outline",  # low contour probability along its outline
    "spill",  # object probability in the background round it
    "weak_wall",  # object probability, without a contour, in the glands beside it
    "touching",  # the share of the ring round it that other glands take
    "pocket",  # how well a contour walls a part of it off
    "haze",  # object probability near one half, anywhere in its window
)
"""The features of a gland, in order."""
_UNSURE, _SMALLNESS, _AT_EDGE, _THINNESS, _INNER_CONTOUR, _INNER_RIDGE, _CORE_WAIST = range(7)
_WAIST, _OPEN_OUTLINE, _SPILL, _WEAK_WALL, _TOUCHING, _POCKET, _HAZE = range(7, 14)

LEAST_UNSURE = 0.003
"""Added before the logarithm is taken for `unsure`."""
RIM = 4
"""The lattice pixels round a gland that its features depend on."""

_GLAND, _INSIDE, _OUTLINE, _FREE_RING, _TAKEN_RING = range(5)
"""The rows of `_zone_sums`."""

Mask = NDArray[np.bool_]
Map = NDArray[np.uint8]
Distances = NDArray[np.float32]


@njit(nogil=True, cache=True)
def measure_windows(
    labels: Labels,
    objects: Map,
    contour: Map,
    wanted: Labels,
    windows: NDArray[np.int64],
    plane: NDArray[np.int64],
    scale: float,
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
    """Measure each wanted gland in its own window of the arrays.

    Args:
        labels: A patch of the lattice.
        objects: The object map of the same patch.
        contour: Its contour map.
        wanted: The labels to measure.
        windows: Shape (glands, 4): a box round each, in the patch's pixels.
        plane: The box of the whole lattice, in the patch's pixels.
        scale: The model's pixels per lattice pixel, or 0 if the maps are blank.

    Returns:
        A row of `GLAND_FEATURES` for each gland, its pixel of most doubt, or -1 if it has none,
        and its number of pixels.
    """
    features = np.zeros((len(wanted), len(GLAND_FEATURES)))
    places = np.full((len(wanted), 2), -1)
    areas = np.zeros(len(wanted), np.int64)
    for gland in range(len(wanted)):
        top, left, bottom, right = windows[gland]
        window = labels[top:bottom, left:right]
        mask = window == wanted[gland]
        area = int(np.count_nonzero(mask))
        areas[gland] = area
        if area:
            own_objects = objects[top:bottom, left:right].copy()
            own_contour = contour[top:bottom, left:right].copy()
            features[gland, _AT_EDGE] = edge_share(mask, windows[gland] == plane)
            place = _measure_gland(
                mask, window != 0, own_objects, own_contour, area, scale, features[gland]
            )
            row, column = divmod(place, right - left)
            places[gland, 0] = top + row
            places[gland, 1] = left + column
    return features, places, areas


@njit(nogil=True, cache=True)
def edge_share(mask: Mask, is_edge: Mask) -> float:
    """Return a mask's pixels on the plane's edge, over the root of its area, and at most 3.

    `is_edge` says which of the array's top, left, bottom and right are edges of the plane.
    """
    on_edge = mask[0].sum() * is_edge[0] + mask[:, 0].sum() * is_edge[1]
    on_edge += mask[-1].sum() * is_edge[2] + mask[:, -1].sum() * is_edge[3]
    return min(on_edge / np.count_nonzero(mask) ** 0.5, 3)


@njit(nogil=True, cache=True)
def _measure_gland(
    mask: Mask,
    taken: Mask,
    objects: Map,
    contour: Map,
    area: int,
    scale: float,
    features: NDArray[np.float64],
) -> int:
    """Fill in all `features` but `at_edge`, and return the flat index of the most doubt.

    `mask` is the gland, and `taken` is every labelled pixel.
    """
    height, width = mask.shape
    to_outline = _distance_transform(mask, max(height, width))
    to_gland = _distance_transform(~mask, FAR)
    waist, place = _waist(to_outline, area)
    sums = _zone_sums(to_outline, to_gland, taken, objects, contour)
    _, unsure = sums[_GLAND]
    inside_area, inner_contour = sums[_INSIDE]
    outline_area, open_outline = sums[_OUTLINE]
    free_area, spill = sums[_FREE_RING]
    taken_area, weak_wall = sums[_TAKEN_RING]

    features[_WAIST] = waist
    features[_THINNESS] = np.log(area / to_outline.max() ** 2)
    features[_TOUCHING] = taken_area / max(free_area + taken_area, 1)
    if not scale:
        return place

    # A pocket behind a contour is a gland whose core was too small to be one of its own.
    confidence = np.zeros((height + 2, width + 2), np.uint8)
    core = np.empty_like(mask)
    ridge = 0
    haze = 0
    for y in range(height):
        for x in range(width):
            likely = int(objects[y, x])
            edge = int(contour[y, x])
            haze += likely * (255 - likely)
            ridge = max(ridge, edge * (to_outline[y, x] > 2 * RIM))
            confidence[y + 1, x + 1] = max(min(255 - edge, likely), 1) * mask[y, x]
            core[y, x] = mask[y, x] and edge < 24 and likely > 200
    top, saddle, _ = deepest_saddle(confidence, 12)
    core_waist, core_place = _waist(_distance_transform(core, max(height, width)), area)

    features[_UNSURE] = np.log(unsure / area + LEAST_UNSURE)
    features[_SMALLNESS] = np.log(4096 / max(area * scale**2, 256))
    features[_INNER_CONTOUR] = np.log((inner_contour + 0.1) / (inside_area + 10) + 0.001)
    features[_OPEN_OUTLINE] = open_outline / max(outline_area, 1)
    features[_SPILL] = spill / max(free_area, 1)
    features[_WEAK_WALL] = np.sqrt(weak_wall / area**0.5)
    features[_INNER_RIDGE] = np.sqrt(ridge / 255)
    features[_HAZE] = np.log(haze / mask.size / 255**2 + 0.002)
    features[_POCKET] = np.sqrt((top - saddle) / 255)
    features[_CORE_WAIST] = core_waist
    if core_waist > max(waist, 0.3) and mask.flat[core_place]:
        return core_place
    return place


@njit(nogil=True, cache=True)
def _distance_transform(mask: Mask, limit: float) -> Distances:
    """Return each pixel's distance to the nearest one outside the mask, up to `limit`."""
    height, width = mask.shape
    padded = np.full((height + 4, width + 4), FAR, np.float32)
    for y in range(height):
        for x in range(width):
            padded[y + 2, x + 2] = FAR * mask[y, x]
    chamfer(padded)
    return np.minimum(padded[2:-2, 2:-2], np.float32(limit))


@njit(nogil=True, cache=True)
def _waist(to_outline: Distances, area: int) -> tuple[float, int]:
    """Return how far a shape narrows between two lobes, from 0 to 1, and the flat index of where.

    For a shape that hardly narrows, the index is that of its middle.
    """
    rows, columns = to_outline.shape
    middle = int(to_outline.argmax())
    height = np.zeros((rows + 2, columns + 2), np.uint8)
    factor = np.float32(254) / max(to_outline.flat[middle], np.float32(1))
    for y in range(rows):
        for x in range(columns):
            height[y + 1, x + 1] = np.ceil(to_outline[y, x] * factor)
    top, saddle, padded_index = deepest_saddle(height, area // 50)
    narrowing = top - saddle
    row, column = divmod(padded_index, columns + 2)
    place = middle if narrowing < 40 else (row - 1) * columns + column - 1
    return narrowing / 254, place


@njit(nogil=True, cache=True)
def _zone_sums(
    to_outline: Distances, to_gland: Distances, taken: Mask, objects: Map, contour: Map
) -> NDArray[np.float64]:
    """Return the pixel count and the summed doubt of each zone, with shape (5, 2).

    The zones are the gland, its inside, its outline, and the free and the labelled part of a ring
    round it.
    """
    sums = np.zeros((5, 2))
    for y in range(to_outline.shape[0]):
        for x in range(to_outline.shape[1]):
            likely = objects[y, x] / 255
            edge = contour[y, x] / 255
            if to_outline[y, x]:
                sums[_GLAND, 0] += 1
                sums[_GLAND, 1] += 1 - likely
                if to_outline[y, x] > RIM:
                    sums[_INSIDE, 0] += 1
                    sums[_INSIDE, 1] += edge
                elif to_outline[y, x] < 1.5:
                    sums[_OUTLINE, 0] += 1
                    sums[_OUTLINE, 1] += 1 - edge
            elif RIM - 2 < to_gland[y, x] <= RIM:
                if taken[y, x]:
                    sums[_TAKEN_RING, 0] += 1
                    sums[_TAKEN_RING, 1] += likely * (1 - edge)
                else:
                    sums[_FREE_RING, 0] += 1
                    sums[_FREE_RING, 1] += likely
    return sums
