"""Find the lumens of glands in their image, and measure the stain of the epithelium round them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.editing.distance import distance_transform
from napari_cmdnet.images.pixel_values import has_light_background
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.images.tissue import STAIN_COLOURS, Colours, resized_colours
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.models.lumen_model import PIXEL_SIZE

# The values of the column lumen_source: that lumens were looked for in the image, or why not.
FOUND = "found"
NO_IMAGE = "no image"
NO_PIXEL_SIZE = "no pixel size"
TOO_COARSE = "pixels too large"
NOT_BRIGHTFIELD = "not brightfield"
UNREADABLE = "unreadable image"
NOT_MEASURED = "not measured"
ADVICE = {
    NO_IMAGE: "For lumens, open the image of these labels.",
    NO_PIXEL_SIZE: "Lumens are found once the pixel size is known.",
    TOO_COARSE: "The image's pixels are too large to show lumens.",
    NOT_BRIGHTFIELD: "Lumens are found only in brightfield images, but you can draw them.",
    UNREADABLE: "Lumens are missing where the image's colours cannot be read.",
}

_LEAST_LUMEN_UM2 = 20
_LEAST_LUMEN_PIXELS = 20
"""For labels without a pixel size."""
_OUTLINE_LOGIT = -0.3
_SURE_LOGIT = 1.0
"""A lumen reaches out to the first of these, and must somewhere pass the second."""
_EDGE_REACH = 3
_CLEAR_EDGE = 2.5
"""An edge begins to be trusted when its step is so many times the noise on its two sides."""
_COARSEST_PIXEL_UM = 4
_MAX_GLAND_PIXELS = 1 << 21
"""In a gland's box at the network's pixel size, which makes 8 mm²."""

_UNMIXING = np.linalg.inv(STAIN_COLOURS / np.linalg.norm(STAIN_COLOURS, axis=1, keepdims=True))
_DENSITY_OF_VALUE = -np.log10(np.arange(256).clip(1) / 255)

_Mask = NDArray[np.bool_]
_Plane = NDArray[np.float32]
_Pair = tuple[float, float]


class Interior(NamedTuple):
    """What is known of the inside of one gland."""

    lumens: list[Runs] | None
    """The pixels of each lumen, or None if they are not known."""
    stains: Sequence[float] = (np.nan,) * 3
    """The mean optical density of haematoxylin, eosin and DAB in the epithelium."""


class Gland(NamedTuple):
    """A gland as its labels and the user give it. Pixels are those of the labels."""

    filled: Runs
    holes: list[Runs]
    """Those that are large enough to be lumens."""
    corrected: list[Runs] | None
    """Its lumens, if the user has corrected or approved them."""

    @property
    def interior_without_image(self) -> Interior:
        """The lumens that the user has given, or else the holes of a label that is a ring."""
        return Interior(self.holes or None if self.corrected is None else self.corrected)


def find_obstacle(specimen: Specimen) -> str | None:
    """Return why lumens cannot be looked for in a specimen's image, or None if they can."""
    if specimen.source is None:
        return NO_IMAGE
    if specimen.pixel_size is None:
        return NO_PIXEL_SIZE
    if max(specimen.pixel_size) > _COARSEST_PIXEL_UM:
        return TOO_COARSE
    try:
        return None if has_light_background(specimen.source) else NOT_BRIGHTFIELD
    except InputError:
        return UNREADABLE


def least_lumen_area(specimen: Specimen) -> float:
    """Return how many pixels of the labels a lumen must have."""
    if specimen.pixel_size is None:
        return _LEAST_LUMEN_PIXELS
    return _LEAST_LUMEN_UM2 / float(np.prod(specimen.pixel_size) * np.prod(specimen.grid.step))


def split_pieces(runs: Runs, least_area: float) -> list[Runs]:
    """Return each connected piece of a set that has so many pixels."""
    if not len(runs):
        return []
    pieces = rle.Components(runs)
    return [runs[pieces.labels == piece] for piece in np.flatnonzero(pieces.areas >= least_area)]


