"""Keep each plane's rows in the project, so that only what has changed is measured again.

Nothing here is the user's work. A file that is missing, damaged or outdated is measured again.
"""

import hashlib
import json
import zipfile
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, TypeAdapter

from napari_cmdnet.core.files import atomic_write
from napari_cmdnet.measurement.members import Member
from napari_cmdnet.measurement.object_rows import Columns
from napari_cmdnet.measurement.plane_rows import SOFTWARE, PlaneRows
from napari_cmdnet.measurement.quality import QualityResult
from napari_cmdnet.measurement.specimen import Specimen
from napari_cmdnet.models.model import BUNDLED
from napari_cmdnet.project.autosave import wait_for_saves
from napari_cmdnet.project.folder import JOURNAL, Project

FOLDER = "measured"

_CHECKS = TypeAdapter(
    list[QualityResult],
    config=ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    ),
)


class MeasuredPlane(NamedTuple):
    """All that measuring one plane gives."""

    rows: PlaneRows
    """Without the manifest's columns, so that a change of groups needs no measuring."""
    checks: list[QualityResult]
    """Its one quality check, or none."""
    warnings: list[str]


class CacheEntry(NamedTuple):
    """The place for one plane's rows."""

    path: Path
    stamp: str
    """A digest of all that the rows depend on."""

    def read(self) -> MeasuredPlane | None:
        """Return what is stored, unless anything has changed since."""
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            self.path.open("rb") as file,
            np.load(file) as stored,
        ):
            fields = json.loads(stored["fields"].tobytes())
            if fields["stamp"] == self.stamp:
                rows = PlaneRows(
                    objects=_to_columns(stored["objects"]),
                    nuclei=_to_columns(stored["nuclei"]) if "nuclei" in stored else None,
                    **fields["rows"],
                )
                checks = _CHECKS.validate_json(fields["checks"])
                return MeasuredPlane(rows, checks, fields["warnings"])
        return None

    def write(self, plane: MeasuredPlane) -> None:
        """Store a plane. A project that cannot be written to is only slower next time."""
        rows = plane.rows._asdict()
        tables = {name: rows.pop(name) for name in ("objects", "nuclei")}
        arrays = {name: _to_records(table) for name, table in tables.items() if table}
        with suppress(OSError, ValueError):  # the latter for a name that is not Unicode
            fields = {
                "stamp": self.stamp,
                "rows": rows,
                "checks": _CHECKS.dump_json(plane.checks).decode(),
                "warnings": plane.warnings,
            }
            text = json.dumps(fields, default=lambda number: number.item())
            arrays["fields"] = np.frombuffer(text.encode(), np.uint8)
            with atomic_write(self.path, durable=False) as temporary, temporary.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]


class RowCache:
    """The stored rows of a project. Make it before any labels are opened.

    An edit that is saved later then makes its rows look outdated, and never the other way round.
    """

    def __init__(self, project: Project) -> None:
        wait_for_saves()
        self._folder = project.path / FOLDER
        self._journals: dict[str, list[str]] = defaultdict(list)
        """By the identity of their image. They include the corrections of its lumens."""
        for folder in sorted(project.corrected()):
            identity = folder.name.partition("-")[0]
            self._journals[identity].append(folder.name + _file_stamp(folder / JOURNAL))

    def entry_for(self, member: Member, specimen: Specimen, options: object) -> CacheEntry:
        """Return the place for a plane, whose `options` say how it is measured."""
        identities = {member.identity, specimen.image_identity or ""}
        if specimen.source:
            identities.add(specimen.source.identity)
        inputs = (
            _installation_stamp(),
            options,
            member.path.name,
            "" if member.is_corrections else _file_stamp(member.path),
            [self._journals.get(identity) for identity in sorted(identities)],
            [run.model_dump_json() for run in specimen.runs],
            (specimen.name, specimen.path, specimen.source is None),
            (specimen.pixel_size, specimen.pixel_size_source),
            (specimen.regions, specimen.finds_fragments, specimen.measures_glands),
        )
        plane = member.identity, specimen.scene, specimen.index, member.objects, member.label_set
        return CacheEntry(self._folder / f"{_digest(plane)}.npz", _digest(inputs))


@cache
def _installation_stamp() -> str:
    """Return text that changes with the code and the weights that measure."""
    files = [*Path(__file__).parent.glob("*.py"), *BUNDLED.glob("lumens/*")]
    return SOFTWARE + _digest([_file_stamp(path) for path in sorted(files)])


def _file_stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return ""
    return f" {status.st_size} {status.st_mtime_ns}"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _to_records(columns: Columns) -> NDArray[np.void]:
    """Pack columns into one array, with their text in a form that needs no pickle."""
    arrays = [
        values.astype(str) if values.dtype == object else values for values in columns.values()
    ]
    fields = [(name, values.dtype) for name, values in zip(columns, arrays, strict=True)]
    return np.rec.fromarrays(arrays, fields)


def _to_columns(records: NDArray[np.void]) -> Columns:
    columns = {name: records[name] for name in records.dtype.names or ()}
    return {
        name: values.astype(object) if values.dtype.kind == "U" else values.copy()
        for name, values in columns.items()
    }
