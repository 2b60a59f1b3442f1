"""Small slides for tests, made from the bundled sample."""

import numpy as np
import tifffile
from skimage.transform import downscale_local_mean

from napari_cmdnet import load_model
from napari_cmdnet.images.sample import sample_image

GLASS = 243
MICRONS = load_model().card.pixel_size
"""The pixel size at which the default model's grid is the image's own."""


def tissue(rows=2, columns=2):
    """The sample at 1.24 µm per pixel, in rows × columns copies."""
    half = downscale_local_mean(sample_image().levels[0], (2, 2, 1)).round().astype(np.uint8)
    if rows == columns == 1:
        return half
    # Glass parts the copies, and two glands whose merging would turn on the last bit of a float.
    half[:10] = half[:, :10] = half[-6:] = half[:, -6:] = half[:95, 131:143] = GLASS
    return np.roll(np.tile(half, (rows, columns, 1)), (-60, -70), (0, 1))  # across tiles' edges


def on_glass(pixels, shape, corner):
    slide = np.full((*shape, 3), GLASS, np.uint8)
    slide[corner[0] :, corner[1] :][: pixels.shape[0], : pixels.shape[1]] = pixels
    return slide


def write_slide(path, pixels, pixel_size=1.24, compression="zlib", levels=3):
    """A tiled OME-TIFF pyramid."""
    size = {f"PhysicalSize{axis}": pixel_size for axis in "XY"} if pixel_size else {}
    options = {"tile": (256, 256), "compression": compression, "photometric": "rgb"}
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(pixels, subifds=levels - 1, metadata=size, **options)
        for _ in range(levels - 1):
            pixels = downscale_local_mean(pixels, (2, 2, 1), GLASS).round().astype(np.uint8)
            tiff.write(pixels, subfiletype=1, **options)
    return path
