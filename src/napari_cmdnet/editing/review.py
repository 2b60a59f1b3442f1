"""The review queue: glands and possible misses, the most doubtful first."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.label_index import note_boxes
from napari_cmdnet.core.progress import Monitor, core_count
from napari_cmdnet.core.rle import ROW, START
from napari_cmdnet.editing import glands, review_features, review_scores
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.review_features import Patch
from napari_cmdnet.editing.review_kernels import RIM
from napari_cmdnet.editing.review_scores import Doubt
from napari_cmdnet.editing.scene import Scene, runs_of

_TILE, _CELL, _MARGIN = 1024, 128, 64
"""In lattice pixels. A miss belongs to the cell of its peak, and is seen with a margin round it."""
_LARGE = 512
"""A gland that is longer than this is read alone, on a coarser lattice."""
_LEAST_MISS = 0.05
_MOST_THREADS = 4
_FIELDS: list[Any] = [("score", "f4"), ("place", "i4", 2), ("box", "i4", 4), ("reason", "u1")]


class ReviewQueue:
    """Iterates over every gland and possible miss by falling doubt. Use it from one thread."""

    def __init__(self, entries: NDArray[Any]) -> None:
        self._entries = _sorted(entries)

    @classmethod
    def of(cls, scene: Scene, monitor: Monitor | None = None) -> "ReviewQueue":
        """Score a whole plane, tile by tile. It may run in a worker, and raises `Cancelled`.

        Pass the changes that were made meanwhile to `rescore` afterwards.
        """
        monitor, side = monitor or Monitor(), _TILE * lattice_stride(scene)
        homes: dict[tuple[int, int], dict[int, Box]] = defaultdict(dict)
        for label, box in _boxes(scene, monitor.part(0, 0.15)):
            homes[box.top // side, box.left // side][label] = box

        def score(tile: Box) -> NDArray[Any]:
            monitor.check()
            boxes = homes.pop((tile.top // side, tile.left // side), {})
            cells = (tile & scene.box).coarser(lattice_stride(scene)).tiles(_CELL, _CELL)
            return _packed(scene, _scored(scene, boxes, list(cells), monitor))

        tiles, found = list(scene.box.tiles(side, side)), [_packed(scene, [])]
        pool = ThreadPoolExecutor(min(core_count(), _MOST_THREADS), "cmdnet-review")
        try:
            for done, entries in enumerate(pool.map(score, tiles), 1):
                found.append(entries)
                monitor.progress(0.15 + 0.85 * done / len(tiles))
        finally:
            pool.shutdown(cancel_futures=True)
        return cls(np.concatenate(found))

    def rescore(self, scene: Scene, *changes: Change) -> None:
        """Follow edits, or their undoing, which `scene` already shows. Reads only near them."""
        changed = rle.union(rle.NONE, *(change.runs for change in changes))
        stride = lattice_stride(scene)
        neighbours = glands.labels_under(scene, rle.grown(changed, RIM * stride))[1]
        labels = {*glands.distinct(neighbours)}.union(*(change.touched for change in changes))
        pieces = {label: glands.gland_of(scene, label) for label in labels}
        boxes = {label: rle.bounds(runs) for label, runs in pieces.items() if len(runs)}
        cells = _cells_near(changed, stride, scene.box.coarser(stride))

        entries, keys = self._entries, [cell.top << 32 | cell.left for cell in cells]
        (misses,) = np.nonzero(entries["label"] == 0)
        top, left = entries["place"][misses].T.astype(np.int64) // (stride * _CELL) * _CELL
        stale = np.isin(entries["label"], np.array(list(labels), entries.dtype["label"]))
        stale[misses] = np.isin(top << 32 | left, keys)
        fresh = _sorted(_packed(scene, _scored(scene, boxes, cells, Monitor())))
        places = np.searchsorted(-entries["score"][~stale], -fresh["score"])
        plain = f"V{entries.itemsize}"  # NumPy copies records field by field, which is slow
        kept = entries.view(plain)[~stale]
        self._entries = np.insert(kept, places, fresh.view(plain)).view(entries.dtype)

    def first(self, skip: Callable[[Doubt], bool] = lambda doubt: False) -> Doubt | None:
        """The most doubtful one that is not skipped, as approved or seen."""
        return next((doubt for doubt in self if not skip(doubt)), None)

    def __iter__(self) -> Iterator[Doubt]:
        for entry in self._entries:
            label, score, (row, column), box, reason = entry.item()
            place = int(row), int(column)
            yield Doubt(label, score, place, Box(*box.tolist()), review_scores.REASONS[reason])

    def __len__(self) -> int:
        return len(self._entries)


def lattice_stride(scene: Scene) -> int:
    return max(round(scene.maps.step), 1) if scene.maps else 1


def _packed(scene: Scene, found: Iterable[Doubt]) -> NDArray[Any]:
    label = "u8" if glands.label_type(scene) == np.uint64 else "i8"
    rows = [(*doubt[:4], review_scores.REASONS.index(doubt.reason)) for doubt in found]
    return np.array(rows, np.dtype([("label", label), *_FIELDS]))


def _sorted(entries: NDArray[Any]) -> NDArray[Any]:
    return entries[np.lexsort((*entries["place"].T[::-1], -entries["score"]))]


def _boxes(scene: Scene, monitor: Monitor) -> Iterable[tuple[int, Box]]:
    boxes: dict[int, Box] = {}
    tiles = list(scene.box.tiles(_TILE, _TILE))
    for index, tile in enumerate(tiles):
        monitor.check()
        note_boxes(boxes, *runs_of(scene.labels(tile & scene.box), tile & scene.box))
        monitor.progress((index + 1) / len(tiles))
    return boxes.items()


def _cells_near(changed: rle.Runs, stride: int, plane: Box) -> list[Box]:
    side, strips = _CELL * stride, changed[:, ROW] // (_CELL * stride)
    cells: set[Box] = set()
    for strip in np.unique(strips):
        near = rle.bounds(changed[strips == strip]).grown(_MARGIN * side // _CELL).coarser(stride)
        cells.update((near & plane).tiles(_CELL, _CELL))
    return sorted(cells)


def _scored(
    scene: Scene, boxes: dict[int, Box], cells: list[Box], monitor: Monitor
) -> Iterator[Doubt]:
    """These glands, and the misses of these cells. What lies together is read once."""
    stride, cells = lattice_stride(scene), cells if scene.maps else []
    edges, labels = np.array(list(boxes.values()), np.int64).reshape(-1, 4), list(boxes)
    around = np.hstack((edges[:, :2] // stride - RIM, RIM - -edges[:, 2:] // stride))
    sides = (around[:, 2:] - around[:, :2]).max(1)
    (usual,) = np.nonzero(sides <= _LARGE)
    windows = np.array([*around[usual].tolist(), *(cell.grown(_MARGIN) for cell in cells)])
    common = (
        Box(*windows.min(0)[:2].tolist(), *windows.max(0)[2:].tolist()) if len(windows) else None
    )
    shared = Patch.of(scene, common, stride) if common and common.area <= (2 * _TILE) ** 2 else None
    if shared:
        yield from _glands(
            scene, shared, {labels[n]: boxes[labels[n]] for n in usual}, around[usual]
        )
    for n in np.flatnonzero(sides > _LARGE * bool(shared)).tolist():
        monitor.check()
        own = stride * -(-int(sides[n]) // _LARGE)
        patch = Patch.of(scene, boxes[labels[n]].coarser(own).grown(RIM), own)
        yield from _glands(scene, patch, {labels[n]: boxes[labels[n]]}, np.array([patch.box]))
    for cell in cells:
        monitor.check()
        window = cell.grown(_MARGIN)
        patch = shared.part(window) if shared else Patch.of(scene, window, stride)
        yield from _misses(scene, patch, cell)


def _glands(
    scene: Scene, patch: Patch, boxes: dict[int, Box], windows: NDArray[np.int64]
) -> Iterator[Doubt]:
    seen, places = review_features.signs_of(patch, list(boxes), windows)
    scored = zip(
        *review_scores.of_glands(seen, scene.maps is not None), places.tolist(), strict=True
    )
    for (label, box), (score, reason, (row, column)) in zip(boxes.items(), scored, strict=True):
        if row >= 0:
            yield Doubt(label, score, (row, column), box, reason)
        elif len(runs := glands.gland_of(scene, label)):  # a speck between the lattice's pixels
            yield Doubt(
                label, 1, (int(runs[0, ROW]), int(runs[0, START])), box, review_scores.FALSE
            )


def _misses(scene: Scene, patch: Patch, cell: Box) -> Iterator[Doubt]:
    for seen, (row, column), box in review_features.miss_signs(scene, patch):
        spot = Box(row, column, row + 1, column + 1)
        if (spot & cell.finer(patch.stride)).area and (
            score := review_scores.of_miss(seen)
        ) > _LEAST_MISS:
            yield Doubt(0, score, (row, column), box & scene.box, review_scores.MISSED)
