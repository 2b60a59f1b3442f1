"""Labels on their way into a file, with all that the file should say of them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt, ValidationError

from napari_cmdnet.core.errors import CmdnetError, StorageError
from napari_cmdnet.core.files import refuse_newer
from napari_cmdnet.core.geometry import Box, Grid, Shape
from napari_cmdnet.core.progress import Progress
from napari_cmdnet.images.readers.opening import open_image
from napari_cmdnet.labels.provenance import KEY, Provenance, parse_provenance
from napari_cmdnet.models.card import Record, first_fault

FORMAT_VERSION = 2
"""2 added `origin`. Outlines in format 1 start at the image's corner, whatever its bounds."""
EXPORT_KEY = "cmdnet_export"


class _Export(Record):
    format_version: int
    corrected: bool
    image_shape: tuple[PositiveInt, PositiveInt]
    pixel_size: tuple[PositiveFloat, PositiveFloat] | None = None
    origin: tuple[int, int] = (0, 0)
    """The image's row and column at which the file's coordinates start."""


@dataclass(frozen=True, eq=False)
class LabelSet:
    labels: Any
    """A plane that covers the image, perhaps lazy and coarser than it, or a stack in memory."""
    image_shape: Shape
    pixel_size: tuple[float, float] | None = None
    """Of the image, in µm."""
    provenance: Provenance | None = None
    corrected: bool = False
    """Whether it may hold a user's work, which no batch may then replace."""
    classes: Mapping[int, str] = field(default_factory=dict)
    measurements: Mapping[int, Mapping[str, float]] = field(default_factory=dict)
    bounds: Box | None = None
    """What QuPath shows of the slide; see `Image.bounds`. Outlines start at its corner."""
    with_names: bool = False
    """Whether the file may name the image. Exports are shared, and names may be patients'."""
    is_result: bool = False
    """A batch's result names its image and the way there, because it is measured later."""

    @property
    def grid(self) -> Grid:
        return Grid(self.image_shape, tuple(self.labels.shape[-2:]))

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(self.labels.shape[:-2])

    def planes(self, progress: Progress) -> Iterator[tuple[tuple[int, int], Any, Progress]]:
        """Each plane, after its (z, t) and before the `progress` of its share of the work."""
        indices = list(np.ndindex(self.stack_shape))
        for done, index in enumerate(indices):

            def part(share: float, done: int = done) -> None:
                progress((done + share) / len(indices))

            plane = self.labels[index] if index else self.labels
            yield z_and_t(index, self.stack_shape), plane, part

    def record(self, path: Path, origin: tuple[int, int] = (0, 0)) -> dict[str, Any]:
        """For a file at `path`, whose coordinates start at this row and column of the image."""
        export = _Export(
            format_version=FORMAT_VERSION,
            corrected=self.corrected,
            image_shape=self.image_shape,
            pixel_size=self.pixel_size,
            origin=origin,
        ).model_dump(mode="json")
        if self.provenance is None:
            return {EXPORT_KEY: export}
        made_by = self.provenance.seen_from(path if self.is_result else None)
        if not (self.is_result or self.with_names):
            made_by = made_by.changed(image="", notes=made_by.notes.changed(columns={}))
        return {EXPORT_KEY: export, KEY: made_by.model_dump(mode="json")}


def z_and_t(index: tuple[int, ...], stack_shape: tuple[int, ...]) -> tuple[int, int]:
    """A plane as QuPath and ImageJ count: the last axis of a stack is z, and the rest are time."""
    if not index:
        return 0, 0
    t, z = divmod(int(np.ravel_multi_index(index, stack_shape)), stack_shape[-1])
    return z, t


def export_record(record: Any, path: Path) -> dict[str, Any]:
    """Our part of what a file says of itself, checked; empty if another program wrote it."""
    export = record.get(EXPORT_KEY) if isinstance(record, dict) else None
    if not isinstance(export, dict):
        return {}
    refuse_newer(export.get("format_version"), FORMAT_VERSION, path)
    try:
        return {**dict(_Export.model_validate(export)), "image_identity": _identity_in(record)}
    except ValidationError as error:
        raise StorageError(f"The record in {path} is damaged: {first_fault(error)}.") from None


def _identity_in(record: dict[str, Any]) -> str | None:
    """The identity of the image that a file's labels were made on, if the file says."""
    made_by = record.get(KEY)
    return made_by.get("image_identity") if isinstance(made_by, dict) else None


def batch_provenance(record: Any, path: Path) -> Provenance | None:
    """What a file was made from, if it holds nothing but a model's prediction."""
    export = export_record(record, path)
    if not export or export.get("corrected") or KEY not in record:
        return None
    return parse_provenance(record[KEY], path)


def recorded_bounds(provenance: Provenance) -> Box | None:
    """Results before format 3 did not record their slide's bounds, so the slide is asked."""
    notes = provenance.notes
    if provenance.format_version < 3 and notes.image_path:
        with suppress(CmdnetError):
            image = open_image(Path(notes.image_path))
            return image.bounds if image.shape == provenance.image_shape else None
    return notes.bounds
