"""Find the tissue in a low-resolution overview, whatever the colour of the light."""

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.geometry import Box, Shape
from napari_cmdnet.images.pixel_values import BLACK, is_lit, read_scanned
from napari_cmdnet.images.source import ImageSource

Mask = NDArray[np.bool_]
Colours = NDArray[np.float32]
"""Rows, columns and RGB, from 0 to 255."""

STAIN_COLOURS = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78))
"""How haematoxylin, eosin and DAB absorb red, green and blue (Ruifrok and Johnston, 2001)."""
TISSUE_VERSION = 2
"""The version of the method. Version 1 took tinted glass and rims of black fill for tissue."""
USUAL_PIXEL_SIZE = 0.5
"""In µm. It only sets the scale for finding glass, blur and ink in an image that states none."""
# In µm. An overview is coarser than this only to keep within its longest side.
_OVERVIEW_PIXEL_SIZE = 8
_MAX_OVERVIEW_SIDE = 2048

# Under a balanced light, glass is this white, and within these limits; all of 255.
_WHITE = 240
_DARKEST_CHANNEL = 195
_TINT = 25
_FLAT_RANGE = 6
# Software fills what was not scanned with pure white, which says nothing of the light.
_FILL = 254
# Stains only darken, so glass is nearly as light as the lightest hundredth of an image.
_LIGHTEST_QUANTILE = 0.99
_NEARLY_LIGHTEST = 0.9
# Eosin and haematoxylin absorb green most. A flat pink field is colloid or serum, and not glass.
_LEAST_GREEN = 0.93
# Half of a dimly lit brightfield image is lighter than this, and fluorescence is darker; of 255.
_DIM = 50
# In mm². Smaller gaps are part of the tissue, as are enclosed ones up to the size of a lumen.
_SMALLEST_GLASS = 0.003
_LARGEST_LUMEN = 0.25
# In mm². A smaller speck on the glass is not tissue.
_LARGEST_DUST = 0.004


def tissue_mask(colours: Colours, pixel_area: float) -> Mask:
    """Return a mask of all but bare glass and unscanned parts. In fluorescence, that is all.

    Args:
        colours: Rows, columns and RGB from 0 to 255, at about 8 µm per pixel.
        pixel_area: The area of one of those pixels, in mm².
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
    patches, areas = _label_patches(glass, pixel_area)
    at_edge = np.zeros(len(areas), bool)
    at_edge[patches[[0, -1]]] = at_edge[patches[:, [0, -1]]] = True
    is_large = areas > np.where(at_edge, _SMALLEST_GLASS, _LARGEST_LUMEN)
    glass &= is_large[patches]
    if not glass.any():
        return ~glass
    patches, areas = _label_patches(~glass, pixel_area)
    return np.asarray(~glass & (areas > _LARGEST_DUST)[patches])


def _colour_of_glass(colours: Colours) -> NDArray[np.float32] | None:
    """Return the median colour of the lightest patches, or None if that is not glass."""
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


def _flat_and_clear(colours: NDArray[np.floating]) -> Mask:
    """Return a mask of the flat patches of white, grey or black, up to their edges."""
    from scipy import ndimage

    darkest = colours.min(2)
    lightest = colours.max(2)
    is_white = (darkest > _DARKEST_CHANNEL) & (lightest - darkest < _TINT)
    is_clear = is_white | (lightest <= BLACK)
    # The step from glass to a whiter fill is no texture.
    is_flat = ndimage.morphological_gradient(np.minimum(darkest, _WHITE), 3) < _FLAT_RANGE
    return np.asarray(ndimage.maximum_filter(is_clear & is_flat, 5) & is_clear)


def _label_patches(mask: Mask, pixel_area: float) -> tuple[NDArray[np.int32], NDArray[np.floating]]:
    """Label the connected components of a mask, and return the area of each label too."""
    from scipy import ndimage

    patches = ndimage.label(mask)[0]
    return patches, np.bincount(patches.ravel()) * pixel_area


def resized_colours(source: ImageSource, shape: Shape, box: Box | None = None) -> Colours:
    """Resize an image to `shape` as RGB, with unscanned parts white. `box` picks a part of that."""
    return source.read_resized(shape, box or Box.from_shape(shape), read_scanned)


def shape_at_pixel_size(source: ImageSource, microns: float) -> Shape:
    """Return an image's shape at a pixel size of `microns`, but never more than its own."""
    sizes = source.pixel_size or (USUAL_PIXEL_SIZE,) * 2
    height, width = (
        min(max(round(side * size / microns), 1), side)
        for side, size in zip(source.shape, sizes, strict=True)
    )
    return height, width


class Overview:
    """A whole image at about 8 µm per pixel, in which to find the tissue.

    Attributes:
        colours: Its pixels.
        pixel_area: The area of one of them, in mm².
        is_brightfield: Whether its background is light, unlike that of fluorescence.
    """

    def __init__(self, source: ImageSource) -> None:
        extent = np.multiply(source.shape, source.pixel_size or USUAL_PIXEL_SIZE)  # in µm
        shape = shape_at_pixel_size(
            source, max(_OVERVIEW_PIXEL_SIZE, extent.max() / _MAX_OVERVIEW_SIDE)
        )
        self.pixel_area = float(np.prod(extent / shape)) / 1e6
        try:
            self.colours = resized_colours(source, shape)
        except InputError:
            if source.intensity.floor >= 0:
                raise
            self.colours = np.zeros((*shape, 3), np.float32)  # standardised: it has no white
        self.is_brightfield = is_lit(self.colours)

    def tissue(self) -> Mask:
        """Return a mask of all but bare glass and unscanned parts. In fluorescence, that is all."""
        return tissue_mask(self.colours, self.pixel_area)
