"""Find the tissue in a low-resolution overview, whatever the colour of the light."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images.readers.unscanned import BLACK, is_lit, read_scanned
from napari_cmdnet.images.resampling import resample, triangle_taps
from napari_cmdnet.images.source import ImageSource

Mask = NDArray[np.bool_]

# Under a balanced light, glass is this white, and within these limits; all of 255.
_WHITE, _DARKEST_CHANNEL, _TINT, _FLAT_RANGE = 240, 195, 25, 6
# Software fills what was not scanned with pure white, which says nothing of the light.
_FILL = 254
# Stains only darken, so glass is nearly as light as the lightest hundredth of an image.
_LIGHTEST_QUANTILE, _NEARLY_LIGHTEST = 0.99, 0.9
# Eosin and haematoxylin absorb green most. A flat pink field is colloid or serum, and not glass.
_LEAST_GREEN = 0.93
# Half of a dimly lit brightfield image is lighter than this, and fluorescence is darker; of 255.
_DIM = 50
# In mm². Smaller gaps are part of the tissue, as are enclosed ones up to the size of a lumen.
_SMALLEST_GLASS, _LARGEST_LUMEN, _LARGEST_DUST = 0.003, 0.25, 0.004

Colours = NDArray[np.float32]
"""Rows, columns and RGB, from 0 to 255."""

USUAL_PIXEL_SIZE = 0.5
"""Only sets the scale at which glass, blur and ink are sought, in an image that states none."""
TISSUE_VERSION = 2
"""Of the method that finds tissue. Version 1 took tinted glass and rims of black fill for it."""
_MICRONS = 8
_LONGEST_SIDE = 2048


def tissue_mask(colours: NDArray[np.float32], pixel_area: float) -> Mask:
    """All but bare glass and what was not scanned. In fluorescence, all.

    Args:
        colours: Rows, columns and RGB from 0 to 255, at about 8 µm per pixel.
        pixel_area: In mm².
    """
    if min(colours.shape[:2]) > 2:  # resizing often leaves a dark line round a picture
        colours = np.pad(colours[1:-1, 1:-1], ((1, 1), (1, 1), (0, 0)), "edge")
    glass = np.zeros(colours.shape[:2], bool)
    is_brightfield = is_lit(colours)
    if is_brightfield:
        glass |= _flat_and_clear(colours)
    if is_brightfield or np.median(colours.max(2)) > _DIM:
        light = _colour_of_glass(colours)
        if light is not None:
            glass |= _flat_and_clear(np.minimum(colours * (_WHITE / light), 255))
    patches, areas = _patches(glass, pixel_area)
    at_edge = np.zeros(len(areas), bool)
    at_edge[patches[[0, -1]]] = at_edge[patches[:, [0, -1]]] = True
    is_large = areas > np.where(at_edge, _SMALLEST_GLASS, _LARGEST_LUMEN)
    glass &= is_large[patches]
    if not glass.any():
        return ~glass
    patches, areas = _patches(~glass, pixel_area)
    return np.asarray(~glass & (areas > _LARGEST_DUST)[patches])


def _colour_of_glass(colours: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """The median colour of the lightest patches, or None if that is not glass."""
    from scipy import ndimage

    is_scanned = ~ndimage.maximum_filter(colours.min(2) >= _FILL, 5)
    if not is_scanned.any():
        return None
    grey = colours.mean(2)
    lightest = np.quantile(grey[is_scanned], _LIGHTEST_QUANTILE)
    candidates = ndimage.minimum_filter(is_scanned & (grey > _NEARLY_LIGHTEST * lightest), 3)
    ranges = ndimage.morphological_gradient(colours.min(2), 3)[candidates]
    if not ranges.size or np.median(ranges) > _FLAT_RANGE:  # pale tissue has texture
        return None
    light: NDArray[np.float32] = np.median(colours[candidates], 0)
    red, green, blue = light
    is_stained = green < _LEAST_GREEN * min(red, blue) or light.min() < light.max() / 2
    return None if is_stained else light


def _flat_and_clear(colours: NDArray[Any]) -> Mask:
    """Flat patches of white, grey or black, up to their edges."""
    from scipy import ndimage

    darkest, lightest = colours.min(2), colours.max(2)
    is_clear = (darkest > _DARKEST_CHANNEL) & (lightest - darkest < _TINT) | (lightest <= BLACK)
    # The step from glass to a whiter fill is no texture.
    is_flat = ndimage.morphological_gradient(np.minimum(darkest, _WHITE), 3) < _FLAT_RANGE
    return np.asarray(ndimage.maximum_filter(is_clear & is_flat, 5) & is_clear)


def _patches(mask: Mask, pixel_area: float) -> tuple[NDArray[np.int32], NDArray[np.floating]]:
    """The connected components, and their areas."""
    from scipy import ndimage

    patches = ndimage.label(mask)[0]
    return patches, np.bincount(patches.ravel()) * pixel_area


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
