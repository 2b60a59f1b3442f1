"""All that one plane adds to the tables, with where it came from."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from napari_cmdnet.measuring.measurement import Measurement
from napari_cmdnet.measuring.object_rows import Columns, ObjectRows
from napari_cmdnet.measuring.summaries import CLASS_COUNT, summaries
from napari_cmdnet.storage.provenance import Provenance

FORMAT_VERSION = 1
VERSION_COLUMN = "cmdnet_table_version"
_SOFTWARE = f"napari-cmdnet {version('napari-cmdnet')}"

Row = dict[str, Any]


class PlaneRows(NamedTuple):
    first: Row
    """The columns that begin each of its rows."""
    objects: Columns
    image: Row
    regions: list[Row]
    last: Row
    """The columns that end each of its rows."""

    @classmethod
    def of(
        cls,
        measured: Measurement,
        rows: ObjectRows | None = None,
        checks: Mapping[str, Any] | None = None,
        paths: bool = False,
    ) -> "PlaneRows":
        """`checks` are more columns for the image. `paths` tells in which folder the image is."""
        specimen, rows = measured.specimen, rows or ObjectRows(measured)
        image, *regions = summaries(measured, rows)
        image |= checks or {}
        origin = _origin(rows, paths)
        first = {
            "image": specimen.name,
            "plane": " ".join(map(str, specimen.plane)),
            "scene": str(specimen.scene or ""),
        }
        taken = {*origin, *image, *rows.columns}
        for name, value in specimen.columns.items():
            while name in taken or name in first or name.startswith(CLASS_COUNT):
                name = f"manifest_{name}"
            first[name] = value
        return cls(first, rows.columns, image, regions, origin)

    def without_objects(self) -> "PlaneRows":
        return self._replace(objects={name: v[:0].copy() for name, v in self.objects.items()})


def _origin(rows: ObjectRows, paths: bool) -> Row:
    specimen = rows.specimen
    height, width = specimen.pixel_size or (np.nan, np.nan)

    # Tables are shared, and folders are named after users and patients.
    path = specimen.path and (specimen.path if paths else specimen.name)

    def of_runs(values: Iterable[str]) -> str:
        return " + ".join(dict.fromkeys(values))

    return {
        "objects": specimen.objects,
        "label_set": specimen.label_set,
        "model": of_runs(run.model for run in specimen.runs),
        "model_sha256": of_runs(run.model_sha256 for run in specimen.runs),
        "settings": of_runs(map(_settings, specimen.runs)),
        "pixel_width_um": width,
        "pixel_height_um": height,
        "pixel_size_source": (specimen.pixel_size and specimen.pixel_size_source) or "unknown",
        "review": rows.review,
        "image_id": specimen.identity,
        "image_path": str(path or ""),
        "software": _SOFTWARE,
        VERSION_COLUMN: FORMAT_VERSION,
    }


def _settings(run: Provenance) -> str:
    settings = {**dict(run.labelling), "tta": run.tta, "precision": run.precision}
    if run.pixel_size:
        settings["pixel_size"] = "x".join(dict.fromkeys(f"{side:g}" for side in run.pixel_size))
    return " ".join(f"{name}={value}" for name, value in settings.items())
