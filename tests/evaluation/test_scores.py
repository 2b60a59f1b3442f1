"""The scores equal worked examples and their plain definitions."""

import dask.array
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import directed_hausdorff
from skimage.measure import label

from napari_cmdnet import score
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.evaluation import matching


def boxes(*slices):
    labels = np.zeros((40, 60), np.uint32)
    for number, box in enumerate(slices, 1):
        labels[box] = 1000 * number
    return labels


def test_a_worked_example():
    truth = boxes(np.s_[:10, :10], np.s_[20:30, :20])
    predicted = boxes(np.s_[:10, :8], np.s_[20:30, :10], np.s_[30:, 50:])
    scores = score(predicted, truth)
    assert (scores.hits, scores.f1) == (1, 2 / 5)  # covering exactly half is not a hit
    assert scores.dice == pytest.approx(
        ((80 * 8 / 9 + 100 * 2 / 3) / 280 + (100 * 8 / 9 + 200 * 2 / 3) / 300) / 2
    )
    stray = np.hypot(10, 50)
    assert scores.hausdorff == pytest.approx(
        ((80 * 2 + 100 * 10 + 100 * stray) / 280 + (100 * 2 + 200 * 10) / 300) / 2
    )
    assert (scores.pixel_precision, scores.pixel_recall) == (180 / 280, 180 / 300)


def test_hausdorff_is_between_filled_objects():
    ring = boxes(np.s_[:31, :31])
    disk = ring.copy()
    ring[5:26, 5:26] = 0
    expected = directed_hausdorff(np.argwhere(disk), np.argwhere(ring))[0]
    assert score(ring, disk).hausdorff == expected == 11


def test_pieces_of_a_binary_truth_are_separate_objects():
    predicted = boxes(np.s_[:10, :10], np.s_[20:30, :20])
    assert score(predicted, predicted > 0).f1 == 1


def test_empty_sides():
    some = boxes(np.s_[:10, :10])
    none = boxes()
    assert (score(none, none).f1, score(none, none).dice, score(none, none).hausdorff) == (1, 1, 0)
    for scores in (score(some, none), score(none, some)):
        assert (scores.f1, scores.dice, scores.hausdorff) == (0, 0, np.hypot(40, 60) / 2)


def test_scores_pool_over_images():
    many = boxes(np.s_[:5, :5], np.s_[9:12, :5], np.s_[20:25, :5])
    one = boxes(np.s_[:10, :10])
    assert (score(many, many) + score(boxes(), one)).f1 == 6 / 7


def blotches(rng):
    """Objects with holes and bays, of which several far apart may share a label."""
    field = ndimage.gaussian_filter(rng.normal(size=(50, 70)), rng.uniform(0.5, 4))
    pieces = label(field > field.std() * rng.uniform(-0.5, 1.5), connectivity=1)
    return np.where(pieces, pieces % rng.integers(2, 40) + 1, 0)


def by_definition(own, other):
    """The area-weighted Dice and Hausdorff distance of one side's objects."""
    objects = {value: np.argwhere(other == value) for value in np.unique(other[other > 0])}
    total = np.zeros(2)
    for value in np.unique(own[own > 0]):
        pixels = np.argwhere(own == value)
        shared = np.bincount(other[own == value], minlength=2)[1:]
        partner = shared.argmax() + 1
        candidates = [objects[partner]] if shared.any() else objects.values()
        far = min(
            max(directed_hausdorff(pixels, c)[0], directed_hausdorff(c, pixels)[0])
            for c in candidates
        )
        dice = 2 * shared.max() / (len(pixels) + len(objects.get(partner, ())))
        total += len(pixels) * np.array([dice, far])
    return total / np.count_nonzero(own)


@pytest.mark.parametrize("seed", range(20))
def test_any_shapes_score_as_the_definitions_say(seed):
    rng = np.random.default_rng(seed)
    predicted, truth = blotches(rng), blotches(rng)
    expected = (by_definition(predicted, label(truth)) + by_definition(label(truth), predicted)) / 2
    scores = score(predicted, truth)
    assert (scores.dice, scores.hausdorff) == pytest.approx(expected, rel=1e-12)
    assert scores.true == label(truth).max()


def test_lazy_labels_are_read_in_bands_and_any_type_will_do(monkeypatch):
    rng = np.random.default_rng(0)
    predicted, truth = blotches(rng), blotches(rng)
    expected = score(predicted, truth)
    monkeypatch.setattr(matching, "_BAND_PIXELS", 500)
    assert score(dask.array.from_array(predicted), truth.astype(np.float32)) == expected
    assert score(predicted.tolist(), np.asfortranarray(truth.astype(">u2"))) == expected


@pytest.mark.parametrize(
    ("predicted", "truth", "cause"),
    [
        (np.zeros((3, 4)), np.zeros((4, 3)), "same size"),
        (np.full((3, 4), 0.7), np.zeros((3, 4)), "The prediction holds .* fractional"),
        (np.zeros((3, 4)), np.full((3, 4), np.nan), "The reference holds"),
        (*[np.broadcast_to(0, (1 << 21, 1 << 21))] * 2, "past the limit"),
        (np.arange(400).reshape(20, 20), np.zeros((20, 20)), "Is it a picture"),
    ],
)
def test_what_is_not_labels_is_refused(predicted, truth, cause, monkeypatch):
    monkeypatch.setattr(matching, "MAX_RUNS", 100)
    with pytest.raises(InputError, match=cause):
        score(predicted, truth)
