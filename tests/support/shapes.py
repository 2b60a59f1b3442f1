"""Small label images, and maps to go with them, for testing the correction tools."""

import numpy as np
from scipy import ndimage

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box
from napari_cmdnet.editing.scene import ModelMaps, Scene

SHAPE = 160, 240


def disk(row, column, radius, shape=SHAPE):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return np.hypot(rows - row, columns - column) <= radius


def labelled(*masks, dtype=np.uint32):
    labels = np.zeros(masks[0].shape, dtype)
    for label, mask in enumerate(masks, 1):
        labels[mask] = label
    return labels


def planes_of(*masks, sure=1.0):
    """Object and contour probabilities of a model that sees these glands."""
    rims = [ndimage.binary_dilation(m) & ~ndimage.binary_erosion(m, iterations=2) for m in masks]
    return [sure * ndimage.gaussian_filter(np.any(m, 0) * 1.0, 1) for m in (masks, rims)]


def maps_of(*masks, sure=1.0):
    return ModelMaps.of_arrays(*planes_of(*masks, sure=sure))


def after(tool, labels, stroke, maps=None):
    result = labels.copy()
    tool(Scene.of_arrays(labels, maps), stroke).apply(result)
    return result


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def piece_count(mask):
    return ndimage.label(mask)[1]


def random_glands(random, shape=SHAPE, count=14):
    """Glands that touch, have holes, come in pieces and are cut by the edge, and one missed."""
    masks = [
        disk(*random.uniform(0, shape), random.uniform(1, 36), shape) for _ in range(count + 3)
    ]
    labels = labelled(*masks[:count])
    labels[masks[-1] | masks[-2]] = 0
    return labels, maps_of(*masks[:-1], sure=random.uniform(0.2, 1))


def random_stroke(random, shape=SHAPE):
    start = random.uniform(-10, np.add(shape, 10))
    steps = random.normal(0, random.choice([1, 15, 50]), (random.integers(1, 6), 2))
    return start + np.cumsum(steps, 0)


def virtual_scene(shape, boxes, reads):
    """Rectangular glands by label, on a plane of any size. Each box read goes to `reads`."""

    def read(box):
        assert box & Box.from_shape(shape) == box
        reads.append(box)
        labels = np.zeros(box.shape, np.uint32)
        for label, gland in boxes.items():
            if (gland & box).area:
                labels[(gland & box).within(box)] = label
        return labels

    return Scene(shape, read, boxes.get, lambda: max(boxes) + 1)


def mask_of_change(change, shape=SHAPE):
    assert change.box & Box.from_shape(shape) == change.box
    return rle.to_mask(rle.union(change.runs), Box.from_shape(shape))
