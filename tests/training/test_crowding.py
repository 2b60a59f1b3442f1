import numpy as np
import pytest
from scipy import ndimage
from skimage.draw import disk

from napari_cmdnet.training.crowding import crowd
from napari_cmdnet.training.samples import Sample


def two_rings(gap):
    """Discs of radius 20, whose outer 5 pixels are a dark wall."""
    labels, pixels = np.zeros((80, 200), np.int32), np.zeros((80, 200, 3), np.float32)
    for label, column in ((1, 40), (3, 80 + gap)):
        labels[disk((40, column), 20)] = label
        pixels[disk((40, column), 20)] = -1
        pixels[disk((40, column), 15)] = 1
    return Sample(pixels, labels, np.ones(labels.shape, bool))


@pytest.mark.parametrize("gap", [4, 7, 10])
def test_near_neighbours_are_pushed_together_with_both_their_walls(gap):
    sample = two_rings(gap)
    crowded = crowd(sample)
    assert ndimage.distance_transform_edt(crowded.labels != 1)[crowded.labels == 3].min() <= 3
    for label in (1, 3):
        own = crowded.labels == label
        assert ndimage.label(own)[1] == 1
        assert own[sample.labels == label].all()
        # The pixels move with the labels, so the rim is still wall and not lumen.
        assert (crowded.pixels[own & ~ndimage.binary_erosion(own), 0] < 0).all()
    np.testing.assert_array_equal(crowded.pixels[:, :20], sample.pixels[:, :20])


def test_objects_that_are_far_apart_get_no_copy():
    assert crowd(two_rings(60)) is None
