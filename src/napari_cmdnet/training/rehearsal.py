"""The parent's own predictions as training data, which keep fine-tuning from forgetting.

From a few deletions and one outline, the simplest lesson is that hardly anything is an object. So
the pixels that nobody has checked get the parent's labels, at a low weight. If the annotations show
too few objects, half of each batch also rehearses the parent's outlines at full weight.
"""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.inference.job import Job, Settings
from napari_cmdnet.inference.segment import segment_in_memory
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.samples import (
    Annotation,
    Sample,
    add_neighbours,
    count_objects,
    job_for,
    resample_nearest,
    to_sample,
)

_SURE_PROBABILITY = 0.98
_ENOUGH_OBJECTS = 20
_MAX_SAMPLES = 8


def to_anchored_sample(
    annotation: Annotation, parent: Model, device: str, monitor: Monitor
) -> Sample:
    """Make a sample whose unchecked pixels have the parent's labels, where it is sure of them.

    Without those, deletions alone would teach that nothing is an object, and approvals alone that
    everything is.
    """
    sample = to_sample(annotation, parent)
    job = job_for(annotation, parent, device)
    unchecked = resample_nearest(~annotation.verified, job.grid)
    if not unchecked.any():
        return sample
    arrays = segment_in_memory(job, monitor).arrays
    whole = Box.from_shape(sample.shape)
    predicted = arrays.labels[0].read(whole)
    probability = arrays.object[0].read(whole) / CERTAIN
    # An object of the parent's that overlaps a known one is what the user corrected.
    under_known_objects = predicted[sample.known & (sample.labels > 0)]
    corrected = np.isin(predicted, under_known_objects) & (predicted > 0)
    untouched = unchecked & ~corrected
    is_sure = _surest(probability, predicted > 0) | _surest(1 - probability, predicted == 0)
    labels = add_neighbours(sample.labels * ~unchecked, predicted * untouched)
    return Sample(sample.pixels, labels, sample.known, presumed=untouched & is_sure)


def _surest(probability: NDArray[np.floating], among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Pick the sure pixels of a mask: at least half of it, as some models are never very sure."""
    if not among.any():
        return among
    threshold = min(float(np.median(probability[among])), _SURE_PROBABILITY)
    return among & (probability >= threshold)


def needs_rehearsal(annotations: list[Annotation]) -> bool:
    """Return whether few objects are outlined, or most of what is known lies where none is."""
    known = sum(annotation.known_pixels for annotation in annotations)
    empty = sum(annotation.known_pixels for annotation in annotations if not annotation.count)
    return count_objects(annotations) < _ENOUGH_OBJECTS or empty > known / 2


def rehearsal_samples(
    anchored: list[Sample], images: set[str], parent: Model, device: str, monitor: Monitor
) -> list[Sample]:
    """Return what the parent is sure of around the annotations, and finds in the bundled picture.

    `images` are the identities of all annotated images. The picture is left out if it is one of
    them, since the user's word on it counts, and some of it may be held out.
    """
    samples = [
        Sample(sample.pixels, sample.labels, known=sample.presumed)
        for sample in anchored
        if sample.presumed is not None and sample.labels[sample.presumed].any()
    ][:_MAX_SAMPLES]
    picture = sample_image().plane()
    if picture.identity not in images:
        sample = _predicted_sample(picture, parent, device, monitor)
        if sample.labels.any():  # it is nothing to a model of other objects
            samples.append(sample)
    return samples


def _predicted_sample(source: ImageSource, model: Model, device: str, monitor: Monitor) -> Sample:
    """Label a whole image with a model's own outlines."""
    job = Job(source, model, model.card.labelling, Settings(device=device))
    whole = Box.from_shape(job.grid.shape)
    labels = segment_in_memory(job, monitor).arrays.labels[0].read(whole)
    return Sample(job.read(whole), labels.astype(np.int32), known=np.ones(whole.shape, bool))
