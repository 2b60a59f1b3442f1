"""The parent's own outlines, which are trained on beside annotations that show too few objects.

From a few deletions and one outline, the simplest lesson is that hardly anything is an object.
"""

from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.images.sample import sample_image
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.samples import Annotation, Sample, predicted_sample_of

_ENOUGH_OBJECTS = 20
_MOST_SAMPLES = 8


def needs_rehearsal(annotations: list[Annotation]) -> bool:
    """Whether few objects are outlined, or most of what is known lies where none is."""
    outlined = sum(annotation.count for annotation in annotations)
    known = sum(annotation.known_pixels for annotation in annotations)
    empty = sum(annotation.known_pixels for annotation in annotations if not annotation.count)
    return outlined < _ENOUGH_OBJECTS or empty > known / 2


def rehearsal_samples(
    anchored: list[Sample], images: set[str], parent: Model, device: str, monitor: Monitor
) -> list[Sample]:
    """Return what the parent is sure of around the annotations, and finds in the bundled picture.

    `images` are the identities of all annotated images. The picture is left out if it is one of
    them, since the user's word on it counts, and some of it may be held out.
    """
    samples = [
        Sample(sample.pixels, sample.labels, sample.presumed)
        for sample in anchored
        if sample.presumed is not None and sample.labels[sample.presumed].any()
    ][:_MOST_SAMPLES]
    picture = sample_image().plane()
    if picture.identity not in images:
        sample = predicted_sample_of(picture, parent, device, monitor)
        if sample.labels.any():  # it is nothing to a model of other objects
            samples.append(sample)
    return samples
