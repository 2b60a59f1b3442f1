"""Write GeoJSON as QuPath reads it, in full-resolution pixels from the corner of the bounds."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from napari_cmdnet.files import replacing
from napari_cmdnet.storage.drawings import origin_of, outlines_from
from napari_cmdnet.storage.label_set import (
    LabelSet,
    Progress,
    batch_provenance,
    unwatched,
)
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.qupath_classes import classification
from napari_cmdnet.storage.tracing import Outlines

LABEL = "Label"
"""The measurement that holds an object's number, because QuPath keeps measurements."""
MAX_ANNOTATIONS = 5000
"""More objects are written as detections, which QuPath draws much faster but cannot reshape."""
_FEATURES = b',"features":[\n'
_MAX_HEADER_BYTES = 1 << 26


def write_geojson(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    """One line of header, then one line for each object."""
    record = labels.record(path, origin_of(labels.bounds))
    header = json.dumps({"type": "FeatureCollection", **record}).encode()
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(header[:-1] + _FEATURES)
        for number, feature in enumerate(_features(labels, progress)):
            file.write(b",\n" * bool(number))
            file.write(orjson.dumps(feature, option=orjson.OPT_SERIALIZE_NUMPY))
        file.write(b"\n]}\n")


def _features(labels: LabelSet, progress: Progress) -> Iterator[dict[str, Any]]:
    for (z, t), plane, part in labels.planes(progress):
        outlines = Outlines(plane, labels.grid, part)
        kind = "annotation" if len(outlines) <= MAX_ANNOTATIONS else "detection"
        place = {"plane": {"c": -1, "z": z, "t": t}} if z or t else {}
        for label, polygons in outlines_from(labels.bounds, outlines):
            geometry = (
                {"type": "Polygon", "coordinates": polygons[0], **place}
                if len(polygons) == 1
                else {"type": "MultiPolygon", "coordinates": polygons, **place}
            )
            measured = labels.measurements.get(label, {})
            values = {name: value for name, value in measured.items() if math.isfinite(value)}
            properties = {"objectType": kind, "measurements": {**values, LABEL: label}}
            if category := labels.classes.get(label):
                properties["classification"] = classification(category)
            yield {"type": "Feature", "geometry": geometry, "properties": properties}


def geojson_provenance(path: Path) -> Provenance | None:
    try:
        with path.open("rb") as file:
            header, is_ours, _ = file.readline(_MAX_HEADER_BYTES).partition(_FEATURES)
        record = json.loads(header + b"}") if is_ours else None
    except (OSError, ValueError, RecursionError):
        return None
    return batch_provenance(record, path)
