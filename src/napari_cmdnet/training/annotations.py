"""An image with labels, and which of its pixels those labels vouch for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_cmdnet.analysis.matching import Side, pieces_of
from napari_cmdnet.geometry import Box
from napari_cmdnet.images.image import Image
from napari_cmdnet.images.source import ImageSource


@dataclass(frozen=True, eq=False)
class Annotation:
    image: str
    """The same for all annotations of one image or slide."""
    source: ImageSource
    labels: NDArray[Any]
    known: NDArray[np.bool_]
    """Elsewhere the labels may be wrong or missing, and nothing is learned from them."""
    vouched: NDArray[np.bool_] | None = None
    """For a part of an annotation: what is known to it or to any other part."""
    step: float = 1.0
    """Pixels of the original in one of `source`. A slide's regions are kept on the model's grid."""

    @property
    def unvouched(self) -> NDArray[np.bool_]:
        return ~(self.known if self.vouched is None else self.vouched)

    @cached_property
    def _pieces(self) -> Side:
        return pieces_of(self.labels * self.known, f"The labels of {self.source.name}")

    @property
    def objects(self) -> NDArray[np.int32]:
        """The known objects, numbered from 1. Separate pieces of a label are separate objects."""
        return self._pieces.labels

    @property
    def areas(self) -> NDArray[np.int64]:
        return self._pieces.areas

    @property
    def count(self) -> int:
        return len(self.areas)

    @cached_property
    def known_pixels(self) -> int:
        return int(np.count_nonzero(self.known))

    def pieces(self, side: int, context: int) -> Iterator["Annotation"]:
        """Parts of at most `side` pixels that share out what is known, each with its context."""
        whole = Box.of(self.known.shape)
        for tile in whole.tiles(*(-(-length // -(-length // side)) for length in whole.shape)):
            own = tile & whole
            known = self.known[own.slices]
            rows, columns = np.flatnonzero(known.any(1)), np.flatnonzero(known.any(0))
            if len(rows):
                edges = (rows[0], columns[0], rows[-1] + 1, columns[-1] + 1)
                own = Box(*map(int, edges)).moved(own.top, own.left)
                yield self._part(own, own.grown(context) & whole)

    def _part(self, own: Box, box: Box) -> "Annotation":
        known = np.zeros(box.shape, bool)
        known[own.within(box)] = self.known[own.slices]
        source = self.source
        if box.shape != source.shape:
            pixels = source.read(source.levels[0], box)
            source = Image([pixels], "YXS", source.pixel_size, source.name).plane()
            vars(source)["intensity"] = self.source.intensity
        vouched = (self.known if self.vouched is None else self.vouched)[box.slices]
        return Annotation(self.image, source, self.labels[box.slices], known, vouched, self.step)


def with_rim(objects: NDArray[np.bool_], rim: int) -> NDArray[np.bool_]:
    """The objects and all pixels within `rim` of them."""
    return ndimage.distance_transform_edt(~objects) <= rim if objects.any() else objects
