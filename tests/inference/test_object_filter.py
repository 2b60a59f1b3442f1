"""Cuts and objects are judged as wholes."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from support.maps import PLAIN, label_whole, random_maps

from napari_cmdnet.inference.labeller import renumber
from napari_cmdnet.labels.result import Maps

VETTED = PLAIN.changed(vetting=True, min_area=100)


def bar(ridge, probability=255):
    """One bar with a ridge of contour across it."""
    maps = Maps(*np.zeros((2, 20, 60), np.uint8), None)
    maps.object[5:15, 5:55] = probability
    maps.contour[:, 29:31] = ridge
    return maps


@pytest.mark.parametrize(
    ("maps", "changes", "count"),
    [
        (bar(100), {"vetting": False}, 2),
        (bar(100), {}, 1),
        (bar(130), {}, 2),
        (bar(100), {"contour_threshold": 0.2}, 2),
        (bar(0, 210), {"vetting": False}, 1),
        (bar(0, 210), {}, 0),
        (bar(0, 225), {}, 1),
        (bar(0, 210), {"min_area": 40}, 1),
        (bar(0, 210), {"core_threshold": 0.7}, 1),
    ],
)
def test_the_thresholds_keep_their_meaning(maps, changes, count):
    assert label_whole(maps, VETTED.changed(**changes)).max() == count


def test_widening_an_object_does_not_lose_it():
    maps = bar(0, 225)
    maps.object[maps.object == 0] = 80
    assert label_whole(maps, VETTED.changed(object_threshold=0.2)).all()


@pytest.mark.parametrize("seed", range(12))
def test_vetting_matches_its_plain_definition(seed):
    maps = random_maps(np.random.default_rng(seed))
    bare = PLAIN.changed(min_area=0, fill_holes=False)
    grown = label_whole(maps, bare).astype(int)
    totals, lengths = np.zeros((2, grown.max() + 1, grown.max() + 1))
    for labels, contour in ((grown, maps.contour), (grown.T, maps.contour.T)):
        pair = np.minimum(labels[1:], labels[:-1]), np.maximum(labels[1:], labels[:-1])
        np.add.at(totals, pair, np.maximum(contour[1:], contour[:-1]))
        np.add.at(lengths, pair, pair[0] > 0)
    groups = connected_components(totals < 0.45 * 255 * lengths, directed=False)[1][grown]
    means = ndimage.mean(maps.object, groups, np.arange(groups.max() + 1))
    areas = np.bincount(groups.ravel())
    is_kept = ((means >= 0.86 * 255) & (areas >= 30)) | (areas > 300)
    kept = np.unique(groups * is_kept[groups], return_inverse=True)[1]
    expected = kept.reshape(grown.shape).astype(np.uint32)
    renumber(expected, kept.max())
    assert expected.max() < grown.max()
    np.testing.assert_array_equal(
        label_whole(maps, bare.changed(vetting=True, min_area=30)), expected
    )
