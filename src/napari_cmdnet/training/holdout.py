"""Keep some annotations from the first part of fine-tuning, to judge the new model on.

They must hold their share of the parent's mistakes. Where the parent was right, no model can be
seen to be better.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.training.samples import Annotation, dilate_by_disk

MIN_MARKS = 5
"""The fewest objects and deletions of which any are held out."""
_MIN_HELD_OUT_MARKS = 2
_HELD_OUT_SHARE = 0.28
_MAX_HELD_OUT_SHARE = 0.5
_MAX_GROUPS = 16
_GAP_PIXELS = 4
"""Between the held-out part of an image and the part that is trained on."""

WrongPixels = Mapping[Annotation, NDArray[np.bool_]]
"""Where the parent is wrong, for the annotations on which it has been run."""


@dataclass(frozen=True)
class Split:
    """Annotations to train on, and others to compare models on."""

    training: list[Annotation]
    held_out: list[Annotation]
    is_by_image: bool = False
    """Whether whole images are held out."""


def split(annotations: list[Annotation], wrong: WrongPixels, is_new_tissue: bool = False) -> Split:
    """Hold out whole images if there are several, else an end of a region, else whole regions.

    In tissue that is new to the parent, a single object is enough to show a gain.
    """
    nothing = Split(annotations, [])
    has_few = count_marks(annotations) < MIN_MARKS
    if has_few and not is_new_tissue:
        return nothing
    fewest = 1 if has_few else _MIN_HELD_OUT_MARKS
    by_image = _split_by_image(annotations, wrong, fewest)
    has_mistakes = _wrong_area(annotations, wrong) > 0
    if by_image and (has_few or not has_mistakes or _wrong_area(by_image.held_out, wrong)):
        return by_image
    by_place = _split_by_place(annotations, wrong, fewest)
    return by_place or by_image or _split_by_region(annotations, wrong, fewest) or nothing


def count_marks(annotations: list[Annotation]) -> int:
    """Count the objects and deletions in all of the annotations."""
    return sum(annotation.mark_count for annotation in annotations)


def _wrong_area(annotations: list[Annotation], wrong: WrongPixels) -> int:
    return sum(int(np.count_nonzero(wrong.get(annotation, 0))) for annotation in annotations)


def _split_by_image(annotations: list[Annotation], wrong: WrongPixels, fewest: int) -> Split | None:
    """Hold out whole images, or return None if either side would have too little."""
    by_image = defaultdict(list)
    for annotation in annotations:
        by_image[annotation.image].append(annotation)
    # The keys are digests of pixels, so ties fall arbitrarily but alike in every run.
    held_out = _choose_groups([by_image[image] for image in sorted(by_image)], wrong, fewest)
    return _holding_out(held_out, annotations, is_by_image=True)


def _split_by_region(
    annotations: list[Annotation], wrong: WrongPixels, fewest: int
) -> Split | None:
    """Hold out whole regions, such as single corrections that are scattered over one slide."""
    held_out = _choose_groups([[annotation] for annotation in annotations], wrong, fewest)
    return _holding_out(held_out, annotations, is_by_image=False)


def _holding_out(
    held_out: list[Annotation], annotations: list[Annotation], is_by_image: bool
) -> Split | None:
    training = [annotation for annotation in annotations if annotation not in held_out]
    return Split(training, held_out, is_by_image) if held_out else None


def _choose_groups(
    groups: list[list[Annotation]], wrong: WrongPixels, fewest: int
) -> list[Annotation]:
    """Return the annotations of some typical groups, or none if they have under `fewest` marks."""
    areas = [_wrong_area(group, wrong) for group in groups]
    ranked = sorted(range(len(groups)), key=lambda index: -areas[index])
    wanted = min(max(round(_HELD_OUT_SHARE * len(ranked)), 1), _MAX_GROUPS)
    examined = [index for index in ranked if any(part in wrong for part in groups[index])]
    with_mistakes = [index for index in ranked if areas[index]]
    # Every third from the second is typical: neither the worst nor only the easy ones.
    preferred = [*with_mistakes[1::3], *with_mistakes[2::3], *examined[1:], *ranked]

    marks_left = _MAX_HELD_OUT_SHARE * sum(map(count_marks, groups))
    held_out: list[Annotation] = []
    held_groups = 0
    for index in dict.fromkeys(preferred):
        if held_groups >= wanted and count_marks(held_out) >= fewest:
            break
        marks = count_marks(groups[index])
        if marks <= marks_left:
            held_out += groups[index]
            held_groups += 1
            marks_left -= marks
    return held_out if count_marks(held_out) >= fewest else []


def _split_by_place(annotations: list[Annotation], wrong: WrongPixels, fewest: int) -> Split | None:
    """Hold out one end of the annotation with the most mistakes, or return None if too small."""
    chosen = max(annotations, key=lambda one: (_wrong_area([one], wrong), one.mark_count))
    wanted = round(_HELD_OUT_SHARE * count_marks(annotations))
    wanted = min(max(wanted, fewest), chosen.mark_count // 2)
    if wanted < fewest:
        return None
    ends = _ends(chosen, wanted)
    is_wrong = wrong.get(chosen, chosen.known)
    fair_share = _HELD_OUT_SHARE * np.count_nonzero(is_wrong)

    def unfairness(end: NDArray[np.bool_]) -> float:
        return abs(float(np.log((np.count_nonzero(end & is_wrong) + 1) / (fair_share + 1))))

    held_out = min(ends, key=unfairness)
    rest = replace(
        chosen,
        known=chosen.known & ~dilate_by_disk(held_out, _GAP_PIXELS),
        known_to_any_part=chosen.verified,
    )
    training = [rest if annotation is chosen else annotation for annotation in annotations]
    training = [annotation for annotation in training if annotation.known_pixels]
    if not count_marks(training):
        return None
    return Split(training, [replace(chosen, known=held_out, known_to_any_part=chosen.verified)])


def _ends(annotation: Annotation, count: int) -> list[NDArray[np.bool_]]:
    """Mask the outermost `count` marks on each of the four sides, with the known pixels near them.

    A small patch of known pixels stays in one piece, so that the two sides of a cut stay together,
    unless it is the only one.
    """
    marks = annotation.marks
    boxes = ndimage.find_objects(marks)
    nearest = ndimage.distance_transform_edt(
        marks == 0, return_distances=False, return_indices=True
    )
    nearest_mark = marks[tuple(nearest)]
    patches, _ = ndimage.label(annotation.known)
    patch_of_mark = ndimage.maximum(patches, marks, np.arange(1, len(boxes) + 1))
    is_small = np.bincount(patch_of_mark) <= min(count + 1, len(boxes) - 1)

    ends = []
    for axis in (1, 0):
        order = np.argsort([box[axis].start + box[axis].stop for box in boxes])
        for outermost in (order[-count:], order[:count]):
            touched = patch_of_mark[outermost]
            in_small_patch = np.isin(patches, touched[is_small[touched]])
            ends.append((np.isin(nearest_mark, outermost + 1) | in_small_patch) & annotation.known)
    return ends
