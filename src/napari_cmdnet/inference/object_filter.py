"""Vet cuts and objects as wholes, where thresholds judged them pixel by pixel.

Both tests follow the user's thresholds, so lowering those still gives more cuts and more objects.

Throughout, `runs` are in raster order, `labels` gives each run's object, and `begins` says where
each run's values start in the packed probabilities.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.models.card import PostProcessing


def merge_weak_cuts(
    runs: Runs,
    begins: NDArray[np.int64],
    labels: NDArray[np.int32],
    contour: NDArray[np.uint8],
    labelling: PostProcessing,
) -> NDArray[np.int32]:
    """Return new labels, shared by neighbours whose border has too little contour on average."""
    first, second, totals, counts = _contacts(runs, begins, labels, contour).T
    pairs, pair_of_contact = np.unique(first << 32 | second, return_inverse=True)
    means = np.bincount(pair_of_contact, totals) / np.bincount(pair_of_contact, counts)
    weak_pairs = pairs[means < labelling.min_border_contour * CERTAIN]
    if not len(weak_pairs):
        return labels
    new_labels = _union_find(weak_pairs >> 32, weak_pairs & 0xFFFFFFFF, labels.max() + 1)
    return new_labels[labels]


def is_kept(
    runs: Runs,
    begins: NDArray[np.int64],
    labels: NDArray[np.int32],
    probability: NDArray[np.uint8],
    labelling: PostProcessing,
    unit: float,
) -> NDArray[np.bool_]:
    """Return for each run whether its object is likely on average, or too large to be all wrong.

    `unit` is the side of a grid pixel in the labelling's units.
    """
    totals, areas = _sum_likely_pixels(begins, rle.lengths(runs), labels, probability)
    is_likely: NDArray[np.bool_] = totals >= labelling.min_mean_probability * CERTAIN * areas
    is_large: NDArray[np.bool_] = areas > labelling.trusted_area / unit**2
    return (is_likely | is_large)[labels]


@njit(nogil=True, cache=True)
def _contacts(
    runs: Runs, begins: NDArray[np.int64], labels: NDArray[np.int32], contour: NDArray[np.uint8]
) -> NDArray[np.int64]:
    """Return a row for each place where the runs of two objects touch.

    Its columns are the lesser label, the greater label, the sum of the contour probability along
    the contact (the higher of its two sides), and the contact's length.
    """
    found = []
    above = 0  # the first run that may touch this one from above
    for run in range(len(runs)):
        row, start, stop = runs[run]
        label = np.int64(labels[run])

        left = run - 1
        if run and runs[left, ROW] == row and runs[left, STOP] == start:
            height = np.int64(max(contour[begins[run] - 1], contour[begins[run]]))
            found.append((min(label, labels[left]), max(label, labels[left]), height, 1))

        while runs[above, ROW] < row - 1 or (runs[above, ROW] < row and runs[above, STOP] <= start):
            above += 1
        other = above
        while runs[other, ROW] < row and runs[other, START] < stop:
            other_label = labels[other]
            if other_label != label:
                low = max(start, runs[other, START])
                high = min(stop, runs[other, STOP])
                own = contour[begins[run] + low - start :][: high - low]
                theirs = contour[begins[other] + low - runs[other, START] :][: high - low]
                total = np.int64(np.maximum(own, theirs).sum())
                found.append((min(label, other_label), max(label, other_label), total, len(own)))
            other += 1

    contacts = np.empty((len(found), 4), np.int64)
    for index, contact in enumerate(found):
        contacts[index] = contact
    return contacts


@njit(nogil=True, cache=True)
def _union_find(
    first: NDArray[np.int64], second: NDArray[np.int64], count: int
) -> NDArray[np.int32]:
    """Return for each of `count` labels the least one that these pairs link it to."""
    parent = np.arange(count, dtype=np.int32)
    for pair in range(len(first)):
        a = first[pair]
        while parent[a] != a:
            a = parent[a]
        b = second[pair]
        while parent[b] != b:
            b = parent[b]
        parent[max(a, b)] = min(a, b)
    for label in range(count):  # a parent comes before its child, so it has its root by now
        parent[label] = parent[parent[label]]
    return parent


@njit(nogil=True, cache=True)
def _sum_likely_pixels(
    begins: NDArray[np.int64],
    counts: NDArray[np.int32],
    labels: NDArray[np.int32],
    probability: NDArray[np.uint8],
) -> NDArray[np.int64]:
    """Return two rows: each label's summed probability, and its number of pixels.

    Only pixels above even odds count, or widening an object could lose it.
    """
    sums = np.zeros((2, labels.max() + 1), np.int64)
    for run in range(len(begins)):
        total = 0
        area = 0
        for value in probability[begins[run] : begins[run] + counts[run]]:
            is_likely = value > CERTAIN // 2
            total += value * is_likely
            area += is_likely
        sums[0, labels[run]] += total
        sums[1, labels[run]] += area
    return sums
