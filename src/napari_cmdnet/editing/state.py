"""The labels, and what the user has said of them, at one point of the journal."""

from collections.abc import Callable
from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray

from napari_cmdnet.core.arrays import Pyramid
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.text import counted
from napari_cmdnet.editing import regions
from napari_cmdnet.editing.entries import UNREVIEWED, Entry, Gland, Region
from napari_cmdnet.editing.erasures import Erasures
from napari_cmdnet.editing.overlay import Overlay, layered
from napari_cmdnet.editing.scene import ModelMaps, Scene
from napari_cmdnet.labels.label_set import LabelSet, recorded_bounds
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.labels.result import ResultArrays
from napari_cmdnet.project.folder import Subject
from napari_cmdnet.project.predictions import Prediction


class State:
    """Boxes and points are in label pixels, which `grid` relates to the image's.

    It is for reading: `Corrections` changes it. Give other threads a `snapshot`.
    """

    def __init__(self, subject: Subject, prediction: Prediction) -> None:
        self.subject = subject
        self.overlay = Overlay(prediction)
        self.predictions: tuple[Prediction, ...] = (prediction,)
        """The base, then the runs that replaced regions of it."""
        self.glands: dict[int, Gland] = {}
        """Only those that were approved, corrected, deleted or given a class."""
        self.trusted: set[int] = set()
        """The labels whose outline is the user's word."""
        self.regions: tuple[Region, ...] = ()
        self.erasures = Erasures()
        self.next_label = prediction.record.highest_label + 1
        """Undo does not lower it, so no label is used twice."""
        self.revision = 0
        self._deleted: set[int] = set()
        self._outline: tuple[Any, Any] = None, None

    @property
    def labels(self) -> Pyramid:
        """uint32, finest first; one level unless it is a slide. A new run replaces the list."""
        return self.overlay.levels

    @property
    def grid(self) -> Grid:
        """`grid.shape` is the labels' shape: the image's or, on a slide, the model's."""
        return self.predictions[0].grid

    def label_set(self) -> LabelSet:
        """Return the corrected labels with all that a file should say of them."""
        return LabelSet(
            self.labels[0] if self.is_slide else self.labels[0][...],
            self.grid.image_shape,
            self.subject.pixel_size,
            self.provenance,
            corrected=bool(self.revision) or self.provenance is None,
            classes={n: gland.category for n, gland in self.glands.items() if gland.category},
            bounds=recorded_bounds(self.provenance) if self.provenance else None,
        )

    @property
    def is_slide(self) -> bool:
        return self.predictions[0].record.is_slide

    @property
    def provenance(self) -> Provenance | None:
        """None for labels from elsewhere."""
        return self.predictions[0].record.provenance

    @property
    def arrays(self) -> ResultArrays | None:
        """The model's maps, on `provenance.grid`. Do not use its labels."""
        return (
            layered([p.arrays for p in self.predictions if p.arrays]) if self.provenance else None
        )

    @property
    def pixel_size(self) -> tuple[float, float] | None:
        """Of a label pixel, in µm."""
        size, step = self.subject.pixel_size, self.grid.step
        return None if size is None else (size[0] * step[0], size[1] * step[1])

    def gland(self, label: int) -> Gland:
        return self.glands.get(label, UNREVIEWED)

    def bounds(self, label: int) -> Box | None:
        return self.overlay.bounds(label)

    def scene(self) -> Scene:
        """What the tools read. It follows edits, but not a new run."""
        arrays = self.arrays
        return Scene(
            self.grid.shape,
            self.overlay.read,
            self.overlay.extent,
            lambda: self.next_label,
            ModelMaps.of_result(arrays, Grid(self.grid.shape, arrays.shape)) if arrays else None,
            self.overlay.pixels_of,
        )

    @property
    def approved_outline(self) -> Any:
        """The approved regions as one shapely geometry of (row, column) pixel edges."""
        key = self.regions, self.grid
        if self._outline[0] != key:
            self._outline = key, regions.outline_of((r.vertices for r in self.regions), self.grid)
        return self._outline[1]

    def in_approved_region(self, points: ArrayLike) -> NDArray[np.bool_]:
        """For each (row, column). An object counts as approved if its centre is."""
        centres = shapely.points(np.reshape(points, (-1, 2)) + 0.5)
        return np.asarray(shapely.intersects(self.approved_outline, centres))

    def erased(self, box: Box) -> NDArray[np.bool_]:
        """The pixels that the user has made background, whatever they are now."""
        return self.erasures.mask(self.grid.shape, box)

    def summary(self) -> str:
        glands = [self.glands[label] for label in self.trusted]
        counts = {
            "approved": sum(gland.approved for gland in glands),
            "corrected": sum(gland.corrected for gland in glands),
            "deleted": len(self._deleted),
        }
        parts = [f"{count:,} {what}" for what, count in counts.items() if count]
        return ", ".join(
            parts + [counted(len(self.regions), "approved regions")] * bool(self.regions)
        )

    def snapshot(self) -> "State":
        """A cheap copy that later edits do not reach."""
        twin = State(self.subject, self.predictions[0])
        twin.overlay, twin.predictions = self.overlay.copy(), self.predictions
        twin.glands, twin.erasures = self.glands.copy(), self.erasures.copy()
        twin.trusted, twin._deleted = self.trusted.copy(), self._deleted.copy()
        twin.regions, twin.next_label, twin.revision = self.regions, self.next_label, self.revision
        return twin

    def enter(self, entry: Entry, prediction: Prediction | None = None) -> Callable[[], None]:
        """Carry out an entry, whose run is `prediction`. Returns what takes it back."""
        step = entry.step
        earlier = self.overlay, self.predictions, self.regions
        glands, erasures = {label: self.gland(label) for label in step.glands}, len(self.erasures)
        if prediction and step.offset is not None:
            self.overlay.release()
            self.overlay, self.predictions = Overlay(prediction, step.offset), (prediction,)
            highest = step.offset + prediction.record.highest_label
            self.next_label = max(self.next_label, highest + 1)
        elif prediction:
            self.predictions += (prediction,)
        for label, box in step.boxes.items():
            self.overlay.locate(label, Box(*box))
        for change in entry.changes:
            self.overlay.push(change)
            self.next_label = max(self.next_label, int(change.after.max()) + 1)
            if step.kind == "edit" and not change.after.all():
                self.erasures.add(self.grid.shape, change.runs[change.after == 0])
        self._set(step.glands)
        if step.added_regions or step.removed_regions:
            kept = (region for region in self.regions if region.id not in step.removed_regions)
            self.regions = (*kept, *step.added_regions)

        def take_back() -> None:
            for change in reversed(entry.changes):
                self.overlay.pop(change)
            if self.overlay is not earlier[0]:
                self.overlay.release()
            self.overlay, self.predictions, self.regions = earlier
            self.erasures.keep_first(erasures)
            self._set(glands)

        return take_back

    def _set(self, glands: dict[int, Gland]) -> None:
        self.revision += 1
        for label, gland in glands.items():
            (self.trusted.add if gland.is_trusted else self.trusted.discard)(label)
            (self._deleted.add if gland.deleted else self._deleted.discard)(label)
            if gland.category or gland != UNREVIEWED:
                self.glands[label] = gland
            else:
                self.glands.pop(label, None)
