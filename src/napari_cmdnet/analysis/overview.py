"""An image at low resolution, and where its tissue is."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.analysis.glass import tissue_mask
from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.images.unscanned import is_lit, read_scanned

Colours = NDArray[np.float32]
"""Rows, columns and RGB, from 0 to 255."""

USUAL_PIXEL_SIZE = 0.5
"""Only sets the scale at which glass, blur and ink are sought, in an image that states none."""
TISSUE_VERSION = 2
"""Of the method that finds tissue. Version 1 took tinted glass and rims of black fill for it."""
_MICRONS = 8
_LONGEST_SIDE = 2048


def colours_at(source: ImageSource, shape: Shape, box: Box | None = None) -> Colours:
    """The image, or a box of it, as it is when resized to `shape`."""
    level = source.level_for(shape)
    rows, columns = (
        triangle_taps(np.arange(span.start, span.stop), length / side, length)
        for span, side, length in zip(
            (box or Box.of(shape)).slices, shape, level.shape, strict=True
        )
    )
    return resample(
        lambda part: read_scanned(source, level, part), rows, columns, (1,) * 3, (0,) * 3
    )


def shape_at(source: ImageSource, microns: float) -> Shape:
    sizes = source.pixel_size or (USUAL_PIXEL_SIZE,) * 2
    height, width = (
        min(max(round(side * size / microns), 1), side)
        for side, size in zip(source.shape, sizes, strict=True)
    )
    return height, width


class Overview:
    def __init__(self, source: ImageSource) -> None:
        sides = np.multiply(source.shape, source.pixel_size or USUAL_PIXEL_SIZE)
        shape = shape_at(source, max(_MICRONS, sides.max() / _LONGEST_SIDE))
        self.pixel_area = float(np.prod(sides / shape)) / 1e6
        """In mm²."""
        try:
            self.colours = colours_at(source, shape)
        except InputError:
            if source.intensity.floor >= 0:
                raise
            self.colours = np.zeros((*shape, 3), np.float32)  # standardised: it has no white
        self.is_brightfield = is_lit(self.colours)

    def tissue(self) -> NDArray[np.bool_]:
        """All but bare glass and what the scanner left out. In fluorescence, all."""
        return tissue_mask(self.colours, self.pixel_area)
