"""The rows that one plane adds to the tables: its objects, its image, its regions and fragments."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_cmdnet.core import rle
from napari_cmdnet.labels.provenance import Provenance
from napari_cmdnet.measurement.measurement import DETECTED, UNKNOWN, Measurement
from napari_cmdnet.measurement.object_rows import Columns, ObjectRows
from napari_cmdnet.measurement.shapes import Values

if TYPE_CHECKING:
    from napari_cmdnet.measurement.classifier import PredictedClasses

_PREDICTED = "predicted_"
CLASS_PREFIXES = tuple(
    origin + total for origin in ("", _PREDICTED) for total in ("count_", "area_um2_", "area_px_")
)
"""How the columns begin that an image or a region has for each class, in their order."""
FORMAT_VERSION = 1
VERSION_COLUMN = "cmdnet_table_version"

_AREA_QUANTILES = {"p10": 0.1, "q1": 0.25, "median": 0.5, "q3": 0.75, "p90": 0.9}
_GLAND_MEDIANS = {
    "uncut_lumen_share_median": "lumen_share",
    "uncut_epithelium_thickness_median_um": "epithelium_thickness_um",
    "uncut_wall_gap_median_um": "wall_gap_um",
    "uncut_length_median_um": "length_um",
}
SOFTWARE = f"napari-cmdnet {version('napari-cmdnet')}"

Row = dict[str, Any]
"""Numbers and text by their heading, in the order of the columns."""


class PlaneRows(NamedTuple):
    """One plane's part of each of the three tables."""

    leading: Row
    """The columns that begin each of its rows: the image's name and the manifest's columns."""
    objects: Columns
    image: Row
    regions: list[Row]
    trailing: Row
    """The columns that end each of its rows, which say where the labels came from."""
    nuclei: Columns | None = None
    """The nuclei inside the objects, if they were looked for."""

    @classmethod
    def from_measurement(
        cls,
        measured: Measurement,
        rows: ObjectRows | None = None,
        quality_columns: Mapping[str, str | float] | None = None,
        paths: bool = False,
        predicted: "PredictedClasses | None" = None,
    ) -> "PlaneRows":
        """Make the rows of a measured plane.

        Args:
            measured: The plane.
            rows: Its objects, if they have been worked out already.
            quality_columns: More columns for the image's row.
            paths: Give the image's whole path, and not only its name.
            predicted: The classes that a classifier gives the rows, if any were asked for.
        """
        specimen = measured.specimen
        rows = rows or ObjectRows(measured)
        columns = object_columns(measured, rows, predicted)
        image, *regions = summarise_zones(measured, rows, predicted)
        image |= quality_columns or {}
        trailing = _provenance_columns(rows, paths)
        if predicted:
            trailing["classifier"] = predicted.classifier.digest if predicted.classifier else ""
        leading = {
            "image": specimen.name,
            "plane": " ".join(map(str, specimen.index)),
            "scene": str(specimen.scene or ""),
        }
        nuclei = rows.nuclei.nucleus_columns() if rows.nuclei else None
        return cls(leading, columns, image, regions, trailing, nuclei).with_columns(
            specimen.columns
        )

    def with_columns(self, columns: Mapping[str, str]) -> "PlaneRows":
        """Return a copy with the manifest's columns, renamed where they clash with ours."""
        leading = dict(self.leading)
        taken = {*self.trailing, *self.image, *self.objects, *next(iter(self.regions), ())}
        for name, value in columns.items():
            while name in taken or name in leading or name.startswith(CLASS_PREFIXES):
                name = f"manifest_{name}"
            leading[name] = value
        return self._replace(leading=leading)

    def without_objects(self) -> "PlaneRows":
        """Return a copy with no rows of objects, which frees their memory."""
        empty = {name: values[:0].copy() for name, values in self.objects.items()}
        return self._replace(objects=empty, nuclei=None)


def object_columns(
    measured: Measurement, rows: ObjectRows, predicted: "PredictedClasses | None" = None
) -> Columns:
    """Return the objects' columns, with their predicted class and fragment if those are wanted."""
    columns: Columns = {}
    for name, values in rows.columns.items():
        columns[name] = values
        if name == "class" and predicted:
            columns["predicted_class"] = predicted.classes
            columns["predicted_probability"] = predicted.probability
        if name == "region" and measured.specimen.finds_fragments:
            columns["fragment"] = np.zeros(len(values), np.int64)
            in_fragments = rows.counted_rows[1 + len(measured.zones.named) :]
            for fragment, inside in zip(measured.zones.fragments, in_fragments, strict=True):
                columns["fragment"][inside] = fragment.number
    return columns


