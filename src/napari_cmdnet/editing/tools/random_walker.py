"""Divide a mask among seeds, along the contours that the model sees.

A random walker, for which contours are hard to cross, orders the pixels from one seed to the
others. Of the cuts in that order, the cheapest for the size of its two parts is taken.

A watershed would leak, since the contour between two merged glands is broken. Giving each pixel to
its nearest seed would move the cut with the clicks, often onto the edge of a lumen.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import spsolve
from skimage.morphology import reconstruction

Mask = NDArray[np.bool_]

_FAINT_CONTOUR = 0.02
"""A contour of this probability halves the cost of cutting there."""
_SEED_WEIGHT = 1e3
"""How firmly a seed is held at its value, against edges whose weight is at most 1."""


def partition(
    mask: Mask, contour: NDArray[np.float64], seeds: NDArray[np.int64]
) -> NDArray[np.int32]:
    """Number each pixel by its seed, from 1. Pieces of the mask that hold no seed stay 0.

    Args:
        mask: The pixels to divide.
        contour: The probability of a contour at each pixel, from 0 to 1.
        seeds: Different (row, column) points of the mask, with shape (n, 2).
    """
    conductance = _FAINT_CONTOUR / (_FAINT_CONTOUR + _ridges_reaching_outline(contour, mask))
    rim = mask & ~ndimage.binary_erosion(mask)
    owners = np.zeros(mask.shape, np.int32)
    rest = _seeded_components(mask, seeds)
    for index in range(len(seeds) - 1):
        part = _cut_off_first_seed(rest, conductance, rim, seeds[index:])
        owners[part] = index + 1
        rest = _seeded_components(rest & ~part, seeds[index + 1 :])
    owners[rest] = len(seeds)
    return owners


def _ridges_reaching_outline(contour: NDArray[np.float64], mask: Mask) -> NDArray[np.float64]:
    """Keep the ridges that reach the outline. A wall between glands does; a lumen's does not."""
    exterior = np.pad(~mask, 1, constant_values=True)
    ridges = np.where(exterior, 1.0, np.pad(contour, 1))
    connected: NDArray[np.float64] = reconstruction(exterior.astype(float), ridges)
    return connected[1:-1, 1:-1]


def _seeded_components(mask: Mask, seeds: NDArray[np.int64]) -> Mask:
    """Return the connected pieces of a mask that hold a seed."""
    pieces, _ = ndimage.label(mask)
    return mask & np.isin(pieces, pieces[tuple(seeds.T)])


def _cut_off_first_seed(
    mask: Mask, conductance: NDArray[np.float64], rim: Mask, seeds: NDArray[np.int64]
) -> Mask:
    """Return the part of the mask that belongs to the first seed and not to the others."""
    count = int(np.count_nonzero(mask))
    nodes = np.full(mask.shape, -1)
    nodes[mask] = np.arange(count)
    edges = _grid_edges(nodes)
    weights = conductance[mask][edges].min(0)
    seed_nodes = nodes[tuple(seeds.T)]

    chances = _walk(count, edges, weights, seed_nodes)
    chances[seed_nodes] = 2  # rounding must not put a seed on the wrong side of any cut
    chances[seed_nodes[0]] = -1
    order = np.argsort(chances, kind="stable")
    ranks = np.argsort(order)

    # Cut number n parts the first n + 1 nodes of that order from the rest. An edge is cut from
    # the rank of its earlier node until that of its later one.
    entering = np.bincount(ranks[edges].min(0), weights, count)
    leaving = np.bincount(ranks[edges].max(0), weights, count)
    costs = np.cumsum(entering - leaving).clip(min=1e-9)
    # A gland has both area and a share of the outer outline. A lumen alone has no such share.
    areas = np.arange(1.0, count + 1)
    rims = np.cumsum(rim[mask][order])
    balance = areas * (count - areas) * rims * (rims[-1] - rims) + 1e-9
    best = np.argmin((costs / balance)[: count - len(seeds) + 1])

    part = np.zeros(mask.shape, bool)
    part[mask] = ranks <= best
    return part


def _grid_edges(nodes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the pairs of nodes that share a side, with shape (2, pairs)."""
    down = np.stack((nodes[:-1].ravel(), nodes[1:].ravel()))
    across = np.stack((nodes[:, :-1].ravel(), nodes[:, 1:].ravel()))
    pairs = np.concatenate((down, across), 1)
    return pairs[:, (pairs >= 0).all(0)]


def _walk(
    count: int, edges: NDArray[np.int64], weights: NDArray[np.float64], seeds: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return each node's chance that a random walk meets another seed before the first."""
    graph = sparse.coo_array((weights, tuple(edges)), (count, count))
    seed_weights = np.zeros(count)
    seed_weights[seeds] = _SEED_WEIGHT
    seed_values = np.zeros(count)
    seed_values[seeds[1:]] = 1
    system = laplacian(graph + graph.T) + sparse.diags_array(seed_weights)
    solution: NDArray[np.float64] = spsolve(system.tocsc(), seed_weights * seed_values)
    return solution
