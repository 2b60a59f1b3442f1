"""From whole components of foreground to finished objects: grow, vet, smooth, sieve, fill."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.core.rle import ROW, START, STOP, Runs
from napari_cmdnet.inference import object_filter
from napari_cmdnet.inference.stitching import Foreground
from napari_cmdnet.inference.watershed import flood
from napari_cmdnet.models.card import Labelling


@dataclass(frozen=True)
class Objects:
    """Each is 4-connected. Once holes are filled, one may cover another that lies in its lumen."""

    runs: Runs
    """Object after object, each in raster order."""
    owner: NDArray[np.int32]
    """Each run's object, counted from 0 without gaps."""

    @classmethod
    def of(cls, runs: Runs, names: NDArray[np.int32]) -> "Objects":
        """Group runs in raster order by any integers."""
        order = np.argsort(names, kind="stable")
        changes = np.diff(names[order], prepend=names[order[:1]]) != 0
        return cls(runs[order], np.cumsum(changes, dtype=np.int32))

    def __len__(self) -> int:
        return int(self.owner[-1]) + 1 if len(self.owner) else 0

    def areas(self) -> NDArray[np.int64]:
        return np.bincount(self.owner, rle.lengths(self.runs)).astype(np.int64)

    def keep(self, which: NDArray[np.bool_]) -> "Objects":
        kept = which[self.owner]
        return Objects(self.runs[kept], (np.cumsum(which, dtype=np.int32) - 1)[self.owner[kept]])


def find_objects(
    foreground: Foreground, labelling: Labelling, unit: float, shape: Shape
) -> Objects:
    """`unit` is the side of a grid pixel in the labelling's units, and `shape` the grid's."""
    objects = _grown(foreground, labelling, unit)
    if labelling.smoothing >= unit and len(objects):
        objects = _smoothed(objects, labelling.smoothing / unit, shape)
    objects = objects.keep(objects.areas() >= labelling.min_area / unit**2)
    return _filled(objects) if labelling.fill_holes and len(objects) else objects


def _grown(foreground: Foreground, labelling: Labelling, unit: float) -> Objects:
    if len(foreground.contour) >= 2**31:
        raise MemoryError("one connected piece of foreground has over 2**31 pixels")
    cores, begins = rle.split(foreground.runs, foreground.core(labelling))
    names, _ = rle.components(cores)
    counts = rle.lengths(cores)
    large = np.bincount(names, counts) >= labelling.min_core_area / unit**2
    labels = np.zeros(len(foreground.contour), np.int32)
    rle.fill(labels, begins, counts, (names + 1) * large[names])
    flood(foreground.runs, rle.offsets(foreground.runs), foreground.contour, labels)
    pieces, begins = rle.split(foreground.runs, labels)
    names = labels[begins]
    if labelling.vetting and len(names):
        names = object_filter.joined_names(pieces, begins, names, foreground.contour, labelling)
        kept = object_filter.is_kept(pieces, begins, names, foreground.object, labelling, unit)
        pieces, names = pieces[kept], names[kept]
        pieces, is_first = rle.joined(pieces, rle.touch_next(pieces) & (names[1:] == names[:-1]))
        names = names[is_first]
    return Objects.of(pieces, names)


def _smoothed(objects: Objects, radius: float, shape: Shape) -> Objects:
    """A pixel goes to the object that covers over half the disk around it."""
    from scipy.signal import fftconvolve

    reach = int(radius)
    disk = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= radius
    pieces, names, count = [], [], 0
    for runs in np.split(objects.runs, np.flatnonzero(np.diff(objects.owner)) + 1):
        box = rle.bounds(runs).grown(1) & Box.of(shape)
        # Repeating the edge keeps an object that the image cuts from shrinking away from it.
        mask = np.pad(rle.to_mask(runs, box), reach, "edge")
        votes = fftconvolve(mask.astype(np.float32), disk.astype(np.float32), "valid")
        pieces.append(rle.of_mask(votes > disk.sum() / 2, box.top, box.left))
        parts, found = rle.components(pieces[-1])
        names.append(parts + count)
        count += found
    return Objects.of(np.concatenate(pieces), np.concatenate(names))


def _filled(objects: Objects) -> Objects:
    """Close each gap between an object's runs from which no path leads around the object."""
    runs, owner = objects.runs, objects.owner
    in_line = (runs[1:, ROW] == runs[:-1, ROW]) & (owner[1:] == owner[:-1])
    (before,) = np.nonzero(in_line)
    spans, begins = rle.joined(runs, in_line)
    # Objects stand one under another, with an empty line around each, so no two gaps meet.
    line = np.cumsum(begins, dtype=np.int32) + owner
    extent = np.zeros((line[-1] + 2, 3), np.int32)
    extent[line[begins]] = spans
    gaps = np.stack((line[before], runs[before, STOP], runs[before + 1, START]), 1)
    leaks = np.zeros(len(gaps), bool)
    for beside in (extent[gaps[:, ROW] - 1], extent[gaps[:, ROW] + 1]):
        leaks |= (gaps[:, START] < beside[:, START]) | (gaps[:, STOP] > beside[:, STOP])
    names, count = rle.components(gaps)
    in_line[before] = np.bincount(names, leaks, count)[names] == 0
    filled, begins = rle.joined(runs, in_line)
    return Objects(filled, owner[begins])
