import numpy as np
import pytest
from scipy.spatial.distance import directed_hausdorff

from napari_cmdnet import score
from napari_cmdnet.errors import InputError


def boxes(*slices):
    labels = np.zeros((40, 60), np.uint32)
    for label, box in enumerate(slices, 1):
        labels[box] = 1000 * label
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
    assert (
        score(ring, disk).hausdorff
        == directed_hausdorff(np.argwhere(disk), np.argwhere(ring))[0]
        == 11
    )


def test_pieces_of_a_binary_truth_are_separate_objects():
    predicted = boxes(np.s_[:10, :10], np.s_[20:30, :20])
    assert score(predicted, predicted > 0).f1 == 1


def test_empty_sides():
    some, none = boxes(np.s_[:10, :10]), boxes()
    assert (score(none, none).f1, score(none, none).dice, score(none, none).hausdorff) == (1, 1, 0)
    for scores in (score(some, none), score(none, some)):
        assert (scores.f1, scores.dice, scores.hausdorff) == (0, 0, np.hypot(40, 60) / 2)


def test_scores_pool_over_images():
    many, one = boxes(np.s_[:5, :5], np.s_[9:12, :5], np.s_[20:25, :5]), boxes(np.s_[:10, :10])
    assert (score(many, many) + score(boxes(), one)).f1 == 6 / 7


def test_shapes_must_agree():
    with pytest.raises(InputError, match="same size"):
        score(np.zeros((3, 4)), np.zeros((4, 3)))