class LumenFinder:
    """Looks into the glands of one image, on a grid at the lumen network's pixel size."""

    def __init__(self, specimen: Specimen) -> None:
        """Take a specimen in which `find_obstacle` finds none."""
        assert specimen.source
        assert specimen.pixel_size
        self._source: ImageSource = specimen.source
        extent = np.multiply(specimen.image_shape, specimen.pixel_size)
        height, width = (max(round(side / PIXEL_SIZE), 1) for side in extent)
        self.grid = Grid(specimen.grid.shape, (height, width))
        """How the network's pixels lie on the labels."""
        self._least_area = least_lumen_area(specimen)

    def look_into(self, glands: Sequence[Gland]) -> list[Interior]:
        """Return the interior of each of some glands that lie near each other.

        Raises:
            InputError: If the image cannot be read there.
        """
        # With a margin, so that only the image's edge does not count as a gland's wall.
        whole = Box.from_shape(self.grid.shape)
        boxes = [self.grid.covering(rle.bbox(gland.filled)).expanded(1) & whole for gland in glands]
        interiors = [gland.interior_without_image for gland in glands]
        fitting = [index for index, box in enumerate(boxes) if box.area <= _MAX_GLAND_PIXELS]
        if not fitting:
            return interiors
        colours = self._read([boxes[index] for index in fitting])
        masks = [self._sample(glands[index].filled, boxes[index]) for index in fitting]

        from napari_cmdnet.inference.lumens import predict_lumens  # which imports torch

        logits = predict_lumens(colours, [distance_transform(mask) for mask in masks])
        for index, own_colours, mask, own_logits in zip(
            fitting, colours, masks, logits, strict=True
        ):
            gland = glands[index]
            box = boxes[index]
            lumens = gland.corrected
            if lumens is None:
                lumens = self._outline_lumens(gland, box, own_colours, mask, own_logits)
            for lumen in lumens:
                mask &= ~self._sample(lumen, box)
            interiors[index] = Interior(lumens, self._unmix(own_colours, mask))
        return interiors

    def _read(self, boxes: list[Box]) -> list[Colours]:
        """Read each box, and all at one go unless they are far apart."""
        tops, lefts, bottoms, rights = zip(*boxes, strict=True)
        around = Box(min(tops), min(lefts), max(bottoms), max(rights))
        if around.area > 16 * sum(box.area for box in boxes):
            return [resized_colours(self._source, self.grid.shape, box) for box in boxes]
        colours = resized_colours(self._source, self.grid.shape, around)
        return [colours[box.within(around)].copy() for box in boxes]

    def _sample(self, runs: Runs, box: Box) -> _Mask:
        return _sample_runs(runs, self.grid.step, (box.top, box.left), box.shape)

    def _outline_lumens(
        self, gland: Gland, box: Box, colours: Colours, mask: _Mask, logits: _Plane
    ) -> list[Runs]:
        """Turn logits into lumens. Where the label has a hole, the hole is the better outline."""
        leaning = _snap_to_edges(np.tanh((logits - _OUTLINE_LOGIT) / 2) * mask, colours, mask)
        found = _positive_runs(gland.filled, leaning, self.grid.step, (box.top, box.left))
        pieces = split_pieces(rle.fill_holes(found), self._least_area)
        lumens = [one for one in pieces if (logits[self._sample(one, box)] > _SURE_LOGIT).any()]
        for hole in gland.holes:
            lumens = [lumen for lumen in lumens if not len(rle.intersect(lumen, hole))]
        return gland.holes + lumens

    def _unmix(self, colours: Colours, epithelium: _Mask) -> Sequence[float]:
        """Return the mean density of each stain. A grey image has no stains to tell apart."""
        if self._source.levels[0].channels < 3:
            return Interior(None).stains
        stains: list[float] = (_mean_density(colours, epithelium) @ _UNMIXING).clip(0).tolist()
        return stains


@njit(nogil=True, cache=True)
def _sample_runs(runs: Runs, step: _Pair, corner: tuple[int, int], shape: Shape) -> _Mask:
    """Return a box of a grid whose pixels span `step`: true where their centres are in a set."""
    mask = np.zeros(shape, np.bool_)
    for row, start, stop in runs:
        top = int(np.ceil(row / step[0] - 0.5)) - corner[0]
        bottom = int(np.ceil((row + 1) / step[0] - 0.5)) - corner[0]
        left = int(np.ceil(start / step[1] - 0.5)) - corner[1]
        right = int(np.ceil(stop / step[1] - 0.5)) - corner[1]
        mask[top:bottom, left:right] = True
    return mask


