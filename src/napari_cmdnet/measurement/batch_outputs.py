"""What a batch adds to its outputs, so that they can be measured anywhere, and STEM.csv."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_cmdnet.formats.csv import ENCODING, write_table
from napari_cmdnet.formats.exports import FORMATS, export_labels, label_set
from napari_cmdnet.inference.segmentation import Result
from napari_cmdnet.labels.provenance import Provenance, parse_provenance
from napari_cmdnet.measurement.measurement import Measurement
from napari_cmdnet.measurement.region_stats import tally
from napari_cmdnet.measurement.specimen import Specimen

_RECORD = "cmdnet_record"
_MOST_NOTED = 100_000


def write_tiff(name: str, path: Path, result: Result, provenance: Provenance) -> None:
    """A TIFF has no room for the maps, so it notes what they say of each object."""
    values = np.full((result.count if result.count <= _MOST_NOTED else 0, 2), np.nan)
    for specimen in Specimen.of_result(result) if len(values) else ():
        found = tally(specimen.labels, specimen.maps)
        values[found.labels - 1] = np.column_stack((found.confidence, found.mean_rate))
    noted = np.where(np.isnan(values), None, values.round(6)).tolist()  # type: ignore[call-overload]
    write = FORMATS[name].write
    assert write is not None
    write(path, result, provenance.changed(notes=provenance.notes.changed(values=noted)))


def write_geojson(path: Path, result: Result, provenance: Provenance) -> None:
    from napari_cmdnet.measurement.object_rows import ObjectRows, by_label_of_planes

    values = by_label_of_planes([ObjectRows(m).by_label() for m in _measured(result, provenance)])
    export_labels(replace(label_set(result), provenance=provenance, measurements=values), path)


def write_csv(path: Path, result: Result, provenance: Provenance) -> None:
    """The last column has the run's record in its first row or, with no rows, in its heading."""
    from napari_cmdnet.measurement.plane_rows import PlaneRows
    from napari_cmdnet.measurement.tables import objects_table

    table = objects_table([PlaneRows.of(measured) for measured in _measured(result, provenance)])
    stored = provenance.seen_from(None)  # a table is for sharing, so it names no folder
    record = stored.model_dump_json(exclude={"notes": {"regions", "tissue", "values"}})
    cells = [record, *[""] * len(table)][: len(table)]
    write_table(path, table.assign(**{_RECORD + ("" if cells else record): cells}))


def csv_provenance(path: Path) -> Provenance | None:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))  # regions may have many vertices
    try:
        with path.open(encoding=ENCODING, newline="") as file:
            lines = csv.reader(file)
            heading = next(lines)[-1]
            if not heading.startswith(_RECORD):
                return None
            record = json.loads(heading.removeprefix(_RECORD) or next(lines)[-1])
    except (OSError, ValueError, IndexError, StopIteration, csv.Error):
        return None
    return parse_provenance(record, path)


def _measured(result: Result, provenance: Provenance) -> list[Measurement]:
    """A result on disk may have the notes of an earlier run, so they are taken from this one."""
    notes = provenance.notes
    return [
        Measurement.of(
            Specimen.of_run(
                provenance,
                own.levels,
                plane=own.plane,
                maps=own.maps,
                source=own.source,
                columns=notes.columns,
            )
        )
        for own in Specimen.of_result(result)
    ]
