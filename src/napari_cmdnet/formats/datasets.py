"""Tell images, annotations and outputs apart in a folder, and find its training and test parts."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import format_count
from napari_cmdnet.images.readers.dicom import is_dicom
from napari_cmdnet.images.readers.listing import LeftOut, Listing, find_slides
from napari_cmdnet.images.readers.opening import (
    SUFFIXES,
    TIFF_SUFFIXES,
    ZARR_SUFFIX,
    is_image_folder,
    stem_of,
)
from napari_cmdnet.labels.zarr_store import PARTIAL, is_result

OUTPUT_ENDING = "_cmdnet"
"""Follows the image's stem in the names of the label images that we write."""
ANNOTATION_ENDINGS = ("_anno", "_cp_masks", "_masks", "_labels")  # Cellpose writes the second
_MASK_ENDING = "_mask"
"""This may also be a mask of tissue, or an image's own name, so `ANNOTATION_ENDINGS` come first."""
_LABEL_FOLDERS = ("labels", "annotation", "masks")  # CRAG has the second
_NPY = ".npy"
_COMPANIONS = (".geojson", ".csv", _NPY, "_rois.zip", "thumbs.db", "desktop.ini", ".ds_store")
"""Regions, manifests, exports and file managers' litter, which a shell's * names with images."""
_MAX_NAMES_IN_MESSAGE = 10

_GLAS_NAME = re.compile(r"(train|testA|testB)_\d+", re.IGNORECASE)
_GLAS_GRADE_TABLES = ("Grade.csv", "grades.csv")

Pairs = list[tuple[Path, Path]]
"""Images, each with its annotation."""


def list_images(paths: Iterable[Path]) -> Listing:
    """List each image or slide that is named or is in a named folder, and what is left out.

    Each comes once. Annotations and our own outputs are not among them. Finding none is an error.
    """
    paths = [path.expanduser() for path in paths]
    folders = [path for path in paths if path.is_dir() and not is_image_folder(path)]
    listings = [_list_folder(folder) for folder in folders if folder.suffix.lower() != PARTIAL]
    listings.append(_list_named_files([path for path in paths if path not in folders]))
    pictures = [path for listing in listings for path in listing.slides]
    left_out = list(dict.fromkeys(entry for listing in listings for entry in listing.left_out))
    by_real_path = {image.resolve(): image for image in _without_annotations(pictures)}
    images = list(by_real_path.values())
    if not images:
        raise InputError(
            f"There is no image to segment in {', '.join(map(str, paths[:3]))}. "
            + "".join(f"{entry} " for entry in left_out[:_MAX_NAMES_IN_MESSAGE])
            + f"Subfolders are not searched, and names that end in {', '.join(ANNOTATION_ENDINGS)} "
            f"or {OUTPUT_ENDING} are taken for labels. The image types are {', '.join(SUFFIXES)}."
        )
    # An annotation of one of the images needs no mention. Any other may be a slide after all.
    stems = {_folded_stem(image) for image in images}
    left_out += [
        LeftOut(path, "its name is that of an annotation")
        for path in pictures
        if _is_annotation(path) and _annotated_stem(path) not in stems
    ]
    return Listing(images, left_out)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Return the images of `list_images`, without what is left out."""
    return list_images(paths).slides


def find_results(path: Path) -> list[Path]:
    """List our label TIFFs and Zarr results, finished or not: those in a folder, or this one."""
    is_folder = path.is_dir() and path.suffix.lower() not in (ZARR_SUFFIX, PARTIAL)
    return [
        entry
        for entry in (_entries(path) if is_folder else [path])
        if is_result(entry) or (entry.suffix.lower() in TIFF_SUFFIXES and _is_output(entry))
    ]


def fold_name(name: str) -> str:
    """Normalise a file's name, so that those which macOS or Windows take to be one are equal."""
    return unicodedata.normalize("NFC", name).casefold()


def _folded_stem(path: Path) -> str:
    return fold_name(stem_of(path))


