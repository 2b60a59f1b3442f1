"""Keep some annotations from fine-tuning, and score models on them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.evaluation.scores import Scores, score
from napari_cmdnet.inference.segment import segment_in_memory
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.samples import Annotation, count_objects, dilate_by_disk, job_for

_MIN_OBJECTS = 3
"""The fewest objects to score on, and to train on beside them."""
_HELD_OUT_SHARE = 0.2
_MAX_HELD_OUT_SHARE = 0.4
_MAX_IMAGES = 16
_GAP_PIXELS = 4
"""Between the held-out part of an image and the part that is trained on."""
_NOISE_OF_ONE_OBJECT = 0.2


@dataclass(frozen=True)
class Split:
    """Annotations to train on, and others to compare models on."""

    training: list[Annotation]
    held_out: list[Annotation]
    is_by_image: bool = False
    """Whether whole images are held out."""


def split(annotations: list[Annotation]) -> Split:
    """Hold out whole images if there are several, else one end of the largest region, else none."""
    return _split_by_image(annotations) or _split_by_place(annotations) or Split(annotations, [])


def dice_noise(held_out: list[Annotation]) -> float:
    """Estimate how far chance moves a Dice score on so many objects."""
    return float(_NOISE_OF_ONE_OBJECT / max(count_objects(held_out), 1) ** 0.5)


def _split_by_image(annotations: list[Annotation]) -> Split | None:
    """Hold out whole images, or return None if either side would have too few objects."""
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[annotation.image].append(annotation)
    pixels_left = _MAX_HELD_OUT_SHARE * sum(annotation.known_pixels for annotation in annotations)
    wanted_images = min(max(round(_HELD_OUT_SHARE * len(by_image)), 1), _MAX_IMAGES)
    held_out: list[Annotation] = []
    held_images: set[str] = set()
    # The keys are digests of pixels, so the order is arbitrary but the same in every run.
    for image, parts in sorted(by_image.items()):
        if len(held_images) >= wanted_images and count_objects(held_out) >= _MIN_OBJECTS:
            break
        pixels = sum(part.known_pixels for part in parts)
        if count_objects(parts) and pixels <= pixels_left:
            held_out += parts
            held_images.add(image)
            pixels_left -= pixels
    training = [annotation for annotation in annotations if annotation.image not in held_images]
    if min(count_objects(held_out), count_objects(training)) < _MIN_OBJECTS:
        return None
    return Split(training, held_out, is_by_image=True)


def _split_by_place(annotations: list[Annotation]) -> Split | None:
    """Hold out one end of the annotation with the most objects, or return None if too few."""
    largest = max(annotations, key=lambda annotation: annotation.count)
    total = count_objects(annotations)
    wanted = min(max(round(_HELD_OUT_SHARE * total), _MIN_OBJECTS), largest.count)
    if not _MIN_OBJECTS <= wanted <= _MAX_HELD_OUT_SHARE * total:
        return None
    held_out = _far_end(largest, wanted)
    rest = replace(
        largest,
        known=largest.known & ~dilate_by_disk(held_out, _GAP_PIXELS),
        known_to_any_part=largest.verified,
    )
    training = [rest if annotation is largest else annotation for annotation in annotations]
    training = [annotation for annotation in training if annotation.known_pixels]
    return Split(training, [replace(largest, known=held_out)])


def _far_end(annotation: Annotation, count: int) -> NDArray[np.bool_]:
    """Mask the last `count` objects along the longer side, and the known pixels nearest them."""
    objects = annotation.objects
    axis = 1 if objects.shape[1] > objects.shape[0] else 0
    positions = [bbox[axis].start + bbox[axis].stop for bbox in ndimage.find_objects(objects)]
    last_labels = np.argsort(positions)[-count:] + 1
    nearest = ndimage.distance_transform_edt(
        objects == 0, return_distances=False, return_indices=True
    )
    is_at_end: NDArray[np.bool_] = np.isin(objects[tuple(nearest)], last_labels)
    return is_at_end & annotation.known


class Trial(NamedTuple):
    """How one model did on one annotation."""

    scores: Scores
    """Over the known pixels only."""
    unchecked: NDArray[np.bool_]
    """For each pixel that nobody has checked, whether the model puts an object there."""


def run_trial(annotation: Annotation, model: Model, device: str, monitor: Monitor) -> Trial:
    """Segment an annotation's image with the same engine as the user does, and score that."""
    result = segment_in_memory(job_for(annotation, model, device), monitor)
    labels = np.asarray(result.labels)
    scores = score(labels * annotation.known, annotation.objects, hausdorff=False)
    return Trial(scores, unchecked=labels[~annotation.verified] > 0)


@dataclass(frozen=True)
class Agreement:
    """How well a model matches held-out annotations, over their known pixels only."""

    object_dice: float
    pixel_dice: float

    @classmethod
    def from_trials(cls, trials: list[Trial]) -> "Agreement":
        """Pool a model's scores over several annotations."""
        pooled = sum((trial.scores for trial in trials), Scores())
        return cls(object_dice=pooled.dice, pixel_dice=pooled.pixel_dice)

    @property
    def overall(self) -> float:
        """The mean of both scores, by which models are compared."""
        return fmean((self.object_dice, self.pixel_dice))


def overturned_share(held_out: list[Annotation], before: list[Trial], after: list[Trial]) -> float:
    """Return the share of the held-out pictures in which two models differ and nobody has checked.

    The scores cannot see it: on a few outlines and their rims, finding too much does well.
    """
    pairs = zip(before, after, strict=True)
    differing = sum(np.count_nonzero(old.unchecked != new.unchecked) for old, new in pairs)
    return float(differing / sum(annotation.known.size for annotation in held_out))
