"""Read and write GeoJSON as QuPath does, in the image's pixels from the corner of its bounds."""

import colorsys
import gzip
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from napari_cmdnet.core.contours import Outlines, Polygon
from napari_cmdnet.core.errors import CmdnetError, InputError
from napari_cmdnet.core.files import is_stray, replacing
from napari_cmdnet.core.progress import Progress, unwatched
from napari_cmdnet.formats.drawings import (
    Drawing,
    Drawings,
    check_limits,
    origin_of,
    outlines_from,
    with_area,
)
from napari_cmdnet.formats.json_annotations import (
    COCO,
    LABELME,
    annotation_format,
    read_coco,
    read_labelme,
)
from napari_cmdnet.labels.label_set import LabelSet, batch_provenance, export_record
from napari_cmdnet.labels.provenance import Provenance

IGNORED, REGION = "Ignore*", "Region*"
_COLOURS = {IGNORED: (180, 180, 180), REGION: (0, 0, 180)}  # QuPath's own

LABEL = "Label"
"""The measurement that holds an object's number, because QuPath keeps measurements."""
MAX_ANNOTATIONS = 5000
"""More objects are written as detections, which QuPath draws much faster but cannot reshape."""
_FEATURES = b',"features":[\n'
_MAX_HEADER_BYTES = 1 << 26

ENDINGS = (".geojson", ".json")
REGIONS_KEY, ORIGIN_KEY = "cmdnet_regions", "cmdnet_origin"
"""The members that hold the format's version and the origin, in our files of regions."""
_WITH_AREA = ("Polygon", "MultiPolygon")
_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
_BLOCK = 1 << 20


def classification(name: str) -> dict[str, Any]:
    """A feature's `classification`. QuPath imports nothing from a file if one has no colour."""
    return {"name": name, "color": list(_colour_of(name))}


@lru_cache(256)
def _colour_of(name: str) -> tuple[int, ...]:
    """The same for a name in every file."""
    if name in _COLOURS:
        return _COLOURS[name]
    hue = zlib.crc32(name.encode(errors="replace")) % 360 / 360
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.8, 0.85))


def class_name(stated: Any) -> str:
    """QuPath has written a name, an object with a name, and one with a list of names."""
    if isinstance(stated, dict):
        stated = stated.get("name") or stated.get("names")
    if isinstance(stated, list):
        return ": ".join(map(str, stated))
    return "" if stated is None else str(stated)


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


def read_geojson(
    path: Path, progress: Progress = unwatched, nuclei: bool = False, image_name: str = ""
) -> Drawings:
    """A FeatureCollection, a Feature, a geometry, or a list of those; plain, zipped or gzipped.

    Of a cell that has both outlines, `nuclei` takes the nucleus. LabelMe and COCO files have the
    same ending, and are known only once they are parsed, so they are read here too. `image_name`
    chooses among the images of a COCO file.
    """
    kind = "GeoJSON"
    try:
        reader = _Reader(Drawings(path), _count_shapes(path, progress), progress, nuclei)
        with _opened(path) as file:
            document = json.load(file, object_hook=reader.compact)
        kind = annotation_format(document) or kind
        if kind == LABELME:
            return read_labelme(document, path)
        if kind == COCO:
            return read_coco(document, path, image_name)
        reader.found.take_record(export_record(document, path))
        if isinstance(document, dict) and REGIONS_KEY in document:
            top, left = document.get(ORIGIN_KEY, (0, 0))
            reader.found.origin = int(top), int(left)
        reader.collect(document)
    except CmdnetError:
        raise
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not valid GeoJSON: it is not UTF-8 text.") from None
    except KeyError as error:
        raise InputError(f"{path} is not valid {kind}: an object has no {error}.") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"{path} is not valid {kind}: {error}.") from None
    return reader.found


def entries_in(archive: zipfile.ZipFile, endings: tuple[str, ...]) -> list[zipfile.ZipInfo]:
    """Without those that macOS adds."""
    return [
        entry
        for entry in archive.infolist()
        if entry.filename.lower().endswith(endings)
        and not is_stray(entry.filename.rpartition("/")[2])
    ]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    suffix = path.suffix.lower()
    check_limits(path, path.stat().st_size)
    if suffix != ".zip":
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        if len(entries := entries_in(archive, ENDINGS)) != 1:
            raise InputError(
                f"{path} holds {len(entries)} GeoJSON files. Unzip it, and import this image's."
            )
        check_limits(path, entries[0].file_size)
        with archive.open(entries[0]) as file:
            yield file


