"""Shapes that another program has drawn, and the plane of labels that they make."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.arrays import LazyArray, box_of
from napari_cmdnet.core.contours import Polygon
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.label_index import label_runs
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.core.rasterize import scan
from napari_cmdnet.core.rle import ROW, START, STOP, Runs

MAX_FILE_BYTES = 4 << 30
MAX_SHAPES = 10_000_000
MAX_VERTICES, MAX_VERTICES_PER_SHAPE = 150_000_000, 10_000_000
_MAX_COORDINATE = 1e9
_POINTS_PER_ELLIPSE = 256

_BAND = 512


@dataclass(eq=False, slots=True)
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

    @property
    def geometry(self) -> Any:
        """A valid shapely Polygon or MultiPolygon."""
        import shapely

        parts = [shapely.Polygon(shell, holes) for shell, *holes in self.polygons]
        return shapely.union_all(
            shapely.make_valid(parts, method="structure", keep_collapsed=False)
        )

    def runs(self, grid: Grid) -> Runs:
        """The grid pixels whose centres it covers. Those of different polygons may overlap."""
        return scan(self.polygons, grid, even_odd=False)[0]


@dataclass
class Drawings:
    """The contents of a file."""

    path: Path
    even_odd: bool = False
    """Whether what a shell encloses twice is outside, as in ImageJ."""
    shapes: list[Drawing] = field(default_factory=list)
    without_area: int = 0
    """Points, lines and the like, which are left out."""
    without_outline: int = 0
    """Objects that have only a bounding box, which are left out."""
    with_nucleus: int = 0
    """Cells that have two outlines."""
    export: dict[str, Any] = field(default_factory=dict)
    """Our record, if we wrote the file."""
    image_shape: Shape | None = None
    """Of the image that the shapes were drawn on, if the file says."""
    origin: tuple[int, int] | None = None
    """The image's row and column at which the coordinates start, if the file says."""
    ignores_bounds: bool = False
    """Whether the program counts from the slide's corner, and not from that of its bounds."""

    def add(self, shape: Drawing) -> None:
        if shape.polygons:
            self.shapes.append(shape)
        else:
            self.without_area += 1

    def take_record(self, export: dict[str, Any]) -> None:
        """Note what our own record says of the shapes' place. It is empty in another's file."""
        self.export = export
        self.image_shape, self.origin = export.get("image_shape"), export.get("origin")

    def move_onto_image(self, bounds: Box | None) -> None:
        """Make the coordinates start at the image's corner. `bounds` is as in `Image.bounds`."""
        top, left = self.origin or origin_of(None if self.ignores_bounds else bounds)
        if top or left:
            for shape in self.shapes:
                shape.polygons = _moved(shape.polygons, top, left)
        self.origin = 0, 0


def origin_of(bounds: Box | None) -> tuple[int, int]:
    """The image's row and column at which QuPath's coordinates start."""
    return (bounds.top, bounds.left) if bounds else (0, 0)


def outlines_from(
    bounds: Box | None, outlines: Iterable[tuple[int, list[Polygon]]]
) -> Iterator[tuple[int, list[Polygon]]]:
    """Labels with their polygons, in coordinates that start at the corner of `bounds`."""
    for label, polygons in outlines:
        yield label, _moved(polygons, -bounds.top, -bounds.left) if bounds else polygons


def _moved(polygons: list[Polygon], rows: int, columns: int) -> list[Polygon]:
    shift = np.array([columns, rows], np.int32)
    return [[ring + shift for ring in polygon] for polygon in polygons]


def polygons_of(geometry: Any) -> list[Polygon]:
    """The polygons of a shapely geometry."""
    import shapely

    parts = (part for part in shapely.get_parts(geometry) if part.geom_type == "Polygon")
    return with_area([*map(shapely.get_coordinates, shapely.get_rings(part))] for part in parts)


def rectangle(corner: NDArray[np.float64], opposite: NDArray[np.float64]) -> NDArray[np.float64]:
    (left, top), (right, bottom) = corner, opposite
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)])


def ellipse(corner: NDArray[np.float64], opposite: NDArray[np.float64]) -> NDArray[np.float64]:
    """The ring of the ellipse that fills a rectangle."""
    angles = np.linspace(0, 2 * np.pi, _POINTS_PER_ELLIPSE, endpoint=False)
    circle = np.column_stack((np.cos(angles), np.sin(angles)))
    return (corner + opposite) / 2 + (opposite - corner) / 2 * circle


def check_limits(
    path: Path, size: int = 0, shapes: int = 0, vertices: int = 0, in_one_shape: int = 0
) -> None:
    if size > MAX_FILE_BYTES:
        fault = f"{MAX_FILE_BYTES >> 30} GB for outlines"
    elif shapes > MAX_SHAPES:
        fault = f"{MAX_SHAPES:,} shapes"
    elif vertices > MAX_VERTICES:
        fault = f"{MAX_VERTICES:,} vertices"
    elif in_one_shape > MAX_VERTICES_PER_SHAPE:
        fault = f"{MAX_VERTICES_PER_SHAPE:,} vertices in one shape"
    else:
        return
    raise InputError(f"{path} is past the limit of {fault}. Export fewer or simpler objects.")


