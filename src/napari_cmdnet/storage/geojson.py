"""GeoJSON as QuPath reads and writes it, in pixels of the image at full resolution."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from napari_cmdnet.errors import CmdnetError, InputError
from napari_cmdnet.files import replacing
from napari_cmdnet.storage.drawings import Drawings, check_size, check_vertices, checked_ring
from napari_cmdnet.storage.label_set import (
    LabelSet,
    Progress,
    batch_provenance,
    export_record,
    unwatched,
)
from napari_cmdnet.storage.provenance import Provenance
from napari_cmdnet.storage.tracing import Outlines, Polygon

LABEL = "Label"
"""The measurement that holds an object's number, because QuPath keeps measurements."""
MAX_ANNOTATIONS = 5000
"""More objects are written as detections, which QuPath draws much faster but cannot reshape."""
_FEATURES = b',"features":[\n'
_MAX_HEADER_BYTES = 1 << 26
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")


def write_geojson(path: Path, labels: LabelSet, progress: Progress = unwatched) -> None:
    """One line of header, then one line for each object."""
    header = json.dumps({"type": "FeatureCollection", **labels.record(path)}).encode()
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
        for label, polygons in outlines:
            geometry = (
                {"type": "Polygon", "coordinates": polygons[0], **place}
                if len(polygons) == 1
                else {"type": "MultiPolygon", "coordinates": polygons, **place}
            )
            measured = labels.measurements.get(label, {})
            values = {name: value for name, value in measured.items() if math.isfinite(value)}
            properties = {"objectType": kind, "measurements": {**values, LABEL: label}}
            if category := labels.classes.get(label):
                properties["classification"] = {"name": category}
            yield {"type": "Feature", "geometry": geometry, "properties": properties}


def geojson_provenance(path: Path) -> Provenance | None:
    try:
        with path.open("rb") as file:
            header, is_ours, _ = file.readline(_MAX_HEADER_BYTES).partition(_FEATURES)
        record = json.loads(header + b"}") if is_ours else None
    except (OSError, ValueError, RecursionError):
        return None
    return batch_provenance(record, path)


def read_geojson(path: Path, progress: Progress = unwatched) -> Drawings:
    """A FeatureCollection, a Feature, a geometry, or a list of those."""
    found = Drawings(path)

    def compact(member: dict[str, Any]) -> dict[str, Any]:
        """As each geometry is parsed: lists of numbers take eight times the memory."""
        if "coordinates" in member and member.get("type") in ("Polygon", "MultiPolygon"):
            progress(0)
            parts = member["coordinates"] or []
            parts = [parts] if member["type"] == "Polygon" else parts
            found.count(sum(len(ring) for rings in parts for ring in rings))
            member["coordinates"] = [[checked_ring(ring) for ring in rings] for rings in parts]
        return member

    try:
        check_size(path, path.stat().st_size)
        data = path.read_bytes()
        check_vertices(path, data.count(b"["))  # one for each vertex, and far quicker than parsing
        document = json.loads(data, object_hook=compact)
        found.export = export_record(document, path)
        _collect(document, found)
    except CmdnetError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except KeyError as error:
        raise InputError(f"{path} is not valid GeoJSON: an object has no {error}.") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not valid GeoJSON: {error}.") from None
    return found


def _collect(member: Any, found: Drawings) -> None:
    if isinstance(member, list):
        for part in member:
            _collect(part, found)
    elif not isinstance(member, dict):
        raise ValueError(f"{member!r:.40} is not a feature or a geometry")
    elif "features" in member:
        _collect(member["features"], found)
    elif "geometry" in member or member["type"] == "Feature":
        properties = member.get("properties") or {}
        # Before QuPath 0.3, the kind of object was the feature's id.
        old_kind = member["id"] if str(member.get("id")).startswith("Path") else ""
        kind = properties.get("objectType") or properties.get("object_type") or old_kind
        _add(member.get("geometry"), properties, str(kind), found)
        _collect(properties.get("childObjects") or [], found)
    else:
        _add(member, {}, "", found)


def _add(geometry: Any, properties: dict[str, Any], kind: str, found: Drawings) -> None:
    plane, name = (geometry or {}).get("plane"), properties.get("name")
    found.add(
        _polygons(geometry),
        name="" if name is None else str(name),
        category=_category(properties.get("classification")),
        kind=kind,
        label=_label(properties.get("measurements")),
        plane=(int(plane.get("z", 0)), int(plane.get("t", 0))) if plane else None,
    )


def _polygons(geometry: Any) -> list[Polygon]:
    if not geometry or geometry["type"] in _WITHOUT_AREA:
        return []
    if geometry["type"] == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    if geometry["type"] not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"{geometry['type']!r:.40} is not a kind of geometry")
    return list(geometry["coordinates"])


def _category(classification: Any) -> str:
    """QuPath has written a name, an object with a name, and one with a list of names."""
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names")
    if isinstance(classification, list):
        return ": ".join(map(str, classification))
    return "" if classification is None else str(classification)


def _label(measurements: Any) -> int | None:
    if isinstance(measurements, list):  # before QuPath 0.4
        measurements = {entry.get("name"): entry.get("value") for entry in measurements}
    value = measurements.get(LABEL) if isinstance(measurements, dict) else None
    is_label = isinstance(value, int | float) and 0 < value < 1 << 32 and value == int(value)
    return int(value) if value and is_label else None