def _count_shapes(path: Path, progress: Progress) -> int:
    """Roughly. This pass keeps nothing and is far quicker than parsing, so it checks the limits."""
    size = shapes = vertices = in_a_row = 0
    with _opened(path) as file:
        while block := file.read(_BLOCK):
            progress(0)
            brackets = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("[")))
            size, vertices = size + len(block), vertices + brackets
            shapes += block.count(b'"coordinates"')
            in_a_row = 0 if b'"' in block else in_a_row + brackets
            check_limits(path, size, shapes, vertices, in_a_row)
    return shapes


class _Reader:
    def __init__(self, found: Drawings, count: int, progress: Progress, nuclei: bool) -> None:
        self.found, self._count, self._progress, self._nuclei = found, count, progress, nuclei
        self._done = 0

    def compact(self, member: dict[str, Any]) -> Any:
        """As each is parsed: lists of numbers and measurements take ten times the memory."""
        kind = member.get("type")
        if kind in _WITH_AREA and "coordinates" in member:
            if self._done % 256 == 0:
                self._progress(self._done / max(self._count, self._done + 1))
            self._done += 1
            parts = member["coordinates"] or []
            parts = [parts] if kind == "Polygon" else parts
            member["coordinates"] = with_area([*map(_ring, rings)] for rings in parts)
        elif kind == "Feature" and "geometry" in member:
            return self._feature(member)
        return member

    def collect(self, member: Any) -> None:
        if isinstance(member, Drawing):
            self.found.add(member)
        elif isinstance(member, list):
            for part in member:
                self.collect(part)
        elif not isinstance(member, dict):
            raise ValueError(f"{member!r:.40} is not a feature or a geometry")
        elif "features" in member:
            self.collect(member["features"] or [])
        elif not {"geometry", "type"} & set(member):
            raise ValueError("it holds no features, and is neither LabelMe's nor COCO's JSON")
        elif "geometry" in member or member["type"] == "Feature":
            self.collect(self._feature(member))
        else:
            self.found.add(_drawing(member, {}, ""))

    def _feature(self, member: dict[str, Any]) -> Drawing | list[Any]:
        """With its children after it, if it has any."""
        properties, geometry = member.get("properties") or {}, member.get("geometry")
        if nucleus := member.get("nucleusGeometry"):
            self.found.with_nucleus += 1
            geometry = nucleus if self._nuclei else geometry
        kind = properties.get("objectType") or properties.get("object_type") or ""
        if not kind and str(member.get("id")).startswith("Path"):  # before QuPath 0.3
            kind = member["id"]
        drawing = _drawing(geometry, properties, str(kind))
        children = properties.get("childObjects")
        return [drawing, children] if children else drawing


def _ring(vertices: Any) -> NDArray[np.float64]:
    flat = np.fromiter(chain.from_iterable(vertices), np.float64)
    if len(flat) != 2 * len(vertices):
        if min(map(len, vertices)) < 2:
            raise ValueError("an outline is not a list of (x, y) points")
        return np.array([vertex[:2] for vertex in vertices], np.float64)
    flat.resize((len(vertices), 2), refcheck=False)  # a reshaped view would be a second object
    return flat


def _drawing(geometry: Any, properties: dict[str, Any], kind: str) -> Drawing:
    plane, name = (geometry or {}).get("plane"), properties.get("name")
    return Drawing(
        _polygons(geometry),
        "" if name is None else str(name),
        class_name(properties.get("classification")),
        kind,
        _label(properties.get("measurements")),
        (int(plane.get("z", 0)), int(plane.get("t", 0))) if plane else None,
    )


def _polygons(geometry: Any) -> list[Polygon]:
    if not geometry or geometry["type"] in _WITHOUT_AREA:
        return []
    if geometry["type"] == "GeometryCollection":
        return [polygon for part in geometry["geometries"] for polygon in _polygons(part)]
    if geometry["type"] not in _WITH_AREA:
        raise ValueError(f"{geometry['type']!r:.40} is not a kind of geometry")
    polygons: list[Polygon] = geometry["coordinates"]
    return polygons


def _label(measurements: Any) -> int | None:
    if isinstance(measurements, list):  # before QuPath 0.4
        measurements = {entry.get("name"): entry.get("value") for entry in measurements}
    value = measurements.get(LABEL) if isinstance(measurements, dict) else None
    is_label = isinstance(value, int | float) and 0 < value < 1 << 32 and value == int(value)
    return int(value) if value and is_label else None
