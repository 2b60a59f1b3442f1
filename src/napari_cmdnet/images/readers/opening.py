"""Open an image file or a slide with the reader that suits it. Slides are opened lazily."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.files import is_zarr
from napari_cmdnet.images.image import Header, Image, infer_axes, pyramid_levels
from napari_cmdnet.images.readers import dicom
from napari_cmdnet.images.slide import Scene, Slide

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2")
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".svs", ".ndpi", ".qptiff")
SCANNER_SUFFIXES = (".mrxs", ".vms", ".vmu", ".scn", ".bif", ".svslide", ".dcm", ".czi")
ZARR_SUFFIX = ".zarr"
SUFFIXES = (*PICTURE_SUFFIXES, *TIFF_SUFFIXES, *SCANNER_SUFFIXES, ZARR_SUFFIX)
"""The usual extensions. A file is read by its content, whatever its extension."""
UNREADABLE_SUFFIXES = (
    *(".vsi", ".ets", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".mds", ".mdsx", ".tmap", ".zyp"),
    *(".tron", ".ndpis", ".afi", ".nd2", ".lif", ".lof", ".oib", ".oif", ".oir", ".lsm", ".zvi"),
    *(".ims", ".im3", ".ozx", ".szi", ".dzi", ".jpx", ".j2k", ".jxl", ".heic", ".avif", ".gif"),
)
"""Slides and pictures that no reader here takes. A folder's listing names them."""
SCENE_ENDING = "_scene{}"
"""Follows the stem of an output that holds one of several scenes, counted from 1."""


def stem_of(path: Path) -> str:
    """Return the name that an image's outputs start with: its own, without the extension.

    A group in a Zarr store is named after the store and its path in it.
    """
    if path.suffix.lower() not in (*SUFFIXES, ".partial"):
        for store in path.parents:
            if store.suffix.lower() == ZARR_SUFFIX and not path.is_file():
                return "_".join((stem_of(store), *path.relative_to(store).parts))
        if path.is_dir():
            return path.absolute().name
    stem = path.stem
    return stem[:-4] if stem.lower().endswith(".ome") else stem


def is_dicom_folder(folder: Path) -> bool:
    """Tell whether a folder holds the files of one DICOM slide, and no other image or slide."""
    entries = list(folder.glob("[!.]*"))
    for entry in entries:
        suffix = entry.suffix.lower()
        if (
            suffix != ".dcm"
            and suffix in (*SUFFIXES, *UNREADABLE_SUFFIXES)
            and not dicom.is_dicom(entry)
        ):
            return False
    slides = dicom.series_among(entries)
    subfolders = filter(Path.is_dir, entries)
    return len(slides) == 1 and not any(map(dicom.series_in, subfolders))


def is_image_folder(path: Path) -> bool:
    """Tell whether a folder is one image or slide, rather than a folder of images."""
    return path.is_dir() and (
        path.suffix.lower() == ZARR_SUFFIX or is_zarr(path) or is_dicom_folder(path)
    )


def why_unreadable(suffix: str) -> str:
    """Return the advice for a file with an extension that no reader takes, without a full stop."""
    return f"{suffix} files cannot be read. Convert it to OME-TIFF, as QuPath and Bio-Formats can"


def open_image(path: Path, scene: int | None = None) -> Image:
    """Open an image, or one scene of a slide that has several, counted from 1."""
    return open_slide(path).open(scene)


def open_slide(path: Path) -> Slide:
    """Describe the scenes of a file, of a Zarr store or group, or of a folder of DICOM files."""
    path = path.expanduser()
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    with reporting_read_errors(path):
        slide = _open_folder(path) if path.is_dir() else _open_file(path)
    scenes = [replace(scene, open=partial(_open_scene, path, scene.open)) for scene in slide.scenes]
    return replace(slide, scenes=tuple(scenes), name=_name_of(path))


def _name_of(path: Path) -> str:
    """Return the name to show for a file, or for a group together with its Zarr store."""
    path = path.absolute()
    stores = [parent for parent in path.parents if parent.suffix.lower() == ZARR_SUFFIX]
    name = path.relative_to(stores[0].parent).as_posix() if stores and path.is_dir() else path.name
    return name.encode(errors="replace").decode()  # its bytes may not be text


def _open_scene(path: Path, open_scene: Callable[[], Image]) -> Image:
    """Call a reader's function that opens a scene, and report a failure with the path."""
    with reporting_read_errors(path):
        return open_scene()


