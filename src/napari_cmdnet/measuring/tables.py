"""The tables of objects, images and regions, each row with where it came from."""

import csv
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from napari_cmdnet.errors import StorageError
from napari_cmdnet.measuring.measurement import Measurement
from napari_cmdnet.measuring.object_rows import ObjectRows
from napari_cmdnet.measuring.summaries import CLASS_COUNT, summaries
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.spreadsheet import ENCODING, write_table

FORMAT_VERSION = 1
VERSION_COLUMN = "cmdnet_table_version"
IMAGES, REGIONS = "images.csv", "regions.csv"
_SOFTWARE = f"napari-cmdnet {version('napari-cmdnet')}"


@dataclass(frozen=True, eq=False)
class Tables:
    objects: pd.DataFrame
    images: pd.DataFrame
    regions: pd.DataFrame
    """A row for each named region of each image."""

    @classmethod
    def of(
        cls,
        measured: Measurement,
        rows: ObjectRows | None = None,
        checks: Mapping[str, Any] | None = None,
    ) -> "Tables":
        """`checks` are more columns for the image."""
        specimen, rows = measured.specimen, rows or ObjectRows(measured)
        image, *regions = summaries(measured, rows)
        image |= checks or {}
        origin = _origin(measured, rows)
        taken = {"image", "plane", *origin, *image, *rows.table}
        before = {
            "image": specimen.name,
            "plane": " ".join(map(str, specimen.plane)),
            **{
                f"manifest_{name}" if name in taken or name.startswith(CLASS_COUNT) else name: value
                for name, value in specimen.columns.items()
            },
        }

        def framed(table: pd.DataFrame) -> pd.DataFrame:
            first, last = (pd.DataFrame(part, table.index) for part in (before, origin))
            return pd.concat([first, table, last], axis=1)

        by_region = pd.DataFrame(regions) if regions else pd.DataFrame(columns=["region"])
        return cls(framed(rows.table), framed(pd.DataFrame([image])), framed(by_region))

    @classmethod
    def joined(cls, parts: Sequence["Tables"]) -> "Tables":
        objects, images, regions = (
            _stacked([getattr(part, name) for part in parts])
            for name in ("objects", "images", "regions")
        )
        return cls(objects, images, regions)

    def save(self, folder: str | os.PathLike[str]) -> list[Path]:
        """As `cmdnet measure` does. Returns the files."""
        folder = Path(folder).expanduser()
        path = objects_path(folder, set(self.images["objects"]))
        check_replaceable(path, folder / IMAGES, folder / REGIONS)
        write_table(path, self.objects)
        return [path, *self.save_summaries(folder / IMAGES, folder / REGIONS)]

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
        counts = (f"{len(table):,} {name}" for name, table in vars(self).items())
        return f"<Tables: {', '.join(counts)}>"


def objects_path(folder: Path, kinds: set[str]) -> Path:
    return folder / ("glands.csv" if kinds == {"glands"} else "objects.csv")


def check_replaceable(*paths: Path) -> None:
    """Only a table of ours may be replaced: the user's manifest may have the same name."""
    for path in filter(Path.exists, paths):
        try:
            with path.open(encoding=ENCODING, errors="replace", newline="") as file:
                is_ours = VERSION_COLUMN in next(csv.reader(file), ())
        except (OSError, csv.Error):
            is_ours = False
        if not is_ours:
            raise StorageError(
                f"{path} is not a table of ours, so it stays. Choose another folder."
            )


def _stacked(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Images differ in their classes, and have none of those that they lack."""
    table = pd.concat([t for t in tables if len(t)] or tables[:1], ignore_index=True)
    classes = sorted(name for name in table if name.startswith(CLASS_COUNT))
    others = [name for name in table if name not in classes]
    table[classes] = table[classes].fillna(0).astype(int)
    origin = others.index("objects")
    return table[[*others[:origin], *classes, *others[origin:]]]


def _origin(measured: Measurement, rows: ObjectRows) -> dict[str, Any]:
    specimen = measured.specimen
    height, width = specimen.pixel_size or (np.nan, np.nan)

    def of_runs(values: Any) -> str:
        return " + ".join(dict.fromkeys(values))

    return {
        "objects": specimen.objects,
        "model": of_runs(run.model for run in specimen.runs),
        "model_sha256": of_runs(run.model_sha256 for run in specimen.runs),
        "settings": of_runs(map(_settings, specimen.runs)),
        "pixel_width_um": width,
        "pixel_height_um": height,
        "pixel_size_source": (specimen.pixel_size and specimen.pixel_size_source) or "unknown",
        "review": review_of(rows),
        "image_id": specimen.identity,
        "image_path": str(specimen.path or ""),
        "software": _SOFTWARE,
        VERSION_COLUMN: FORMAT_VERSION,
    }


def review_of(rows: ObjectRows) -> str:
    state, approved = rows.specimen.state, rows.table["approved"]
    if approved.all() and (len(approved) or (state and state.regions)):
        return "approved"
    return "partly reviewed" if rows.specimen.is_edited else "unreviewed"


def _settings(run: Provenance) -> str:
    settings = {**dict(run.labelling), "tta": run.tta, "precision": run.precision}
    if run.pixel_size:
        settings["pixel_size"] = "x".join(dict.fromkeys(f"{side:g}" for side in run.pixel_size))
    return " ".join(f"{name}={value}" for name, value in settings.items())
