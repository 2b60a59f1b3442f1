"""The pixels that may belong to objects, with what growing needs to know of each."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.runs import ROW, START, Runs
from napari_cmdnet.storage.result import CERTAIN, Maps


@dataclass(frozen=True)
class Foreground:
    runs: Runs
    """In raster order; no two of one row touch."""
    object: NDArray[np.uint8]
    contour: NDArray[np.uint8]
    """Packed probabilities."""

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty((0, 3), np.int32), np.empty(0, np.uint8), np.empty(0, np.uint8))

    @classmethod
    def of(cls, box: Box, maps: Maps, labelling: Labelling) -> Self:
        runs = rle.of_mask(maps.object > _byte(labelling.object_threshold), box.top, box.left)
        where = rle.positions(runs, box), rle.lengths(runs)
        return cls(runs, *(rle.take(plane.ravel(), *where) for plane in maps[:2]))

    def core(self, labelling: Labelling) -> NDArray[np.bool_]:
        """Packed: whether a pixel is sure enough to seed an object."""
        is_object = self.object > _byte(labelling.core_threshold)
        return is_object & (self.contour <= _byte(labelling.contour_threshold))

    def select(self, which: NDArray[np.bool_] | NDArray[np.intp]) -> "Foreground":
        """Some of the runs, by mask or by index."""
        runs = self.runs[which]
        where = rle.offsets(self.runs)[:-1][which], rle.lengths(runs)
        return Foreground(runs, rle.take(self.object, *where), rle.take(self.contour, *where))

    def union(self, other: "Foreground") -> "Foreground":
        """Of two that share no pixel."""
        if not len(self.runs) or not len(other.runs):
            return self if len(self.runs) else other
        both = Foreground(
            np.concatenate((self.runs, other.runs)),
            np.concatenate((self.object, other.object)),
            np.concatenate((self.contour, other.contour)),
        )
        order = both.runs[:, ROW].astype(np.int64) << 32 | both.runs[:, START]
        both = both.select(np.argsort(order, kind="stable"))
        runs, _ = rle.joined(both.runs, rle.touch_next(both.runs))
        return Foreground(runs, both.object, both.contour)


def _byte(probability: float) -> int:
    """The greatest stored value that is not above `probability`."""
    return int(probability * CERTAIN + 1e-6)
