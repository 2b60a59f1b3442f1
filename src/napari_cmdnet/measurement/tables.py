"""The tables of objects, images and regions, and their files."""

import csv
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import writing
from napari_cmdnet.core.text import counted
from napari_cmdnet.formats.csv import ENCODING, write_table
from napari_cmdnet.measurement import quality_page
from napari_cmdnet.measurement.object_rows import as_table
from napari_cmdnet.measurement.plane_rows import CLASS_COUNT, VERSION_COLUMN, PlaneRows, Row

GLANDS, OBJECTS, IMAGES, REGIONS = "glands.csv", "objects.csv", "images.csv", "regions.csv"


@dataclass(frozen=True, eq=False)
class Tables:
    objects: pd.DataFrame
    images: pd.DataFrame
    regions: pd.DataFrame
    """A row for each named region of each image."""

    @classmethod
    def of(cls, planes: Sequence[PlaneRows]) -> "Tables":
        images, regions = [[plane.image] for plane in planes], [plane.regions for plane in planes]
        return cls(objects_table(planes), _summary(planes, images), _summary(planes, regions))

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """As `cmdnet measure` does. Returns the files."""
        folder = Path(folder).expanduser()
        path = objects_path(folder, set(self.images["objects"]))
        check_replaceable(path, folder / IMAGES, folder / REGIONS)
        write_table(path, self.objects)
        files = [path, *self.save_summaries(folder / IMAGES, folder / REGIONS)]
        for sentence in remove_stale(folder, files):
            warnings.warn(sentence, stacklevel=2)
        return files

    def save_as(self, path: Path) -> list[Path]:
        """The objects under a name that the user chose, and the summaries beside them."""
        others = [path.with_name(f"{path.stem}_{name}") for name in (IMAGES, REGIONS)]
        check_replaceable(*others)
        write_table(path, self.objects)
        return [path, *self.save_summaries(*others)]

    def save_summaries(self, images: Path, regions: Path) -> list[Path]:
        """An earlier table of regions is emptied, so that it cannot pass for this cohort's."""
        tables = {images: self.images}
        if len(self.regions) or regions.exists():
            tables[regions] = self.regions
        for path, table in tables.items():
            write_table(path, table)
        return list(tables)

    def __repr__(self) -> str:
        counts = (counted(len(table), name) for name, table in vars(self).items())
        return f"<Tables: {', '.join(counts)}>"


def objects_path(folder: Path, kinds: set[str]) -> Path:
    return folder / (GLANDS if kinds == {"glands"} else OBJECTS)


def check_replaceable(*paths: Path) -> None:
    """Only a table of ours may be replaced: the user's manifest may have the same name."""
    for path in filter(Path.exists, paths):
        if not _is_table(path):
            raise StorageError(
                f"{path} is not a table of ours, so it stays. Choose another folder."
            )


def remove_stale(folder: Path, written: list[Path]) -> list[str]:
    """Remove what an earlier report left that would pass for part of this one, and say so."""
    stale = [folder / name for name in (GLANDS, OBJECTS) if _is_table(folder / name)]
    if quality_page.is_quality_page(folder / quality_page.NAME):
        stale.append(folder / quality_page.NAME)
    stale = [path for path in stale if path not in written]
    for path in stale:
        with writing(path):
            path.unlink()
    return [f"{path.name} was from an earlier run, and has been removed." for path in stale]


def _is_table(path: Path) -> bool:
    """Whether it is one of ours."""
    try:
        with path.open(encoding=ENCODING, errors="replace", newline="") as file:
            return VERSION_COLUMN in next(csv.reader(file), ())
    except (OSError, csv.Error):
        return False


def objects_table(planes: Sequence[PlaneRows]) -> pd.DataFrame:
    columns = {
        name: np.concatenate([plane.objects[name] for plane in planes])
        for name in planes[0].objects
    }
    return _framed(planes, as_table(columns), [len(plane.objects["label"]) for plane in planes])


def _summary(planes: Sequence[PlaneRows], rows: list[list[Row]]) -> pd.DataFrame:
    """Images differ in their classes, and have none of those that they lack."""
    records = [row for own in rows for row in own]
    table = pd.DataFrame(records) if records else pd.DataFrame(columns=["region"])
    classes = sorted(name for name in table if name.startswith(CLASS_COUNT))
    counts = table[classes].fillna(0).astype(int)
    table = pd.concat([table.drop(columns=classes), counts], axis=1)
    return _framed(planes, table, list(map(len, rows)))


def _framed(planes: Sequence[PlaneRows], table: pd.DataFrame, counts: list[int]) -> pd.DataFrame:
    owners = np.repeat(np.arange(len(planes)), counts)
    first, last = (
        pd.DataFrame(rows).take(owners).reset_index(drop=True)
        for rows in ([plane.first for plane in planes], [plane.last for plane in planes])
    )
    return pd.concat([first, table, last], axis=1)
