"""Shapes that another program has drawn, and the pixels that they cover."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Grid
from napari_cmdnet.runs import Runs
from napari_cmdnet.storage.tracing import Polygon

MAX_FILE_BYTES = 2 << 30
MAX_VERTICES, MAX_VERTICES_PER_SHAPE = 30_000_000, 1_000_000
MAX_CROSSINGS = 20_000_000
"""How often the outline of one polygon may cross a row of pixels."""
_MAX_COORDINATE = 1e9


@dataclass(frozen=True, eq=False)
class Drawing:
    """Coordinates are (x, y) in image pixels, where pixel i spans i to i + 1."""

    polygons: list[Polygon]
    """As they are in the file: rings may be open, and may cross themselves."""
    name: str = ""
    category: str = ""
    kind: str = ""
    """QuPath's type of object, such as "annotation" or "PathDetectionObject"."""
    label: int | None = None
    """The number that it had when we exported it."""
    plane: tuple[int, int] | None = None
    """(z, t), if the file says."""
    even_odd: bool = False
    """Whether what a shell encloses twice is outside, as in ImageJ."""

    @cached_property
    def geometry(self) -> Any:
        """A valid shapely Polygon or MultiPolygon."""
        import shapely

        parts = [shapely.Polygon(shell, holes) for shell, *holes in self.polygons]
        return shapely.union_all(
            shapely.make_valid(parts, method="structure", keep_collapsed=False)
        )

    def runs(self, grid: Grid) -> Runs:
        """The grid pixels whose centres it covers. Those of different polygons may overlap."""
        found = []
        for rings in self.polygons:
            ends = np.cumsum([len(ring) for ring in rings])
            points = np.concatenate(rings) / grid.step[::-1]
            runs, fits = _scan(points, ends, *grid.shape, self.even_odd)
            if not fits:
                raise InputError(
                    f"An outline crosses rows of pixels over {MAX_CROSSINGS:,} times, which is "
                    "the limit. Simplify it."
                )
            found.append(runs)
        return found[0] if len(found) == 1 else np.concatenate(found)


@dataclass
class Drawings:
    """The contents of a file."""

    path: Path
    shapes: list[Drawing] = field(default_factory=list)
    without_area: int = 0
    """Points, lines and the like, which are left out."""
    export: dict[str, Any] = field(default_factory=dict)
    """Our record, if we wrote the file."""
    _vertices: int = 0

    def count(self, vertices: int) -> None:
        self._vertices += vertices
        check_vertices(self.path, self._vertices)
        if vertices > MAX_VERTICES_PER_SHAPE:
            raise InputError(
                f"A shape in {self.path} is past the limit of {MAX_VERTICES_PER_SHAPE:,} vertices."
            )

    def add(self, polygons: Iterable[Polygon], **fields: Any) -> None:
        kept = [
            [rings[0], *filter(_has_area, rings[1:])]
            for rings in polygons
            if rings and _has_area(rings[0])
        ]
        if kept:
            self.shapes.append(Drawing(kept, **fields))
        else:
            self.without_area += 1


def check_vertices(path: Path, count: int) -> None:
    if count > MAX_VERTICES:
        raise InputError(f"{path} is past the limit of {MAX_VERTICES:,} vertices. Split it.")


def check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than the limit for outlines, {MAX_FILE_BYTES >> 30} GB."
        )


def checked_ring(vertices: Any) -> NDArray[np.float64]:
    ring = np.array(vertices if len(vertices) else np.empty((0, 2)), np.float64)
    if ring.ndim != 2 or ring.shape[1] < 2:
        raise ValueError("an outline is not a list of (x, y) points")
    if not np.abs(ring).max(initial=0) < _MAX_COORDINATE:
        raise ValueError("a coordinate is missing, infinite or far too large")
    return np.ascontiguousarray(ring[:, :2])


@njit(nogil=True, cache=True)
def _has_area(ring: NDArray[np.float64]) -> bool:
    """Not the signed area, in which the halves of a figure of eight cancel."""
    for i in range(1, len(ring) - 1):
        ax, ay = ring[i, 0] - ring[0, 0], ring[i, 1] - ring[0, 1]
        if abs(ax * (ring[i + 1, 1] - ring[0, 1]) - ay * (ring[i + 1, 0] - ring[0, 0])) > 1e-9:
            return True
    return False


@njit(nogil=True, cache=True)
def _scan(
    points: NDArray[np.float64], ends: NDArray[np.int64], height: int, width: int, even_odd: bool
) -> tuple[Runs, bool]:
    """Runs inside the first ring and outside the others; False if there would be too many."""
    following = np.arange(1, len(points) + 1)
    for ring in range(len(ends)):
        following[ends[ring] - 1] = ends[ring - 1] if ring else 0
    rows = np.ceil(points[:, 1] - 0.5).clip(0, height).astype(np.int64)
    total = np.abs(rows[following] - rows).sum()
    if total > MAX_CROSSINGS:
        return np.empty((0, 3), np.int32), False
    # Each crossing is one number, so that one sort orders them: row, column, then its kind.
    crossings, count = np.empty(total, np.int64), 0
    for a in range(len(points)):
        b = following[a]
        kind = 2 if a >= ends[0] or even_odd else int(rows[b] > rows[a])
        for row in range(min(rows[a], rows[b]), max(rows[a], rows[b])):
            share = (row + 0.5 - points[a, 1]) / (points[b, 1] - points[a, 1])
            x = points[a, 0] + share * (points[b, 0] - points[a, 0])
            column = int(min(max(np.ceil(x - 0.5), 0), width))
            crossings[count] = (row << 32 | column) << 2 | kind
            count += 1
    crossings.sort()
    runs, count, winding, odd = np.empty((total, 3), np.int32), 0, 0, False
    for i in range(total - 1):
        kind, here, then = crossings[i] & 3, crossings[i] >> 2, crossings[i + 1] >> 2
        winding += (kind == 1) - (kind == 0)
        odd ^= kind == 2
        if then > here and (odd if even_odd else winding != 0 and not odd):
            runs[count] = here >> 32, here & 0xFFFFFFFF, then & 0xFFFFFFFF
            count += 1
    return runs[:count].copy(), True
