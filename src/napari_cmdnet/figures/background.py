"""The pixels under a figure's outlines: the image, and the rate field if that is wanted.

Pillow scales and blends them. matplotlib would take several times the memory and the time.
"""

import numpy as np
import PIL.Image
from matplotlib import colormaps
from numpy.typing import NDArray

from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.figures import rate_field
from napari_cmdnet.figures.colouring import Legend, viridis
from napari_cmdnet.figures.object_lines import choose_level, extent_of
from napari_cmdnet.images.source import ImageSource
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.measurement.crops import read_crop


def read_view(source: ImageSource, view: Box, size: tuple[int, int]) -> PIL.Image.Image:
    """Return exactly a view of an image, at a width and height."""
    side = round(max(view.shape) * np.divide(size[::-1], view.shape).max())
    crop = read_crop(source, view, side)
    top, left, bottom, right = crop.extent
    return _fit(crop.pixels, (left, right, bottom, top), view, size)


def add_rates(picture: PIL.Image.Image, plane: LabelPlane, view: Box) -> Legend:
    """Lay the rate field over the tissue in a picture of a view, and return its colour bar."""
    maps = plane.maps
    assert maps
    assert maps.rate_stride
    levels = rate_field.rates_on_tissue(maps, rate_field.find_tissue(maps, plane.source))
    model_grid = Grid(plane.image_shape, maps.shape)
    low, high = rate_field.rate_limits(levels, model_grid, maps.rate_stride)
    number = choose_level(list(levels), plane, view, picture.width // 2)
    stride = maps.rate_stride << number
    box = model_grid.covering(view).coarser(stride).expanded(1)
    box &= Box.from_shape(levels[number].shape)
    shares = (levels[number][box.slices] - low) / (high - low)
    colours = colormaps["viridis"](shares, alpha=rate_field.OPACITY, bytes=True)
    colours[np.isnan(shares)] = 0
    tint = _fit(colours, extent_of(box.finer(stride), model_grid), view, picture.size)
    picture.paste(tint, mask=tint)
    legend = rate_field.rate_legend((low, high), viridis(64), plane.pixel_size)
    return legend._replace(note="")  # a paper's caption has its own words


def _fit(
    pixels: NDArray[np.uint8],
    extent: tuple[float, float, float, float],
    view: Box,
    size: tuple[int, int],
) -> PIL.Image.Image:
    """Cut a view out of pixels that cover it, and scale it. `extent` is as `extent_of` gives it."""
    left, right, bottom, top = extent
    height, width = pixels.shape[:2]
    across = (np.array((view.left, view.right)) - 0.5 - left) * width / (right - left)
    down = (np.array((view.top, view.bottom)) - 0.5 - top) * height / (bottom - top)
    x0, x1 = across.clip(0, width).tolist()
    y0, y1 = down.clip(0, height).tolist()
    return PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BICUBIC, (x0, y0, x1, y1))
