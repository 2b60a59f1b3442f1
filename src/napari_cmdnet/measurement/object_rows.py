"""A row for each object. docs/measurements.md defines the columns."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_cmdnet.editing.outliers import is_huge
from napari_cmdnet.measurement import shapes
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.nuclei import NUCLEI_COLUMNS, Nuclei
from napari_cmdnet.measurement.region_stats import RegionStats
from napari_cmdnet.measurement.shapes import Values
from napari_cmdnet.measurement.specimen import Specimen

_LENGTHS = ("perimeter", "major_axis", "minor_axis", "nearest_neighbour", "mean_rate")
_MICRON_COLUMNS = ("area_um2", *(f"{name}_um" for name in _LENGTHS))
_PIXEL_COLUMNS = ("area_px", *(f"{name}_px" for name in _LENGTHS))

Columns = dict[str, NDArray[Any]]
"""Arrays of numbers, flags or text by their heading, each with a value for each object."""
ValuesByLabel = Mapping[int, Mapping[str, float]]
"""Each object's numbers by their heading, for a format that keeps them with its outline."""


class ObjectRows:
    """The columns of one plane's objects, as arrays in the order of their labels."""

    def __init__(self, measured: Measurement, earlier: "ObjectRows | None" = None) -> None:
        """Work out the columns. `earlier` saves most of that if no pixel or region has changed."""
        specimen = measured.specimen
        self.specimen = specimen
        self.nuclei: Nuclei | None = None
        if earlier and earlier._geometry.is_valid_for(measured):
            geometry = earlier._geometry
        else:
            geometry = _Geometry(measured)
        self._geometry: _Geometry = geometry
        self.counted_rows = geometry.counted_rows
        """The rows that count in the analysed area, and then in each region and fragment."""

        labels = geometry.listed.labels.copy()
        confidence, rate = _confidence_and_rate(specimen, geometry.listed)
        rate_in_microns = rate * np.mean(specimen.pixel_size or np.nan)
        review = _read_review(specimen, labels, geometry.centres)
        self.classes = review.classes
        """The names of the classes that any object has, sorted."""
        self.class_numbers = review.class_numbers
        """Each object's place in `classes`, from 1; 0 if it has no class."""
        self.columns: Columns = {
            "label": labels,
            "class": np.array(["", *self.classes], object)[self.class_numbers],
            "region": geometry.region_names,
            "counted": np.bincount(self.counted_rows[0], minlength=len(labels)) > 0,
            "cut_by_edge": geometry.is_cut_by_edge,
            "outlier": geometry.is_huge,
            "approved": review.is_approved,
            "corrected": review.is_corrected,
            "x_px": geometry.centres[:, 1],
            "y_px": geometry.centres[:, 0],
            **dict(zip(_MICRON_COLUMNS, (*geometry.sizes_um, rate_in_microns), strict=True)),
            "circularity": geometry.circularity,
            "solidity": geometry.solidity,
            "confidence": confidence,
            **dict(zip(_PIXEL_COLUMNS, (*geometry.sizes_px, rate), strict=True)),
            **measured.glands.columns(geometry.is_listed),
        }
        self._gland_names = measured.glands.measure_names

    def add_nuclei(self, nuclei: Nuclei | None) -> None:
        """Add the columns of the same measurement's nuclei, or empty ones if it can have none."""
        self.nuclei = nuclei
        empty = dict.fromkeys(NUCLEI_COLUMNS, np.full(len(self.columns["label"]), np.nan))
        self.columns = self.columns | (nuclei.gland_columns() if nuclei else empty)

    @property
    def table(self) -> pd.DataFrame:
        """The columns as a pandas table."""
        return to_dataframe(self.columns)

    @property
    def measure_names(self) -> list[str]:
        """The columns of sizes and shapes that have values, in µm if they can be. Area is first."""
        *sizes, rate = _MICRON_COLUMNS if self.specimen.pixel_size else _PIXEL_COLUMNS
        optional = ("confidence", rate, *self._gland_names)
        known = [name for name in optional if not np.isnan(self.columns[name]).all()]
        of_nuclei = NUCLEI_COLUMNS if self.nuclei else ()
        return [*sizes, "circularity", "solidity", *known, *of_nuclei]

    @property
    def review(self) -> str:
        """The plane's state of review: "approved", "partly reviewed" or "unreviewed"."""
        state = self.specimen.state
        approved = self.columns["approved"]
        # A plane without objects is approved only if the user has approved a region of it.
        if approved.all() and (len(approved) or (state and state.regions)):
            return "approved"
        return "partly reviewed" if self.specimen.is_edited else "unreviewed"

    @cached_property
    def confidence(self) -> float:
        """The mean confidence over the pixels of all objects that have one."""
        values = self.columns["confidence"]
        is_known = ~np.isnan(values)
        if not is_known.any():
            return np.nan
        return float(np.average(values[is_known], weights=self.columns["area_px"][is_known]))

    def values_by_label(self) -> ValuesByLabel:
        """Return each object's measures and flags, for a format that keeps them with outlines."""
        names = [*self.measure_names, "counted", "cut_by_edge", "approved"]
        values = np.column_stack([self.columns[name] for name in names]).round(4)
        return _LazyValues(self.columns["label"], names, values)


def to_dataframe(columns: Columns) -> pd.DataFrame:
    """Make a table of the columns without copying them. Text stays text when there are no rows."""
    names = [name for name, values in columns.items() if values.dtype == object]
    text = {name: pd.Series(columns[name], dtype=str) for name in names}
    return pd.DataFrame(columns | text, copy=False)


