"""What a stored result was made from, which also decides whether a run has been done before."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveFloat, ValidationError, field_serializer

from napari_cmdnet.errors import StorageError
from napari_cmdnet.files import refuse_newer
from napari_cmdnet.geometry import Grid
from napari_cmdnet.models.card import Labelling, Record, first_fault
from napari_cmdnet.storage.notes import Notes, Vertices
from napari_cmdnet.storage.portable_paths import located, portable

FORMAT_VERSION = 3
"""2 added `labelling.vetting`, and paths that start from the result.

3 added `reading`, `labelling_unit`, and the notes `scene`, `bounds` and `tissue_version`.
"""
KEY = "cmdnet"
"""The key under which every output format keeps its provenance."""


class Provenance(Record):
    format_version: int = FORMAT_VERSION
    image: str
    image_identity: str
    image_shape: tuple[int, int]
    reading: int = 1
    """2 for an image that release 0.2.0 read wrongly, so that its results are not reused."""
    pixel_size: tuple[float, float] | None
    grid_shape: tuple[int, int]
    model: str
    model_sha256: str
    objects: str
    tta: bool
    precision: str
    labelling: Labelling
    labelling_unit: PositiveFloat | None = None
    """The side of a grid pixel in the units of `labelling`. Formats 1 and 2 did not record it."""
    regions: tuple[Vertices, ...] | None = None
    ignored: tuple[Vertices, ...] = ()
    notes: Notes = Notes()
    """No digest depends on them."""

    @field_serializer("format_version")
    def _as_written(self, version: int) -> int:
        return FORMAT_VERSION

    @property
    def grid(self) -> Grid:
        return Grid(self.image_shape, self.grid_shape)

    @property
    def model_tag(self) -> str:
        """Tells this model's results from another's in a file's name, as in "nuclei_0edf0996"."""
        name = re.sub(r"[^A-Za-z0-9]+", "-", self.model)[:16]
        weights = re.sub(r"[^0-9a-z]", "", self.model_sha256)[:8]
        return f"{name}_{weights}"

    @property
    def model_in_words(self) -> str:
        """With the start of its SHA-256, because new weights may have an old name."""
        return f"'{self.model}' ({self.model_sha256[:8]})"

    @property
    def maps_digest(self) -> str:
        """Equal for two runs whose network sees and says the same."""
        return self.digest_without("labelling", "regions", "ignored")

    @property
    def digest(self) -> str:
        """Equal for two runs that give the same result, whatever the image is called."""
        return self.digest_without()

    def digest_without(self, *ignored: str) -> str:
        """A run that format 1 could describe has the digest that it had then."""
        # The unit follows from the model, whose own digest is among the fields.
        excluded = {"image", "notes", "labelling_unit", *ignored}
        fields = self.model_dump(mode="json", exclude=excluded)
        fields["format_version"] = 1
        if fields.get("reading") == 1:
            del fields["reading"]
        if "labelling" in fields and not self.labelling.vetting:
            del fields["labelling"]["vetting"]
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    def seen_from(self, result: Path | None) -> Self:
        """As a file at `result` stores it; with None, without any path."""
        return self._with_path(lambda image: portable(image, result) if result else None)

    def _with_path(self, convert: Callable[[str], str | None]) -> Self:
        if not (image := self.notes.image_path):
            return self
        path = convert(image)
        # JSON cannot hold a name whose bytes are not UTF-8.
        notes = self.notes.model_copy(
            update={"image_path": path if str(path).isprintable() else None}
        )
        return self.model_copy(update={"notes": notes})


def parse_provenance(fields: Any, path: Path) -> Provenance:
    """The record of the file at `path`."""
    refuse_newer(isinstance(fields, dict) and fields.get("format_version"), FORMAT_VERSION, path)
    try:
        return Provenance.model_validate(fields)._with_path(lambda image: located(image, path))
    except ValidationError as error:
        raise StorageError(f"The record in {path} is damaged: {first_fault(error)}.") from None
