"""Distances and saddles in small dense windows."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

FAR = 1e6


def depth(mask: NDArray[np.bool_], edge_is_outside: bool = False) -> NDArray[np.float32]:
    """Each pixel's distance to the nearest one outside the mask, to within 3%."""
    field = np.full(np.add(mask.shape, 4), 0 if edge_is_outside else FAR, np.float32)
    np.multiply(mask, np.float32(FAR), out=field[2:-2, 2:-2])
    chamfer(field)
    return field[2:-2, 2:-2]


@njit(nogil=True, cache=True, fastmath=True)
def chamfer(field: NDArray[np.float32]) -> None:
    """Distances to the zeros, within a border of 2. Several times faster than SciPy's."""
    height, width = field.shape
    straight, diagonal, knight = np.float32(1), np.float32(2**0.5), np.float32(5**0.5)
    for way in (1, -1):
        for y in range(2, height - 2) if way > 0 else range(height - 3, 1, -1):
            row, near, far = field[y], field[y - way], field[y - 2 * way]
            for x in range(width - 4):
                jump = min(min(near[x], near[x + 4]), min(far[x + 1], far[x + 3])) + knight
                step = min(near[x + 2] + straight, min(near[x + 1], near[x + 3]) + diagonal)
                row[x + 2] = min(row[x + 2], min(jump, step))
            last = row[1] if way > 0 else row[width - 2]
            for x in range(2, width - 2) if way > 0 else range(width - 3, 1, -1):
                last = row[x] = min(row[x], last + straight)


def closed(mask: NDArray[np.bool_], radius: float) -> NDArray[np.bool_]:
    """With every gap filled that a disk of this radius cannot enter."""
    return mask | (depth(depth(~mask) <= radius) > radius + 0.5)


def opened(mask: NDArray[np.bool_], radius: float) -> NDArray[np.bool_]:
    """Without the parts into which a disk of this radius does not fit."""
    return ~closed(~mask, radius)


@njit(nogil=True, cache=True)
def deepest_saddle(height: NDArray[np.uint8], min_area: int) -> tuple[np.int64, ...]:
    """Where two hills of at least `min_area` pixels meet, furthest below the lower one's top.

    Returns that top, the saddle's height and its flat index; zeros if there is one hill. Pixels of
    height 0 are left out, and the array's border must be 0.
    """
    flat, width = height.ravel(), height.shape[1]
    begins = np.zeros(257, np.int64)
    for value in flat:
        begins[256 - value] += 1
    begins = np.cumsum(begins)
    order = np.empty(begins[255], np.int32)
    for pixel, value in enumerate(flat):
        if value:
            order[begins[255 - value]] = pixel
            begins[255 - value] += 1
    parent, size = np.full(len(flat), -1, np.int32), np.ones(len(flat), np.int32)
    best = (np.int64(0), np.int64(0), np.int64(0))
    for pixel in order:  # a hill's root is its top
        parent[pixel] = root = pixel
        for other in (pixel - width, pixel - 1, pixel + 1, pixel + width):
            if parent[other] < 0:
                continue
            while parent[other] != other:
                parent[other] = parent[parent[other]]
                other = parent[other]
            if other != root:
                root, lower = (other, root) if flat[other] >= flat[root] else (root, other)
                top, saddle = np.int64(flat[lower]), np.int64(flat[pixel])
                if top - saddle > best[0] - best[1] and min(size[root], size[lower]) >= min_area:
                    best = (top, saddle, np.int64(pixel))
                parent[lower] = root
                size[root] += size[lower]
    return best