def summarise_zones(
    measured: Measurement, rows: ObjectRows, predicted: "PredictedClasses | None" = None
) -> list[Row]:
    """Return the counts, areas and typical shapes of the image, each region and each fragment."""
    zones = measured.zones
    classes = [_Classes("", rows.classes, rows.class_numbers)]
    if predicted and predicted.classifier:
        names = list(predicted.classifier.card.examples)
        numbers = pd.Index(names).get_indexer(pd.Index(predicted.classes)) + 1
        classes.append(_Classes(_PREDICTED, names, numbers))
    # An image shows parts of objects that are counted elsewhere, and these say much of its tissue.
    shown_rows = [np.arange(len(rows.columns["label"])), *rows.counted_rows[1:]]
    image, *regions = (
        _summarise_zone(measured, rows, counted_rows, shown, rle.area(zone), *pixel_counts)
        | _total_by_class(rows, counted_rows, classes)
        for zone, counted_rows, shown, pixel_counts in zip(
            zones.all, rows.counted_rows, shown_rows, measured.pixel_counts.tolist(), strict=True
        )
    )
    image = {
        "count": image["count"],
        "visible_count": len(rows.columns["label"]),
        "cut_by_edge_count": int(rows.columns["cut_by_edge"].sum()),
        **image,
        "confidence": rows.confidence,
        "segmented_share": zones.segmented_share,
        "lumen_source": measured.glands.lumen_source,
    }
    if measured.specimen.finds_fragments:
        is_known = measured.tissue.source == DETECTED
        image["fragment_count"] = len(zones.fragments) if is_known else np.nan
    headings = _region_headings(measured)
    return [image, *(heading | row for heading, row in zip(headings, regions, strict=True))]


def _region_headings(measured: Measurement) -> list[Row]:
    """Return the first columns of each named region, and then of each fragment."""
    zones = measured.zones
    if not measured.specimen.finds_fragments:
        return [{"region": name} for name in zones.named]
    places = [(name, 0, (np.nan, np.nan)) for name in zones.named]
    places += [(fragment.name, fragment.number, fragment.centre) for fragment in zones.fragments]
    return [
        {"region": name, "fragment": number, "fragment_x_px": column, "fragment_y_px": row}
        for name, number, (row, column) in places
    ]


class _Classes(NamedTuple):
    """Either the given classes of a plane's objects, or the predicted ones."""

    prefix: str
    names: list[str]
    numbers: NDArray[np.intp]
    """Each object's place in `names`, from 1; 0 if it has none."""


def _total_by_class(
    rows: ObjectRows, counted_rows: NDArray[np.intp], given_and_predicted: list[_Classes]
) -> Row:
    """Return the number and the summed area of a zone's objects of each class."""
    um2_per_pixel = float(np.prod(rows.specimen.pixel_size or np.nan))
    totals: Row = {}
    for prefix, names, numbers in given_and_predicted:
        counts = np.bincount(numbers[counted_rows], minlength=len(names) + 1)
        areas = np.bincount(
            numbers[counted_rows], rows.columns["area_px"][counted_rows], len(names) + 1
        )
        for number, name in enumerate(names, 1):
            totals[f"{prefix}count_{name}"] = int(counts[number])
            totals[f"{prefix}area_um2_{name}"] = float(areas[number]) * um2_per_pixel
            totals[f"{prefix}area_px_{name}"] = float(areas[number])
    return totals


def _summarise_zone(
    measured: Measurement,
    rows: ObjectRows,
    counted_rows: NDArray[np.intp],
    shown_rows: NDArray[np.intp],
    zone_pixels: int,
    tissue_pixels: float,
    object_pixels: int,
) -> Row:
    """Return the columns that an image and a region share. Pixels are those of the labels."""
    specimen = measured.specimen
    image_pixels_each = float(np.prod(specimen.grid.step))
    mm2_per_image_pixel = float(np.prod(specimen.pixel_size or np.nan)) / 1e6
    if measured.tissue.source == UNKNOWN:
        tissue_pixels = np.nan
    tissue_mm2 = tissue_pixels * image_pixels_each * mm2_per_image_pixel
    uncut_rows = counted_rows[~rows.columns["cut_by_edge"][counted_rows]]
    return {
        "count": len(counted_rows),
        "density_per_mm2": len(counted_rows) / (tissue_mm2 or np.nan),
        "area_share": object_pixels / (tissue_pixels or np.nan),
        "tissue_area_mm2": tissue_mm2,
        "analysed_area_mm2": zone_pixels * image_pixels_each * mm2_per_image_pixel,
        "tissue_area_px": tissue_pixels * image_pixels_each,
        "tissue_source": measured.tissue.source,
        "approved_count": int(rows.columns["approved"][counted_rows].sum()),
        **_typical_values(rows.columns, shown_rows),
        **_shape_quantiles(rows.columns, uncut_rows),
        **(rows.nuclei.summary(counted_rows) if rows.nuclei else {}),
    }


