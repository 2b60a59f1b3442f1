"""ImageJ's ROI files, and the ZIP of them that its ROI Manager saves."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from roifile import ImagejRoi

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.files import replacing
from napari_cmdnet.storage.drawings import (
    Drawing,
    Drawings,
    check_limits,
    origin_of,
    outlines_from,
    with_area,
)
from napari_cmdnet.storage.geojson_reading import ENDINGS, entries_in
from napari_cmdnet.storage.imagej_shapes import rings_of, roi_of
from napari_cmdnet.storage.label_set import (
    LabelSet,
    Progress,
    batch_provenance,
    export_record,
    unwatched,
)
from napari_cmdnet.storage.provenance import KEY, Provenance
from napari_cmdnet.storage.tracing import Outlines

_OURS = "cmdnet_label: "
_MAX_COMMENT = (1 << 16) - 1
_BYTES_PER_VERTEX = 12


def write_rois(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    record = labels.record(path, origin_of(labels.bounds))
    # A ZIP's comment may have no room for polygons. No run has an empty list of regions, so no
    # batch takes the shortened record for its own.
    cuts: list[dict[str, Any]] = [{"notes": {}}, {"regions": [], "ignored": []}]
    for shorter in cuts:
        if len(json.dumps(record)) > _MAX_COMMENT:
            record[KEY] |= shorter
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        # Not an entry, because other readers take every entry for a ROI.
        archive.comment = json.dumps(record).encode()
        for (z, t), plane, part in labels.planes(progress):
            for label, polygons in outlines_from(labels.bounds, Outlines(plane, labels.grid, part)):
                roi, entry = roi_of(polygons), f"{label:05d}"
                if len(labels.stack_shape) == 1:
                    roi.position, entry = z + 1, f"{z + 1:04d}-{entry}"
                elif labels.stack_shape:
                    roi.z_position, roi.t_position = z + 1, t + 1
                    entry = f"{t + 1:04d}-{z + 1:04d}-{entry}"
                roi.name = f"{entry} {labels.classes.get(label, '')}".removesuffix(" ")
                roi.props = f"{_OURS}{label}\n"
                archive.writestr(f"{entry}.roi", roi.tobytes())


def rois_provenance(path: Path) -> Provenance | None:
    try:
        with zipfile.ZipFile(path) as archive:
            record = _record(archive)
    except (OSError, zipfile.BadZipFile):
        return None
    return batch_provenance(record, path)


def _record(archive: zipfile.ZipFile) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(archive.comment)


def read_rois(path: Path, progress: Progress = unwatched) -> Drawings:
    found, vertices = Drawings(path, even_odd=True), 0
    try:
        for data in _files(found, progress):
            roi = ImagejRoi.frombytes(data)
            rings = [np.array(ring, np.float64, order="C").reshape(-1, 2) for ring in rings_of(roi)]
            check_limits(path, vertices=(vertices := vertices + sum(map(len, rings))))
            label = roi.props.partition(_OURS)[2].partition("\n")[0]
            z, t = roi.z_position or roi.position, roi.t_position
            # Any ring of a composite may be a shell, so one without an area takes no other along.
            rings = [ring for (ring,) in with_area([ring] for ring in rings)]
            shape = Drawing(
                [rings] if rings else [],
                name=roi.name,
                category=roi.name.partition(" ")[2] if label else "",
                label=int(label) if label.isdecimal() and 0 < int(label) < 1 << 32 else None,
                plane=(max(z - 1, 0), max(t - 1, 0)) if z or t else None,
            )
            found.add(shape)
    except (CmdnetError, MemoryError):
        raise
    except Exception as error:  # zipfile, struct and NumPy each have their own for a damaged file
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read ImageJ ROIs from {path}: {reason}.") from None
    return found


def zipped_kind(path: Path) -> str | None:
    """The ending of the outlines that a ZIP holds, if it holds any."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if entries_in(archive, (".roi",)) or export_record(_record(archive), path):
            return ".roi"
        if entries_in(archive, ENDINGS):
            return ENDINGS[0]
    return None


def _files(found: Drawings, progress: Progress) -> Iterator[bytes]:
    path, size = found.path, found.path.stat().st_size
    if path.suffix.lower() != ".zip":
        check_limits(path, in_one_shape=size // _BYTES_PER_VERTEX)
        yield path.read_bytes()
        return
    check_limits(path, size)
    with zipfile.ZipFile(path) as archive:
        found.take_record(export_record(_record(archive), path))
        entries = entries_in(archive, (".roi",))
        if not entries and not found.export:
            raise ValueError("it holds no .roi or .geojson file")
        sizes = [entry.file_size for entry in entries]
        largest = max(sizes, default=0) // _BYTES_PER_VERTEX
        check_limits(path, sum(sizes), len(sizes), in_one_shape=largest)
        for done, entry in enumerate(entries):
            progress(done / len(entries))
            yield archive.read(entry)
