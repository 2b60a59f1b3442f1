"""Judge a fine-tuned model against its parent: on the user's work, and on what they left alone.

An object's *mistakes* are its area times one minus its Dice with its partner. Unlike a Dice score,
they can be counted where no object is outlined, as when the user has only deleted false ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.progress import Monitor
from napari_cmdnet.evaluation.matching import Matching
from napari_cmdnet.evaluation.scores import Scores, score_matching
from napari_cmdnet.inference.segment import segment_in_memory
from napari_cmdnet.models.model import Model
from napari_cmdnet.training.outcome import Agreement, Comparison
from napari_cmdnet.training.samples import Annotation, count_objects, job_for

_INHERITED_DICE = 0.98
"""An outline this close to the parent's is the parent's own, which the user approved as it was."""
_GOOD_DICE = 0.85
"""Two outlines this close differ by no more than a user lets pass."""
# Both of these were fitted to simulated users, on training images.
_REPAIRED_SHARE = 0.3
"""The share of a parent's mistakes that fine-tuning usually repairs."""
_ADDED_MISTAKES = 0.022
"""The mistakes that fine-tuning usually adds, as a share of the objects' area."""

Labels = NDArray[np.integer]


@dataclass(frozen=True, eq=False)
class Trial:
    """What the parent and the new model find in the picture of one held-out annotation."""

    annotation: Annotation
    before: Labels | None
    """None if the parent cannot run on it."""
    after: Labels
    """By the new model, before it had learned from this annotation."""
    final: Labels
    """By the model that is saved. It is judged only where nothing is annotated."""


def predict(annotation: Annotation, model: Model, device: str, monitor: Monitor) -> Labels:
    """Segment an annotation's image with the same engine as the user does."""
    return np.asarray(segment_in_memory(job_for(annotation, model, device), monitor).labels)


def score_labels(annotation: Annotation, labels: Labels) -> Scores:
    """Score a model's labels against what the user has checked."""
    return score_matching(_match(annotation, labels), hausdorff=False)


def wrong_pixels(annotation: Annotation, labels: Labels) -> NDArray[np.bool_]:
    """Mask the checked parts of those objects, found or outlined, that have no good partner."""
    matching = _match(annotation, labels)
    wrong = np.zeros(labels.shape, np.uint8)
    for side, of_truth in ((matching.predicted, False), (matching.truth, True)):
        side.paint(wrong, (_partner_dice(matching, of_truth) < _GOOD_DICE).astype(np.uint8))
    return (wrong > 0) & annotation.known


def reliability(predictions: Mapping[Annotation, Labels]) -> float:
    """Return the share of a model's objects, with those that it missed, that the user let stand."""
    mistakes = sum(_mistakes(score_labels(*pair)) for pair in predictions.items())
    area = sum(_object_area(*pair) for pair in predictions.items())
    return 1 - min(mistakes / max(area, 1), 1)


def usual_gain(parent_reliability: float) -> float:
    """Return by how much fine-tuning usually lowers the mistakes of a parent, or raises them."""
    return _REPAIRED_SHARE * (1 - parent_reliability) - _ADDED_MISTAKES


def compare(
    trials: list[Trial], images: int, parent_reliability: float, is_usual_run: bool = False
) -> Comparison:
    """Pool the trials into one comparison.

    Args:
        trials: One for each held-out annotation.
        images: How many whole images they are from; 0 for a part of one.
        parent_reliability: How far the parent's word counts where the user has checked nothing.
        is_usual_run: Whether `usual_gain` holds for it.
    """
    annotations = [trial.annotation for trial in trials]
    objects = count_objects(annotations)
    deletions = sum(annotation.mark_count for annotation in annotations) - objects
    before = after = Scores()
    overturned = area = 0.0
    for trial in trials:
        annotation = trial.annotation
        if trial.before is None:
            after += score_labels(annotation, trial.after)
            continue
        inherited = _inherited_objects(annotation, trial.before)
        before += score_labels(annotation, _forgive(annotation, trial.before, inherited))
        after += score_labels(annotation, _forgive(annotation, trial.after, inherited))
        overturned += _overturned_area(annotation, trial.before, trial.final)
        area += _object_area(annotation, trial.before)
    area = max(area, 1)
    return Comparison(
        before=None if trials[0].before is None else _agreement(before, area),
        after=_agreement(after, area if trials[0].before is not None else after.true_area),
        objects=objects,
        deletions=deletions,
        images=images,
        overturned=overturned / area,
        parent_reliability=parent_reliability,
        usual_gain=usual_gain(parent_reliability) if is_usual_run else None,
    )


