"""Find each slide once among files and folders, and name those that cannot be read."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from napari_cmdnet.core.files import is_zarr
from napari_cmdnet.images.readers import dicom
from napari_cmdnet.images.readers.opening import (
    PICTURE_SUFFIXES,
    SUFFIXES,
    TIFF_SUFFIXES,
    UNREADABLE_SUFFIXES,
    ZARR_SUFFIX,
    is_dicom_folder,
    stem_of,
    why_unreadable,
)
from napari_cmdnet.images.slide import NOT_TISSUE_NAME

# What lies beside slides and is known not to be one, so that it need not be opened.
_DOCUMENTS = (".csv", ".geojson", ".json", ".xml", ".txt", ".zip", ".html", ".npy", ".roi")


@dataclass(frozen=True)
class LeftOut:
    """A file that looks like a slide or a picture, and is not segmented."""

    path: Path
    reason: str

    def __str__(self) -> str:
        return f"{self.path.name} is left out: {self.reason}."


@dataclass(frozen=True)
class Listing:
    """The images among some paths, and the files that only look like usable ones."""

    slides: list[Path]
    """For each image or slide, the one path that opens it."""
    left_out: list[LeftOut]


def find_slides(paths: Iterable[Path]) -> Listing:
    """Find the images among the entries of a folder or the named paths, keeping their order.

    A slide's other files are passed over without a word, as is whatever is no image at all.
    """
    paths = list(paths)
    slide_of = dicom_slides(paths)
    photographs = _photographs_of_slides(paths)
    slides: list[Path] = []
    left_out = []
    parts = _parts_of_slides(paths)
    for path in paths:
        suffix = path.suffix.lower()
        if path in parts:
            continue
        if path in slide_of:
            slides.append(slide_of[path])
        elif is_zarr(path) or suffix == ZARR_SUFFIX:
            slides.append(path)
        elif path.is_dir():
            slides += dicom_slides(sorted(path.glob("[!.]*"))).values()
        elif path in photographs:
            left_out.append(LeftOut(path, f"it is a photograph of the slide {photographs[path]}"))
        elif suffix in UNREADABLE_SUFFIXES:
            left_out.append(LeftOut(path, why_unreadable(suffix)))
        elif suffix in SUFFIXES or _is_scanner_file(path):
            slides.append(path)
    return Listing(list(dict.fromkeys(slides)), left_out)


def dicom_slides(paths: list[Path]) -> dict[Path, Path]:
    """Map each DICOM file among the paths to the path that opens its slide."""
    found = dicom.series_among(paths)
    per_folder = Counter(series[0].path.absolute().parent for series in found)
    slides: dict[Path, Path] = {}
    for series in found:
        # A folder's name says more than "level0.dcm", so a slide that has its own goes by that.
        folder = series[0].path.absolute().parent
        has_own_folder = per_folder[folder] == 1 and is_dicom_folder(folder)
        slide = folder if has_own_folder else series[0].path
        slides |= dict.fromkeys((file.path for file in series), slide)
    return slides


def _is_scanner_file(path: Path) -> bool:
    """Tell whether OpenSlide recognises a file whose extension does not tell."""
    if path.suffix.lower() in _DOCUMENTS or not path.is_file():
        return False
    from napari_cmdnet.images.readers.openslide import vendor_of

    return vendor_of(path) is not None


def _parts_of_slides(paths: list[Path]) -> set[Path]:
    """Return the files and folders that are read through another of the paths."""
    parts: set[Path] = set()
    for path in paths:
        if path not in parts:
            with suppress(Exception):  # opening a damaged slide will say what is wrong with it
                parts |= {path.with_name(name) for name in _names_of_parts(path)} - {path}
    return parts


def _names_of_parts(path: Path) -> set[str]:
    """Return the names of the files or folders beside `path` that are part of its slide."""
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        return {path.stem}
    if suffix in (".vms", ".vmu"):
        lines = path.read_text("utf-8", "replace")
        return set(re.findall(r"^\w*(?:File|Image)[^=\n]*=([^/\\\n]+?)\s*$", lines, re.MULTILINE))
    if suffix in TIFF_SUFFIXES and stem_of(path) != path.stem:
        from napari_cmdnet.images.readers.tiff_series import ome_file_names

        # A file that was renamed or copied still names the one that it was.
        names = ome_file_names(path)
        return names if path.name in names else set()
    return set()


def _photographs_of_slides(paths: list[Path]) -> dict[Path, str]:
    """Map each picture such as NAME_macro.jpg beside a slide NAME to that slide's file name."""
    slides = {
        (path.parent, stem): path.name
        for path in paths
        if path.suffix.lower() in (*SUFFIXES, *UNREADABLE_SUFFIXES)
        and path.suffix.lower() not in PICTURE_SUFFIXES
        for stem in (stem_of(path), path.name)
    }
    photographs = {}
    for path in paths:
        if path.suffix.lower() in (*PICTURE_SUFFIXES, *TIFF_SUFFIXES):
            ending = NOT_TISSUE_NAME.search(path.stem)
            if ending and (slide := slides.get((path.parent, path.stem[: ending.start()]))):
                photographs[path] = slide
    return photographs