@njit(nogil=True, cache=True)
def _snap_to_edges(leaning: _Plane, colours: Colours, mask: _Mask) -> _Plane:
    """Move a lumen's outline to where the brightness is halfway, if the image has a clear edge.

    The network is right only to a part of a pixel, which is several per cent of a small lumen.

    Args:
        leaning: From -1 for surely epithelium to 1 for surely lumen, and 0 outside the gland.
        colours: The same pixels of the image.
        mask: The gland.
    """
    height, width = mask.shape
    is_edge = np.zeros_like(mask)
    for i in range(height - 1):
        for j in range(width - 1):
            for y, x in ((i + 1, j), (i, j + 1)):
                if leaning[i, j] * leaning[y, x] < 0:
                    is_edge[i, j] = is_edge[y, x] = True
    snapped = leaning.copy()
    for i, j in zip(*np.nonzero(is_edge)):  # noqa: B905
        moments = np.zeros((2, 3))  # of the green of the epithelium nearby, and of the lumen
        for y in range(max(i - _EDGE_REACH, 0), min(i + _EDGE_REACH + 1, height)):
            for x in range(max(j - _EDGE_REACH, 0), min(j + _EDGE_REACH + 1, width)):
                if mask[y, x] and not is_edge[y, x]:
                    side = int(leaning[y, x] > 0)
                    moments[side, 0] += 1
                    moments[side, 1] += colours[y, x, 1]
                    moments[side, 2] += colours[y, x, 1] ** 2
        if min(moments[0, 0], moments[1, 0]) < 3:
            continue
        noise = 1.0
        for count, total, squares in moments:
            noise += np.sqrt(max(squares / count - (total / count) ** 2, 0))
        epithelium = moments[0, 1] / moments[0, 0]
        step = moments[1, 1] / moments[1, 0] - epithelium
        trust = min(step / noise / _CLEAR_EDGE - 1, 1)
        if trust > 0:
            share = min(max((colours[i, j, 1] - epithelium) / step, 0), 1)
            snapped[i, j] += trust * (2 * share - 1 - leaning[i, j])
    return snapped


@njit(nogil=True, cache=True)
def _positive_runs(runs: Runs, values: _Plane, step: _Pair, corner: tuple[int, int]) -> Runs:
    """Return the pixels of a set at which values in a box of a grid, interpolated, are over 0."""
    leaning = np.zeros((values.shape[0] + 2, values.shape[1] + 2), np.float32)
    leaning[1:-1, 1:-1] = values
    has_lumen = [row.max() > 0 for row in leaning]
    found = []
    for row, start, stop in runs:
        i, down = divmod((row + 0.5) / step[0] + 0.5 - corner[0], 1)
        if not (has_lumen[int(i)] or has_lumen[int(i) + 1]):
            continue
        line = leaning[int(i)] * (1 - down) + leaning[int(i) + 1] * down
        first = -1
        for column in range(start, stop + 1):
            x = (min(column, stop - 1) + 0.5) / step[1] + 0.5 - corner[1]
            j = int(x)
            is_lumen = column < stop and line[j] * (j + 1 - x) + line[j + 1] * (x - j) > 0
            if is_lumen and first < 0:
                first = column
            elif not is_lumen and first >= 0:
                found.append((int(row), first, column))
                first = -1
    return np.array(found, np.int32).reshape(-1, 3) if found else np.empty((0, 3), np.int32)


@njit(nogil=True, cache=True)
def _mean_density(colours: Colours, mask: _Mask) -> NDArray[np.float64]:
    """Return the mean optical density in red, green and blue under a mask; NaN if that is empty.

    The mask's outermost pixels are partly lumen or stroma, so they count only if it has no others.
    """
    sums = np.zeros((2, 4))
    for i, j in zip(*np.nonzero(mask)):  # noqa: B905
        is_off_border = 0 < i < mask.shape[0] - 1 and 0 < j < mask.shape[1] - 1
        is_inner = (
            is_off_border and mask[i - 1, j] & mask[i + 1, j] & mask[i, j - 1] & mask[i, j + 1]
        )
        for channel in range(3):
            value = min(max(int(colours[i, j, channel] + 0.5), 0), 255)
            sums[int(is_inner), channel] += _DENSITY_OF_VALUE[value]
        sums[int(is_inner), 3] += 1
    total = sums[1] if sums[1, 3] else sums[0]
    return total[:3] / total[3] if total[3] else np.full(3, np.nan)
