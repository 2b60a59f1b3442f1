"""A row for each object. docs/measurements.md defines the columns."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from napari_cmdnet.measurement import shapes
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.specimen import Specimen

LENGTHS = ("perimeter", "major_axis", "minor_axis", "nearest_neighbour", "mean_rate")
IN_MICRONS = ("area_um2", *(f"{name}_um" for name in LENGTHS))
IN_PIXELS = ("area_px", *(f"{name}_px" for name in LENGTHS))
RATIOS = ("circularity", "solidity", "confidence")

Columns = dict[str, NDArray[Any]]
ByLabel = Mapping[int, Mapping[str, float]]


def as_table(columns: Columns) -> pd.DataFrame:
    text = {name: pd.Series(columns[name], dtype=str) for name in ("class", "region")}
    return pd.DataFrame(columns | text, copy=False)


class _Geometry:
    """What follows from the pixels and the regions alone."""

    def __init__(self, measured: Measurement) -> None:
        self.tally, self.zones = measured.tally, measured.zones
        found = self.listed = measured.tally.chosen(measured.is_listed)
        grid, size = measured.specimen.grid, measured.specimen.pixel_size
        points, is_own = shapes.counting_points(found, grid.shape)
        self.counted = [inside[is_own[inside]] for inside in self.zones.members(points)]
        self.regions = _region_names(list(self.zones.named), self.counted[1:], len(found))
        self.cut_by_edge = shapes.cut_by_edge(found, grid.shape)
        self.centres = (found.centres + 0.5) * grid.step - 0.5
        plain, gaps = shapes.shapes(found, grid.step), shapes.nearest_neighbour(self.centres)
        if size and size[0] != size[1]:
            scaled = shapes.shapes(found, (size[0] * grid.step[0], size[1] * grid.step[1]))
            apart = shapes.nearest_neighbour(self.centres * size)
        else:
            microns = size[0] if size else np.nan
            scaled, apart = plain.times(microns), gaps * microns
        self.in_pixels, self.in_microns = (*plain[:4], gaps), (*scaled[:4], apart)
        self.ratios = scaled.circularity, scaled.solidity


class ObjectRows:
    def __init__(self, measured: Measurement, earlier: "ObjectRows | None" = None) -> None:
        """`earlier` saves the work if only classes or approvals have changed since."""
        specimen, kept = measured.specimen, earlier._geometry if earlier else None
        is_same = kept and kept.tally is measured.tally and kept.zones is measured.zones
        geometry: _Geometry = kept if kept and is_same else _Geometry(measured)
        self.specimen = specimen
        self._geometry: _Geometry = geometry
        self.counted = geometry.counted
        """The rows that count in the analysed area, and then in each region."""
        found, centres = geometry.listed, geometry.centres
        labels = found.labels.copy()
        confidence, rate = _model_values(specimen, labels, found.confidence, found.mean_rate)
        in_microns = (*geometry.in_microns, rate * np.mean(specimen.pixel_size or np.nan))
        self.classes, self.class_numbers, approved, corrected = _said(specimen, labels, centres)
        self.columns: Columns = {
            "label": labels,
            "class": np.array(["", *self.classes], object)[self.class_numbers],
            "region": geometry.regions,
            "counted": np.bincount(self.counted[0], minlength=len(labels)) > 0,
            "cut_by_edge": geometry.cut_by_edge,
            "approved": approved,
            "corrected": corrected,
            "x_px": centres[:, 1],
            "y_px": centres[:, 0],
            **dict(zip(IN_MICRONS, in_microns, strict=True)),
            **dict(zip(RATIOS, (*geometry.ratios, confidence), strict=True)),
            **dict(zip(IN_PIXELS, (*geometry.in_pixels, rate), strict=True)),
        }

    @property
    def table(self) -> pd.DataFrame:
        return as_table(self.columns)

    @cached_property
    def measures(self) -> list[str]:
        """The columns of sizes and shapes that have values, in µm if they can be."""
        sizes = IN_MICRONS if self.specimen.pixel_size else IN_PIXELS
        lacking = {name for name in (sizes[-1], "confidence") if np.isnan(self.columns[name]).all()}
        return [name for name in (*sizes[:-1], *RATIOS, sizes[-1]) if name not in lacking]

    @property
    def review(self) -> str:
        state, approved = self.specimen.state, self.columns["approved"]
        if approved.all() and (len(approved) or (state and state.regions)):
            return "approved"
        return "partly reviewed" if self.specimen.is_edited else "unreviewed"

    @cached_property
    def confidence(self) -> float:
        """The mean over the pixels of all objects that have one."""
        values, areas = self.columns["confidence"], self.columns["area_px"]
        known = ~np.isnan(values)
        return float(np.average(values[known], weights=areas[known])) if known.any() else np.nan

    def by_label(self) -> ByLabel:
        """For a format that keeps numbers with each outline."""
        names = [*self.measures, "counted", "cut_by_edge", "approved"]
        values = np.column_stack([self.columns[name] for name in names]).round(4)
        return _Lookup(self.columns["label"], names, values)


class _Lookup(ByLabel):
    """A million dictionaries would take a gigabyte, so each is made when it is asked for."""

    def __init__(self, labels: NDArray[np.int64], names: list[str], values: NDArray[Any]) -> None:
        self._labels, self._names, self._values = labels, names, values

    def __getitem__(self, label: int) -> dict[str, float]:
        row = self._labels.searchsorted(label)
        if row == len(self._labels) or self._labels[row] != label:
            raise KeyError(label)
        return dict(zip(self._names, self._values[row].tolist(), strict=True))

    def __iter__(self) -> Iterator[int]:
        return iter(self._labels.tolist())

    def __len__(self) -> int:
        return len(self._labels)


def by_label_of_planes(planes: list[ByLabel]) -> ByLabel:
    """A label that several planes share has no one set of values."""
    if len(planes) == 1:
        return planes[0]
    values: dict[int, Mapping[str, float]] = {}
    for plane in planes:
        values |= {label: {} if label in values else row for label, row in plane.items()}
    return values


def _model_values(
    specimen: Specimen, labels: NDArray[np.int64], confidence: shapes.Values, rate: shapes.Values
) -> tuple[shapes.Values, shapes.Values]:
    """Without maps, what was noted of each object holds for as long as its outline is the same."""
    if specimen.maps or not specimen.notes.values:
        return confidence, rate
    noted = np.array([(None, None), *specimen.notes.values], float)
    places = labels - specimen.label_offset
    glands = specimen.state.glands if specimen.state else {}
    is_changed = np.isin(labels, [label for label, gland in glands.items() if gland.corrected])
    values = noted[np.where((places > 0) & (places < len(noted)) & ~is_changed, places, 0)]
    return values[:, 0], values[:, 1]


def _said(
    specimen: Specimen, labels: NDArray[np.int64], centres: shapes.Values
) -> tuple[list[str], NDArray[np.intp], NDArray[np.bool_], NDArray[np.bool_]]:
    """The classes, each object's among them from 1, and whether it is approved and corrected."""
    numbers, classes = np.zeros(len(labels), np.intp), []
    approved, corrected = np.zeros((2, len(labels)), bool)
    if state := specimen.state:
        known = np.fromiter(state.glands, np.int64)
        _, rows, listed = np.intersect1d(labels, known, assume_unique=True, return_indices=True)
        glands = [state.glands[label] for label in known[listed].tolist()]
        classes = sorted({gland.category for gland in glands} - {""})
        number_of = {name: number for number, name in enumerate(["", *classes])}
        numbers[rows] = [number_of[gland.category] for gland in glands]
        approved[rows] = [gland.approved for gland in glands]
        corrected[rows] = [gland.corrected for gland in glands]
        if state.regions:
            approved |= state.in_approved_region((centres + 0.5) / state.grid.step - 0.5)
    return classes, numbers, approved, corrected


def _region_names(names: list[str], members: list[NDArray[np.intp]], count: int) -> NDArray[Any]:
    """Each combination of regions is put into words once."""
    texts, numbers = [""], np.zeros(count, np.intp)
    for name, inside in zip(names, members, strict=True):
        earlier, places = np.unique(numbers[inside], return_inverse=True)
        numbers[inside] = len(texts) + places
        texts += [f"{texts[number]}; {name}" if number else name for number in earlier]
    return np.array(texts, object)[numbers]
