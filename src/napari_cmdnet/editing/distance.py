"""Distance transforms, morphology with disks, and saddle points, for small dense windows."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

FAR = 1e6
"""Stands for an infinite distance."""


def distance_transform(
    mask: NDArray[np.bool_], edge_is_outside: bool = False
) -> NDArray[np.float32]:
    """Return each pixel's distance to the nearest one outside the mask, to within 3%.

    Args:
        mask: The pixels to measure. The others get 0.
        edge_is_outside: Whether all beyond the array's edge counts as outside the mask.
    """
    padded = np.full(np.add(mask.shape, 4), 0 if edge_is_outside else FAR, np.float32)
    np.multiply(mask, np.float32(FAR), out=padded[2:-2, 2:-2])
    chamfer(padded)
    return padded[2:-2, 2:-2]


@njit(nogil=True, cache=True, fastmath=True)
def chamfer(field: NDArray[np.float32]) -> None:
    """Replace `FAR` in place by the 5×5 chamfer distance to the nearest zero.

    A border of 2 pixels is read but not written. It is several times faster than SciPy's.
    """
    height, width = field.shape
    straight = np.float32(1)
    diagonal = np.float32(2**0.5)
    knight = np.float32(5**0.5)
    for direction in (1, -1):  # from the top left, then from the bottom right
        for y in range(2, height - 2) if direction > 0 else range(height - 3, 1, -1):
            row = field[y]
            near = field[y - direction]
            far = field[y - 2 * direction]
            for x in range(width - 4):
                jump = min(min(near[x], near[x + 4]), min(far[x + 1], far[x + 3])) + knight
                step = min(near[x + 2] + straight, min(near[x + 1], near[x + 3]) + diagonal)
                row[x + 2] = min(row[x + 2], min(jump, step))
            previous = row[1] if direction > 0 else row[width - 2]
            for x in range(2, width - 2) if direction > 0 else range(width - 3, 1, -1):
                previous = min(row[x], previous + straight)
                row[x] = previous


def binary_closing(mask: NDArray[np.bool_], radius: float) -> NDArray[np.bool_]:
    """Fill every gap that a disk of this radius cannot enter."""
    dilated = distance_transform(~mask) <= radius
    return mask | (distance_transform(dilated) > radius + 0.5)


def binary_opening(mask: NDArray[np.bool_], radius: float) -> NDArray[np.bool_]:
    """Remove the parts into which a disk of this radius does not fit."""
    return ~binary_closing(~mask, radius)


@njit(nogil=True, cache=True)
def deepest_saddle(height: NDArray[np.uint8], min_area: int) -> tuple[np.int64, ...]:
    """Find where two hills meet furthest below the top of the lower one.

    Args:
        height: The landscape. Pixels of height 0 are left out, and the border must be 0.
        min_area: The pixels that each hill must have where they meet.

    Returns:
        The lower hill's top, the saddle's height and its flat index; zeros if there is one hill.
    """
    flat = height.ravel()
    width = height.shape[1]

    # A counting sort, from the highest pixel down.
    begins = np.zeros(257, np.int64)
    for value in flat:
        begins[256 - value] += 1
    begins = np.cumsum(begins)
    order = np.empty(begins[255], np.int32)
    for pixel, value in enumerate(flat):
        if value:
            order[begins[255 - value]] = pixel
            begins[255 - value] += 1

    # Union-find in that order, so a hill's root is its top.
    parent = np.full(len(flat), -1, np.int32)
    size = np.ones(len(flat), np.int32)
    best = (np.int64(0), np.int64(0), np.int64(0))
    for pixel in order:
        parent[pixel] = pixel
        root = pixel
        for other in (pixel - width, pixel - 1, pixel + 1, pixel + width):
            if parent[other] < 0:
                continue
            while parent[other] != other:
                parent[other] = parent[parent[other]]
                other = parent[other]
            if other != root:
                root, lower = (other, root) if flat[other] >= flat[root] else (root, other)
                top = np.int64(flat[lower])
                saddle = np.int64(flat[pixel])
                if top - saddle > best[0] - best[1] and min(size[root], size[lower]) >= min_area:
                    best = (top, saddle, np.int64(pixel))
                parent[lower] = root
                size[root] += size[lower]
    return best
