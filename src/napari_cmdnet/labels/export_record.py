"""What is about to be exported, and the record that an exported file holds about it.

The record is a JSON object. It describes the export under `EXPORT_KEY` and, if a model made the
labels, holds their provenance.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

import numpy as np
from pydantic import JsonValue, PositiveFloat, PositiveInt

from napari_cmdnet.core.arrays import PlaneStack, Sliceable
from napari_cmdnet.core.contours import Polygon
from napari_cmdnet.core.errors import CmdnetError
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.core.records import Record, parse_record
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.labels.plane import LabelPlane
from napari_cmdnet.labels.provenance import (
    PROVENANCE_KEY,
    Provenance,
    parse_provenance,
)

FORMAT_VERSION = 2
"""2 added `origin`. Outlines in format 1 start at the image's corner, whatever its bounds."""
EXPORT_KEY = "cmdnet_export"

FileRecord = dict[str, JsonValue]
"""The JSON object that a file holds about itself, unchecked. Empty if it has none."""


class _Export(Record):
    """The stored form of `ExportRecord`."""

    format_version: int
    corrected: bool
    image_shape: tuple[PositiveInt, PositiveInt]
    pixel_size: tuple[PositiveFloat, PositiveFloat] | None = None
    origin: tuple[int, int] = (0, 0)


class ExportRecord(TypedDict, total=False):
    """What one of our exports says about its labels. Empty for another program's file."""

    corrected: bool
    """Whether it may hold a user's work, which no batch may then replace."""
    image_shape: Shape
    pixel_size: tuple[float, float] | None
    """Of the image, in µm."""
    origin: tuple[int, int]
    """The image's row and column at which the file's coordinates start."""
    image_identity: str | None
    """Of the image that the labels were made on, if the file says."""


class NucleusOutline(NamedTuple):
    """A nucleus that is written inside its gland, in the image's pixels."""

    number: int
    polygons: list[Polygon]
    measurements: Mapping[str, float]


NucleusTracer = Callable[[int], Iterable[NucleusOutline]]
"""Gives the nuclei of the gland with a label."""


@dataclass(frozen=True, eq=False)
class LabelExport:
    """The planes that go into one file, and the choices of what the file says about them."""

    planes: Sequence[LabelPlane]
    """In raster order, with uint32 labels. The first describes the image for all."""
    stack_shape: tuple[int, ...] = ()
    """The lengths of the axes before rows and columns. Empty for a single plane."""
    measurements: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    """By label, and then by the measurement's name."""
    predicted: Mapping[int, tuple[str, float]] = field(default_factory=dict)
    """By label: a class that a classifier predicts, and its probability. Only GeoJSON holds it."""
    nuclei: Sequence[NucleusTracer] = ()
    """One for each plane, or none. Only GeoJSON can hold objects inside others."""
    with_names: bool = False
    """Whether the file may name the image. Exports are shared, and names may be patients'."""
    is_result: bool = False
    """Whether it is a batch's result, which names its image and path so as to be measured later."""

    @property
    def first(self) -> LabelPlane:
        """The plane whose grid, pixel size and provenance the file states."""
        return self.planes[0]

    @property
    def grid(self) -> Grid:
        """The grid that relates the labels' pixels to the image's."""
        return self.first.grid

    @cached_property
    def labels(self) -> Sliceable:
        """The one plane, which may be lazy, or the whole stack in memory."""
        if not self.stack_shape:
            return self.first.labels
        return np.asarray(PlaneStack([plane.labels for plane in self.planes], self.stack_shape))

    @cached_property
    def classes(self) -> dict[int, str]:
        """The class of each label that has one in any plane."""
        return {label: name for plane in self.planes for label, name in plane.classes.items()}

    @cached_property
    def bounds(self) -> Box | None:
        """What QuPath shows of the slide; see `Image.bounds`. Outlines start at its corner."""
        provenance = self.first.provenance
        if self.first.bounds or provenance is None:
            return self.first.bounds
        return _recorded_bounds(provenance)

    def with_provenance(self, provenance: Provenance) -> Self:
        """Return a copy with another record of the same run, such as one with a batch's notes."""
        return replace(self, planes=[replace(plane, runs=(provenance,)) for plane in self.planes])

    def each_plane(
        self, progress: Progress
    ) -> Iterator[tuple[tuple[int, int], Sliceable, Progress]]:
        """Yield each plane's (z, t), its labels, and a callback for its share of `progress`."""
        indices = np.ndindex(self.stack_shape)
        for done, (index, plane) in enumerate(zip(indices, self.planes, strict=True)):

            def plane_progress(share: float, done: int = done) -> None:
                progress((done + share) / len(self.planes))

            yield z_and_t(index, self.stack_shape), plane.labels, plane_progress

    def record(self, path: Path, origin: tuple[int, int] = (0, 0)) -> FileRecord:
        """Return the record to store in an exported file.

        Args:
            path: Where the file will be. A batch's result stores its image's path relative to it.
            origin: The image's row and column at which the file's coordinates start.
        """
        export = _Export(
            format_version=FORMAT_VERSION,
            corrected=not all(plane.is_as_recorded for plane in self.planes),
            image_shape=self.first.image_shape,
            pixel_size=self.first.pixel_size,
            origin=origin,
        )
        record: FileRecord = {EXPORT_KEY: export.model_dump(mode="json")}
        if self.first.provenance is not None:
            provenance = self.first.provenance.with_portable_path(path if self.is_result else None)
            if not (self.is_result or self.with_names):
                notes = provenance.notes.changed(columns={})
                provenance = provenance.changed(image="", notes=notes)
            record[PROVENANCE_KEY] = provenance.model_dump(mode="json")
        return record


def z_and_t(index: tuple[int, ...], stack_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return a plane's (z, t) for QuPath and ImageJ: the last axis is z, and the rest are time."""
    if not index:
        return 0, 0
    t, z = divmod(int(np.ravel_multi_index(index, stack_shape)), stack_shape[-1])
    return z, t


def as_file_record(parsed: object) -> FileRecord:
    """Return parsed JSON if it is an object, and otherwise an empty record."""
    return parsed if isinstance(parsed, dict) else {}


def export_record(record: FileRecord, path: Path) -> ExportRecord:
    """Validate our part of the record of the file at `path`.

    Returns:
        Its fields, or none if another program wrote the file.
    """
    fields = record.get(EXPORT_KEY)
    if not isinstance(fields, dict):
        return {}
    export = parse_record(_Export, fields, path, known_version=FORMAT_VERSION)
    identity = as_file_record(record.get(PROVENANCE_KEY)).get("image_identity")
    return ExportRecord(
        corrected=export.corrected,
        image_shape=export.image_shape,
        pixel_size=export.pixel_size,
        origin=export.origin,
        image_identity=None if identity is None else str(identity),
    )


def batch_provenance(record: FileRecord, path: Path) -> Provenance | None:
    """Return what the file at `path` was made from, if it holds only a model's prediction."""
    export = export_record(record, path)
    if not export or export["corrected"] or PROVENANCE_KEY not in record:
        return None
    return parse_provenance(record[PROVENANCE_KEY], path)


def _recorded_bounds(provenance: Provenance) -> Box | None:
    """Return the bounds of a result's slide; see `Image.bounds`.

    Results before format 3 did not record them, so the slide is opened for those.
    """
    notes = provenance.notes
    if provenance.format_version < 3 and notes.image_path:
        with suppress(CmdnetError):
            image = open_image(Path(notes.image_path))
            return image.bounds if image.shape == provenance.image_shape else None
    return notes.bounds
