"""A small picture of an image with its objects."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from napari_cmdnet.analysis.overview import colours_at
from napari_cmdnet.analysis.tiles import TILE, nearest, read_labels
from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.measuring.measurement import Measurement

SIDE = 384
_OUTLINE, _BLANK = np.array([0, 230, 60], np.float32), 235


def thumbnail(measured: Measurement) -> bytes:
    """JPEG. Objects are outlined or, where they are too small for that, tinted."""
    specimen = measured.specimen
    scale = min(SIDE / max(specimen.image_shape), 1)
    height, width = (max(round(side * scale), 1) for side in specimen.image_shape)
    colours = np.full((height, width, 3), _BLANK, np.float32)
    if specimen.source:
        with suppress(InputError):  # a damaged image, or a standardised one, which has no white
            colours = colours_at(specimen.source, (height, width))
    fine_enough = [a for a in specimen.levels if a.shape[1] >= width] or [specimen.levels[0]]
    labels = _sampled(fine_enough[-1], (height, width))
    edges = np.zeros(labels.shape, bool)
    for view, marks in ((labels, edges), (labels.T, edges.T)):
        marks[1:] |= view[1:] != view[:-1]
        marks[:-1] |= view[1:] != view[:-1]
    is_tiny = (edges & (labels > 0)).sum() > (labels > 0).sum() / 2
    strength = 0.55 * (labels > 0) if is_tiny else np.where(edges, 0.9, 0.1 * (labels > 0))
    colours += strength.astype(np.float32)[..., None] * (_OUTLINE - colours)
    outside = ~measured.zones.mask(specimen.grid.shape, (height, width))
    colours[outside] = colours[outside].mean(1, keepdims=True) * 0.4 + 60
    file = io.BytesIO()
    PIL.Image.fromarray(colours.round().astype(np.uint8)).save(file, "JPEG", quality=80)
    return file.getvalue()


def _sampled(labels: Any, shape: Shape) -> NDArray[np.uint32]:
    rows, columns = nearest(Box.of(shape), shape, labels.shape)
    sample = np.zeros(shape, np.uint32)
    for tile in Box.of(labels.shape).tiles(TILE, TILE):
        tile &= Box.of(labels.shape)
        down = slice(*np.searchsorted(rows, (tile.top, tile.bottom)))
        across = slice(*np.searchsorted(columns, (tile.left, tile.right)))
        places = np.ix_(rows[down] - tile.top, columns[across] - tile.left)
        sample[down, across] = read_labels(labels, tile)[places]
    return sample