def _agreement(scores: Scores, area: float) -> Agreement:
    return Agreement(scores.dice, scores.pixel_dice, mistakes=_mistakes(scores) / max(area, 1))


def _mistakes(scores: Scores) -> float:
    """Return the mean of both sides' mistakes, in pixels."""
    return (scores.predicted_area - scores.predicted_dice + scores.true_area - scores.true_dice) / 2


def _object_area(annotation: Annotation, labels: Labels) -> float:
    """Return the mean area of a model's objects before and after the user's corrections."""
    corrected = np.where(annotation.known, annotation.objects, labels)
    return int(np.count_nonzero(labels) + np.count_nonzero(corrected)) / 2


def _match(annotation: Annotation, labels: Labels) -> Matching:
    return Matching(labels, annotation.objects, inside=_judged_pixels(annotation, labels))


def _judged_pixels(annotation: Annotation, labels: Labels) -> NDArray[np.bool_]:
    """Mask what is known, and what spills from a wholly known object into unchecked tissue.

    On a few outlines and their rims alone, a model that floods the picture would do well.
    """
    known = annotation.known
    if annotation.verified.all():
        return known
    objects = annotation.objects
    is_whole = ~np.isin(objects, np.unique(objects[~known])) & (objects > 0)
    size = int(labels.max()) + 1
    on_whole_objects = np.bincount(labels[is_whole], minlength=size)
    is_spilling = 2 * on_whole_objects > np.bincount(labels[known], minlength=size)
    is_spilling[0] = False
    spill: NDArray[np.bool_] = is_spilling[labels] & ~annotation.verified & (objects == 0)
    return known | spill


def _partner_dice(matching: Matching, of_truth: bool) -> NDArray[np.float64]:
    """Return the Dice of each true or each predicted object with its partner, or 0 without one."""
    own, other = matching.predicted, matching.truth
    if of_truth:
        own, other = other, own
    if not other.count:
        return np.zeros(own.count)
    partners, overlaps = matching.partners(of_truth)
    return 2 * overlaps / (own.areas + other.areas[partners])


def _inherited_objects(annotation: Annotation, parent_labels: Labels) -> NDArray[np.bool_]:
    """Mask the outlined objects that are the parent's own."""
    matching = _match(annotation, parent_labels)
    is_inherited = _partner_dice(matching, of_truth=True) >= _INHERITED_DICE
    return np.append(False, is_inherited)[matching.truth.labels]


def _forgive(annotation: Annotation, labels: Labels, inherited: NDArray[np.bool_]) -> Labels:
    """Give the inherited outline to each object that is as good as it.

    The parent matches its own outlines exactly, so any other model would lose by them.
    """
    if not inherited.any():
        return labels
    matching = _match(annotation, labels)
    is_good = np.append(False, _partner_dice(matching, of_truth=True) >= _GOOD_DICE)
    is_good &= np.bincount(matching.truth.labels[inherited], minlength=len(is_good)) > 0
    partners = np.append(0, matching.partners(of_truth=True)[0] + 1)
    found = matching.predicted.labels
    others = np.where(np.isin(found, partners[is_good]), 0, labels)
    true = matching.truth.labels
    return np.where(is_good[true], true + int(labels.max()), others)


def _overturned_area(annotation: Annotation, before: Labels, after: Labels) -> float:
    """Return the mistakes that a model would have, if the parent were right where unchecked."""
    judged = _judged_pixels(annotation, before) | _judged_pixels(annotation, after)
    unchecked = ~(annotation.verified | judged) & (annotation.objects == 0)
    matching = Matching(after, before, inside=unchecked)
    area = 0.0
    for side, of_truth in ((matching.predicted, False), (matching.truth, True)):
        dice = _partner_dice(matching, of_truth)
        area += float(side.areas @ np.where(dice < _GOOD_DICE, 1 - dice, 0)) / 2
    return area
