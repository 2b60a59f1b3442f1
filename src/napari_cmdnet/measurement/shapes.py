"""Size and shape from a tally, for pixels of any height and width."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.core.progress import core_count
from napari_cmdnet.measurement import kernels as k
from napari_cmdnet.measurement.region_stats import Tally

_FEW = 5000

Values = NDArray[np.floating]
Spacing = tuple[float, float]


class Shapes(NamedTuple):
    """In the unit of the spacing."""

    area: Values
    perimeter: Values
    major_axis: Values
    minor_axis: Values
    circularity: Values
    solidity: Values

    def times(self, factor: float) -> "Shapes":
        return Shapes(
            self.area * factor**2,
            self.perimeter * factor,
            self.major_axis * factor,
            self.minor_axis * factor,
            self.circularity,
            self.solidity,
        )


def shapes(found: Tally, spacing: Spacing) -> Shapes:
    """`spacing` is the height and width of a pixel of the labels."""
    area, perimeter = found.pixels * (spacing[0] * spacing[1]), _perimeter(found, spacing)
    circularity = np.minimum(4 * np.pi * area / perimeter**2, 1)
    solidity = found.pixels / found.sums[:, k.HULL]
    return Shapes(area, perimeter, *_axes(found, spacing), circularity, solidity)


def _perimeter(found: Tally, spacing: Spacing) -> Values:
    """Crofton's formula: unlike a count of pixel edges, it does not lengthen a slanted outline."""
    down, across = (np.array(k.STEPS) * spacing).T
    angles = np.arctan2(down, across)
    gaps = np.diff(angles, append=np.pi)
    between_lines = spacing[0] * spacing[1] / np.hypot(down, across)
    weights = (gaps + np.roll(gaps, 1)) / 2 * between_lines
    perimeter: Values = (found.sums[:, k.EXITS :] * weights).sum(1)
    return perimeter


def _axes(found: Tally, spacing: Spacing) -> tuple[Values, Values]:
    """Of the ellipse with the same second moments."""
    n, y, x, yy, xy, xx = found.sums[:, k.AREA : k.XX + 1].T.copy()
    top, left, bottom, right = found.boxes.T.copy()
    # Moved to the object's corner while still whole numbers, which loses no digits on a slide.
    yy, xx = yy - top * (2 * y - n * top), xx - left * (2 * x - n * left)
    xy = xy - top * x - left * y + n * top * left
    y, x = (y - n * top) / n, (x - n * left) / n
    down = (yy / n - y * y + 1 / 12) * spacing[0] ** 2
    across = (xx / n - x * x + 1 / 12) * spacing[1] ** 2
    spread = np.hypot(down - across, 2 * (xy / n - x * y) * spacing[0] * spacing[1])
    has_overflowed = n * np.maximum(bottom - top, right - left) ** 2.0 >= 2.0**63
    spread[has_overflowed] = np.nan
    return np.sqrt(8 * (down + across + spread)), np.sqrt(8 * (down + across - spread))


def nearest_neighbour(centres: Values) -> Values:
    """From each point to the nearest other; NaN if there is none."""
    from scipy.spatial import KDTree

    if len(centres) < 2:
        return np.full(len(centres), np.nan)
    tree = KDTree(centres, balanced_tree=False, compact_nodes=False)
    workers = core_count() if len(centres) > _FEW else 1
    distances: Values = tree.query(centres, [2], workers=workers)[0][:, 0]
    return distances


def cut_by_edge(found: Tally, shape: Shape) -> NDArray[np.bool_]:
    return np.asarray((found.boxes == (0, 0, *shape)).any(1))


def counting_points(found: Tally, shape: Shape) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Each object's top pixel, and whether that is the object's real top.

    If the top row runs into the image's upper, left or right edge, the object rises further in the
    next field, and is counted there.
    """
    top, start, stop = found.sums[:, [k.TOP, k.TOP_START, k.TOP_STOP]].T
    return np.column_stack((top, start)), (top > 0) & (start > 0) & (stop < shape[1])
