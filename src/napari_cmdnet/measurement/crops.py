"""Small pictures of objects and places, with the outlines to draw on them.

Boxes and outlines are in the pixels of the image, with pixel centres at whole numbers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.core.label_index import label_runs, runs_by_label
from napari_cmdnet.core.rle import Runs
from napari_cmdnet.core.tiles import read_labels
from napari_cmdnet.editing.regions import grid_to_image, trace_outlines
from napari_cmdnet.images.pixel_values import has_light_background, read_scanned, read_standardised
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.labels.plane import LabelPlane

Ring = NDArray[np.float64]
"""A closed line, as rows and columns."""

_MARGIN_SHARE = 0.15
_MAX_LABEL_PIXELS = 1 << 22
"""A larger box is traced at a coarser level of the labels, if there is one."""
_DARKEST, _LIGHTEST = -1.0, 4.0
"""What fluorescence is shown between, in standard deviations from the image's mean."""


class Crop(NamedTuple):
    """A part of an image at a size fit for the screen."""

    pixels: NDArray[np.uint8]
    """Rows, columns and RGB."""
    extent: tuple[float, float, float, float]
    """The top, left, bottom and right edge of `pixels` in the image."""


class ObjectCrop(NamedTuple):
    """One object, as a gallery shows it."""

    view: Box
    """A square round the object, which may reach past the image."""
    crop: Crop | None
    """None if the image is not at hand."""
    rings: list[Ring]


def crop_object(plane: LabelPlane, label: int, box: Box, least_side: int, side: int) -> ObjectCrop:
    """Cut out one object with some of its surroundings.

    Args:
        plane: The labels, and their image if it is at hand.
        label: Which object.
        box: Its bounding box, in the pixels of the labels.
        least_side: The least side of the view in image pixels, so that a speck looks small.
        side: The most pixels that the picture needs along a side.
    """
    in_image = box_in_image(box, plane.grid)
    margin = round(_MARGIN_SHARE * max(in_image.shape))
    view = square_around(in_image.expanded(margin), least_side)
    crop = read_crop(plane.source, view, side) if plane.source else None
    return ObjectCrop(view, crop, outlines_in(plane, in_image, only=label).get(label, []))


def read_crop(source: ImageSource, view: Box, side: int) -> Crop:
    """Read the part of `view` that lies on the image, shrunk so that the view is `side` across."""
    whole = Box.from_shape(source.shape)
    scale = min(side / max(view.shape), 1)
    height, width = (max(round(length * scale), 1) for length in whole.shape)
    grid = Grid(whole.shape, (height, width))
    box = grid.covering(view & whole)
    if source.extremes.floor >= 0 and has_light_background(source):
        colours = source.read_resized(grid.shape, box, read_scanned)
    else:  # the range of a camera's numbers says nothing of how bright fluorescence is
        standardised = source.read_resized(grid.shape, box, read_standardised)
        colours = (standardised - _DARKEST) * (255 / (_LIGHTEST - _DARKEST))
    top, left, bottom, right = (np.multiply(box, grid.step * 2) - 0.5).tolist()
    return Crop(colours.clip(0, 255).round().astype(np.uint8), (top, left, bottom, right))


def outlines_in(plane: LabelPlane, view: Box, only: int | None = None) -> dict[int, list[Ring]]:
    """Trace each object in a view as far as the view reaches, or `only` one of them."""
    for level in plane.levels:
        grid = Grid(plane.image_shape, Box.from_shape(level.shape).shape)
        box = grid.covering(view)
        if box.area <= _MAX_LABEL_PIXELS:
            break
    runs, labels = label_runs(read_labels(level, box), box)
    if only is not None:
        runs = runs[labels == only]
        labels = labels[labels == only]
    objects = runs_by_label([(runs, labels)])
    return {label: rings_in_image(own, grid) for label, own in objects.items()}


def rings_in_image(runs: Runs, grid: Grid) -> list[Ring]:
    """Trace a set of a grid's pixels."""
    return [grid_to_image(ring, grid) for ring in trace_outlines(runs)]


def box_in_image(box: Box, grid: Grid) -> Box:
    """Return the box of image pixels that covers a box of a grid's pixels."""
    return Grid(grid.shape, grid.image_shape).covering(box)


def square_around(box: Box, least_side: int = 1) -> Box:
    """Return the smallest square of at least this side that has a box in its middle."""
    height, width = box.shape
    side = max(height, width, least_side)
    top = box.top - (side - height) // 2
    left = box.left - (side - width) // 2
    return Box(top, left, top + side, left + side)
