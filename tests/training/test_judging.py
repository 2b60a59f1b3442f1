import numpy as np
import pytest
import torch
from support.corrections import discs, picture, source_of

from napari_cmdnet import load_model, segment
from napari_cmdnet.models.card import CMDNetArchitecture
from napari_cmdnet.models.model import build_network
from napari_cmdnet.training import holdout, judging
from napari_cmdnet.training.outcome import Agreement, Comparison, FineTuneResult
from napari_cmdnet.training.phantoms import draw_phantom
from napari_cmdnet.training.retention import ProtectedDirections
from napari_cmdnet.training.samples import Annotation, dilate_by_disk, to_sample

SHAPE = 256, 640
TRUTH = discs(SHAPE)
SOURCE = source_of(picture(TRUTH))
EVERYWHERE = np.ones(SHAPE, bool)


def without(labels, *numbers):
    return labels * ~np.isin(labels, numbers)


def compared(labels, known, before, after):
    annotation = Annotation("a", SOURCE, labels, known)
    trial = judging.Trial(annotation, before, after, final=after)
    return judging.compare([trial], 1, judging.reliability({annotation: before}))


def test_the_parents_own_outlines_do_not_outvote_a_correction():
    """The user adds one small gland and approves nine. The new model draws all a little smaller."""
    labels = np.where(TRUTH == 1, discs(SHAPE, 15), TRUTH)
    after = np.where(TRUTH == 1, labels, discs(SHAPE, 38))
    comparison = compared(labels, EVERYWHERE, without(labels, 1), after)
    assert comparison.after.mistakes == 0
    assert comparison.is_better
    assert not compared(labels, EVERYWHERE, without(labels, 1), without(after, 2)).is_better


def test_deletions_count_only_if_the_rest_is_left_alone():
    labels = without(TRUTH, 1, 2)
    known = np.isin(TRUTH, [1, 2])
    learned = compared(labels, known, TRUTH, labels)
    assert (learned.objects, learned.deletions, learned.is_better) == (0, 2, True)
    finds_nothing = compared(labels, known, TRUTH, 0 * TRUTH)
    assert finds_nothing.gain == learned.gain
    assert not finds_nothing.is_better


def test_a_parent_that_found_nothing_has_no_say_on_the_rest():
    labels = TRUTH * (TRUTH <= 2)
    comparison = compared(labels, dilate_by_disk(labels > 0, 3), 0 * TRUTH, TRUTH)
    assert comparison.overturned > 1
    assert comparison.is_better


@pytest.mark.parametrize(
    ("reliability", "objects", "deletions", "after", "overturned", "verdict"),
    [
        (0.8, 3, 0, 0.02, 0, "Better than"),
        (0.8, 3, 0, 0.05, 0, "Probably better than the model 'glands', which got 20% wrong"),
        (0.8, 3, 0, 0.08, 0, "No better than"),
        (0.8, 60, 0, 0.055, 0, "No better than"),
        (0.8, 0, 3, 0.05, 0, "No better than"),
        (0.8, 3, 0, 0.05, 0.2, "No better than"),
        (0.8, 3, 0, 0.02, 0.2, "but also changes much that you have not checked."),
        (0.97, 0, 3, 0, 0, "but that model already got 97% right where you worked."),
        (0.97, 3, 0, 0.05, 0, "No better than"),
        (0.97, 60, 0, 0.02, 0, "Better than"),
    ],
)
def test_few_held_out_objects_are_weighed_with_how_wrong_the_parent_was(
    reliability, objects, deletions, after, overturned, verdict
):
    comparison = Comparison(
        before=Agreement(0.9, 0.9, mistakes=0.05),
        after=Agreement(0.9, 0.9, mistakes=after),
        objects=objects,
        deletions=deletions,
        images=1,
        overturned=overturned,
        parent_reliability=reliability,
        usual_gain=judging.usual_gain(reliability),
    )
    result = FineTuneResult(load_model(), 100, 45, (), load_model(), comparison)
    assert verdict in result.verdict
    assert result.is_better == verdict.startswith(("Better", "Probably"))


def test_a_cut_is_judged_and_learned_without_the_rest_of_the_object():
    halves = np.where((TRUTH == 1) & (np.arange(SHAPE[1]) >= 64), 99, TRUTH)
    known = (TRUTH == 1) & (abs(np.arange(SHAPE[1]) - 63.5) < 12)
    assert compared(halves, known, TRUTH, halves).is_better
    assert not compared(halves, known, TRUTH, TRUTH).is_better
    # A new label where the known part ends would teach a contour there.
    sample = to_sample(Annotation("a", SOURCE, halves, known), load_model("nuclei"))
    assert len(np.unique(sample.labels[TRUTH == 1])) == 2


def test_what_is_held_out_has_some_of_the_parents_mistakes():
    annotations = [Annotation(image, SOURCE, TRUTH, EVERYWHERE) for image in "abcd"]
    a, b, c, d = annotations
    wrong = {a: TRUTH > 99, b: TRUTH > 99, c: TRUTH > 5, d: TRUTH > 8}
    assert holdout.split(annotations, wrong).held_out == [d]

    split = holdout.split(annotations, {**wrong, d: TRUTH > 99, c: np.isin(TRUTH, [1, 2, 3])})
    assert not split.is_by_image
    assert split.held_out[0].known[np.isin(TRUTH, [1, 2, 3])].any()


def test_single_corrections_that_are_scattered_over_a_slide_give_a_verdict():
    places = [Annotation("slide", SOURCE, TRUTH * (n == TRUTH), n == TRUTH) for n in range(1, 11)]
    split = holdout.split(places, {place: place.known for place in places})
    assert (len(split.training), len(split.held_out), split.is_by_image) == (7, 3, False)
    assert {*split.training, *split.held_out} == set(places)


@pytest.mark.parametrize("margin", [3, 40], ids=["apart", "touching"])
def test_one_of_two_outlines_is_held_out_only_in_new_tissue(margin):
    labels = TRUTH * (TRUTH <= 2)
    two = [Annotation("a", SOURCE, labels, dilate_by_disk(labels > 0, margin))]
    assert not holdout.split(two, {}).held_out
    split = holdout.split(two, {}, is_new_tissue=True)
    assert [part.count for part in (*split.training, *split.held_out)] == [1, 1]


@pytest.mark.parametrize("backbone", ["resnet", "convnext"])
def test_weights_cannot_change_what_they_make_of_protected_directions(backbone):
    torch.manual_seed(0)
    layout = CMDNetArchitecture(backbone=backbone).changed(width=16)
    network = build_network(load_model().card.changed(architecture=layout)).eval()
    pixels = torch.randn(2, 3, 64, 64)
    weights = [weight for weight in network.encoder_parameters() if weight.ndim > 1]
    for weight in network.fixed_parameters():
        weight.requires_grad_(False)
    protected = ProtectedDirections(network, share=0.5)
    with torch.no_grad():
        with protected.recording():
            before = network.encoder(pixels)[-1]
        changes = [0.1 * weight.std() * torch.randn_like(weight) for weight in weights]
        for weight, change in zip(weights, changes, strict=True):
            weight += change * weight.requires_grad
        error = (network.encoder(pixels)[-1] - before).norm()
        protected.restore()
        assert 0 < (network.encoder(pixels)[-1] - before).norm() < 0.5 * error


def test_the_gland_model_takes_phantom_glands_for_glands():
    random = np.random.default_rng(0)
    found = [segment(draw_phantom(random, with_glands=True), pixel_size=1.8) for _ in range(3)]
    assert sum(result.count for result in found) >= 6
