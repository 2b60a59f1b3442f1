"""Made-up probability maps, and the labels that they give."""

import numpy as np
from scipy import ndimage

from napari_cmdnet.core.geometry import Box
from napari_cmdnet.inference.labeller import Labeller, renumber
from napari_cmdnet.inference.tiling import Area
from napari_cmdnet.labels.result import Maps, ResultArrays
from napari_cmdnet.models.card import PostProcessing

PLAIN = PostProcessing(core_threshold=0.8, contour_threshold=0.3, min_core_area=5, min_area=20)


def label_in_tiles(maps, boxes, labelling=PLAIN, sparse=False):
    shape = maps.object.shape
    arrays = ResultArrays(shape, None, sparse)
    labeller = Labeller(arrays, Area.whole(shape), labelling, 1.0)
    for turn, box in enumerate(boxes):
        labeller.add(turn, box, Maps(maps.object[box.slices], maps.contour[box.slices], None))
    count = labeller.finish(len(boxes))
    labels = arrays.labels[0][...]
    renumber(labels, count)
    assert labels.max() == count
    return labels


def label_whole(maps, labelling=PLAIN):
    return label_in_tiles(maps, [Box.from_shape(maps.object.shape)], labelling)


def certain(mask):
    return Maps(mask.astype(np.uint8) * 255, np.zeros(mask.shape, np.uint8), None)


def smooth_noise(random, shape, sigma):
    noise = ndimage.gaussian_filter(random.normal(size=shape), sigma)
    return noise / noise.std()


def random_maps(random):
    """Blobs, nested rings and spirals, with contours that have plateaus to break ties on."""
    shape = tuple(random.integers(100, 330, 2))
    mask = smooth_noise(random, shape, random.uniform(1.5, 9)) > random.uniform(-0.3, 1.5)
    for _ in range(random.integers(1, 5)):
        y, x = np.indices(shape) - (random.random(2) * shape)[:, None, None]
        radius, pitch = np.hypot(y, x), random.uniform(8, 40)
        phase = radius / pitch + random.integers(2) * np.arctan2(y, x) / (2 * np.pi)
        inside = radius < random.uniform(20, 160)
        mask[inside] = phase[inside] % 1 < 0.4
    sureness = (225 + 40 * smooth_noise(random, shape, 5)).clip(128, 255)
    contour = (30 + 70 * smooth_noise(random, shape, 4)).clip(0, 255) // 32 * 32
    return Maps((sureness * mask).astype(np.uint8), contour.astype(np.uint8), None)
