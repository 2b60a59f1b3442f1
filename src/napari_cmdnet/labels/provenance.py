"""What a stored result was made from, which also decides whether a run has been done before.

Results are shared, and the folders above them name users, disks and studies.
"""

import base64
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, ValidationError, field_serializer

from napari_cmdnet.core.errors import StorageError
from napari_cmdnet.core.files import refuse_newer
from napari_cmdnet.core.geometry import Box, Grid
from napari_cmdnet.models.card import Labelling, Record, first_fault

Vertices = tuple[tuple[float, float], ...]
"""(row, column) in image pixels, with pixel centres at whole numbers as in napari."""

_HOME = "~/"

FORMAT_VERSION = 3
"""2 added `labelling.vetting`, and paths that start from the result.

3 added `reading`, `labelling_unit`, and the notes `scene`, `bounds` and `tissue_version`.
"""
KEY = "cmdnet"
"""The key under which every output format keeps its provenance."""


class NamedRegion(Record):
    """One piece, without holes. Pieces of one name are one region."""

    name: str
    vertices: Vertices = Field(min_length=3)
    ignore: bool = False


class PackedMask(Record):
    """A coarse mask that covers the image."""

    shape: tuple[int, int]
    bits: str

    @classmethod
    def of(cls, mask: NDArray[np.bool_]) -> Self:
        packed = zlib.compress(np.packbits(mask).tobytes())
        return cls(shape=mask.shape, bits=base64.b64encode(packed).decode())

    def unpacked(self) -> NDArray[np.bool_]:
        try:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
            return np.unpackbits(bits)[: np.prod(self.shape)].reshape(self.shape).astype(bool)
        except (ValueError, zlib.error):
            raise StorageError("A mask in the result's record is damaged.") from None


class Notes(Record):
    image_path: str | None = None
    """Where the image was when it was segmented. Files store it as `portable_paths` says."""
    scene: int | None = None
    """Counted from 1, if the file has several."""
    bounds: Box | None = None
    """What QuPath shows of the slide, in its pixels; see `Image.bounds`."""
    channel: int | None = None
    pixel_size_source: str = ""
    regions: tuple[NamedRegion, ...] = ()
    tissue: PackedMask | None = None
    """So that densities need only the result."""
    tissue_version: int = 1
    """The `overview.TISSUE_VERSION` of the method that found `tissue`."""
    values: tuple[tuple[float | None, float | None], ...] = ()
    """Confidence and mean rate of label 1, 2 and so on, in a format that keeps no maps."""
    columns: dict[str, str] = Field(default_factory=dict)
    """From the manifest, for a table."""


def portable(image: str, result: Path) -> str:
    """From the result's folder or, if that names fewer folders, from the user's home.

    If neither leads to the image, only its name is kept.
    """
    if not Path(image).is_absolute():  # only a name, or from another system
        return PureWindowsPath(image).name
    ways = []
    with suppress(ValueError):  # on another drive
        ways.append("./" + Path(os.path.relpath(image, result.parent.resolve())).as_posix())
    with suppress(ValueError, RuntimeError):  # not under a home folder
        ways.append(_HOME + Path(image).relative_to(Path.home()).as_posix())
    return min(ways, key=lambda way: way.count("/") - way.count("../"), default=Path(image).name)


def located(stored: str, result: Path) -> str:
    """Where that leads now. Earlier versions stored absolute paths, which stay as they are."""
    if stored.startswith("./"):
        return os.path.normpath(result.parent.resolve() / stored)
    with suppress(RuntimeError):
        return str(Path(stored).expanduser()) if stored.startswith(_HOME) else stored
    return stored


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