def _open_folder(folder: Path) -> Slide:
    if is_zarr(folder) or folder.suffix.lower() == ZARR_SUFFIX:
        from napari_cmdnet.images.readers.zarr import open_zarr

        return open_zarr(folder)
    slides = dicom.series_in(folder)
    if not slides:
        raise InputError(f"{folder} is a folder that holds neither OME-Zarr nor a DICOM slide.")
    if len(slides) > 1:
        raise InputError(f"{folder} holds {len(slides)} DICOM slides. Open a file of one of them.")
    return _open_file(slides[0][0].path)


def _open_file(path: Path) -> Slide:
    """Pick the reader by the file's content. Each is imported only when it is needed."""
    from napari_cmdnet.images.readers.openslide import open_with_openslide, vendor_of

    suffix = path.suffix.lower()
    if _starts_with(path, b"ZISRAWFILE"):
        return _open_czi(path)
    vendor = vendor_of(path)
    if vendor:
        from napari_cmdnet.images.readers.vendor_tiffs import open_vendor_tiff

        is_vendor_tiff = is_tiff(path) and vendor != "dicom"  # a DICOM file can be a TIFF too
        return open_vendor_tiff(path, vendor) if is_vendor_tiff else open_with_openslide(path)
    if suffix in UNREADABLE_SUFFIXES:
        raise InputError(f"Cannot open {path}: {why_unreadable(suffix)}.")
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is of no image type that can be read: {', '.join(SUFFIXES)}.")
    if is_tiff(path):
        from napari_cmdnet.images.readers.tiff import open_tiff

        return open_tiff(path)
    if suffix == ".mrxs":  # by itself it is a thumbnail, which must not pass for the slide
        raise ValueError(f"its folder '{path.stem}', with Slidedat.ini, is not beside it")
    if suffix in SCANNER_SUFFIXES:
        raise ValueError("it is damaged, or is not a scanned slide")
    from napari_cmdnet.images.readers.pillow import open_picture

    return Slide((Scene.of(open_picture(path)),))


def _open_czi(path: Path) -> Slide:
    """Open a CZI with Zeiss's library if that is installed: OpenSlide reads only some."""
    from openslide import OpenSlideError

    from napari_cmdnet.images.readers.openslide import open_with_openslide

    if find_spec("pylibCZIrw"):
        from napari_cmdnet.images.readers.czi import open_czi

        return open_czi(path)
    with suppress(OpenSlideError):
        return open_with_openslide(path)
    raise InputError(f"Reading {path} needs the 'czi' extra: pip install \"napari-cmdnet[czi]\"")


def read_header(path: Path) -> Header | None:
    """Describe a TIFF or a picture without decoding it. Return None if it is gone or damaged."""
    from napari_cmdnet.images.readers.openslide import vendor_of
    from napari_cmdnet.images.readers.pillow import picture_header
    from napari_cmdnet.images.readers.tiff import tiff_header

    with suppress(Exception):
        if vendor_of(path):
            image = open_image(path)
            return Header(image.shape, image.pixel_size, needs_conversion=False)
        return tiff_header(path) if is_tiff(path) else picture_header(path)
    return None


def is_tiff(path: Path) -> bool:
    """Tell whether a file is a TIFF, by its content: people rename files to convert them."""
    return _starts_with(path, b"II") or _starts_with(path, b"MM")


def _starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


@contextmanager
def reporting_read_errors(path: Path) -> Iterator[None]:
    """Turn any library's error in the block into an `InputError` that names `path`."""
    try:
        yield
    except (CmdnetError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to say that a file is damaged
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}") from error


def as_image(
    image: object, axes: str | None = None, channel: int | None = None, scene: int | None = None
) -> Image:
    """Make an `Image` of whatever the user gives as one.

    Args:
        image: A path, an `Image`, a Pillow image, an array of any library, or a list of arrays that
            form a pyramid.
        axes: A letter for each axis, in place of those that are stated or inferred.
        channel: The one channel to use.
        scene: Which of a file's scenes to open, counted from 1.
    """
    if isinstance(image, Image):
        result = image
    elif isinstance(image, str | os.PathLike):
        result = open_image(Path(image), scene)
    elif scene is not None:
        raise InputError("An array has no scenes. Leave out scene=, or give the slide's path.")
    else:
        import PIL.Image

        if isinstance(image, PIL.Image.Image):
            from napari_cmdnet.images.readers.pillow import in_rgb

            image = in_rgb(image)
        levels = pyramid_levels(image)
        result = Image(levels, axes.upper() if axes else infer_axes(levels[-1]))
    if channel is not None:
        result = replace(result, channel=channel)
    return replace(result, axes=axes.upper()) if axes else result
