"""An image with labels and the pixels for which those are known, also on a model's grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.evaluation.matching import Side, pieces_of
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.segment import segment_in_memory
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.models.card import FixedShape, Native
from napari_cmdnet.models.model import Model

# In pixels of the grid. Small pieces let work stop soon, and let a part of a region be held out.
_PIECE = 768
_CONTEXT = 96
_SURE = 0.98


@dataclass(frozen=True, eq=False)
class Annotation:
    image: str
    """The same for all annotations of one image or slide."""
    source: ImageSource
    labels: NDArray[Any]
    known: NDArray[np.bool_]
    """Elsewhere the labels may be wrong or missing, and nothing is learned from them."""
    vouched: NDArray[np.bool_] | None = None
    """For a part of an annotation: what is known to it or to any other part."""
    step: float = 1.0
    """Pixels of the original in one of `source`. A slide's regions are kept on the model's grid."""

    @property
    def unvouched(self) -> NDArray[np.bool_]:
        return ~(self.known if self.vouched is None else self.vouched)

    @cached_property
    def _pieces(self) -> Side:
        return pieces_of(self.labels * self.known, f"The labels of {self.source.name}")

    @property
    def objects(self) -> NDArray[np.int32]:
        """The known objects, numbered from 1. Separate pieces of a label are separate objects."""
        return self._pieces.labels

    @property
    def areas(self) -> NDArray[np.int64]:
        return self._pieces.areas

    @property
    def count(self) -> int:
        return len(self.areas)

    @cached_property
    def known_pixels(self) -> int:
        return int(np.count_nonzero(self.known))

    def pieces(self, side: int, context: int) -> Iterator["Annotation"]:
        """Parts of at most `side` pixels that share out what is known, each with its context."""
        whole = Box.of(self.known.shape)
        for tile in whole.tiles(*(-(-length // -(-length // side)) for length in whole.shape)):
            own = tile & whole
            known = self.known[own.slices]
            rows, columns = np.flatnonzero(known.any(1)), np.flatnonzero(known.any(0))
            if len(rows):
                edges = (rows[0], columns[0], rows[-1] + 1, columns[-1] + 1)
                own = Box(*map(int, edges)).moved(own.top, own.left)
                yield self._part(own, own.grown(context) & whole)

    def _part(self, own: Box, box: Box) -> "Annotation":
        known = np.zeros(box.shape, bool)
        known[own.within(box)] = self.known[own.slices]
        source = self.source
        if box.shape != source.shape:
            pixels = source.read(source.levels[0], box)
            source = Image([pixels], "YXS", source.pixel_size, source.name).plane()
            vars(source)["intensity"] = self.source.intensity
        vouched = (self.known if self.vouched is None else self.vouched)[box.slices]
        return Annotation(self.image, source, self.labels[box.slices], known, vouched, self.step)


def with_rim(objects: NDArray[np.bool_], rim: int) -> NDArray[np.bool_]:
    """The objects and all pixels within `rim` of them."""
    return ndimage.distance_transform_edt(~objects) <= rim if objects.any() else objects


@dataclass(frozen=True, eq=False)
class Sample:
    pixels: NDArray[np.float32]
    """Rows, columns and RGB, normalised."""
    labels: NDArray[np.int32]
    known: NDArray[np.bool_]
    presumed: NDArray[np.bool_] | None = None
    """Where `labels` are not the user's but what the parent is sure of."""
    focus: NDArray[np.bool_] | None = None
    """The pixels that crops lie around. By default, all known ones."""

    @property
    def shape(self) -> Shape:
        return self.labels.shape


def job_for(annotation: Annotation, model: Model, device: str = "auto") -> Job:
    if isinstance(sizing := model.card.sizing, Native) and annotation.step != 1:
        sizing = sizing.changed(zoom=sizing.zoom * annotation.step)
        model = replace(model, card=model.card.changed(sizing=sizing))
    return Job(annotation.source, model, model.card.labelling, Settings(device=device))


def pieces_for(annotation: Annotation, model: Model) -> list[Annotation]:
    if isinstance(model.card.sizing, FixedShape):  # the picture is only right whole
        return [annotation]
    step = max(job_for(annotation, model).grid.step)
    return list(annotation.pieces(max(round(_PIECE * step), 1), round(_CONTEXT * step)))


def sample_of(annotation: Annotation, model: Model) -> Sample:
    job = job_for(annotation, model)
    objects, known = _on_grid(annotation.objects, job), _on_grid(annotation.known, job)
    labels = _beside(objects, _on_grid(annotation.labels, job) * ~known)
    return Sample(job.read(Box.of(job.grid.shape)), labels, known)


def anchored_sample_of(
    annotation: Annotation, parent: Model, device: str, monitor: Monitor
) -> Sample:
    """With the parent's own opinion of the rest, where it is sure.

    Without it, deletions alone would teach that nothing is an object, and approvals alone that
    everything is.
    """
    sample, job = sample_of(annotation, parent), job_for(annotation, parent, device)
    if not (free := _on_grid(annotation.unvouched, job)).any():
        return sample
    arrays, whole = segment_in_memory(job, monitor).arrays, Box.of(sample.shape)
    found, chance = arrays.labels[0].read(whole), arrays.object[0].read(whole) / CERTAIN
    # An object of the parent's that overlaps a known one is what the user corrected.
    corrected = np.isin(found, found[sample.known & (sample.labels > 0)]) & (found > 0)
    is_sure = _surest(chance, found > 0) | _surest(1 - chance, found == 0)
    labels = _beside(sample.labels * ~free, found * (free & ~corrected))
    return Sample(sample.pixels, labels, sample.known, free & is_sure & ~corrected)


def predicted_sample_of(source: ImageSource, model: Model, device: str, monitor: Monitor) -> Sample:
    """Label a whole image with a model's own outlines."""
    job = Job(source, model, model.card.labelling, Settings(device=device))
    whole = Box.of(job.grid.shape)
    labels = segment_in_memory(job, monitor).arrays.labels[0].read(whole)
    return Sample(job.read(whole), labels.astype(np.int32), np.ones(whole.shape, bool))


def _surest(chance: NDArray[Any], among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """At least half of them, since some models are never very sure."""
    return among & (chance >= min(np.median(chance[among]), _SURE)) if among.any() else among


def _on_grid(plane: NDArray[Any], job: Job) -> NDArray[Any]:
    sides = zip(job.grid.shape, job.grid.step, strict=True)
    return plane[np.ix_(*(((np.arange(n) + 0.5) * step).astype(np.intp) for n, step in sides))]


def _beside(objects: NDArray[Any], neighbours: NDArray[Any]) -> NDArray[np.int32]:
    """Neighbours keep their outlines, which place the contours and gaps beside the objects."""
    renamed = neighbours.astype(np.int64) % (1 << 20) + objects.max() + 1
    return np.where(neighbours > 0, renamed, objects).astype(np.int32)
