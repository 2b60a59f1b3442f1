"""Tell images, annotations and earlier outputs apart in the folders that users bring."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from napari_cmdnet.errors import InputError
from napari_cmdnet.images.formats import SUFFIXES, TIFFS, ZARR, stem_of
from napari_cmdnet.storage.zarr_result import PARTIAL, is_result

ANNOTATION_ENDINGS = ("_anno", "_masks", "_labels")
OUTPUT_ENDING = "_cmdnet"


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
    """Regions, a manifest or an export, which a shell's * names along with the images."""
    return path.name.lower().endswith((".geojson", ".csv", "_rois.zip"))


def _pictures(folder: Path) -> list[Path]:
    """Images and annotations."""
    return [
        path
        for path in _entries(folder)
        if path.suffix.lower() in SUFFIXES
        and path.is_dir() == (path.suffix.lower() == ZARR)
        and not _is_output(path)
    ]


def _child(folder: Path, name: str) -> Path | None:
    return next((p for p in _entries(folder) if p.name.lower() == name and p.is_dir()), None)


def _images_in(folder: Path) -> list[Path]:
    images = [path for path in _pictures(folder) if not _is_annotation(path)]
    inner = _child(folder, "images")
    return images or (_images_in(inner) if inner else [])


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The files that were named, and the images in the folders that were named, each once."""

    def expand(path: Path) -> Iterator[Path]:
        if path.is_dir() and path.suffix.lower() not in (ZARR, PARTIAL):
            yield from _images_in(path)
        elif not (_is_output(path) or _is_annotation(path) or _is_companion(path)):
            yield path

    paths = list(paths)
    found = {image.resolve(): image for path in paths for image in expand(path)}
    if not found:
        raise InputError(
            f"There is no image to segment in {', '.join(map(str, paths[:3]))}. Names that end in "
            f"{', '.join(ANNOTATION_ENDINGS)} or {OUTPUT_ENDING} are taken for labels."
        )
    return list(found.values())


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
    images = _images_in(folder)
    labels = _child(folder, "labels") or _child(folder, "annotation")  # as CRAG calls it
    candidates = [path for path in _pictures(folder) if _is_annotation(path)]
    annotations: dict[str, list[Path]] = {}
    for path in candidates + (_pictures(labels) if labels else []):
        stem = stem_of(path).lower()
        annotations.setdefault(
            stem.rpartition("_")[0] if _is_annotation(path) else stem, []
        ).append(path)
    pairs = []
    for image in images:
        matches = annotations.get(stem_of(image).lower(), [])
        if len(matches) > 1:
            raise InputError(
                f"{image} has two annotations, {matches[0]} and {matches[1]}. Keep one."
            )
        pairs += [(image, match) for match in matches]
    if not pairs:
        raise InputError(
            f"There is no annotated image in {folder}. Put each image NAME beside NAME_anno, "
            "NAME_masks or NAME_labels, or use the folders images/ and labels/."
        )
    return pairs
