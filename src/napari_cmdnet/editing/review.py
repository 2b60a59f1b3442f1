"""The review queue: glands and possible misses, the most doubtful first.

They are measured on a *lattice*, which is every nth pixel of the labels at about the model's
resolution. `review_features` measures them, and `review_scores` turns that into a score.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import update_bboxes
from napari_cmdnet.core.progress import Monitor, core_count
from napari_cmdnet.core.rle import ROW, START, Runs
from napari_cmdnet.editing import glands, review_features, review_scores
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.outliers import is_huge
from napari_cmdnet.editing.review_features import Patch
from napari_cmdnet.editing.review_kernels import GLAND_FEATURES, RIM
from napari_cmdnet.editing.review_scores import ReviewItem
from napari_cmdnet.editing.scene import Scene, encode_labels

# These sizes are in lattice pixels.
_TILE = 1024
"""The side of what one thread scores at a time."""
_CELL = 128
"""A miss belongs to the cell of its peak, and is scored again when that cell changes."""
_CELL_MARGIN = 64
"""What is seen round a cell when its misses are sought."""
_LARGE_GLAND = 512
"""A gland that is longer than this is read alone, on a coarser lattice."""

_MIN_MISS_SCORE = 0.05
_MAX_THREADS = 4
_SEARCH_SHARE = 0.15
"""The part of the progress bar that finding the glands takes."""

Records = NDArray[np.void]
"""Items as one structured array, with the fields of `ReviewItem`, since a slide has very many."""


class ReviewQueue:
    """Every gland and possible miss of a plane, in order of falling doubt.

    Glands that are far larger than the others come first.
    Make one with `of`, iterate over it, and use it from one thread.
    """

    def __init__(self, records: Records) -> None:
        self._records = _sort_records(records)

    @classmethod
    def of(cls, scene: Scene, monitor: Monitor | None = None) -> "ReviewQueue":
        """Score a whole plane, tile by tile. It may run in a worker, and raises `Cancelled`.

        Pass the changes that were made meanwhile to `rescore` afterwards.
        """
        monitor = monitor or Monitor()
        stride = lattice_stride(scene)
        side = _TILE * stride
        glands_by_tile: dict[tuple[int, int], dict[int, Box]] = defaultdict(dict)
        for label, box in _find_glands(scene, monitor.part(0, _SEARCH_SHARE)).items():
            glands_by_tile[box.top // side, box.left // side][label] = box

        def score_tile(tile: Box) -> Records:
            monitor.check()
            boxes = glands_by_tile.pop((tile.top // side, tile.left // side), {})
            cells = list((tile & scene.box).coarser(stride).tiles(_CELL, _CELL))
            return _to_records(scene, _score(scene, boxes, cells, monitor))

        tiles = list(scene.box.tiles(side, side))
        parts = [_to_records(scene, [])]
        pool = ThreadPoolExecutor(min(core_count(), _MAX_THREADS), "cmdnet-review")
        try:
            for done, records in enumerate(pool.map(score_tile, tiles), 1):
                parts.append(records)
                monitor.progress(_SEARCH_SHARE + (1 - _SEARCH_SHARE) * done / len(tiles))
        finally:
            pool.shutdown(cancel_futures=True)
        return cls(np.concatenate(parts))

    def rescore(self, scene: Scene, *changes: Change) -> None:
        """Follow edits, or their undoing, which `scene` already shows. Reads only near them."""
        stride = lattice_stride(scene)
        changed = rle.union(rle.EMPTY, *(change.runs for change in changes))
        _, neighbours, _ = glands.labels_under(scene, rle.dilate_square(changed, RIM * stride))
        labels = set(glands.unique_labels(neighbours))
        labels.update(*(change.touched for change in changes))
        boxes = {}
        for label in labels:
            runs = glands.read_gland(scene, label)
            if len(runs):
                boxes[label] = rle.bbox(runs)
        cells = _cells_near(changed, stride, scene.box.coarser(stride))

        records = self._records
        is_current = ~_is_stale(records, labels, cells, stride)
        fresh = _sort_records(_to_records(scene, _score(scene, boxes, cells, Monitor())))
        indices = np.searchsorted(-records["score"][is_current], -fresh["score"])
        as_bytes = f"V{records.itemsize}"  # NumPy copies records field by field, which is slow
        kept = records.view(as_bytes)[is_current]
        self._records = np.insert(kept, indices, fresh.view(as_bytes)).view(records.dtype)

    def first(self, skip: Callable[[ReviewItem], bool] = lambda item: False) -> ReviewItem | None:
        """Return the most doubtful item that `skip` lets through, or None if there is none."""
        return next((item for item in self if not skip(item)), None)

    def __iter__(self) -> Iterator[ReviewItem]:
        records = self._records
        is_gland = records["label"] != 0
        is_outlier = np.zeros(len(records), bool)
        is_outlier[is_gland] = is_huge(records["area"][is_gland])
        for record in records[is_outlier]:
            yield _to_item(record)._replace(score=1, reason=review_scores.HUGE)
        for index in np.flatnonzero(~is_outlier):
            yield _to_item(records[index])

    def __len__(self) -> int:
        return len(self._records)


def lattice_stride(scene: Scene) -> int:
    """Return the label pixels per lattice pixel: about one pixel of the model, or 1."""
    return max(round(scene.maps.step), 1) if scene.maps else 1


def measure_each(scene: Scene, boxes: dict[int, Box], monitor: Monitor) -> NDArray[np.float64]:
    """Return a row of `GLAND_FEATURES` for each gland in these boxes, which may lie far apart."""
    features = np.zeros((len(boxes), len(GLAND_FEATURES)))
    for row, (label, box) in enumerate(boxes.items()):
        monitor.check()
        patch = _read_alone(scene, box)
        features[row], _, _ = review_features.measure_glands(patch, [label], np.array([patch.box]))
    return features


def _read_alone(scene: Scene, box: Box) -> Patch:
    """Read the patch round one gland, on a coarser lattice if it is large."""
    stride = lattice_stride(scene)
    stride *= ceil(max(box.coarser(stride).expanded(RIM).shape) / _LARGE_GLAND)
    return Patch.of(scene, box.coarser(stride).expanded(RIM), stride)


def _to_item(record: np.void) -> ReviewItem:
    row, column = record["place"].tolist()
    return ReviewItem(
        label=int(record["label"]),
        score=float(record["score"]),
        place=(row, column),
        box=Box(*record["box"].tolist()),
        reason=review_scores.REASONS[record["reason"]],
        area=int(record["area"]),
    )


def _to_records(scene: Scene, items: Iterable[ReviewItem]) -> Records:
    label_type = "u8" if glands.label_dtype(scene) == np.uint64 else "i8"
    fields = [
        ("label", label_type),
        ("score", "f4"),
        ("place", "i4", 2),
        ("box", "i4", 4),
        ("reason", "u1"),
        ("area", "i8"),
    ]
    rows = [(*item[:4], review_scores.REASONS.index(item.reason), item.area) for item in items]
    return np.array(rows, np.dtype(fields))


def _sort_records(records: Records) -> Records:
    """Sort by falling score, and equal scores in raster order."""
    rows, columns = records["place"].T
    return records[np.lexsort((columns, rows, -records["score"]))]


def _is_stale(
    records: Records, labels: set[int], cells: list[Box], stride: int
) -> NDArray[np.bool_]:
    """Return which records are of these glands, or of misses in these cells."""
    is_stale = np.isin(records["label"], np.array(list(labels), records.dtype["label"]))
    (misses,) = np.nonzero(records["label"] == 0)
    tops, lefts = records["place"][misses].T.astype(np.int64) // (stride * _CELL) * _CELL
    cell_keys = [(cell.top << 32) | cell.left for cell in cells]
    is_stale[misses] = np.isin((tops << 32) | lefts, cell_keys)
    return is_stale


def _find_glands(scene: Scene, monitor: Monitor) -> dict[int, Box]:
    """Read a whole plane, and return the bounding box of each label."""
    boxes: dict[int, Box] = {}
    tiles = [tile & scene.box for tile in scene.box.tiles(_TILE, _TILE)]
    for done, tile in enumerate(tiles, 1):
        monitor.check()
        update_bboxes(boxes, *encode_labels(scene.labels(tile), tile))
        monitor.progress(done / len(tiles))
    return boxes


def _cells_near(changed: Runs, stride: int, lattice: Box) -> list[Box]:
    """List the cells of the lattice whose margin may hold a changed pixel."""
    strips = changed[:, ROW] // (_CELL * stride)
    cells: set[Box] = set()
    for strip in np.unique(strips):
        near = rle.bbox(changed[strips == strip]).expanded(_CELL_MARGIN * stride).coarser(stride)
        cells.update((near & lattice).tiles(_CELL, _CELL))
    return sorted(cells)


def _score(
    scene: Scene, boxes: dict[int, Box], cells: list[Box], monitor: Monitor
) -> Iterator[ReviewItem]:
    """Score the glands in these boxes, and the misses of these cells.

    What lies close together is read once, as a common patch.
    """
    stride = lattice_stride(scene)
    if scene.maps is None:  # only the maps can show a miss
        cells = []
    labels = list(boxes)
    windows = _lattice_windows(list(boxes.values()), stride)
    sides = (windows[:, 2:] - windows[:, :2]).max(1)
    is_large = sides > _LARGE_GLAND

    small_windows = windows[~is_large]
    common = _read_together(scene, small_windows, cells, stride)
    if common:
        small = {labels[index]: boxes[labels[index]] for index in np.flatnonzero(~is_large)}
        yield from _score_glands(scene, common, small, small_windows)

    alone = np.flatnonzero(is_large).tolist() if common else range(len(labels))
    for index in alone:
        monitor.check()
        label = labels[index]
        patch = _read_alone(scene, boxes[label])
        yield from _score_glands(scene, patch, {label: boxes[label]}, np.array([patch.box]))

    for cell in cells:
        monitor.check()
        window = cell.expanded(_CELL_MARGIN)
        patch = common.part(window) if common else Patch.of(scene, window, stride)
        yield from _score_misses(scene, patch, cell)


def _lattice_windows(boxes: list[Box], stride: int) -> NDArray[np.int64]:
    """Return `box.coarser(stride).grown(RIM)` for each box, as the rows of one array."""
    edges = np.array(boxes, np.int64).reshape(-1, 4)
    starts = edges[:, :2] // stride
    stops = -(-edges[:, 2:] // stride)
    return np.hstack((starts - RIM, stops + RIM))


def _read_together(
    scene: Scene, windows: NDArray[np.int64], cells: list[Box], stride: int
) -> Patch | None:
    """Read one patch round these windows and cells, or return None if they lie too far apart."""
    edges = np.array([*windows.tolist(), *(cell.expanded(_CELL_MARGIN) for cell in cells)])
    if not len(edges):
        return None
    box = Box(*edges.min(0)[:2].tolist(), *edges.max(0)[2:].tolist())
    return Patch.of(scene, box, stride) if box.area <= (2 * _TILE) ** 2 else None


def _score_glands(
    scene: Scene, patch: Patch, boxes: dict[int, Box], windows: NDArray[np.int64]
) -> Iterator[ReviewItem]:
    """Score glands of a patch, given their boxes in label pixels and their lattice windows."""
    features, places, areas = review_features.measure_glands(patch, list(boxes), windows)
    scores, reasons = review_scores.score_glands(features, with_maps=scene.maps is not None)
    results = zip(boxes.items(), scores, reasons, places.tolist(), areas.tolist(), strict=True)
    for (label, box), score, reason, (row, column), area in results:
        if row >= 0:
            yield ReviewItem(label, score, (row, column), box, reason, area)
            continue
        runs = glands.read_gland(scene, label)
        if len(runs):  # a speck between the lattice's pixels
            first_pixel = int(runs[0, ROW]), int(runs[0, START])
            yield ReviewItem(label, score=1, place=first_pixel, box=box, reason=review_scores.FALSE)


def _score_misses(scene: Scene, patch: Patch, cell: Box) -> Iterator[ReviewItem]:
    """Score the possible misses of a patch whose peak lies in `cell`."""
    top, left, bottom, right = cell.finer(patch.stride)
    for features, (row, column), box in review_features.measure_misses(scene, patch):
        if top <= row < bottom and left <= column < right:
            score = review_scores.score_miss(features)
            if score > _MIN_MISS_SCORE:
                yield ReviewItem(0, score, (row, column), box & scene.box, review_scores.MISSED)
