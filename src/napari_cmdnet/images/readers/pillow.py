"""Read PNG, JPEG, BMP, WebP and JPEG 2000. Pixels stay as stored, whatever EXIF says."""

import re
from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from napari_cmdnet.core.arrays import Pixels
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Header, Image

MAX_PICTURE_PIXELS = 1 << 29
# Pillow's class for each format, by a pattern of the file's first bytes.
_FORMATS: dict[bytes, Callable[[Path], ImageFile]] = {
    rb"\x89PNG": PngImageFile,
    rb"\xff\xd8": JpegImageFile,
    rb"BM": BmpImageFile,
    rb"RIFF....WEBP": WebPImageFile,
    rb"....jP  |\xff\x4f": Jpeg2KImageFile,
    rb"GIF8": GifImageFile,
}
_NOT_RGB = ("P", "PA", "CMYK", "YCbCr", "LAB")
_PNG_DEPTH_AT = 24
_ROWS_AT_ONCE = 256


def open_with_pillow(path: Path) -> ImageFile:
    """Open a picture with Pillow, reading only its header.

    `PIL.Image.open` is not used, since it would warn of a picture of 90 Mpx.
    """
    with path.open("rb") as file:
        start = file.read(16)
    signature = next((pattern for pattern in _FORMATS if re.match(pattern, start, re.DOTALL)), None)
    if signature is None:
        raise ValueError("it is empty, damaged, or not a picture")
    picture = _FORMATS[signature](path)
    if picture.width * picture.height > MAX_PICTURE_PIXELS:
        picture.close()
        raise InputError(
            f"{path} has {picture.width} × {picture.height} pixels, past the limit of "
            f"{MAX_PICTURE_PIXELS:,} for a file that is decoded whole. Save it as a tiled TIFF."
        )
    return picture


def open_picture(path: Path) -> Image:
    """Decode a whole picture, as grey or RGB with any alpha."""
    with open_with_pillow(path) as picture:
        pixels = stored_values(picture, path) if _is_grey_or_rgb(picture) else in_rgb(picture)
        return Image([pixels], "YXS"[: pixels.ndim], _stated_size(picture), path.name)


def _is_grey_or_rgb(picture: PIL.Image.Image) -> bool:
    return picture.mode not in _NOT_RGB


def stored_values(picture: ImageFile, path: Path) -> Pixels:
    """Decode the values that a picture stores, keeping 16-bit colour that Pillow would cut to 8."""
    if picture.mode in ("RGB", "RGBA"):
        if picture.format == "PNG":
            return imagecodecs.png_decode(path.read_bytes())
        if picture.format == "JPEG2000":
            return imagecodecs.jpeg2k_decode(path.read_bytes())
    return _to_array(picture, None)


def in_rgb(picture: PIL.Image.Image) -> Pixels:
    """Convert a picture to an array. A palette or inks become RGB, and other pixels are kept."""
    if _is_grey_or_rgb(picture):
        return _to_array(picture, None)
    return _to_array(picture, "RGBA" if picture.has_transparency_data else "RGB")


def _to_array(picture: PIL.Image.Image, mode: str | None) -> Pixels:
    """Copy a picture in strips, since Pillow makes two more copies on the way to an array."""

    def strip(top: int) -> Pixels:
        part = picture.crop((0, top, picture.width, min(top + _ROWS_AT_ONCE, picture.height)))
        return np.asarray(part.convert(mode) if mode else part)

    first = strip(0)
    pixels = np.empty((picture.height, *first.shape[1:]), first.dtype)
    for top in range(0, picture.height, _ROWS_AT_ONCE):
        pixels[top : top + _ROWS_AT_ONCE] = strip(top) if top else first
    return pixels


def _stated_size(picture: PIL.Image.Image) -> pixel_size.PixelSize | None:
    dots = [float(count) for count in picture.info.get("dpi", (0, 0))[::-1]]
    return pixel_size.from_density(dots, "inch")


def picture_header(path: Path) -> Header:
    """Describe a picture without decoding it."""
    with open_with_pillow(path) as picture, path.open("rb") as file:
        is_deep = picture.format == "JPEG2000" or (
            picture.format == "PNG" and file.read(_PNG_DEPTH_AT + 1)[-1] > 8
        )
        is_misread = is_deep if picture.mode in ("RGB", "RGBA") else picture.mode == "CMYK"
        return Header(picture.size[::-1], _stated_size(picture), needs_conversion=is_misread)


def exif_orientation(path: Path) -> int:
    """Return a picture's EXIF orientation: 1 if a photo viewer shows the pixels as stored."""
    with open_with_pillow(path) as picture:
        exif = PIL.Image.Exif()
        exif.load(picture.info.get("exif", b""))  # `getexif` would decode a PNG
        return int(exif.get(Base.Orientation, 1))
