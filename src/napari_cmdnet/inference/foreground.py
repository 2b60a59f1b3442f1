"""The pixels that may belong to objects, with what growing needs to know of each."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet import runs as rle
from napari_cmdnet.geometry import Box
from napari_cmdnet.models.card import Labelling
from napari_cmdnet.runs import ROW, START, STOP, Runs
from napari_cmdnet.storage.result import CERTAIN, Maps


@dataclass(frozen=True)
class Foreground:
    runs: Runs
    """In raster order; no two of one row touch."""
    contour: NDArray[np.uint8]
    """Packed contour probability."""
    core: NDArray[np.bool_]
    """Packed: whether the pixel is sure enough to seed an object."""

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty((0, 3), np.int32), np.empty(0, np.uint8), np.empty(0, bool))

    @classmethod
    def of(cls, box: Box, maps: Maps, labelling: Labelling) -> Self:
        runs = rle.of_mask(maps.object > _byte(labelling.object_threshold), box.top, box.left)
        where = rle.positions(runs, box), rle.lengths(runs)
        contour = rle.take(maps.contour.ravel(), *where)
        core = rle.take(maps.object.ravel(), *where) > _byte(labelling.core_threshold)
        return cls(runs, contour, core & (contour <= _byte(labelling.contour_threshold)))

    def select(self, which: NDArray[np.bool_] | NDArray[np.intp]) -> "Foreground":
        """Some of the runs, by mask or by index."""
        runs = self.runs[which]
        where = rle.offsets(self.runs)[:-1][which], rle.lengths(runs)
        core = rle.take(self.core.view(np.uint8), *where).view(bool)
        return Foreground(runs, rle.take(self.contour, *where), core)

    def union(self, other: "Foreground") -> "Foreground":
        """Of two that share no pixel."""
        if not len(self.runs) or not len(other.runs):
            return self if len(self.runs) else other
        both = Foreground(
            np.concatenate((self.runs, other.runs)),
            np.concatenate((self.contour, other.contour)),
            np.concatenate((self.core, other.core)),
        )
        order = both.runs[:, ROW].astype(np.int64) << 32 | both.runs[:, START]
        both = both.select(np.argsort(order, kind="stable"))
        first, second = both.runs[:-1], both.runs[1:]
        touching = (first[:, ROW] == second[:, ROW]) & (first[:, STOP] == second[:, START])
        return Foreground(rle.joined(both.runs, touching)[0], both.contour, both.core)


def _byte(probability: float) -> int:
    """The greatest stored value that is not above `probability`."""
    return int(probability * CERTAIN + 1e-6)
