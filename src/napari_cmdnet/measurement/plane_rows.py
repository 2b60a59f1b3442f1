"""The rows that one plane adds to the tables: its objects, its image and its named regions."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.measurement.measurement import UNKNOWN, Measurement
from napari_cmdnet.measurement.object_rows import Columns, ObjectRows

QUANTILES = {"p10": 0.1, "q1": 0.25, "median": 0.5, "q3": 0.75, "p90": 0.9}
CLASS_COUNT = "count_"

FORMAT_VERSION = 1
VERSION_COLUMN = "cmdnet_table_version"
_SOFTWARE = f"napari-cmdnet {version('napari-cmdnet')}"

Row = dict[str, Any]


def summaries(measured: Measurement, rows: ObjectRows) -> list[dict[str, Any]]:
    """The image's first."""
    specimen, columns = measured.specimen, rows.columns
    per_pixel = float(np.prod(specimen.grid.step))
    in_mm2 = float(np.prod(specimen.pixel_size or np.nan)) / 1e6
    found = []
    for zone, counted, (tissue, objects) in zip(
        measured.zones.all, rows.counted, measured.covered.tolist(), strict=True
    ):
        count = len(counted)
        by_class = np.bincount(rows.class_numbers[counted], minlength=len(rows.classes) + 1)[1:]
        if measured.tissue.source == UNKNOWN:
            tissue = np.nan
        found.append(
            {
                "count": count,
                "density_per_mm2": count / (tissue * per_pixel * in_mm2 or np.nan),
                "area_share": objects / (tissue or np.nan),
                "tissue_area_mm2": tissue * per_pixel * in_mm2,
                "analysed_area_mm2": rle.area(zone) * per_pixel * in_mm2,
                "tissue_area_px": tissue * per_pixel,
                "tissue_source": measured.tissue.source,
                "approved_count": int(columns["approved"][counted].sum()),
                **_shapes(columns, counted[~columns["cut_by_edge"][counted]]),
                **{CLASS_COUNT + name: int(by_class[at]) for at, name in enumerate(rows.classes)},
            }
        )
    seen = {
        "visible_count": len(columns["label"]),
        "cut_by_edge_count": int(columns["cut_by_edge"].sum()),
    }
    found[0]["confidence"] = rows.confidence
    found[0]["segmented_share"] = measured.zones.segmented_share
    named = zip(measured.zones.named, found[1:], strict=True)
    return [{"count": 0, **seen, **found[0]}, *({"region": name, **row} for name, row in named)]


def _shapes(columns: Columns, uncut: NDArray[np.intp]) -> dict[str, float]:
    def quantiles(column: str, shares: dict[str, float]) -> dict[str, float]:
        values = columns[column][uncut] if len(uncut) else np.array([np.nan])
        return dict(zip(shares, np.quantile(values, list(shares.values())).tolist(), strict=True))

    def areas(unit: str) -> dict[str, float]:
        found = quantiles(f"area_{unit}", QUANTILES)
        return {f"uncut_area_{name}_{unit}": value for name, value in found.items()}

    return {
        "uncut_count": len(uncut),
        **areas("um2"),
        **quantiles("circularity", {"uncut_circularity_median": 0.5}),
        **quantiles("solidity", {"uncut_solidity_median": 0.5}),
        **areas("px"),
    }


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