def _entries(folder: Path) -> list[Path]:
    """List a folder in order, without its hidden files."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def _subfolder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder that has the first of these lower-case names, in any case."""
    entries = _entries(folder)
    for name in names:
        for entry in entries:
            if entry.name.lower() == name and entry.is_dir():
                return entry
    return None


def _is_output(path: Path) -> bool:
    return stem_of(path).lower().endswith(OUTPUT_ENDING) or (path.is_dir() and is_result(path))


def _is_annotation(path: Path) -> bool:
    return stem_of(path).lower().endswith(ANNOTATION_ENDINGS)


def _is_companion(path: Path) -> bool:
    return path.name.lower().endswith(_COMPANIONS) or path.name.startswith("._")


def _without_annotations(paths: list[Path]) -> list[Path]:
    """Drop the files named as annotations, and each NAME_mask that lies beside a NAME."""
    masks = {(path.parent, _folded_stem(path) + _MASK_ENDING) for path in paths}
    return [
        path
        for path in paths
        if not _is_annotation(path) and (path.parent, _folded_stem(path)) not in masks
    ]


def _list_pictures(paths: Iterable[Path]) -> Listing:
    """List the images and annotations among `paths`, without what this plugin wrote."""
    return find_slides(
        path for path in paths if path.suffix.lower() != PARTIAL and not _is_output(path)
    )


def _list_folder(folder: Path) -> Listing:
    """List the pictures of a folder or, if it has no image itself, of its subfolder images/."""
    listing = _list_pictures(_entries(folder))
    subfolder = _subfolder(folder, "images")
    if subfolder is None or _without_annotations(listing.slides):
        return listing
    inner = _list_folder(subfolder)
    return Listing(inner.slides, listing.left_out + inner.left_out)


def _images_in(folder: Path) -> list[Path]:
    return _without_annotations(_list_folder(folder).slides)


def _list_named_files(paths: list[Path]) -> Listing:
    """List the pictures among files that the user named, and say why any other is left out."""
    paths = [path for path in paths if not (_is_output(path) or _is_companion(path))]
    missing = [path for path in paths if not path.exists()]  # these fail when they are opened
    listing = _list_pictures(path for path in paths if path not in missing)
    known = {*listing.slides, *(entry.path for entry in listing.left_out)}
    unknown = [
        LeftOut(path, "it is of no image type that can be read")
        for path in paths
        if path not in known and path.suffix.lower() not in SUFFIXES
        if path.is_file() and not is_dicom(path)
    ]
    return Listing(listing.slides + missing, listing.left_out + unknown)


def labelled_pairs(folder: Path) -> Pairs:
    """Pair each image in a folder with its annotation. Finding no pair is an error."""
    annotations, others = _annotation_files(folder)
    by_image_stem = defaultdict(list)
    for path in annotations:
        by_image_stem[_annotated_stem(path)].append(path)
    by_own_stem = defaultdict(list)
    for path in annotations + others:
        by_own_stem[_folded_stem(path)].append(path)
    pairs = []
    for image in _images_in(folder):
        stem = _folded_stem(image)
        named_alike = by_own_stem[stem] + by_own_stem[stem + "_seg"]  # as Cellpose names arrays
        arrays = [path for path in named_alike if path.suffix.lower() == _NPY]
        matches = by_image_stem[stem] or by_own_stem[stem + _MASK_ENDING] or arrays
        if len(matches) > 1:
            raise InputError(
                f"{image} has two annotations, {matches[0]} and {matches[1]}. Keep one."
            )
        if matches:
            pairs.append((image, matches[0]))
    if not pairs:
        raise InputError(
            f"There is no annotated image in {folder}. Put each image NAME beside NAME_anno, "
            "NAME_mask, NAME_masks or NAME_labels, or use the folders images/ and labels/."
        )
    return pairs


