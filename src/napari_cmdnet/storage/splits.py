"""The training and test parts of a labelled folder, with GlaS and CRAG as they are downloaded."""

import csv
import re
from pathlib import Path

from napari_cmdnet.errors import InputError
from napari_cmdnet.storage.folders import labelled_pairs

Pairs = list[tuple[Path, Path]]

_GLAS_NAME = re.compile(r"(train|testA|testB)_\d+", re.IGNORECASE)
_GLAS_GRADES = ("Grade.csv", "grades.csv")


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
