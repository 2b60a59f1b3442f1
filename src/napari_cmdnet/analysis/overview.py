"""An image at low resolution, and where its tissue is."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.errors import InputError
from napari_cmdnet.geometry import Box, Shape
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.images.tones import read_brightfield

Colours = NDArray[np.float32]
"""Rows, columns and RGB, from 0 to 255."""

USUAL_PIXEL_SIZE = 0.5
"""Only sets the scale at which glass, blur and ink are sought, in an image that states none."""
_MICRONS = 8
_LONGEST_SIDE = 2048
# Glass is flat, bright and nearly grey; of 255.
_FLAT_RANGE, _BRIGHT, _TINT, _BLACK = 6, 195, 25, 4
# A quarter of any brightfield image is lighter than this.
_LIT = 100
# In mm². Smaller gaps are part of the tissue, as are enclosed ones up to the size of a lumen.
_SMALLEST_GLASS, _LARGEST_LUMEN, _LARGEST_DUST = 0.01, 0.25, 0.004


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
        lambda part: read_brightfield(source, level, part), rows, columns, (1,) * 3, (0,) * 3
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
        scanned = self.colours.mean(2)[self.colours.max(2) > 0]
        self.is_brightfield = bool(scanned.size and np.quantile(scanned, 0.75) > _LIT)

    def tissue(self) -> NDArray[np.bool_]:
        """All but bare glass and what the scanner left black. In fluorescence, all."""
        from scipy import ndimage

        darkest, lightest = self.colours.min(2), self.colours.max(2)
        if not self.is_brightfield:
            return np.ones(darkest.shape, bool)
        is_clear = (darkest > _BRIGHT) & (lightest - darkest < _TINT) | (lightest <= _BLACK)
        is_flat = ndimage.morphological_gradient(darkest, 3) < _FLAT_RANGE
        glass = ndimage.maximum_filter(is_clear & is_flat, 5) & is_clear
        patches, areas = self._patches(glass)
        at_edge = np.zeros(len(areas), bool)
        at_edge[patches[[0, -1]]] = at_edge[patches[:, [0, -1]]] = True
        is_glass = areas > np.where(at_edge, _SMALLEST_GLASS, _LARGEST_LUMEN)
        glass &= is_glass[patches]
        patches, areas = self._patches(~glass)
        return np.asarray(~glass & (areas > _LARGEST_DUST * glass.any())[patches])

    def _patches(self, mask: NDArray[np.bool_]) -> tuple[NDArray[np.int32], NDArray[np.floating]]:
        from scipy import ndimage

        patches = ndimage.label(mask)[0]
        return patches, np.bincount(patches.ravel()) * self.pixel_area
