"""Judge cuts and objects as wholes, where thresholds judged them pixel by pixel.

Both tests follow the user's thresholds, so lowering those still gives more cuts and more objects.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.labels.result import CERTAIN
from napari_cmdnet.models.card import Labelling


def joined_names(
    pieces: Runs,
    begins: NDArray[np.int64],
    names: NDArray[np.int32],
    contour: NDArray[np.uint8],
    labelling: Labelling,
) -> NDArray[np.int32]:
    """New names, shared by neighbours whose border has too little contour on the mean.

    `pieces` are in raster order, and their values start at `begins` in `contour`.
    """
    first, second, totals, lengths = _contacts(pieces, begins, names, contour).T
    keys, border = np.unique(first << 32 | second, return_inverse=True)
    means = np.bincount(border, totals) / np.bincount(border, lengths)
    weak = keys[means < labelling.least_border * CERTAIN]
    if not len(weak):
        return names
    return _roots(weak >> 32, weak & 0xFFFFFFFF, names.max() + 1)[names]


def is_kept(
    pieces: Runs,
    begins: NDArray[np.int64],
    names: NDArray[np.int32],
    chance: NDArray[np.uint8],
    labelling: Labelling,
    unit: float,
) -> NDArray[np.bool_]:
    """For each piece, whether its object is likely on the mean, or too large to be all wrong."""
    totals, counts = _likely_sums(begins, rle.lengths(pieces), names, chance)
    is_sure: NDArray[np.bool_] = totals >= labelling.least_mean * CERTAIN * counts
    return (is_sure | (counts > labelling.trusted_area / unit**2))[names]


@njit(nogil=True, cache=True)
def _contacts(
    pieces: Runs, begins: NDArray[np.int64], names: NDArray[np.int32], contour: NDArray[np.uint8]
) -> NDArray[np.int64]:
    """Lesser name, greater name, summed contour and length, where two objects' pieces touch."""
    found = []
    above = 0
    for piece in range(len(pieces)):
        row, start, stop = pieces[piece]
        name, left = np.int64(names[piece]), piece - 1
        if piece and pieces[left, ROW] == row and pieces[left, STOP] == start:
            height = np.int64(max(contour[begins[piece] - 1], contour[begins[piece]]))
            found.append((min(name, names[left]), max(name, names[left]), height, 1))
        while pieces[above, ROW] < row - 1 or (
            pieces[above, ROW] < row and pieces[above, STOP] <= start
        ):
            above += 1
        other = above
        while pieces[other, ROW] < row and pieces[other, START] < stop:
            if names[other] != name:
                low, high = max(start, pieces[other, START]), min(stop, pieces[other, STOP])
                own = contour[begins[piece] + low - start :][: high - low]
                theirs = contour[begins[other] + low - pieces[other, START] :][: high - low]
                total = np.int64(np.maximum(own, theirs).sum())
                found.append((min(name, names[other]), max(name, names[other]), total, len(own)))
            other += 1
    contacts = np.empty((len(found), 4), np.int64)
    for index, contact in enumerate(found):
        contacts[index] = contact
    return contacts


@njit(nogil=True, cache=True)
def _roots(first: NDArray[np.int64], second: NDArray[np.int64], count: int) -> NDArray[np.int32]:
    """For each name, the least that these pairs link it to."""
    parent = np.arange(count, dtype=np.int32)
    for pair in range(len(first)):
        a, b = first[pair], second[pair]
        while parent[a] != a:
            a = parent[a]
        while parent[b] != b:
            b = parent[b]
        parent[max(a, b)] = min(a, b)
    for name in range(count):
        parent[name] = parent[parent[name]]
    return parent


@njit(nogil=True, cache=True)
def _likely_sums(
    begins: NDArray[np.int64],
    lengths: NDArray[np.int32],
    names: NDArray[np.int32],
    chance: NDArray[np.uint8],
) -> NDArray[np.int64]:
    """Only pixels above even odds count, or widening an object could lose it."""
    sums = np.zeros((2, names.max() + 1), np.int64)
    for piece in range(len(begins)):
        total = count = 0
        for value in chance[begins[piece] : begins[piece] + lengths[piece]]:
            total += value * (value > CERTAIN // 2)
            count += value > CERTAIN // 2
        sums[0, names[piece]] += total
        sums[1, names[piece]] += count
    return sums
