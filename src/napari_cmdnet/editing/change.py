"""What a tool returns: the pixels that change, as runs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.editing.scene import runs_between


class NothingChanged(CmdnetError):
    """A gesture did nothing. The message is one sentence that tells the user what to try."""


@dataclass(frozen=True, eq=False)
class Change:
    """Runs in raster order that do not overlap. Each had one label and gets another."""

    runs: Runs
    before: NDArray[Any]
    """One label per run, of the scene's type."""
    after: NDArray[Any]

    @classmethod
    def between(cls, before: NDArray[Any], after: NDArray[Any], box: Box) -> "Change":
        """Where two arrays that fill `box` differ. It has no runs if they are equal."""
        begins = np.ones(before.shape, bool)
        begins[:, 1:] = (before[:, 1:] != before[:, :-1]) | (after[:, 1:] != after[:, :-1])
        runs = runs_between(begins)
        old, new = (labels[runs[:, ROW], runs[:, START]] for labels in (before, after))
        differ = old != new
        return cls(rle.moved(runs[differ], box.top, box.left), old[differ], new[differ])

    @classmethod
    def joined(cls, changes: "list[Change]") -> "Change":
        """One change from one or more that share no pixel."""
        runs = np.concatenate([change.runs for change in changes])
        before = np.concatenate([change.before for change in changes])
        after = np.concatenate([change.after for change in changes])
        order = np.lexsort((runs[:, START], runs[:, ROW]))
        return cls(runs[order], before[order], after[order])

    @cached_property
    def box(self) -> Box:
        return rle.bounds(self.runs)

    @cached_property
    def boxes(self) -> list[Box]:
        """Compact ones, which together hold it."""
        if self.box.area <= rle.COMPACT:
            return [self.box]
        return [rle.bounds(part) for part in rle.clusters(self.runs)]

    @property
    def area(self) -> int:
        return rle.area(self.runs)

    @cached_property
    def touched(self) -> set[int]:
        """Every label that loses or gains a pixel."""
        return {*self.before.tolist(), *self.after.tolist()} - {0}

    def reversed(self) -> "Change":
        return Change(self.runs, self.after, self.before)

    def apply(self, labels: NDArray[Any], box: Box | None = None) -> None:
        """Write the part that lies in `box` into `labels`, which fill it (default: the plane)."""
        box = box or Box.of(labels.shape)
        runs = rle.moved(self.runs, -box.top, -box.left)
        runs[:, START:] = runs[:, START:].clip(0, box.shape[1])
        inside = (runs[:, ROW] >= 0) & (runs[:, ROW] < box.shape[0])
        inside &= runs[:, START] < runs[:, STOP]
        for (row, start, stop), label in zip(
            runs[inside].tolist(), self.after[inside].tolist(), strict=True
        ):
            labels[row, start:stop] = label