def unpaired_warnings(pairs: Pairs) -> list[str]:
    """Return sentences that name the files without a partner in the folder of these pairs."""
    image, annotation = pairs[0]
    folder = image.parent
    if annotation.parent.name.lower() in _LABEL_FOLDERS and annotation.parent != folder:
        folder = annotation.parent.parent
    paired = {path for pair in labelled_pairs(folder) for path in pair}
    annotations, _ = _annotation_files(folder)
    sentences = []
    for kind, reason, paths in (
        ("images", "without an annotation", _images_in(folder)),
        ("annotations", "without an image", annotations),
    ):
        names = [path.name for path in paths if path not in paired]
        if names:
            listed = ", ".join(names[:_MAX_NAMES_IN_MESSAGE])
            if len(names) > _MAX_NAMES_IN_MESSAGE:
                listed += ", …"
            sentences.append(f"Left out {format_count(len(names), kind)} {reason}: {listed}.")
    return sentences


def _annotation_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the files that are annotations by their name or folder, and the others that may be."""

    def candidates(parent: Path) -> list[Path]:
        entries = _entries(parent)
        arrays = [path for path in entries if path.suffix.lower() == _NPY]
        return _list_pictures(entries).slides + arrays

    beside_images = candidates(folder)
    annotations = [path for path in beside_images if _is_annotation(path)]
    others = [path for path in beside_images if not _is_annotation(path)]
    label_folder = _subfolder(folder, *_LABEL_FOLDERS)
    if label_folder:
        annotations += candidates(label_folder)
    return annotations, others


def _annotated_stem(annotation: Path) -> str:
    """Return the folded stem of the image that an annotation is for."""
    stem = _folded_stem(annotation)
    for ending in ANNOTATION_ENDINGS:
        if stem.endswith(ending):
            return stem.removesuffix(ending)
    return stem


def training_pairs(folder: Path) -> Pairs:
    """Return the pairs that may be learned from, which the test images of GlaS or CRAG are not."""
    pairs = [pair for pair in _find_pairs(folder, "train") if not _is_test_image(pair[0])]
    if not pairs:
        raise InputError(
            f"{folder} holds only test images of GlaS or CRAG, which are never trained or "
            "validated on. Give the folder with the training images."
        )
    return pairs


def scoring_pairs(folder: Path) -> Pairs:
    """Return the pairs to score on: the test images of GlaS or CRAG if there are any, or all."""
    pairs = _find_pairs(folder, "valid")
    return [pair for pair in pairs if _is_test_image(pair[0])] or pairs


def _find_pairs(folder: Path, split: str) -> Pairs:
    """Return the pairs in a folder or, if it has none, in its subfolder named `split`."""
    if not folder.exists() and _GLAS_NAME.fullmatch(f"{folder.name}_0"):
        # GlaS comes as one folder, so "GlaS/testA" stands for the images of that name in it.
        pairs = labelled_pairs(folder.parent)
        named = [pair for pair in pairs if _glas_split(pair[0]) == folder.name.lower()]
        if named:
            return named
    try:
        return labelled_pairs(folder)
    except InputError:
        if not (folder / split).is_dir():
            raise
    return labelled_pairs(folder / split)


def _glas_split(image: Path) -> str | None:
    """Return "train", "testa" or "testb" for an image that is named as in GlaS."""
    match = _GLAS_NAME.fullmatch(image.stem)
    return match[1].lower() if match else None


def _is_test_image(image: Path) -> bool:
    is_in_crag_valid = image.absolute().parts[-3:-1] == ("valid", "Images")
    is_crag_test = is_in_crag_valid and image.name.startswith("test_")
    return is_crag_test or _glas_split(image) in ("testa", "testb")


def read_patients(folder: Path) -> dict[str, str]:
    """Map image stems to patients, if GlaS's table of grades is in the folder or its parent."""
    candidates = (place / name for place in (folder, folder.parent) for name in _GLAS_GRADE_TABLES)
    table = next((path for path in candidates if path.is_file()), None)
    if table is None:
        return {}
    try:
        rows = list(csv.reader(table.read_text("utf-8-sig").splitlines()))
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {table}: {error}.") from None
    return {row[0].strip(): row[1].strip() for row in rows[1:] if len(row) > 1}
