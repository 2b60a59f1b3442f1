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
from napari_cmdnet.core.files import reporting_write_errors
from napari_cmdnet.core.text import format_count
from napari_cmdnet.formats.csv import ENCODING, write_table
from napari_cmdnet.measurement import quality_page
from napari_cmdnet.measurement.object_rows import to_dataframe
from napari_cmdnet.measurement.plane_rows import (
    CLASS_PREFIXES,
    FORMAT_VERSION,
    VERSION_COLUMN,
    PlaneRows,
    Row,
)

GLANDS_CSV = "glands.csv"
OBJECTS_CSV = "objects.csv"
IMAGES_CSV = "images.csv"
REGIONS_CSV = "regions.csv"
NUCLEI_CSV = "nuclei.csv"


@dataclass(frozen=True, eq=False)
class Tables:
    """The pandas tables that `measure` returns. docs/measurements.md has their columns."""

    objects: pd.DataFrame
    """A row for each object."""
    images: pd.DataFrame
    """A row for each image, or for each plane of a stack."""
    regions: pd.DataFrame
    """A row for each named region of each image, and for each fragment if those are wanted."""
    nuclei: pd.DataFrame | None = None
    """A row for each nucleus inside an object, if nuclei were looked for."""

    @classmethod
    def from_planes(cls, planes: Sequence[PlaneRows]) -> "Tables":
        """Join the rows of one or more planes."""
        return cls(
            objects=objects_table(planes),
            images=_summary_table(planes, [[plane.image] for plane in planes]),
            regions=_summary_table(planes, [plane.regions for plane in planes]),
            nuclei=nuclei_table(planes),
        )

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the tables into a folder as `cmdnet measure` does, and return the files."""
        folder = Path(folder).expanduser()
        path = objects_path(folder, set(self.images["objects"]))
        check_replaceable(path, folder / IMAGES_CSV, folder / REGIONS_CSV)
        nuclei = self._save_nuclei(folder / NUCLEI_CSV)
        write_table(path, self.objects)
        files = [path, *self.save_summaries(folder / IMAGES_CSV, folder / REGIONS_CSV), *nuclei]
        for sentence in remove_stale(folder, files):
            warnings.warn(sentence, stacklevel=2)
        return files

    def save_as(self, path: Path) -> list[Path]:
        """Write the objects to `path` and the summaries beside it, and return the files."""
        images = path.with_name(f"{path.stem}_{IMAGES_CSV}")
        regions = path.with_name(f"{path.stem}_{REGIONS_CSV}")
        check_replaceable(images, regions)
        nuclei = self._save_nuclei(path.with_name(f"{path.stem}_{NUCLEI_CSV}"))
        write_table(path, self.objects)
        return [path, *self.save_summaries(images, regions), *nuclei]

    def _save_nuclei(self, path: Path) -> list[Path]:
        if self.nuclei is None:
            return []
        check_replaceable(path)
        write_table(path, self.nuclei)
        return [path]

    def save_summaries(self, images: Path, regions: Path) -> list[Path]:
        """Write the table of images, and that of regions if there are any. Return the files.

        An earlier table of regions is emptied, so that it cannot pass for this cohort's.
        """
        tables = {images: self.images}
        if len(self.regions) or regions.exists():
            tables[regions] = self.regions
        for path, table in tables.items():
            write_table(path, table)
        return list(tables)

    def __repr__(self) -> str:
        tables = {name: table for name, table in vars(self).items() if table is not None}
        counts = (format_count(len(table), name) for name, table in tables.items())
        return f"<Tables: {', '.join(counts)}>"


def objects_table(planes: Sequence[PlaneRows]) -> pd.DataFrame:
    """Join the objects of one or more planes into a table."""
    columns = {
        name: np.concatenate([plane.objects[name] for plane in planes])
        for name in planes[0].objects
    }
    row_counts = [len(plane.objects["label"]) for plane in planes]
    return _add_plane_columns(to_dataframe(columns), planes, row_counts)


def nuclei_table(planes: Sequence[PlaneRows]) -> pd.DataFrame | None:
    """Join the nuclei of the planes that have any looked for. Their glands' rows say the rest."""
    version = {VERSION_COLUMN: FORMAT_VERSION}
    tables = [
        pd.DataFrame(plane.leading | plane.nuclei | version) for plane in planes if plane.nuclei
    ]
    return pd.concat(tables, ignore_index=True) if tables else None


def _summary_table(planes: Sequence[PlaneRows], rows_by_plane: list[list[Row]]) -> pd.DataFrame:
    """Join rows of images or regions. Each counts 0 of the classes that only others have."""
    records = [row for rows in rows_by_plane for row in rows]
    table = pd.DataFrame(records) if records else pd.DataFrame(columns=["region"])
    for prefix in CLASS_PREFIXES:
        names = sorted(name for name in table if name.startswith(prefix))
        totals = table[names].fillna(0)
        if prefix.endswith("count_"):
            totals = totals.astype(int)
        elif names and prefix.endswith("um2_"):  # it stays unknown without a pixel size
            totals.loc[table["analysed_area_mm2"].isna()] = np.nan
        table = pd.concat([table.drop(columns=names), totals], axis=1)
    return _add_plane_columns(table, planes, [len(rows) for rows in rows_by_plane])


def _add_plane_columns(
    table: pd.DataFrame, planes: Sequence[PlaneRows], row_counts: list[int]
) -> pd.DataFrame:
    """Put each plane's leading and trailing columns round its `row_counts` rows of the table."""
    plane_of_row = np.repeat(np.arange(len(planes)), row_counts)

    def repeat(rows: list[Row]) -> pd.DataFrame:
        return pd.DataFrame(rows).take(plane_of_row).reset_index(drop=True)

    leading = repeat([plane.leading for plane in planes])
    trailing = repeat([plane.trailing for plane in planes])
    return pd.concat([leading, table, trailing], axis=1)


def objects_path(folder: Path, kinds: set[str]) -> Path:
    """Return the path of the table of objects, which is named after glands if all are glands."""
    return folder / (GLANDS_CSV if kinds == {"glands"} else OBJECTS_CSV)


def check_replaceable(*paths: Path) -> None:
    """Refuse to replace any file but a table of ours: a user's manifest may have the same name."""
    for path in paths:
        if path.exists() and not _is_our_table(path):
            raise StorageError(
                f"{path} is not a table of ours, so it stays. Choose another folder."
            )


def remove_stale(folder: Path, written: list[Path]) -> list[str]:
    """Remove what an earlier run left that would pass for part of this one.

    Returns:
        A sentence for each file that was removed.
    """
    names = (GLANDS_CSV, OBJECTS_CSV, NUCLEI_CSV)
    ours = [folder / name for name in names if _is_our_table(folder / name)]
    if quality_page.is_quality_page(folder / quality_page.NAME):
        ours.append(folder / quality_page.NAME)
    stale = [path for path in ours if path not in written]
    for path in stale:
        with reporting_write_errors(path):
            path.unlink()
    return [f"{path.name} was from an earlier run, and has been removed." for path in stale]


def _is_our_table(path: Path) -> bool:
    try:
        with path.open(encoding=ENCODING, errors="replace", newline="") as file:
            return VERSION_COLUMN in next(csv.reader(file), ())
    except (OSError, csv.Error):
        return False
