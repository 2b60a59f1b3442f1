"""What a tool returns: the pixels that change, as runs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.editing.scene import Labels, constant_runs


class NothingChanged(CmdnetError):
    """A gesture did nothing. The message is one sentence that tells the user what to try."""


@dataclass(frozen=True, eq=False)
class Change:
    """A reversible edit of a plane: runs of pixels, each with its old and its new label."""

    runs: Runs
    """In raster order, without overlaps."""
    before: Labels
    """One label per run, of the scene's type."""
    after: Labels

    @classmethod
    def between(cls, before: Labels, after: Labels, box: Box) -> "Change":
        """Find where two arrays that fill `box` differ. If they are equal, it has no runs."""
        runs = constant_runs(before, after)
        first_pixels = runs[:, ROW], runs[:, START]
        old = before[first_pixels]
        new = after[first_pixels]
        differ = old != new
        return cls(rle.translate(runs[differ], box.top, box.left), old[differ], new[differ])

    @classmethod
    def concatenate(cls, changes: "list[Change]") -> "Change":
        """Combine one or more changes that share no pixel."""
        runs = np.concatenate([change.runs for change in changes])
        before = np.concatenate([change.before for change in changes])
        after = np.concatenate([change.after for change in changes])
        order = np.lexsort((runs[:, START], runs[:, ROW]))
        return cls(runs[order], before[order], after[order])

    @cached_property
    def box(self) -> Box:
        """The bounding box of the changed pixels."""
        return rle.bbox(self.runs)

    @cached_property
    def boxes(self) -> list[Box]:
        """Boxes that together hold the changed pixels, each small enough to read whole."""
        if self.box.area <= rle.COMPACT_AREA:
            return [self.box]
        return [rle.bbox(part) for part in rle.clusters(self.runs)]

    @property
    def area(self) -> int:
        """The number of changed pixels."""
        return rle.area(self.runs)

    @cached_property
    def touched(self) -> set[int]:
        """Every label that loses or gains a pixel."""
        return {*self.before.tolist(), *self.after.tolist()} - {0}

    def reversed(self) -> "Change":
        """Return the change that undoes this one."""
        return Change(self.runs, before=self.after, after=self.before)

    def apply(self, labels: Labels, box: Box | None = None) -> None:
        """Write the new labels into an array.

        Args:
            labels: The array to change in place.
            box: The part of the plane that `labels` holds, by default all of it. Runs are clipped
                to it.
        """
        box = box or Box.from_shape(labels.shape)
        height, width = box.shape
        runs = rle.translate(self.runs, -box.top, -box.left)
        runs[:, START:] = runs[:, START:].clip(0, width)
        inside = (runs[:, ROW] >= 0) & (runs[:, ROW] < height)
        inside &= runs[:, START] < runs[:, STOP]
        new_labels = self.after[inside].tolist()
        for (row, start, stop), label in zip(runs[inside].tolist(), new_labels, strict=True):
            labels[row, start:stop] = label
