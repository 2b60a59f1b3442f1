"""Open an image file. Slides are opened lazily."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.images.image import Header, Image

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
    with reading(path):
        image = _opened(path, suffix)
    return replace(image, name=path.name.encode(errors="replace").decode())  # it may not be text


def _opened(path: Path, suffix: str) -> Image:
    if suffix == ZARR:
        from napari_cmdnet.images.zarr_images import open_zarr

        return open_zarr(path)
    if suffix in OPENSLIDE:
        from napari_cmdnet.images.openslide_images import open_with_openslide

        return open_with_openslide(path)
    if is_tiff(path):
        from napari_cmdnet.images.tiff import open_tiff

        return open_tiff(path)
    from napari_cmdnet.images.pictures import open_picture

    return open_picture(path)


def header_of(path: Path) -> Header | None:
    """Of a TIFF or a picture. A file that is gone or damaged states nothing."""
    from napari_cmdnet.images.pictures import picture_header
    from napari_cmdnet.images.tiff import tiff_header

    with suppress(Exception):
        return tiff_header(path) if is_tiff(path) else picture_header(path)
    return None


def is_tiff(path: Path) -> bool:
    """By its content, since people rename files to convert them."""
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (CmdnetError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to say that a file is damaged
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}") from error