def typical_area(areas: Values) -> float:
    """Return the area-weighted median: half of all the area lies in objects at least this large.

    The image's edge cuts most large glands. Leaving those out would make cancer seem to have small
    glands, and so would a plain median, in which each sliver at the edge counts as one. Unlike the
    area-weighted mean, this is also not carried away by a single huge object on a slide.
    """
    if not len(areas):
        return np.nan
    ascending = np.sort(areas)
    cumulative = np.cumsum(ascending)
    return float(ascending[min(cumulative.searchsorted(cumulative[-1] / 2), len(areas) - 1)])


def _typical_values(columns: Columns, rows: NDArray[np.intp]) -> dict[str, float]:
    """Return summaries that take in the objects that the image's edge cuts."""
    areas = columns["area_px"][rows]
    lumen_shares = columns["lumen_share"][rows]
    is_known = ~np.isnan(lumen_shares)
    lumen_area_share = np.nan
    if is_known.any():
        lumen_area_share = float(np.average(lumen_shares[is_known], weights=areas[is_known]))
    return {
        "typical_area_um2": typical_area(columns["area_um2"][rows]),
        "typical_area_px": typical_area(areas),
        "lumen_area_share": lumen_area_share,
        "epithelium_thickness_median_um": _median(columns["epithelium_thickness_um"][rows]),
        "wall_gap_median_um": _median(columns["wall_gap_um"][rows]),
    }


def _median(values: Values) -> float:
    """Return the median of the values that are known, or NaN if none is."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else np.nan


def _shape_quantiles(columns: Columns, uncut_rows: NDArray[np.intp]) -> dict[str, float]:
    """Return the typical sizes and shapes of objects that the image's edge does not cut."""

    def quantiles(column: str, shares: list[float]) -> list[float]:
        values = columns[column][uncut_rows] if len(uncut_rows) else np.array([np.nan])
        return np.quantile(values, shares).tolist()

    def area_quantiles(unit: str) -> dict[str, float]:
        names = [f"uncut_area_{name}_{unit}" for name in _AREA_QUANTILES]
        areas = quantiles(f"area_{unit}", list(_AREA_QUANTILES.values()))
        return dict(zip(names, areas, strict=True))

    return {
        "uncut_count": len(uncut_rows),
        **area_quantiles("um2"),
        "uncut_circularity_median": quantiles("circularity", [0.5])[0],
        "uncut_solidity_median": quantiles("solidity", [0.5])[0],
        **area_quantiles("px"),
        **{name: _median(columns[column][uncut_rows]) for name, column in _GLAND_MEDIANS.items()},
    }


def _provenance_columns(rows: ObjectRows, paths: bool) -> Row:
    specimen = rows.specimen
    height, width = specimen.pixel_size or (np.nan, np.nan)
    image_path = ""
    if specimen.path:
        # Tables are shared, and folders are named after users and patients.
        image_path = str(specimen.path) if paths else specimen.name
    return {
        "objects": specimen.objects,
        "label_set": specimen.label_set,
        "model": _join_distinct(run.model for run in specimen.runs),
        "model_sha256": _join_distinct(run.model_sha256 for run in specimen.runs),
        "settings": _join_distinct(_format_settings(run) for run in specimen.runs),
        **({"nuclei_model": _name_nuclei_model(rows)} if "nuclei_count" in rows.columns else {}),
        "pixel_width_um": width,
        "pixel_height_um": height,
        "pixel_size_source": (specimen.pixel_size and specimen.pixel_size_source) or "unknown",
        "review": rows.review,
        "image_id": specimen.image_identity or "",
        "image_path": image_path,
        "software": SOFTWARE,
        VERSION_COLUMN: FORMAT_VERSION,
    }


def _name_nuclei_model(rows: ObjectRows) -> str:
    if rows.nuclei is None:
        return ""
    model = rows.nuclei.finder.options.model
    return f"{model.card.name} {model.sha256[:8]}"


def _join_distinct(values: Iterable[str]) -> str:
    return " + ".join(dict.fromkeys(values))


def _format_settings(run: Provenance) -> str:
    settings = {**dict(run.labelling), "tta": run.tta, "precision": run.precision}
    if run.pixel_size:
        settings["pixel_size"] = "x".join(dict.fromkeys(f"{side:g}" for side in run.pixel_size))
    return " ".join(f"{name}={value}" for name, value in settings.items())
