"""Tell images, annotations and outputs apart in a folder, and find its training and test parts."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.text import counted
from napari_cmdnet.images.readers.dicom import is_dicom
from napari_cmdnet.images.readers.listing import LeftOut, Listing, slides_among
from napari_cmdnet.images.readers.opening import SUFFIXES, TIFFS, ZARR, is_image_folder, stem_of
from napari_cmdnet.labels.zarr_store import PARTIAL, is_result

ANNOTATION_ENDINGS = ("_anno", "_cp_masks", "_masks", "_labels")  # Cellpose writes the second
OUTPUT_ENDING = "_cmdnet"
NUMPY = ".npy"
_MOST_NAMED = 10
# This may also be a mask of tissue, or an image's own name, so the others come first.
_LAST_ENDING = "_mask"
_LABEL_FOLDERS = ("labels", "annotation", "masks")  # CRAG has the second
# Regions, manifests, exports and what file managers leave: a shell's * names them with the images.
_COMPANIONS = (".geojson", ".csv", NUMPY, "_rois.zip", "thumbs.db", "desktop.ini", ".ds_store")

Pairs = list[tuple[Path, Path]]

_GLAS_NAME = re.compile(r"(train|testA|testB)_\d+", re.IGNORECASE)
_GLAS_GRADES = ("Grade.csv", "grades.csv")


def folded(name: str) -> str:
    """The same for names that macOS or Windows take to be the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def _is_output(path: Path) -> bool:
    return stem_of(path).lower().endswith(OUTPUT_ENDING) or (path.is_dir() and is_result(path))


def _is_annotation(path: Path) -> bool:
    return stem_of(path).lower().endswith(ANNOTATION_ENDINGS)


def _is_companion(path: Path) -> bool:
    return path.name.lower().endswith(_COMPANIONS) or path.name.startswith("._")


def _without_annotations(paths: list[Path]) -> list[Path]:
    masks = {(path.parent, folded(stem_of(path)) + _LAST_ENDING) for path in paths}
    return [
        path
        for path in paths
        if not _is_annotation(path) and (path.parent, folded(stem_of(path))) not in masks
    ]


def _slides_among(paths: Iterable[Path]) -> Listing:
    """Images and annotations, without what this plugin wrote."""
    return slides_among(
        path for path in paths if path.suffix.lower() != PARTIAL and not _is_output(path)
    )


def _pictures(folder: Path) -> list[Path]:
    """Images and annotations."""
    return _slides_among(_entries(folder)).slides


def _child(folder: Path, name: str) -> Path | None:
    return next((p for p in _entries(folder) if p.name.lower() == name and p.is_dir()), None)


def _listing_of(folder: Path) -> Listing:
    """Of a folder or, if that has no image itself, of its subfolder images/."""
    listing, inner = _slides_among(_entries(folder)), _child(folder, "images")
    if inner is None or _without_annotations(listing.slides):
        return listing
    within = _listing_of(inner)
    return Listing(within.slides, listing.left_out + within.left_out)


def _images_in(folder: Path) -> list[Path]:
    return _without_annotations(_listing_of(folder).slides)


def _listing_of_named(paths: list[Path]) -> Listing:
    """A file that the user has named is never passed over without a word."""
    paths = [path for path in paths if not (_is_output(path) or _is_companion(path))]
    missing = [path for path in paths if not path.exists()]  # these fail when they are opened
    listing = _slides_among(path for path in paths if path not in missing)
    known = {*listing.slides, *(entry.path for entry in listing.left_out)}
    unknown = [
        LeftOut(path, "it is of no image type that can be read")
        for path in paths
        if path not in known and path.suffix.lower() not in SUFFIXES
        if path.is_file() and not is_dicom(path)
    ]
    return Listing(listing.slides + missing, listing.left_out + unknown)


