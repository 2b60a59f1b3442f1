"""The measures of the GlaS challenge, and pixel overlap.

An object's partner is the object on the other side that overlaps it most. A prediction is a hit if
it covers more than half of its partner's true area, and a true object can be hit once.
"""

from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.spatial import KDTree
from skimage.measure import label

from napari_cmdnet.errors import InputError


@dataclass(frozen=True)
class Scores:
    """Sums that add up over images. The properties give the measures, pooled over them."""

    hits: int = 0
    predicted: int = 0
    true: int = 0
    predicted_area: int = 0
    true_area: int = 0
    shared_area: int = 0
    predicted_dice: float = 0
    true_dice: float = 0
    predicted_hausdorff: float = 0
    true_hausdorff: float = 0

    def __add__(self, other: "Scores") -> "Scores":
        return Scores(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def f1(self) -> float:
        return _share(2 * self.hits, self.predicted + self.true)

    @property
    def dice(self) -> float:
        """Object Dice."""
        return self._both_sides(self.predicted_dice, self.true_dice) if self._has_objects else 1.0

    @property
    def hausdorff(self) -> float:
        """Object Hausdorff distance, in pixels."""
        return self._both_sides(self.predicted_hausdorff, self.true_hausdorff)

    @property
    def pixel_dice(self) -> float:
        return _share(2 * self.shared_area, self.predicted_area + self.true_area)

    @property
    def pixel_precision(self) -> float:
        return _share(self.shared_area, self.predicted_area)

    @property
    def pixel_recall(self) -> float:
        return _share(self.shared_area, self.true_area)

    @property
    def _has_objects(self) -> bool:
        return self.predicted + self.true > 0

    def _both_sides(self, predicted: float, true: float) -> float:
        return (predicted / max(self.predicted_area, 1) + true / max(self.true_area, 1)) / 2


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


class Side:
    """The objects of one label image, numbered from 1 without gaps."""

    def __init__(self, labels: NDArray[Any]) -> None:
        self.labels = labels
        self.boxes = ndimage.find_objects(labels)
        self.areas = np.bincount(labels.ravel())[1:]

    def pixels(self, index: int) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
        """An object's mask in its box, and the box's corner."""
        box = self.boxes[index]
        return self.labels[box] == index + 1, np.array([box[0].start, box[1].start])

    def edges(self) -> NDArray[np.intp]:
        edges = [(y.start, x.start, y.stop, x.stop) for y, x in self.boxes]
        return np.array(edges, np.intp).reshape(-1, 4)


class Matching:
    """How the objects of a prediction and of the truth overlap.

    Separate pieces of one true label are separate objects, since some annotations are binary.
    """

    def __init__(self, predicted: Any, truth: Any, inside: NDArray[np.bool_] | None = None) -> None:
        """Only the pixels `inside` count. An object that this cuts in two is still one."""
        predicted, truth = np.asarray(predicted), np.asarray(truth)
        if predicted.shape != truth.shape or truth.ndim != 2:
            raise InputError(
                f"Labels of shape {predicted.shape} cannot be scored against a reference of shape "
                f"{truth.shape}: both must be one plane of the same size."
            )
        truth = label(truth)
        if inside is not None:
            predicted, truth = predicted * inside, _without_gaps(truth * inside)
        self.predicted, self.truth = Side(_without_gaps(predicted)), Side(truth)
        both = (predicted != 0) & (truth != 0)
        pairs = self.predicted.labels[both] - 1, self.truth.labels[both] - 1
        shape = len(self.predicted.areas), len(self.truth.areas)
        self.overlap = sparse.csr_array((np.ones(len(pairs[0]), np.int64), pairs), shape)

    def partners(self, of_truth: bool) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Each object's partner and the pixels they share, which are 0 if it has none."""
        overlap = self.overlap.T.tocsr() if of_truth else self.overlap
        if 0 in overlap.shape:
            return np.zeros(overlap.shape[0], np.intp), np.zeros(overlap.shape[0], np.int64)
        return overlap.argmax(1), overlap.max(1).toarray()

    def hits(self) -> NDArray[np.bool_]:
        """Which predicted objects are hits."""
        partner, shared = self.partners(of_truth=False)
        return 2 * shared > self.truth.areas[partner] if len(self.truth.areas) else shared > 0


def _without_gaps(labels: NDArray[Any]) -> NDArray[np.intp]:
    flat = labels.ravel()
    names = np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1]))
    names = names[names != 0]
    return np.where(labels != 0, np.searchsorted(names, labels) + 1, 0)


def score(predicted: Any, truth: Any, hausdorff: bool = True) -> Scores:
    """Score one label image against the truth. Hausdorff distances take most of the time."""
    return scores_of(Matching(predicted, truth), hausdorff)


def scores_of(matching: Matching, hausdorff: bool = True) -> Scores:
    sides = matching.predicted, matching.truth

    @cache
    def distance(predicted: int, true: int) -> float:
        return max(
            _reach(sides[0], predicted, sides[1], true), _reach(sides[1], true, sides[0], predicted)
        )

    dice, far = [0.0, 0.0], [0.0, 0.0]
    for of_truth, (side, other) in enumerate((sides, sides[::-1])):
        partner, shared = matching.partners(bool(of_truth))
        if len(other.areas):
            dice[of_truth] = float(side.areas @ (2 * shared / (side.areas + other.areas[partner])))
        edges, other_edges = side.edges(), other.edges()
        for index in range(len(side.areas) if hausdorff else 0):
            nearest = np.inf if len(other.areas) else float(np.hypot(*side.labels.shape))
            # Two objects are at least as far apart as the matching edges of their boxes.
            at_least = np.abs(other_edges - edges[index]).max(1)
            for candidate in [partner[index]] if shared[index] else np.argsort(at_least):
                if at_least[candidate] >= nearest:
                    break
                pair = (int(candidate), index) if of_truth else (index, int(candidate))
                nearest = min(nearest, distance(*pair))
            far[of_truth] += float(side.areas[index] * nearest)
    return Scores(
        int(matching.hits().sum()),
        len(sides[0].areas),
        len(sides[1].areas),
        int(sides[0].areas.sum()),
        int(sides[1].areas.sum()),
        int(matching.overlap.sum()),
        *dice,
        *far,
    )


def _reach(side: Side, index: int, other: Side, other_index: int) -> float:
    """How far the farthest pixel of one object is from the other object."""
    mask, corner = side.pixels(index)
    outside = np.argwhere(mask & (other.labels[side.boxes[index]] != other_index + 1)) + corner
    if not len(outside):
        return 0.0
    mask, corner = other.pixels(other_index)
    outline = np.argwhere(mask & ~ndimage.binary_erosion(mask)) + corner
    return float(KDTree(outline, 32).query(outside)[0].max())