def merge_values_by_label(planes: list[ValuesByLabel]) -> ValuesByLabel:
    """Join the values of a stack's planes. A label that several planes share gets none."""
    if len(planes) == 1:
        return planes[0]
    values: dict[int, Mapping[str, float]] = {}
    for plane in planes:
        values |= {label: {} if label in values else row for label, row in plane.items()}
    return values


class _LazyValues(ValuesByLabel):
    """Values by label, each made on demand: a million dictionaries would take a gigabyte."""

    def __init__(self, labels: NDArray[np.int64], names: list[str], values: Values) -> None:
        self._labels = labels
        self._names = names
        self._values = values

    def __getitem__(self, label: int) -> dict[str, float]:
        row = self._labels.searchsorted(label)
        if row == len(self._labels) or self._labels[row] != label:
            raise KeyError(label)
        return dict(zip(self._names, self._values[row].tolist(), strict=True))

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels.tolist())

    def __len__(self) -> int:
        return len(self._labels)


class _Geometry:
    """The columns that follow from the pixels and the regions alone."""

    def __init__(self, measured: Measurement) -> None:
        self._stats = measured.stats
        self._zones = measured.zones
        grid = measured.specimen.grid
        pixel_size = measured.specimen.pixel_size
        self.is_listed = measured.is_listed
        listed = measured.stats.select(self.is_listed)
        self.listed = listed

        points, is_real_top = shapes.counting_points(listed, grid.shape)
        self.counted_rows = [rows[is_real_top[rows]] for rows in self._zones.locate_points(points)]
        names = list(self._zones.named)
        in_regions = self.counted_rows[1 : 1 + len(names)]
        self.region_names = _join_region_names(names, in_regions, len(listed))
        self.is_cut_by_edge = shapes.cut_by_edge(listed, grid.shape)
        self.is_huge = is_huge(listed.pixels)
        self.centres = (listed.centres + 0.5) * grid.step - 0.5

        in_pixels = shapes.measure_shapes(listed, grid.step)
        distance_px = shapes.nearest_neighbour(self.centres)
        if pixel_size and pixel_size[0] != pixel_size[1]:
            spacing = (pixel_size[0] * grid.step[0], pixel_size[1] * grid.step[1])
            in_microns = shapes.measure_shapes(listed, spacing)
            distance_um = shapes.nearest_neighbour(self.centres * pixel_size)
        else:
            microns = pixel_size[0] if pixel_size else np.nan
            in_microns = in_pixels.rescale(microns)
            distance_um = distance_px * microns
        self.sizes_px = (*in_pixels.sizes, distance_px)
        self.sizes_um = (*in_microns.sizes, distance_um)
        self.circularity = in_microns.circularity
        self.solidity = in_microns.solidity

    def is_valid_for(self, measured: Measurement) -> bool:
        """Return whether a later measurement has the very same sums and zones."""
        return self._stats is measured.stats and self._zones is measured.zones


def _confidence_and_rate(specimen: Specimen, stats: RegionStats) -> tuple[Values, Values]:
    """Return each object's confidence and mean rate, from the maps or else from the notes.

    What was noted of an object holds for as long as its outline is the same.
    """
    if specimen.maps or not specimen.notes.values:
        return stats.confidence, stats.mean_rate
    noted = np.array([(None, None), *specimen.notes.values], float)  # row 0 is NaN
    rows = stats.labels - specimen.label_offset
    glands = specimen.state.glands if specimen.state else {}
    is_edited = np.isin(stats.labels, [label for label, gland in glands.items() if gland.corrected])
    is_noted = (rows > 0) & (rows < len(noted)) & ~is_edited
    values = noted[np.where(is_noted, rows, 0)]
    return values[:, 0], values[:, 1]


class _Review(NamedTuple):
    """What the user has said of each object."""

    classes: list[str]
    class_numbers: NDArray[np.intp]
    is_approved: NDArray[np.bool_]
    is_corrected: NDArray[np.bool_]


def _read_review(specimen: Specimen, labels: NDArray[np.int64], centres: Values) -> _Review:
    """Look up the objects in the corrections. `centres` are in image pixels."""
    classes: list[str] = []
    class_numbers = np.zeros(len(labels), np.intp)
    is_approved = np.zeros(len(labels), bool)
    is_corrected = np.zeros(len(labels), bool)
    if state := specimen.state:
        reviewed = np.fromiter(state.glands, np.int64)
        shared, rows, _ = np.intersect1d(labels, reviewed, assume_unique=True, return_indices=True)
        glands = [state.glands[label] for label in shared.tolist()]
        classes = sorted({gland.category for gland in glands} - {""})
        numbers = {name: number for number, name in enumerate(["", *classes])}
        class_numbers[rows] = [numbers[gland.category] for gland in glands]
        is_approved[rows] = [gland.approved for gland in glands]
        is_corrected[rows] = [gland.corrected for gland in glands]
        if state.regions:
            is_approved |= state.in_approved_region((centres + 0.5) / state.grid.step - 0.5)
    return _Review(classes, class_numbers, is_approved, is_corrected)


def _join_region_names(
    names: list[str], rows_by_region: list[NDArray[np.intp]], count: int
) -> NDArray[np.object_]:
    """Return each object's regions as "A; B". Each combination is put into words only once."""
    texts = [""]
    numbers = np.zeros(count, np.intp)  # each object's place in `texts`
    for name, rows in zip(names, rows_by_region, strict=True):
        earlier, inverse = np.unique(numbers[rows], return_inverse=True)
        numbers[rows] = len(texts) + inverse
        texts += [f"{texts[number]}; {name}" if number else name for number in earlier]
    return np.array(texts, object)[numbers]
