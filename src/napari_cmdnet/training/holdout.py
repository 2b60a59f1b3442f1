"""Keep some annotations from training, and compare models on them."""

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
from napari_cmdnet.training.samples import Annotation, job_for, with_rim

FEWEST_OBJECTS = 3
"""To score on, and to train on beside them."""
_SHARE, _LARGEST_SHARE = 0.2, 0.4
_MOST_IMAGES = 16
_GAP = 4
_NOISE_OF_ONE_OBJECT = 0.2


@dataclass(frozen=True)
class Split:
    training: list[Annotation]
    held_out: list[Annotation]
    is_by_image: bool = False


def split(annotations: list[Annotation]) -> Split:
    """Whole images if there are several, else one end of the largest region, else nothing."""
    return _by_image(annotations) or _by_place(annotations) or Split(annotations, [])


def noise_of(held_out: list[Annotation]) -> float:
    """About how far chance moves a Dice score on so many objects."""
    return float(_NOISE_OF_ONE_OBJECT / max(_count(held_out), 1) ** 0.5)


def _count(annotations: list[Annotation]) -> int:
    return sum(annotation.count for annotation in annotations)


def _by_image(annotations: list[Annotation]) -> Split | None:
    images = defaultdict(list)
    for annotation in annotations:
        images[annotation.image].append(annotation)
    room = _LARGEST_SHARE * sum(annotation.known_pixels for annotation in annotations)
    wanted = min(max(round(_SHARE * len(images)), 1), _MOST_IMAGES)
    held: list[Annotation] = []
    taken: set[str] = set()
    # The keys are digests of pixels, so the order is arbitrary but the same in every run.
    for image, parts in sorted(images.items()):
        if len(taken) >= wanted and _count(held) >= FEWEST_OBJECTS:
            break
        if _count(parts) and (size := sum(part.known_pixels for part in parts)) <= room:
            held, room = held + parts, room - size
            taken.add(image)
    training = [annotation for annotation in annotations if annotation.image not in taken]
    is_enough = min(_count(held), _count(training)) >= FEWEST_OBJECTS
    return Split(training, held, is_by_image=True) if is_enough else None


def _by_place(annotations: list[Annotation]) -> Split | None:
    largest = max(annotations, key=lambda annotation: annotation.count)
    total = _count(annotations)
    wanted = min(max(round(_SHARE * total), FEWEST_OBJECTS), largest.count)
    if not FEWEST_OBJECTS <= wanted <= _LARGEST_SHARE * total:
        return None
    held = _far_end(largest, wanted)
    rest = replace(largest, known=largest.known & ~with_rim(held, _GAP), vouched=~largest.unvouched)
    training = [rest if annotation is largest else annotation for annotation in annotations]
    return Split([a for a in training if a.known_pixels], [replace(largest, known=held)])


def _far_end(annotation: Annotation, count: int) -> NDArray[np.bool_]:
    """The last `count` objects along the longer side, whole, and the known pixels nearest them."""
    objects = annotation.objects
    axis = int(objects.shape[1] > objects.shape[0])
    middles = [box[axis].start + box[axis].stop for box in ndimage.find_objects(objects)]
    nearest = ndimage.distance_transform_edt(objects == 0, None, False, True)
    held: NDArray[np.bool_] = np.isin(objects[tuple(nearest)], np.argsort(middles)[-count:] + 1)
    return held & annotation.known


@dataclass(frozen=True)
class Agreement:
    """Of a model with held-out annotations, over their known pixels only."""

    object_dice: float
    pixel_dice: float

    @classmethod
    def of(cls, scores: list[Scores]) -> "Agreement":
        pooled = sum(scores, Scores())
        return cls(pooled.dice, pooled.pixel_dice)

    @property
    def overall(self) -> float:
        return fmean((self.object_dice, self.pixel_dice))


class Trial(NamedTuple):
    """How one model did on one annotation."""

    scores: Scores
    unchecked: NDArray[np.bool_]
    """For each pixel that nobody has vouched for, whether the model puts an object there."""


def trial_on(annotation: Annotation, model: Model, device: str, monitor: Monitor) -> Trial:
    """Segment an annotation's image with the same engine as the user does, and score that."""
    labels = segment_in_memory(job_for(annotation, model, device), monitor).labels
    scores = score(labels * annotation.known, annotation.objects, hausdorff=False)
    return Trial(scores, labels[annotation.unvouched] > 0)


def scores_on(annotation: Annotation, model: Model, device: str, monitor: Monitor) -> Scores:
    return trial_on(annotation, model, device, monitor).scores


def overturned(held_out: list[Annotation], before: list[Trial], after: list[Trial]) -> float:
    """Return the share of the held-out pictures in which two models differ and nobody has checked.

    The scores cannot see it: on a few outlines and their rims, finding too much does well.
    """
    pairs = zip(before, after, strict=True)
    differing = sum(np.count_nonzero(old.unchecked != new.unchecked) for old, new in pairs)
    return float(differing / sum(annotation.known.size for annotation in held_out))