def list_images(paths: Iterable[Path]) -> Listing:
    """Each image or slide that was named or is in a named folder, once, and what is left out."""
    paths = [path.expanduser() for path in paths]
    folders = [path for path in paths if path.is_dir() and not is_image_folder(path)]
    listings = [_listing_of(folder) for folder in folders if folder.suffix.lower() != PARTIAL]
    listings.append(_listing_of_named([path for path in paths if path not in folders]))
    pictures = [path for listing in listings for path in listing.slides]
    left_out = list(dict.fromkeys(entry for listing in listings for entry in listing.left_out))
    found = {image.resolve(): image for image in _without_annotations(pictures)}
    if not found:
        raise InputError(
            f"There is no image to segment in {', '.join(map(str, paths[:3]))}. "
            + "".join(f"{entry} " for entry in left_out[:_MOST_NAMED])
            + f"Subfolders are not searched, and names that end in {', '.join(ANNOTATION_ENDINGS)} "
            f"or {OUTPUT_ENDING} are taken for labels. The image types are {', '.join(SUFFIXES)}."
        )
    # An annotation of one of the images needs no mention. Any other may be a slide after all.
    stems = {folded(stem_of(image)) for image in found.values()}
    left_out += [
        LeftOut(path, "its name is that of an annotation")
        for path in pictures
        if _is_annotation(path) and _annotated_stem(path) not in stems
    ]
    return Listing(list(found.values()), left_out)


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The images of `list_images` alone."""
    return list_images(paths).slides


def results_in(path: Path) -> list[Path]:
    """Our label TIFFs and Zarr results, finished or not, in a folder; or the one that is named."""
    is_folder = path.is_dir() and path.suffix.lower() not in (ZARR, PARTIAL)
    return [
        entry
        for entry in (_entries(path) if is_folder else [path])
        if is_result(entry) or (entry.suffix.lower() in TIFFS and _is_output(entry))
    ]


def labelled_pairs(folder: Path) -> list[tuple[Path, Path]]:
    """Each image that has an annotation, with it."""
    annotations, others = _annotation_files(folder)
    by_image, by_stem = defaultdict(list), defaultdict(list)
    for path in annotations:
        by_image[_annotated_stem(path)].append(path)
    for path in annotations + others:
        by_stem[folded(stem_of(path))].append(path)
    pairs = []
    for image in _images_in(folder):
        stem = folded(stem_of(image))
        named_alike = by_stem[stem] + by_stem[stem + "_seg"]  # as Cellpose names its arrays
        arrays = [path for path in named_alike if path.suffix.lower() == NUMPY]
        matches = by_image[stem] or by_stem[stem + _LAST_ENDING] or arrays
        if len(matches) > 1:
            raise InputError(
                f"{image} has two annotations, {matches[0]} and {matches[1]}. Keep one."
            )
        pairs += [(image, match) for match in matches]
    if not pairs:
        raise InputError(
            f"There is no annotated image in {folder}. Put each image NAME beside NAME_anno, "
            "NAME_mask, NAME_masks or NAME_labels, or use the folders images/ and labels/."
        )
    return pairs


def left_out_beside(pairs: list[tuple[Path, Path]]) -> list[str]:
    """Sentences that name the files which have no partner in the folder of these pairs."""
    image, annotation = pairs[0]
    folder = image.parent
    if annotation.parent.name.lower() in _LABEL_FOLDERS and annotation.parent != folder:
        folder = annotation.parent.parent
    paired = {path for pair in labelled_pairs(folder) for path in pair}
    unpaired = {
        ("images", "without an annotation"): _images_in(folder),
        ("annotations", "without an image"): _annotation_files(folder)[0],
    }
    sentences = []
    for (kind, reason), paths in unpaired.items():
        if names := [path.name for path in paths if path not in paired]:
            listed = ", ".join(names[:_MOST_NAMED]) + (", …" if len(names) > _MOST_NAMED else "")
            sentences.append(f"Left out {counted(len(names), kind)} {reason}: {listed}.")
    return sentences


def _annotation_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that are annotations by their name or folder, and the others that may be."""

    def candidates(parent: Path) -> list[Path]:
        arrays = [path for path in _entries(parent) if path.suffix.lower() == NUMPY]
        return _pictures(parent) + arrays

    labels = next(filter(None, (_child(folder, name) for name in _LABEL_FOLDERS)), None)
    beside, apart = candidates(folder), candidates(labels) if labels else []
    others = [path for path in beside if not _is_annotation(path)]
    return [*filter(_is_annotation, beside), *apart], others


def _annotated_stem(annotation: Path) -> str:
    """The stem of the image that an annotation is for."""
    stem = folded(stem_of(annotation))
    return stem.removesuffix(next(filter(stem.endswith, ANNOTATION_ENDINGS), ""))


def training_pairs(folder: Path) -> Pairs:
    """What may be learned from: never the test images of GlaS or CRAG."""
    pairs = [pair for pair in _pairs(folder, "train") if not _is_test(pair[0])]
    if not pairs:
        raise InputError(
            f"{folder} holds only test images of GlaS or CRAG, which are never trained or "
            "validated on. Give the folder with the training images."
        )
    return pairs


def scoring_pairs(folder: Path) -> Pairs:
    """The test images of GlaS or CRAG if there are any, otherwise all."""
    pairs = _pairs(folder, "valid")
    return [pair for pair in pairs if _is_test(pair[0])] or pairs


def _pairs(folder: Path, part: str) -> Pairs:
    if not folder.exists() and _GLAS_NAME.fullmatch(f"{folder.name}_0"):
        # GlaS comes as one folder, so "GlaS/testA" stands for the images of that name in it.
        pairs = labelled_pairs(folder.parent)
        if named := [pair for pair in pairs if _glas_part(pair[0]) == folder.name.lower()]:
            return named
    try:
        return labelled_pairs(folder)
    except InputError:
        if not (folder / part).is_dir():
            raise
    return labelled_pairs(folder / part)


def _glas_part(image: Path) -> str | None:
    match = _GLAS_NAME.fullmatch(image.stem)
    return match[1].lower() if match else None


def _is_test(image: Path) -> bool:
    is_of_crag = image.absolute().parts[-3:-1] == ("valid", "Images")
    return _glas_part(image) in ("testa", "testb") or (
        is_of_crag and image.name.startswith("test_")
    )


def patients_in(folder: Path) -> dict[str, str]:
    """The patient of each image's stem, if GlaS's table of grades is in the folder or above it."""
    places = (place / name for place in (folder, folder.parent) for name in _GLAS_GRADES)
    if (table := next(filter(Path.is_file, places), None)) is None:
        return {}
    try:
        rows = list(csv.reader(table.read_text("utf-8-sig").splitlines()))
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read {table}: {error}.") from None
    return {row[0].strip(): row[1].strip() for row in rows[1:] if len(row) > 1}
