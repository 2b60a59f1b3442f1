"""The size and shape of objects from their sums, for pixels of any height and width."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Shape
from napari_cmdnet.core.progress import core_count
from napari_cmdnet.measurement import kernels as k
from napari_cmdnet.measurement.region_stats import RegionStats

_MAX_POINTS_ON_ONE_THREAD = 5000

Values = NDArray[np.floating]
Spacing = tuple[float, float]
"""The height and width of a pixel of the labels."""


class Shapes(NamedTuple):
    """The size and shape of each object, in the unit of the spacing."""

    area: Values
    perimeter: Values
    major_axis: Values
    minor_axis: Values
    circularity: Values
    solidity: Values

    @property
    def sizes(self) -> tuple[Values, Values, Values, Values]:
        """The measures that have a unit: area, perimeter, major axis and minor axis."""
        return self.area, self.perimeter, self.major_axis, self.minor_axis

    def rescale(self, factor: float) -> "Shapes":
        """Return the same shapes with each length multiplied by `factor`."""
        return self._replace(
            area=self.area * factor**2,
            perimeter=self.perimeter * factor,
            major_axis=self.major_axis * factor,
            minor_axis=self.minor_axis * factor,
        )


def measure_shapes(stats: RegionStats, spacing: Spacing) -> Shapes:
    """Work out each object's size and shape, given the height and width of a pixel."""
    area = stats.pixels * (spacing[0] * spacing[1])
    perimeter = _perimeter(stats, spacing)
    major_axis, minor_axis = _ellipse_axes(stats, spacing)
    return Shapes(
        area=area,
        perimeter=perimeter,
        major_axis=major_axis,
        minor_axis=minor_axis,
        circularity=np.minimum(4 * np.pi * area / perimeter**2, 1),
        solidity=stats.pixels / stats.sums[:, k.HULL],
    )


def _perimeter(stats: RegionStats, spacing: Spacing) -> Values:
    """Crofton's formula: unlike a count of pixel edges, it does not lengthen a slanted outline."""
    down, across = (np.array(k.DIRECTIONS) * spacing).T
    angles = np.arctan2(down, across)
    angle_gaps = np.diff(angles, append=np.pi)
    line_spacing = spacing[0] * spacing[1] / np.hypot(down, across)
    weights = (angle_gaps + np.roll(angle_gaps, 1)) / 2 * line_spacing
    perimeter: Values = (stats.sums[:, k.EXITS :] * weights).sum(1)
    return perimeter


def _ellipse_axes(stats: RegionStats, spacing: Spacing) -> tuple[Values, Values]:
    """Return the major and minor axis of the ellipse with the same second moments."""
    n, y, x, yy, xy, xx = stats.sums[:, k.AREA : k.XX + 1].T.copy()
    top, left, bottom, right = stats.boxes.T.copy()
    # Moved to the object's corner while still whole numbers, which loses no digits on a slide.
    yy = yy - top * (2 * y - n * top)
    xx = xx - left * (2 * x - n * left)
    xy = xy - top * x - left * y + n * top * left
    mean_y = (y - n * top) / n
    mean_x = (x - n * left) / n
    # A pixel is a square and not a point, which adds 1/12.
    variance_y = (yy / n - mean_y * mean_y + 1 / 12) * spacing[0] ** 2
    variance_x = (xx / n - mean_x * mean_x + 1 / 12) * spacing[1] ** 2
    twice_covariance = 2 * (xy / n - mean_x * mean_y) * spacing[0] * spacing[1]
    spread = np.hypot(variance_y - variance_x, twice_covariance)
    has_overflowed = n * np.maximum(bottom - top, right - left) ** 2.0 >= 2.0**63
    spread[has_overflowed] = np.nan
    variance = variance_y + variance_x
    return np.sqrt(8 * (variance + spread)), np.sqrt(8 * (variance - spread))


def nearest_neighbour(centres: Values) -> Values:
    """Return the distance from each point to the closest other; NaN if there is none."""
    from scipy.spatial import KDTree

    if len(centres) < 2:
        return np.full(len(centres), np.nan)
    tree = KDTree(centres, balanced_tree=False, compact_nodes=False)
    workers = core_count() if len(centres) > _MAX_POINTS_ON_ONE_THREAD else 1
    distances: Values = tree.query(centres, [2], workers=workers)[0][:, 0]
    return distances


def cut_by_edge(stats: RegionStats, shape: Shape) -> NDArray[np.bool_]:
    """Return which objects touch an edge of labels of this shape."""
    return np.asarray((stats.boxes == (0, 0, *shape)).any(1))


def counting_points(
    stats: RegionStats, shape: Shape
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each object's top pixel, where it is counted, and whether that is its real top.

    If the top row runs into the image's upper, left or right edge, the object rises further in the
    next field, and is counted there.
    """
    top, start, stop = stats.sums[:, [k.TOP, k.TOP_START, k.TOP_STOP]].T
    is_real_top = (top > 0) & (start > 0) & (stop < shape[1])
    return np.column_stack((top, start)), is_real_top
