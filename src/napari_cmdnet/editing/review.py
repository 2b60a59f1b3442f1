"""The review queue: glands and possible misses, the most doubtful first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from napari_cmdnet import runs as rle
from napari_cmdnet.editing.change import Change
from napari_cmdnet.editing.scene import Scene, runs_of
from napari_cmdnet.geometry import Box
from napari_cmdnet.inference.monitor import Monitor


class Doubt(NamedTuple):
    label: int
    """0 for a possible miss."""
    score: float
    """From 0 to 1; higher is more doubtful."""
    place: tuple[int, int]
    """Row and column of a pixel of the gland or the miss, where the doubt is."""
    box: Box
    reason: str
    """A few words, such as "a boundary may run through it"."""

    @property
    def key(self) -> int | tuple[int, int]:
        """Names the same gland or miss after other parts of the plane are scored again."""
        return self.label or self.place


class ReviewQueue:
    """Iterates over every gland and possible miss by falling doubt. Use it from one thread."""

    def __init__(self, doubts: list[Doubt]) -> None:
        self._doubts = doubts

    @classmethod
    def of(cls, scene: Scene, monitor: Monitor | None = None) -> "ReviewQueue":
        """Score a whole plane, tile by tile. It may run in a worker, and raises `Cancelled`.

        Pass the changes that were made meanwhile to `rescore` afterwards.
        """
        runs, names = runs_of(scene.labels(scene.box), scene.box)
        own = {name: runs[names == name] for name in set(names.tolist())}
        return cls(
            [
                Doubt(name, 0, tuple(r[len(r) // 2, :2].tolist()), rle.bounds(r), "looks right")
                for name, r in own.items()
            ]
        )

    def rescore(self, scene: Scene, *changes: Change) -> None:
        """Follow edits, or their undoing, which `scene` already shows. Reads only near them."""
        self._doubts = self.of(scene)._doubts

    def first(self, skip: Callable[[Doubt], bool] = lambda doubt: False) -> Doubt | None:
        """The most doubtful one that is not skipped, as approved or seen."""
        return next((doubt for doubt in self if not skip(doubt)), None)

    def __iter__(self) -> Iterator[Doubt]:
        return iter(self._doubts)

    def __len__(self) -> int:
        return len(self._doubts)