def with_area(polygons: Iterable[Polygon]) -> list[Polygon]:
    """Without rings that enclose nothing. Each ring is a contiguous float64 array."""
    return [
        [rings[0], *filter(_has_area, rings[1:])]
        for rings in polygons
        if rings and _has_area(rings[0])
    ]


@njit(nogil=True, cache=True)
def _has_area(ring: NDArray[np.float64]) -> bool:
    """Not the signed area, in which the halves of a figure of eight cancel."""
    for value in ring.ravel():
        if not abs(value) < _MAX_COORDINATE:
            raise ValueError("a coordinate is missing, infinite or past the limit of a billion")
    for i in range(1, len(ring) - 1):
        ax, ay = ring[i, 0] - ring[0, 0], ring[i, 1] - ring[0, 1]
        if abs(ax * (ring[i + 1, 1] - ring[0, 1]) - ay * (ring[i + 1, 0] - ring[0, 0])) > 1e-9:
            return True
    return False


class RunLabels(LazyArray):
    def __init__(self, shape: Shape, runs: Runs, labels: NDArray[np.uint32]) -> None:
        """The runs are in the order of their rows. Where they overlap, the later is on top."""
        super().__init__(shape, np.uint32)
        self._runs, self._labels = runs, labels
        self._rows = np.ascontiguousarray(runs[:, ROW])

    def has_overlaps(self) -> bool:
        begins = rle.positions(self._runs, Box.of(self.shape))
        ends = begins + rle.lengths(self._runs)
        begins.sort()
        ends.sort()
        return bool((begins[1:] < ends[:-1]).any())

    def _read(self, slices: tuple[slice, ...]) -> NDArray[np.uint32]:
        box = box_of(*slices)
        rows = slice(*np.searchsorted(self._rows, np.array((box.top, box.bottom), np.int32)))
        runs, labels = self._runs[rows], self._labels[rows]
        (inside,) = np.nonzero((runs[:, START] < box.right) & (runs[:, STOP] > box.left))
        runs, values = runs.take(inside, 0), np.zeros(box.shape, np.uint32)
        runs[:, START:] = runs[:, START:].clip(box.left, box.right)
        rle.fill(values.ravel(), rle.positions(runs, box), rle.lengths(runs), labels[inside])
        return values


class DrawnLabels(RunLabels):
    """Where shapes overlap the smaller is on top, so a gland survives the region drawn round it."""

    def __init__(
        self,
        shapes: list[Drawing],
        grid: Grid,
        even_odd: bool = False,
        progress: Progress = unwatched,
    ) -> None:
        runs, counts = scan([p for s in shapes for p in s.polygons], grid, even_odd, progress)
        parts = [len(shape.polygons) for shape in shapes]
        owners = np.arange(len(shapes), dtype=np.int32).repeat(parts).repeat(counts)
        areas = np.bincount(owners, rle.lengths(runs), len(shapes))
        covering = [shapes[at] for at in np.flatnonzero(areas).tolist()]
        self.shapes = dict(zip(_numbers(covering), covering, strict=True))
        """By label, those that cover a pixel."""
        labels = np.zeros(len(shapes), np.uint32)
        labels[areas > 0] = list(self.shapes)
        order = _by_row(runs, owners, np.argsort(-areas, kind="stable"))
        super().__init__(grid.shape, runs.take(order, 0), labels[owners[order]])


def _by_row(runs: Runs, owners: NDArray[np.int32], ranking: NDArray[np.intp]) -> NDArray[np.int64]:
    """The order of runs by row, and then as their owners are ranked. `owners` ascends."""
    counts = np.bincount(owners, minlength=len(ranking))
    shifts = np.cumsum(counts)[ranking] - np.cumsum(counts[ranking])
    ranked = np.arange(len(runs)) + shifts.repeat(counts[ranking])
    keys = runs[ranked, ROW].astype(np.int64) << 32 | np.arange(len(runs))
    keys.sort()  # several times as fast as a stable argsort
    return ranked[keys & 0xFFFFFFFF]


def _numbers(shapes: list[Drawing]) -> list[int]:
    """Exported objects keep their numbers. New ones, and copies, take the first that are free."""
    taken, numbers = {shape.label for shape in shapes}, []
    free = (number for number in range(1, 2 * len(shapes) + 1) if number not in taken)
    unused = taken.copy()
    for shape in shapes:
        numbers.append(shape.label if shape.label and shape.label in unused else next(free))
        unused.discard(shape.label)
    return numbers


def pieces_of_mask(plane: Any, progress: Progress = unwatched) -> tuple[RunLabels, int] | None:
    """If a plane has one value besides 0: its connected pieces as objects, and their number."""
    whole, found, values = Box.of(plane.shape), [], set()
    for band in (cell & whole for cell in whole.tiles(_BAND, whole.right)):
        progress(band.top / whole.bottom)
        runs, labels = label_runs(plane[band.slices], band)
        values |= {int(labels.min()), int(labels.max())} if len(labels) else set()
        if len(values) > 1:
            return None
        found.append(runs)
    names, count = rle.components(runs := np.concatenate(found))
    return RunLabels(whole.shape, runs, (names + 1).astype(np.uint32)), count
