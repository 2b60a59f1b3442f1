"""Open an image file. Slides are opened lazily."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.images import pixel_size
from napari_cmdnet.images.image import Image

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2")
TIFFS = (".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi", ".qptiff")
OPENSLIDE = (".mrxs", ".vms", ".vmu", ".scn", ".bif", ".svslide", ".dcm")
ZARR = ".zarr"
SUFFIXES = (*PICTURES, *TIFFS, *OPENSLIDE, ZARR)


def stem_of(path: Path) -> str:
    stem = path.stem
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def open_image(path: Path) -> Image:
    path = path.expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is of no image type that can be read: {', '.join(SUFFIXES)}.")
    try:
        if suffix in PICTURES:
            return open_picture(path)
        if suffix in TIFFS:
            from napari_cmdnet.images.tiff import open_tiff

            return open_tiff(path)
        if suffix == ZARR:
            from napari_cmdnet.images.zarr_images import open_zarr

            return open_zarr(path)
        from napari_cmdnet.images.openslide_images import open_with_openslide

        return open_with_openslide(path)
    except (CmdnetError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to say that a file is damaged
        raise InputError(f"Cannot read {path}: {error}") from error


def stated_pixel_size(path: Path, shape: tuple[int, ...]) -> pixel_size.PixelSize | None:
    """From a file's header alone, if the file holds an image of this height and width."""
    import PIL.Image

    from napari_cmdnet.images.tiff import tiff_pixel_size

    with suppress(Exception):  # a file that is gone or damaged states nothing
        if path.suffix.lower() in TIFFS:
            return tiff_pixel_size(path, shape)
        with PIL.Image.open(path) as picture:
            return _of_dpi(picture.info) if picture.size[::-1] == shape else None
    return None


def _of_dpi(info: dict[Any, Any]) -> pixel_size.PixelSize | None:
    sizes = [1 / dots if dots else None for dots in info.get("dpi", (0, 0))[::-1]]
    return pixel_size.stated(sizes, ["inch"] * 2)


def open_picture(path: Path) -> Image:
    import imagecodecs
    import PIL.Image

    try:
        opened = PIL.Image.open(path)
    except PIL.Image.DecompressionBombError:
        raise InputError(
            f"{path} has too many pixels to decode at once. Save it as TIFF."
        ) from None
    with opened as picture:
        size = _of_dpi(picture.info)
        if picture.format == "PNG" and picture.mode in ("RGB", "RGBA"):
            pixels = imagecodecs.png_decode(path.read_bytes())  # Pillow drops 16-bit colour to 8
        elif picture.mode in ("P", "PA", "CMYK", "YCbCr", "LAB"):
            pixels = np.array(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))
        else:
            pixels = np.array(picture)
    return Image([pixels], "YXS"[: pixels.ndim], size, path.name)
